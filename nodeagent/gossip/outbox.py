"""Composing messages: what each must carry, and then as much news as fits in a datagram."""

import random
from dataclasses import replace
from typing import TypeVar

from nodeagent.gossip.member_list import MemberList
from nodeagent.gossip.members import Member, MemberState
from nodeagent.gossip.messages import (
    MESSAGES,
    Ack,
    Effect,
    Exchange,
    GossipMessage,
    News,
    Ping,
    Rumours,
    Send,
    tag,
)
from nodeagent.net.address import Address
from nodeagent.net.datagrams import MAX_PAYLOAD

# The field's name and the list's header, which a message without news leaves out.
_NEWS_FIELD_BYTES = 8

Carrier = TypeVar("Carrier", Ping, Ack, Rumours)


class GossipOutbox:
    def __init__(self, member_list: MemberList, effects: list[Effect], rng: random.Random) -> None:
        self._member_list = member_list
        self._effects = effects
        # Random, so that a late answer to an earlier run is not taken for one to this run.
        self._sequence = rng.getrandbits(32)

    def next_sequence(self) -> int:
        self._sequence = (self._sequence + 1) % 2**32
        return self._sequence

    def send(self, address: Address, message: GossipMessage, reliable: bool = False) -> None:
        self._effects.append(Send(address, message, reliable))

    def ping(self, target: Member, reliable: bool = False, introduce: bool = True) -> int:
        """Returns the sequence number that its answer will carry."""
        me = self._member_list.me
        ping = Ping(
            self.next_sequence(),
            me.id,
            tag(target.id),
            reliable,
            me if introduce else None,
            self._notice(target.id),
        )
        # News has few transmissions, and none are spent on a member that is thought dead.
        if target.state is MemberState.ALIVE:
            ping = self._with_news(ping)
        self.send(target.address, ping, reliable)
        return ping.sequence

    def acknowledge(self, ping: Ping) -> None:
        member_list = self._member_list
        sender = ping.introduction or member_list.members.get(ping.sender)
        if sender is None:
            return  # Its fallback probe will introduce it.
        notice = self._notice(sender.id, ping.introduction)
        introduction = member_list.me if ping.introduction or ping.news else None
        ack = Ack(ping.sequence, member_list.digest, introduction, notice)
        self.send(sender.address, self._with_news(ack), ping.reliable)

    def spread(self, target: Member) -> None:
        if (rumours := self._with_news(Rumours())).news:
            self.send(target.address, rumours)

    def exchange(self, is_answer: bool = False) -> Exchange:
        return Exchange(self._member_list.me, self._member_list.shareable(), is_answer)

    def _notice(self, node_id: str, claimed: Member | None = None) -> tuple[News, ...]:
        """What a node must be told about itself, so that it can refute it at once."""
        known = self._member_list.members.get(node_id)
        if known is None or node_id in self._member_list.unheard:
            return ()
        if known.state is MemberState.ALIVE and claimed in (None, known):
            return ()
        return (News(known),)

    def _with_news(self, message: Carrier) -> Carrier:
        if not self._member_list.broadcasts:
            return message
        room = MAX_PAYLOAD - len(MESSAGES.encode(message)) - _NEWS_FIELD_BYTES
        news = self._member_list.broadcasts.take(room, self._member_list.size)
        return replace(message, news=message.news + news)
