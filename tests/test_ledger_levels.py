"""Whatever the ledger can hold, and the last release does not know, needs a higher level."""

import dataclasses
import enum
import re
from dataclasses import dataclass, field
from typing import ClassVar

from nodeagent import features  # noqa: F401
from nodeagent.codec import Packable
from nodeagent.levels import LEVEL, level_needed, since
from nodeagent.state.replica import Record, SnapshotState
from tests import release
from tests.test_released_records import arguments_of, name_of, stored_fields

RENAMED = {"Image": "SnapshotState", "Frozen": "FrozenState", "Annals": "FrozenEventLog"}
RENAMED |= {"Seat": "Allocation"}


def is_new(level):
    return release.LEVEL < level <= LEVEL


def without_level(hint, known, place=""):
    """What `hint` may hold that is neither `known` nor within something that has a new level."""
    if Packable in getattr(hint, "__bases__", ()):
        if not is_new(level_needed(hint.PACKED)):
            yield f"{place} may be {name_of(hint.PACKED)}"
        hint = hint.LISTED
    arguments = arguments_of(hint)
    is_union = sum(map(dataclasses.is_dataclass, arguments)) > 1
    for each in arguments:
        if not is_union or (line := f"{place} may be {name_of(each)}") in known:
            yield from without_level(each, known, place)
        # The leader asks only the command itself for its level.
        elif not (place.endswith("Record.command") and is_new(level_needed(each))):
            yield line
    if isinstance(hint, enum.EnumType):
        yield from {f"{hint.__name__} may be {member.value}" for member in hint} - known
    elif dataclasses.is_dataclass(hint):
        for key, inner, _, level in stored_fields(hint):
            if (place := f"{name_of(hint)}.{key}") in known:
                yield from without_level(inner, known, place)
            elif not is_new(level):
                yield place


def test_all_that_the_last_release_lacks_in_entries_and_snapshots_has_a_level():
    text = release.read("tests/released_records.txt")
    lines = re.sub(r"\b[a-z]+\.([A-Z]\w*)", lambda m: RENAMED.get(m[1], m[1]), text).splitlines()
    known = {line.partition(":")[0] for line in lines}
    assert {*without_level(Record, known), *without_level(SnapshotState, known)} == set()


def test_a_field_a_command_and_an_enum_value_with_no_level_are_each_found(monkeypatch):
    monkeypatch.setattr(release, "LEVEL", LEVEL - 1)

    class Colour(enum.Enum):
        OLD, NEW = "old", "new"

    @dataclass
    class Within:
        anything: int

    @dataclass
    class Old:
        colours: dict[str, Colour]
        bare: int = 0
        too_low: int = field(default=0, metadata=since(LEVEL - 1))
        declared: Within | None = field(default=None, metadata=since(LEVEL))

    @dataclass
    class Bare:
        pass

    @dataclass
    class Declared:
        LEVEL: ClassVar[int] = release.LEVEL + 1
        within: Within

    @dataclass
    class Record:
        command: Old | Bare | Declared

    colour, old, command = Colour.__name__, Old.__name__, f"{Record.__name__}.command"
    known = {command, f"{command} may be {old}", f"{old}.colours", f"{colour} may be old"}
    assert set(without_level(Record, known)) == {
        f"{colour} may be new",
        f"{old}.bare",
        f"{old}.too_low",
        f"{command} may be {Bare.__name__}",
    }
