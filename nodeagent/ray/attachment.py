"""How `ray attach` reaches a worker.

It submits a driver whose command is ATTACH. That job prints a command, which `ray attach` runs
beside it with `exec`, and which joins the session to a shell beside the worker. So a shell has the
rights, the place and the standing of any driver, and its session outlives the agents.
"""

import json
from collections.abc import Sequence

ATTACH = ("--attach",)
_OFFER = "nodeagent: the shell is reached with "


def offer(command: Sequence[str]) -> str:
    return _OFFER + json.dumps(list(command))


def offered(line: str) -> list[str] | None:
    """The command in a line of the job's log, if that is an `offer`."""
    return list(json.loads(line.removeprefix(_OFFER))) if line.startswith(_OFFER) else None
