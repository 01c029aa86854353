"""What members say to each other, and what the rules ask their driver to do.

An `introduction` is the sender's own record. It is left out once the receiver is known to have
it, which keeps an idle probe small.
"""

import zlib
from dataclasses import dataclass

from nodeagent.codec import Codec
from nodeagent.gossip.members import Member
from nodeagent.net.address import Address


@dataclass(frozen=True, slots=True)
class News:
    member: Member
    accuser: str = ""
    """For a suspicion, the node whose own probe failed."""


@dataclass(frozen=True, slots=True)
class Ping:
    sequence: int
    sender: str
    target: int
    """The `tag` of the node that is meant, so that another at its address does not answer."""
    reliable: bool = False
    introduction: Member | None = None
    news: tuple[News, ...] = ()


@dataclass(frozen=True, slots=True)
class Ack:
    sequence: int
    digest: int | None = None
    """A summary of the sender's live members. None in an answer that is relayed."""
    introduction: Member | None = None
    news: tuple[News, ...] = ()


@dataclass(frozen=True, slots=True)
class PingRequest:
    """Asks the receiver to ping `target` and relay the answer to `reply_to`."""

    sequence: int
    reply_to: Address
    target: str
    address: Address


@dataclass(frozen=True, slots=True)
class Nack:
    """The target did not answer the relay either, but the asker's own network works."""

    sequence: int


@dataclass(frozen=True, slots=True)
class Rumours:
    news: tuple[News, ...] = ()


@dataclass(frozen=True, slots=True)
class Exchange:
    """All that the sender knows. It is answered in kind."""

    introduction: Member
    members: tuple[Member, ...]
    is_answer: bool = False


GossipMessage = Ping | Ack | PingRequest | Nack | Rumours | Exchange
MESSAGES: Codec[GossipMessage] = Codec(GossipMessage)


@dataclass(frozen=True, slots=True)
class Send:
    address: Address
    message: GossipMessage
    reliable: bool = False


@dataclass(frozen=True, slots=True)
class Changed:
    member: Member


Effect = Send | Changed


def tag(node_id: str) -> int:
    return zlib.crc32(node_id.encode())


def is_answer(message: GossipMessage) -> bool:
    return isinstance(message, Ack) or (isinstance(message, Exchange) and message.is_answer)
