"""Feature levels, by which neighbouring releases share one ledger.

A release that adds a ledger command, adds a field to one, or changes what applying one does, raises
LEVEL. The ledger has a level of its own, which rises once every agent that holds it can follow.
Until then a new command is not proposed, a new field is left out, and applying goes on as before.
"""

import dataclasses
from typing import Any, TypeVar

T = TypeVar("T")

LEVEL = 2
"""The highest that this release understands."""


def since(level: int) -> dict[str, int]:
    """The `metadata` of a field that older levels lack."""
    return {"level": level}


def level_needed(command: object) -> int:
    """A command that older levels lack says so in a class variable, unless it is the lease's."""
    return getattr(command, "LEVEL", 1)


def at_level(record: T, level: int) -> T:
    """The record as an agent of that level would read it."""
    return record if level >= LEVEL else _without_later_fields(record, level)


def _without_later_fields(value: Any, level: int) -> Any:
    if isinstance(value, tuple):
        return tuple(_without_later_fields(item, level) for item in value)
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    known = (each for each in dataclasses.fields(value) if each.metadata.get("level", 1) <= level)
    return type(value)(
        **{each.name: _without_later_fields(getattr(value, each.name), level) for each in known}
    )
