"""`since`, as an agent is to read it. It does not know the time zone of whoever asks."""

import time
from datetime import UTC, datetime, timedelta

from nodeagent.errors import Refusal

Since = str | datetime | timedelta


def as_moment(since: Since) -> str:
    """It is settled here, in this process's time zone and by its clock."""
    from nodeagent import values

    try:
        if isinstance(since, timedelta):
            since = datetime.now(UTC) - since
        seconds = values.moment(str(since), time.time())
    except OverflowError as error:
        raise Refusal("bad_request", f"since: {error}") from None
    except values.BadValue as error:
        raise Refusal("bad_request", f"since: {error.message}") from None
    return datetime.fromtimestamp(max(seconds, 0), UTC).isoformat()


def as_duration_or_moment(since: Since) -> str:
    """A duration stays one, so that it is counted back by the cluster's clock."""
    from nodeagent import values

    moment = as_moment(since)
    text = f"{since.total_seconds():f}s" if isinstance(since, timedelta) else str(since)
    try:
        values.duration(text)
    except values.BadValue:
        return moment
    return text
