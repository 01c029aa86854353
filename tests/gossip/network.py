"""The membership rules of many nodes on a virtual clock and network, replayed from a seed."""

import heapq
import itertools
import math
import random

from nodeagent.gossip.members import Member, MemberState
from nodeagent.gossip.membership import Changed, Membership
from nodeagent.gossip.messages import MESSAGES
from nodeagent.net.address import Address
from nodeagent.net.datagrams import MAX_PAYLOAD


class Network:
    def __init__(self, seed=0):
        self.rng = random.Random(seed)
        self.now = 0.0
        self.nodes = {}
        self.changes = []
        """(observer's id, member) for every change."""
        self.drops = lambda sender, receiver, reliable: False
        self.on_send = lambda sender, send: None
        self.wake_ups = 0
        self._at = {}
        self._paused_until = {}
        self._armed = {}
        self._events = []
        self._order = itertools.count()

    @classmethod
    def settled(cls, size, seed=0):
        network = cls(seed)
        first = network.start("n0")
        for number in range(1, size):
            network.join(network.start(f"n{number}"), first)
        network.run_until(network.all_see_all, 25)
        network.run_until(
            lambda: not any(node._probes.health_score for node in network.nodes.values()), 10
        )
        network.run(2)
        network.changes.clear()
        return network

    def start(self, node_id, address=None, remembered=()):
        address = address or Address(f"10.0.0.{len(self._at) + 1}", 7846)
        rng = random.Random(self.rng.random())
        node = Membership(Member(node_id, node_id, address), remembered, rng, self.now)
        self.nodes[node_id] = self._at[address] = node
        self.perform(node, [])
        return node

    def join(self, node, through):
        self._schedule(self.rng.uniform(0, 0.4), self._deliver, through, node.exchange())

    def kill(self, node_id):
        return self.nodes.pop(node_id)

    def pause(self, node_id, seconds):
        self._paused_until[node_id] = self.now + seconds

    def move(self, node, address):
        self._at[node.me.address], self._at[address] = None, node
        self.perform(node, node.move(address, self.now))

    def perform(self, node, effects):
        for effect in effects:
            if isinstance(effect, Changed):
                self.changes.append((node.me.id, effect.member))
                continue
            self.on_send(node.me.id, effect)
            if not effect.reliable and len(getattr(effect.message, "news", ())) > 1:
                assert len(MESSAGES.encode(effect.message)) <= MAX_PAYLOAD
            receiver = self._at.get(effect.address)
            if receiver and not self.drops(node.me.id, receiver.me.id, effect.reliable):
                delay = self.rng.uniform(0.0005, 0.003) * (5 if effect.reliable else 1)
                self._schedule(delay, self._deliver, receiver, effect.message)
        deadline = node.next_deadline()
        if deadline != self._armed.get(node) and deadline < math.inf:
            self._armed[node] = deadline
            self._push(max(deadline, self.now), self._tick, node, deadline)

    def run(self, seconds):
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.now, _, action, node, argument = heapq.heappop(self._events)
            if self.nodes.get(node.me.id) is not node:
                continue
            if self.now < (resume_at := self._paused_until.get(node.me.id, 0)):
                # On waking, timers run before the sockets are read: the worst order.
                self._push(resume_at + (action == self._deliver) * 0.01, action, node, argument)
            else:
                action(node, argument)
        self.now = end

    def run_until(self, condition, seconds):
        """Returns how long it took."""
        start = self.now
        while not condition():
            assert self.now - start < seconds, f"not reached in {seconds} s"
            self.run(0.1)
        return self.now - start

    def views(self, node_id):
        """The states in which the other running nodes hold that one."""
        others = [node for node in self.nodes.values() if node.me.id != node_id]
        return {getattr(node.members.get(node_id), "state", None) for node in others}

    def all_see_all(self):
        return all(
            node.members.get(other.me.id) == other.me
            for node in self.nodes.values()
            for other in self.nodes.values()
        )

    def ever(self, state=MemberState.FAILED, ignoring=None):
        """The nodes that have been held in that state by anyone but `ignoring`."""
        return {m.id for by, m in self.changes if m.state is state and by != ignoring}

    def _schedule(self, delay, *event):
        self._push(self.now + delay, *event)

    def _push(self, when, *event):
        heapq.heappush(self._events, (when, next(self._order), *event))

    def _deliver(self, node, message):
        self.perform(node, node.receive(message, self.now))

    def _tick(self, node, deadline):
        if self._armed.get(node) == deadline:
            del self._armed[node]
            self.wake_ups += 1
            self.perform(node, node.advance(self.now))
