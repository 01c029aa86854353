"""What the ledger knows of results that must leave a host before it is switched off."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Unmoved:
    """A node that may hold results or logs."""

    keeps_disk: bool
    mark: int
    """Changes with each task that it is given, so that an earlier look counts for nothing."""


@dataclass(frozen=True, slots=True)
class ResultMoves:
    unmoved: dict[str, Unmoved] = field(default_factory=dict)
    """By node id, since a name passes to the next machine. One that has gone stays here."""
    custodians: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """By name: the hosts to which any of a host's results may have been moved."""
    marks: int = 0

    def custodians_of(self, host: str) -> tuple[str, ...]:
        return self.custodians.get(host, ())

    def covers(self, node: str, host: str) -> bool:
        """Whether what was written there may have been moved, or may yet be."""
        return node in self.unmoved or host in self.custodians


def lost_with(host: str | None) -> str:
    return f"lost with {host}'s disk, when that machine went away"
