"""What a release has put on a disk or a wire, every later one must read the same way.

`released_records.txt` has a line for each field, union member and enum value. Lines are only ever
added: `python -m tests.test_released_records` does that. A class's name is stored only where it is
a union's member, so any other may be renamed there as in the code.
"""

import dataclasses
import enum
import importlib
import inspect
import pkgutil
import types
import typing
from pathlib import Path

import nodeagent
from nodeagent.codec import EXTENSIONS, Codec, OpenUnion, Packable, fields_of, key_of
from nodeagent.daemon.calls import Service

RELEASED = Path(__file__).with_name("released_records.txt")


def encoded_types():
    for module in pkgutil.walk_packages(nodeagent.__path__, "nodeagent."):
        # Those inside are for Ray's own Python, and the providers for one with a cloud's SDK.
        if not any(part in module.name for part in ("__main__", ".inside.", ".cloud.providers.")):
            for value in vars(importlib.import_module(module.name)).values():
                held = (value.question, value.reply) if isinstance(value, Service) else [value]
                yield from (each._hint for each in held if isinstance(each, Codec))


def arguments_of(hint):
    """What a union, a list or a map may hold."""
    if Packable in getattr(hint, "__bases__", ()):
        return [*arguments_of(hint.LISTED), hint.PACKED]
    if isinstance(hint, type) and OpenUnion in hint.__bases__:
        return [each for each in hint.members.values() if is_ours(each)]
    arguments = [each for each in typing.get_args(hint) if each is not ...]
    if isinstance(hint, types.UnionType):
        return [inner for each in arguments for inner in _members(each)]
    return arguments


def _members(hint):
    return arguments_of(hint) if OpenUnion in getattr(hint, "__bases__", ()) else [hint]


def is_ours(record):
    return record.__module__.startswith("nodeagent.") and not inspect.isabstract(record)


def name_of(record):
    return getattr(record, "STORED_AS", record.__name__)


def stored_fields(record):
    """The key, type, default and level of each, with those that features have added."""
    hints = typing.get_type_hints(record)
    for field in fields_of(record):
        made = field.default_factory is not dataclasses.MISSING
        default = field.default_factory() if made else field.default
        yield key_of(field), hints[field.name], default, field.metadata.get("level", 1)
    for each in EXTENSIONS.get(record, {}).values():
        yield each.key, each.hint, each.default, each.level


def shape(hint, place, lines):
    """Adds the lines for `hint` and all that it holds, and returns a short name for it."""
    if Packable in getattr(hint, "__bases__", ()):
        lines.add(f"{place} may be {shape(hint.PACKED, place, lines)}")
        hint = hint.LISTED
    arguments = arguments_of(hint)
    if sum(map(dataclasses.is_dataclass, arguments)) > 1:
        lines.update(f"{place} may be {shape(each, place, lines)}" for each in arguments)
        return "union"
    if arguments:
        inner = ",".join(shape(each, place, lines) for each in arguments)
        return f"{({tuple: 'list', dict: 'map'}).get(typing.get_origin(hint), 'either')}[{inner}]"
    if issubclass(hint, enum.Enum):
        lines.update(f"{name_of(hint)} may be {member.value}" for member in hint)
    elif dataclasses.is_dataclass(hint):
        for key, inner, default, _ in stored_fields(hint):
            place = f"{name_of(hint)}.{key}"
            lines.add(f"{place}: {shape(inner, place, lines)}{default_of(default)}")
    return name_of(hint)


def default_of(default):
    if default is dataclasses.MISSING:
        return ""
    return f" = {'its defaults' if dataclasses.is_dataclass(default) else default}"


def current():
    lines = set()
    for hint in list(encoded_types()):
        members = typing.get_args(hint)
        shape(hint, f"what may be {members[0].__name__}" if members else "", lines)
    return lines


def released():
    return set(RELEASED.read_text().splitlines())


def test_no_released_name_type_or_default_has_changed():
    assert released() - current() == set()


def test_every_record_is_listed_so_that_it_is_held_from_now_on():
    assert current() - released() == set()


if __name__ == "__main__":
    RELEASED.write_text("".join(f"{line}\n" for line in sorted(released() | current())))
