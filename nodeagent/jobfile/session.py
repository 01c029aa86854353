"""A job whose command is joined to its submitter's terminal or input, as the API is given it."""

from collections.abc import Iterator, Mapping
from dataclasses import fields

from nodeagent import values
from nodeagent.jobfile.problems import KeyProblem
from nodeagent.jobfile.schema import is_unset
from nodeagent.model.launch import TaskSession
from nodeagent.values import BadValue

KEY = "session"
"""In the body of POST /v1/jobs, and never in a job file."""
_ONE_TASK = "a session has one task"
_ONCE = "a session cannot be started again"
_NO_SERVICE = "a session is no service"
_CLASHES = {
    **dict.fromkeys(("array", "nodes", "same", "placement"), _ONE_TASK),
    **dict.fromkeys(("retries", "stall_timeout", "preemptible", "on_lost"), _ONCE),
    **dict.fromkeys(("kind", "service", "replicas", "update", "expose"), _NO_SERVICE),
}
_HARMLESS = {"nodes": "1", "retries": "0", "placement": "any", "stall_timeout": "off"}


def read(value: object) -> TaskSession:
    """Raises BadValue."""
    names = [each.name for each in fields(TaskSession)]
    if not isinstance(value, Mapping) or not set(value) <= set(names):
        raise BadValue(f"must be a map with no other keys than {', '.join(names)}")
    rows, columns = (values.integer(value.get(it, 0), 0, 65535) for it in ("rows", "columns"))
    term = values.line(value["term"], 100) if value.get("term") else ""
    return TaskSession(values.switch(value.get("stdin", False)), rows, columns, term)


def clashes(document: Mapping[str, object]) -> Iterator[KeyProblem]:
    for key, value in document.items():
        cause = _NO_SERVICE if key.startswith("health_") else _CLASHES.get(key)
        if cause and not is_unset(value) and str(value) != _HARMLESS.get(key):
            yield KeyProblem(key, f"cannot go with -i or -t, since {cause}")
