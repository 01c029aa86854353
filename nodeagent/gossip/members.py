"""What is said about a node, and which of two statements is the later."""

import enum
from dataclasses import dataclass

from nodeagent.net.address import Address

MAX_ID_BYTES = 64
MAX_NAME_BYTES = 253
MAX_HOST_BYTES = 45
MAX_INCARNATION = 2**62


class MemberState(enum.StrEnum):
    ALIVE = "alive"
    SUSPECT = "suspect"
    FAILED = "failed"
    LEFT = "left"


_RANK = {state: rank for rank, state in enumerate(MemberState)}


@dataclass(frozen=True, slots=True)
class Member:
    id: str
    name: str
    address: Address
    incarnation: int = 0
    """Raised only by the node itself, to overrule what has been said about it."""
    state: MemberState = MemberState.ALIVE

    @property
    def is_live(self) -> bool:
        return self.state is MemberState.ALIVE or self.state is MemberState.SUSPECT

    @property
    def is_within_bounds(self) -> bool:
        """Whether two such records fit in a datagram, and the incarnation can be raised."""
        return (
            0 < len(self.id.encode()) <= MAX_ID_BYTES
            and len(self.name.encode()) <= MAX_NAME_BYTES
            and len(self.address.host.encode()) <= MAX_HOST_BYTES
            and 0 <= self.incarnation <= MAX_INCARNATION
        )

    def supersedes(self, other: "Member") -> bool:
        return (self.incarnation, _RANK[self.state]) > (other.incarnation, _RANK[other.state])
