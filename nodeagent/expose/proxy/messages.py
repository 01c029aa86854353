"""What an agent and its host's proxy tell each other: a line of JSON for each change.

A proxy may be many releases older than the agent, so a released key keeps its meaning, and a key
that is not known is ignored.
"""

import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypeVar

T = TypeVar("T")

LOCK, CONTROL, ORDERS = "lock", "control", "orders"
"""The files of `proxy/` in the state folder. The proxy ends when its lock is deleted."""
MAX_LINE_BYTES = 64 * 2**20


@dataclass(frozen=True, slots=True)
class ProxyAddress:
    ip: str
    port: int


@dataclass(frozen=True, slots=True)
class PortRoute:
    port: int
    job: str
    version: int
    hosts: tuple[ProxyAddress, ...] = ()
    """One for each ready copy."""


@dataclass(frozen=True, slots=True)
class RouteTable:
    """The leader's word, as this host last heard it."""

    routes: tuple[PortRoute, ...] = ()
    proxies: tuple[ProxyAddress, ...] = ()
    """Of every host."""


@dataclass(frozen=True, slots=True)
class LocalCopy:
    attempt: str
    job: str
    port: int
    ip: str
    task_port: int
    uid: int | None
    """Whose the listening socket must be. None in a container with a network of its own."""
    pid: int | None
    """The address is the copy's only while this process lives."""


@dataclass(frozen=True, slots=True)
class ProxyOrders:
    table: RouteTable = RouteTable()
    copies: tuple[LocalCopy, ...] = ()
    """Those that are ready here, and are not being stopped."""
    own: ProxyAddress = ProxyAddress("", 0)
    caller_ips: tuple[str, ...] = ()
    link_ips: tuple[str, ...] = ()
    """Where to listen for callers, and for other proxies."""
    keys: tuple[str, ...] = field(default=(), repr=False)
    serial: int = field(default=0, compare=False)

    @property
    def need_a_proxy(self) -> bool:
        return bool(self.table.routes or self.copies)


@dataclass(frozen=True, slots=True)
class ClosedPort:
    port: int
    errno: int


@dataclass(frozen=True, slots=True)
class ProxyStatus:
    serial: int = 0
    """Of the orders that are in force."""
    draining: tuple[str, ...] = ()
    """Attempts that are no longer in the orders, and still have requests under way."""
    closed: tuple[ClosedPort, ...] = ()
    error: str = ""
    """The last that nothing handled, for the agent's log."""


def line_of(message: ProxyOrders | ProxyStatus) -> bytes:
    return json.dumps(asdict(message)).encode() + b"\n"


def orders_in(line: bytes) -> ProxyOrders:
    """Raises ValueError."""
    try:
        raw = json.loads(line)
        routes = (
            _record(PortRoute, it, hosts=_each(ProxyAddress, it["hosts"]))
            for it in raw["table"]["routes"]
        )
        table = RouteTable(tuple(routes), _each(ProxyAddress, raw["table"]["proxies"]))
        own, copies = _record(ProxyAddress, raw["own"]), _each(LocalCopy, raw["copies"])
        return _record(ProxyOrders, raw, table=table, own=own, copies=copies)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"these are not a proxy's orders: {error!r}") from None


def status_in(line: bytes) -> ProxyStatus:
    """Raises ValueError."""
    raw = json.loads(line)
    return _record(ProxyStatus, raw, closed=_each(ClosedPort, raw["closed"]))


def _each(kind: type[T], raws: list[dict[str, Any]]) -> tuple[T, ...]:
    return tuple(_record(kind, raw) for raw in raws)


def _record(kind: type[T], raw: dict[str, Any], **nested: object) -> T:
    names = {each.name for each in fields(kind)}  # type: ignore[arg-type]
    known = {k: tuple(v) if isinstance(v, list) else v for k, v in raw.items() if k in names}
    return kind(**known | nested)
