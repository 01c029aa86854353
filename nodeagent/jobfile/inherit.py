"""What a process inherits, as the API is given it. `shell.py` is where `run` gets it."""

from collections.abc import Mapping, Sequence
from dataclasses import fields

from nodeagent import values
from nodeagent.jobfile import pairs
from nodeagent.model.launch import Inherited, NamedPath
from nodeagent.values import BadValue

KEY = "inherited"
"""In the body of POST /v1/jobs, and never in a job file."""
SOFT_LIMITS = ("core", "nofile", "stack")
MOST_PATHS = 16
_LARGEST = 2**64 - 1


def read(value: object) -> Inherited:
    """Raises BadValue."""
    given = _map(value, [each.name for each in fields(Inherited)])
    limits = _map(given.get("limits", {}), SOFT_LIMITS)
    return Inherited(
        env=pairs.environment(_map(given.get("env", {}))),
        umask=values.integer(given.get("umask", 0o022), 0, 0o777),
        limits={name: values.integer(soft, -1, 2**63 - 1) for name, soft in limits.items()},
        programs=tuple(map(_absolute, _list(given.get("programs", ())))),
        folder=_folder(given.get("folder")),
        named=tuple(map(_named_path, _list(given.get("named", ())))),
    )


def _named_path(value: object) -> NamedPath:
    given = _map(value, [each.name for each in fields(NamedPath)])
    return NamedPath(
        path=values.text(given.get("path")),
        digest=values.text(given.get("digest", "")),
        folder_inode=values.integer(given.get("folder_inode", 0), 0, _LARGEST),
        changed_at=values.integer(given.get("changed_at", 0), 0, _LARGEST),
    )


def _map(value: object, keys: Sequence[str] = ()) -> Mapping[str, object]:
    if not isinstance(value, Mapping):
        raise BadValue("must be a map, and so must its env, its limits and each of named")
    if keys and not set(value) <= set(keys):
        raise BadValue(f"has a map with other keys than {', '.join(keys)}")
    return value


def _list(value: object) -> Sequence[object]:
    if not isinstance(value, list | tuple) or len(value) > MOST_PATHS:
        raise BadValue(f"its programs and named must be lists of at most {MOST_PATHS}")
    return value


def _folder(value: object) -> str | None:
    if value is None:
        return None
    return "" if value == "" else _absolute(value)


def _absolute(value: object) -> str:
    try:
        path = values.text(value)
    except BadValue as error:
        cause = f"the path of your folder or program {error.message}; use --no-inherit"
        raise BadValue(cause) from None
    if not path.startswith("/"):
        raise BadValue("has a path that is not absolute")
    return path
