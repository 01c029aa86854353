"""Times as people type them after `--since`."""

import time
from datetime import datetime, timedelta
from urllib.parse import parse_qs, urlsplit

import pytest

from nodeagent import values
from nodeagent.client import Client
from nodeagent.client.job_lists import filters
from nodeagent.errors import Refusal

NOW = 1_800_000_000.0
MARCH = 1_772_323_200.0


@pytest.fixture(autouse=True)
def two_hours_east(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EET-2")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("2h", NOW - 7200),
        (" 1 Week ", NOW - 604800),
        ("1d12h", NOW - 129600),
        ("2026-03-01", MARCH - 7200),
        ("2026-03-01 02:00", MARCH),
        ("2026-03-01T00:00:00Z", MARCH),
        ("2026-03-01t00:00:00.250000000z", MARCH + 0.25),
        ("2026-02-28T19:00:00-05:00", MARCH),
    ],
)
def test_a_time_is_how_long_ago_or_when(typed, meant):
    assert values.moment(typed, NOW) == meant


@pytest.mark.parametrize(
    "typed",
    ["", "2026", "20260301", "10:30:00", "-2h", "yesterday", "2026-02-30", "0001-01-01", "99999w"],
)
def test_what_is_unclear_or_impossible_is_refused(typed):
    with pytest.raises(values.BadValue):
        values.moment(typed, NOW)


@pytest.mark.parametrize("typed", ["9999-12-31T23:59:59-12:00", "9999-12-31T23:59:59.999999Z"])
def test_a_time_beyond_the_last_year_is_refused(typed):
    with pytest.raises(values.BadValue, match="is not a time"):
        values.moment(typed, NOW)
    for since in (typed, datetime.fromisoformat(typed), timedelta.max, timedelta.min):
        with pytest.raises(Refusal, match="since: "):
            filters(since=since)


@pytest.mark.parametrize(
    ("since", "sent"),
    [
        ("2026-03-01", "2026-02-28T22:00:00+00:00"),
        (datetime(2026, 3, 1), "2026-02-28T22:00:00+00:00"),
        ("9999-12-31", "9999-12-30T22:00:00+00:00"),
        ("7d", "7d"),
        (timedelta(days=7), "604800.000000s"),
        (timedelta(days=100_000), "1970-01-01T00:00:00+00:00"),
    ],
)
def test_usage_is_asked_for_from_the_callers_date_or_for_a_duration(monkeypatch, since, sent):
    asked = []
    monkeypatch.setattr(Client, "_get", lambda self, target: asked.append(target) or [])
    Client("unused").usage(since)
    assert parse_qs(urlsplit(asked[0]).query) == {"since": [sent]}
    values.moment(sent, NOW)
