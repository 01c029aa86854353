"""The changes that the ledger applies to pools."""

from dataclasses import dataclass

from nodeagent.pools.records import Fault, PoolSpec, Power, RayOffer, RayTerms, Run


@dataclass(frozen=True, slots=True)
class SetPool:
    spec: PoolSpec


@dataclass(frozen=True, slots=True)
class DropPool:
    name: str


@dataclass(frozen=True, slots=True)
class SetRayTerms:
    terms: RayTerms


@dataclass(frozen=True, slots=True)
class Switch:
    """Begins a machine's next turn. Its command runs only once this is committed."""

    host: str
    turn: int
    to: Power
    why: str
    fault: Fault | None = None
    ray: RayOffer | None = None


@dataclass(frozen=True, slots=True)
class Ran:
    host: str
    turn: int
    run: Run


PoolCommand = SetPool | DropPool | SetRayTerms | Switch | Ran
