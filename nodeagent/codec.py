"""Frozen dataclasses to msgpack and back, checked against their type hints.

These rules let neighbouring releases share a wire and a disk:

- A record is a map keyed by field name, or by `stored_as` for a field that was renamed. A field
  at its default is left out, so a released default never changes, and a new field needs one.
- Unknown fields are ignored.
- A union of records is `[class name, record]`, so a released class keeps its name, or has it
  as `STORED_AS`.
- An enum travels as its value.
- A `Packable` travels as a list of its items or, if it chooses, as one record.
- A feature adds members to an `OpenUnion`, and fields to a record that has `Extensions`, by
  defining them. So whatever reads the ledger must have imported `nodeagent.features`.
"""

import abc
import collections
import dataclasses
import enum
import functools
import inspect
import io
import math
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import msgpack

T = TypeVar("T")
_Convert = Callable[[Any], Any]
_Pair = tuple[_Convert, _Convert]
_PLAIN = (int, str, bytes, bool)
_MISSING = dataclasses.MISSING


class Malformed(ValueError):
    """The bytes are not a record of the expected type."""


def stored_as(key: str) -> dict[str, str]:
    """The `metadata` of a field that was released under another name."""
    return {"key": key}


def stored_name(record: type) -> str:
    name: str = vars(record).get("STORED_AS", record.__name__)
    return name


def key_of(field: "dataclasses.Field[Any]") -> str:
    key: str = field.metadata.get("key", field.name)
    return key


class OpenUnion(abc.ABC):
    """As a type hint, a subclass of this is the union of all records that derive from it."""

    __slots__ = ()
    members: ClassVar[dict[str, type]]

    def __init_subclass__(cls) -> None:
        if OpenUnion in cls.__bases__:
            cls.members = {}
            return
        name = stored_name(cls)
        # `dataclass` makes a class a second time to give it slots.
        if cls.members.get(name, cls).__module__ != cls.__module__:
            raise NotEncodable(f"two records are stored as {name}")
        cls.members[name] = cls


class Packable(abc.ABC):
    """A collection that has a denser form than a list of its items."""

    __slots__ = ()
    LISTED: ClassVar[object]
    """The type hint of a tuple of its items."""
    PACKED: ClassVar[type]

    @abc.abstractmethod
    def stored(self) -> object:
        """A `LISTED` or a `PACKED`."""

    @classmethod
    @abc.abstractmethod
    def restored(cls, stored: Any) -> "Packable":
        """Raises ValueError if it makes no sense."""


Extensions = dict[str, Any]
"""The type of a record's field `extensions`, whose items are encoded as further fields."""
EXTENSIONS: dict[type, dict[str, "Extension[Any]"]] = {}


class Extensible(Protocol):
    @property
    def extensions(self) -> Extensions: ...


class Extension(Generic[T]):
    """A field that a feature adds to a record of the core's."""

    def __init__(self, record: type, key: str, hint: object, default: T, level: int = 1) -> None:
        """In the ledger, it must stay at its default below that feature level."""
        self.key, self.hint, self.default, self.level = key, hint, default, level
        EXTENSIONS.setdefault(record, {})[key] = self

    def of(self, holder: Extensible) -> T:
        value: T = holder.extensions.get(self.key, self.default)
        return value

    def put(self, holder: Extensible, value: T) -> None:
        if value == self.default:
            holder.extensions.pop(self.key, None)
        else:
            holder.extensions[self.key] = value


class Codec(Generic[T]):
    """Encodes one type: a record, or a union of records."""

    def __init__(self, hint: object, *, large: bool = False) -> None:
        """A `large` record gives the same bytes, but its tuples are taken item by item.

        msgpack holds the interpreter's lock for a whole call, so one call for hundreds of megabytes
        would stop the event loop even from another thread.
        """
        self._hint, self._large = hint, large

    @functools.cached_property
    def _pair(self) -> _Pair:
        return _converters(self._hint)

    def encode(self, value: T) -> bytes:
        if self._large:
            out = io.BytesIO()
            _pack_by_item(self._hint, value, msgpack.Packer(unicode_errors="replace"), out)
            return out.getvalue()
        data: bytes = msgpack.packb(self._pair[0](value), unicode_errors="replace")
        return data

    def decode(self, data: bytes) -> T:
        try:
            value: T = self._decode_large(data) if self._large else self._pair[1](_unpack(data))
        except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
            raise Malformed(str(error)[:200] or type(error).__name__) from error
        except RecursionError:
            raise Malformed("nested too deeply") from None
        return value

    def _decode_large(self, data: bytes) -> Any:
        unpacker = msgpack.Unpacker(io.BytesIO(data), strict_map_key=False)
        value = _unpack_by_item(self._hint, unpacker)
        if unpacker.tell() != len(data):
            raise Malformed("more follows the record")
        return value


def _unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, strict_map_key=False)


def _pack_by_item(hint: Any, value: Any, packer: Any, out: io.BytesIO) -> None:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is tuple:
        write = _converters(arguments[0])[0]
        out.write(packer.pack_array_header(len(value)))
        for item in value:
            out.write(packer.pack(write(item)))
    elif dataclasses.is_dataclass(hint):
        items = list(_items_of(value))
        out.write(packer.pack_map_header(len(items)))
        for key, item_hint, item in items:
            out.write(packer.pack(key))
            _pack_by_item(item_hint, item, packer, out)
    else:
        out.write(packer.pack(_converters(hint)[0](value)))


def _items_of(record: Any) -> Iterator[tuple[str, Any, Any]]:
    """The key, type and value of each field that is not at its default."""
    hints = typing.get_type_hints(type(record))
    for field in fields_of(type(record)):
        if (item := getattr(record, field.name)) != _default_of(field):
            yield key_of(field), hints[field.name], item
    for key, item in sorted(getattr(record, "extensions", {}).items()):
        yield key, EXTENSIONS[type(record)][key].hint, item


def _unpack_by_item(hint: Any, unpacker: Any) -> Any:
    if typing.get_origin(hint) is tuple:
        read = _converters(typing.get_args(hint)[0])[1]
        return tuple([read(unpacker.unpack()) for _ in range(unpacker.read_array_header())])
    if not (isinstance(hint, type) and dataclasses.is_dataclass(hint)):
        return _converters(hint)[1](unpacker.unpack())
    hints, values = typing.get_type_hints(hint), {}
    names, added = (
        {key_of(field): field.name for field in fields_of(hint)},
        EXTENSIONS.get(hint, {}),
    )
    for _ in range(unpacker.read_map_header()):
        if (key := unpacker.unpack()) in names:
            values[names[key]] = _unpack_by_item(hints[names[key]], unpacker)
        elif key in added:
            values.setdefault("extensions", {})[key] = _unpack_by_item(added[key].hint, unpacker)
        else:
            unpacker.skip()
    return hint(**values)


def fields_of(record: type) -> list["dataclasses.Field[Any]"]:
    return [field for field in dataclasses.fields(record) if field.name != "extensions"]


def _default_of(field: "dataclasses.Field[Any]") -> Any:
    return field.default if field.default_factory is _MISSING else field.default_factory()


def _same(value: Any) -> Any:
    return value


def _expect(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise Malformed(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def _read_float(value: Any) -> float:
    number: float = float(value) if type(value) is int else _expect(float, value)
    if not math.isfinite(number):
        raise Malformed("expected a finite number")
    return number


@functools.cache
def _converters(hint: Any) -> _Pair:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is float:
        return _same, _read_float
    if hint in _PLAIN:
        return _same, functools.partial(_expect, hint)
    if origin in (types.UnionType, typing.Union):
        return _union(arguments)
    if origin is tuple and arguments[1:] == (...,):
        write, read = _converters(arguments[0])
        return (
            _same if write is _same else lambda items: [write(item) for item in items],
            lambda items: tuple([read(item) for item in _expect(list, items)]),
        )
    if origin is dict:
        (write_key, read_key), (write, read) = map(_converters, arguments)
        return (
            lambda items: {write_key(key): write(item) for key, item in items.items()},
            lambda items: {read_key(key): read(item) for key, item in _expect(dict, items).items()},
        )
    if isinstance(hint, type) and issubclass(hint, enum.Enum):
        return (lambda member: member.value), hint
    if isinstance(hint, type) and OpenUnion in hint.__bases__:
        return _tagged((hint,))
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return _record(hint)
    if isinstance(hint, type) and issubclass(hint, Packable):
        return _packable(hint)
    raise NotEncodable(f"{hint!r} has no encoding")


class NotEncodable(Exception):
    """A record has a field of a type that this module does not know. A programming error."""


def _packable(kind: type[Packable]) -> _Pair:
    (write_list, read_list), (write_packed, read_packed) = map(
        _converters, (kind.LISTED, kind.PACKED)
    )

    def write(value: Packable) -> Any:
        stored = value.stored()
        return write_list(stored) if type(stored) is tuple else write_packed(stored)

    def read(plain: Any) -> Any:
        return kind.restored(read_list(plain) if type(plain) is list else read_packed(plain))

    return write, read


def _union(choices: tuple[Any, ...]) -> _Pair:
    present = tuple(choice for choice in choices if choice is not types.NoneType)
    write, read = _converters(present[0]) if len(present) == 1 else _tagged(present)
    if len(present) == len(choices):
        return write, read
    return _unless_none(write), _unless_none(read)


def _unless_none(convert: _Convert) -> _Convert:
    if convert is _same:
        return _same
    return lambda value: None if value is None else convert(value)


def _tagged(records: tuple[type, ...]) -> _Pair:
    fixed = {stored_name(record): record for record in records if OpenUnion not in record.__bases__}
    still_open = [vars(record)["members"] for record in records if OpenUnion in record.__bases__]
    if len(fixed) + len(still_open) != len(records):
        raise NotEncodable(f"two of {records!r} share a name")

    @functools.cache
    def member(name: str) -> _Pair:
        record = collections.ChainMap(fixed, *still_open).get(name)
        if record is None or inspect.isabstract(record):
            raise Malformed(f"unknown kind {str(name)[:40]!r}")
        return _converters(record)

    def write(value: Any) -> Any:
        name = stored_name(type(value))
        return name, member(name)[0](value)

    def read(value: Any) -> Any:
        name, body = _expect(list, value)
        return member(name)[1](body)

    return write, read


def _record(record: type) -> _Pair:
    hints = typing.get_type_hints(record)
    writers, readers = [], {}
    for field in fields_of(record):
        name, key, hint = field.name, key_of(field), hints[field.name]
        write_field, read_field = _converters(hint)
        writers.append((name, key, _default_of(field), write_field))
        readers[key] = (name, _plain_type(hint), read_field)

    def write(value: Any) -> Any:
        plain = {}
        for name, key, default, write_field in writers:
            item = getattr(value, name)
            if item is not default and (default is _MISSING or item != default):
                plain[key] = item if write_field is _same else write_field(item)
        return plain

    def read(plain: Any) -> Any:
        values = {}
        for key, item in _expect(dict, plain).items():
            if key in readers:
                name, as_is, read_field = readers[key]
                values[name] = item if type(item) is as_is else read_field(item)
        return record(**values)

    return _with_extensions(record, write, read) if "extensions" in hints else (write, read)


def _with_extensions(record: type, write_own: _Convert, read_own: _Convert) -> _Pair:
    added = EXTENSIONS.setdefault(record, {})

    def write(value: Any) -> Any:
        items = sorted(value.extensions.items())
        return write_own(value) | {key: _converters(added[key].hint)[0](it) for key, it in items}

    def read(plain: Any) -> Any:
        value = read_own(plain)
        for key in added.keys() & plain.keys():
            value.extensions[key] = _converters(added[key].hint)[1](plain[key])
        return value

    return write, read


def _plain_type(hint: Any) -> type | None:
    """The type of a value that needs no call to read it, which most fields have."""
    return next((kind for kind in _PLAIN if hint in (kind, kind | None)), None)
