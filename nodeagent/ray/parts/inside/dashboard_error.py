"""Prints the error with which Ray's dashboard has failed, given its log folder.

A dashboard that has failed may hang as it exits. So unless a second argument says that its process
is gone, it has failed if its log ends by saying so.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys

_RECORD = re.compile(r"^\d{4}-\d\d-\d\d ", re.MULTILINE)
_ERROR = re.compile(r"^[\w.]*(?:Error|Exception)\b.*", re.MULTILINE)
_FATAL = "failed with the following error"
_DEAD_MODULE = re.compile(r"Module (\w+) failed to start\. Received EOF")
_TAIL_BYTES = 64 * 1024


def cause_in(folder: str, since: float, is_gone: bool) -> str:
    """Logs from before `since` are a former head's."""
    records = _last_records(folder, "dashboard", since)
    error = _last_error([it for it in records if is_gone or _FATAL in it])
    if module := _DEAD_MODULE.search(error):
        return _last_error(_last_records(folder, f"dashboard_{module[1]}", since)) or error
    return error


def _last_records(folder: str, process: str, since: float) -> list[str]:
    own, records = re.compile(rf"{process}(\.\d+)?\.(log|err)"), []
    with contextlib.suppress(OSError):
        for name in sorted(filter(own.fullmatch, os.listdir(folder))):
            if (status := os.stat(path := os.path.join(folder, name))).st_mtime >= since:
                with open(path, "rb") as log:
                    log.seek(max(0, status.st_size - _TAIL_BYTES))
                    records.append(_RECORD.split(log.read().decode(errors="replace"))[-1])
    return records


def _last_error(records: list[str]) -> str:
    return str(["", *_ERROR.findall("\n".join(records))][-1])


if __name__ == "__main__":
    # This file is copied afresh for each head.
    print(cause_in(sys.argv[1], os.path.getmtime(__file__), len(sys.argv) > 2))
