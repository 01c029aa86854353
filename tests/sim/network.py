"""A network that loses, delays, reorders and doubles messages, and can be cut in one direction."""

import math
from dataclasses import dataclass

from nodeagent.ledger.messages import Append, InstallSnapshot, SnapshotPiece
from nodeagent.net.connection import MAX_FRAME
from tests.sim.timeline import Violation


@dataclass(frozen=True)
class Weather:
    loss: float = 0.0
    doubling: float = 0.0
    latency: float = 0.002
    straggling: float = 0.0
    """The share of messages that come seconds late."""
    in_order: bool = False


MAX_MESSAGE_BYTES = MAX_FRAME
"""No link carries a larger one. Some scenarios shrink it, with what is sized to fit it."""
LONGEST_DELAY = 8.0
LATE_COPIES = 0.7


class Network:
    def __init__(self, timeline, rng):
        self._timeline, self._rng = timeline, rng
        self.weather = Weather()
        self._cuts = []
        self._blocked = set()
        self._disturbed_at = {}

    def cut(self, pairs):
        """Blocks each (sender, receiver) until the same list is given to `mend`."""
        self._cuts.append(pairs)
        self._blocked.update(pairs)

    def mend(self, pairs):
        self.disturb(*(host for pair in pairs for host in pair))
        self._cuts = [cut for cut in self._cuts if cut is not pairs]
        self._blocked = {pair for cut in self._cuts for pair in cut}

    @property
    def is_cut(self):
        return bool(self._blocked)

    def calm(self):
        self.disturb(*(host for pair in self._blocked for host in pair))
        self.weather, self._cuts, self._blocked = Weather(), [], set()

    def disturb(self, *hosts):
        """Notes that something kept these hosts' kernels from answering until now."""
        self._disturbed_at |= dict.fromkeys(hosts, self._timeline.now)

    def was_disturbed(self, host, since):
        at_present = not host.powered or any(host in pair for pair in self._blocked)
        return at_present or self._disturbed_at.get(host, -math.inf) >= since

    def connect(self, caller, callee):
        """Whether the callee's kernel answers. An agent that listens there sees who has called."""
        if not callee.powered or {(caller, callee), (callee, caller)} & self._blocked:
            return False
        if self._rng.random() < self.weather.loss:
            self.disturb(caller, callee)
            return False
        if callee.agent is not None:
            callee.agent.run(callee.agent.called_from, caller)
        return True

    def carry(self, sender, receiver, deliver, *arguments):
        weather, random = self.weather, self._rng.random
        if (sender, receiver) in self._blocked or random() < weather.loss:
            return
        for copy in range(1 + (random() < weather.doubling)):
            delay = weather.latency * (0.6 if weather.in_order else 0.1 + random())
            if random() < (LATE_COPIES if copy else weather.straggling):
                delay += LONGEST_DELAY * random() ** 2
            self._timeline.after(delay, deliver, *arguments)


def check_size(message):
    """Only the ledger's bytes are counted, since nothing else grows with the queue."""
    if type(message) is Append:
        size = sum(len(entry.command) for entry in message.entries)
    elif type(message) is InstallSnapshot:
        size = len(message.snapshot.state)
    else:
        size = len(message.data) if type(message) is SnapshotPiece else 0
    if size > MAX_MESSAGE_BYTES:
        raise Violation(
            "message size", f"no link carries a {type(message).__name__} of {size} bytes"
        )


def both_ways(side, other_side):
    return [pair for a in side for b in other_side for pair in ((a, b), (b, a))]
