"""Azure's own words, from inside the errors that a deployment wraps around them."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from azure.core import exceptions

from nodeagent.cloud.records import CloudError

_FAILURES = {
    "cloud_denied": r"\w*Authorization(Failed|Permission)|RequestDisallowedBy|Forbidden",
    "cloud_credentials": r"\w*Authentication(Token|Failed)",
    "cloud_no_capacity": r"\w*(AllocationFailed|AllocationRequest)|SkuNotAvailable",
    "cloud_quota": r"\w*(QuotaExceeded|LimitReached)|OperationNotAllowed: .*quota",
}


def explain(error: BaseException) -> CloudError | None:
    if isinstance(error, exceptions.ServiceRequestError | exceptions.ServiceResponseError):
        return CloudError("cloud_unreachable", f"Azure does not answer: {error}")
    if not isinstance(error, exceptions.HttpResponseError):
        return None
    causes = list(dict.fromkeys(_innermost(_body_of(error))))
    if not causes and isinstance(error, exceptions.ClientAuthenticationError):
        hint = "Run `az login`, or give the VM its identity."
        return CloudError(
            "cloud_credentials", f"There are no usable Azure credentials. {hint} {error}"
        )
    words = re.sub(r"https://\S{100,}", "the portal", " ".join(causes) or str(error))
    codes = (code for code, start in _FAILURES.items() if re.match(start, words, re.DOTALL))
    return CloudError(next(codes, "cloud_error"), f"Azure refused: {words}")


def _body_of(error: Any) -> object:
    return _parsed(error.response.text()) if error.response is not None else None


def _parsed(text: object) -> object:
    with contextlib.suppress(ValueError, TypeError):
        return json.loads(str(text))
    return None


def _innermost(error: object) -> Iterator[str]:
    """An error has others in `error` or `details`, or as JSON in its message."""
    if not isinstance(error, dict):
        return
    inside = [error.get("error"), *(error.get("details") or ()), _parsed(error.get("message"))]
    if causes := [cause for each in inside for cause in _innermost(each)]:
        yield from causes
    elif "code" in error:
        yield f"{error['code']}: {error.get('message', '')}"
