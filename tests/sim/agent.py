"""One agent process: the production Node and Membership, driven as the real agent drives them."""

import math
import random
from dataclasses import replace

from nodeagent.cluster.messages import ENVELOPE
from nodeagent.cluster.node import Node, NodeEnvironment
from nodeagent.cluster.reachability import PROBE_EVERY
from nodeagent.cluster.recovery import lacks_result, may_come_later
from nodeagent.exec.reconciler import Reconciler
from nodeagent.gossip.members import Member
from nodeagent.gossip.membership import Changed, Membership
from nodeagent.gossip.messages import MESSAGES, Exchange
from nodeagent.ledger.messages import Appended, Heartbeat, HeartbeatReply, Vote
from tests.sim.network import check_size
from tests.sim.timeline import Violation

PART_WITHIN = 3.0
JOIN_AGAIN_AFTER = 1.0
MAX_WAKINGS_AT_ONE_INSTANT = 500


class Alarm:
    """A timer that rings at the last deadline that it was given, and at no other time."""

    def __init__(self, agent, timeline, ring):
        self._agent, self._timeline, self._ring = agent, timeline, ring
        self._due = self._queued = math.inf
        self._rang_at, self._rings = None, 0

    def set(self, due):
        self._due = due
        if due < self._queued:
            self._queued = due
            self._timeline.at(due, self._agent.run, self._wake, due)

    def _wake(self, queued):
        if queued != self._queued:
            return
        self._queued, now = math.inf, self._timeline.now
        if now < self._due:
            self.set(self._due)
            return
        self._rang_at, self._rings = now, self._rings + 1 if now == self._rang_at else 0
        if self._rings > MAX_WAKINGS_AT_ONE_INSTANT:
            raise Violation("spin", f"a timer of {self._agent.id} rings for ever at one instant")
        self._ring()


class Agent:
    def __init__(self, host, world):
        self.host, self.id, self.alive = host, host.disk.node, True
        self._world, self._timeline, self._rng = world, world.timeline, world.rng
        self._clock, self._encoded = host.clock, world.scenario.encoded
        self._backlog, self._recalling, self._probing = None, False, False
        self._writing = self._when_parted = self._frozen_at = None
        own_rng, now = random.Random(world.rng.getrandbits(64)), host.clock.now()
        self.node = Node(
            host.facts(),
            host.disk.load(),
            Reconciler(*host.executor.recover()),
            host.executor.lease_file,
            NodeEnvironment(own_rng, host.clock.wall, self._is_port_free),
            now,
        )
        me = Member(self.id, host.name, host.address)
        self.membership = Membership(me, list(host.disk.peers.values()), own_rng, now)
        self._step_alarm = Alarm(self, self._timeline, self._step)
        self._gossip_alarm = Alarm(self, self._timeline, self._advance_gossip)

    def _is_port_free(self, port):
        return self._world.reservations.watching or self._rng.random() < 0.9

    def start(self):
        self.describe()
        self._step()
        self._advance_gossip()
        self._join()

    # The process.

    def run(self, action, *arguments):
        """Runs it now, later if the process is frozen, and never if it is dead."""
        if self._backlog is not None:
            self._backlog.append((action, arguments))
        elif self.alive:
            action(*arguments)

    def later(self, delay, action, *arguments):
        self._timeline.after(delay, self.run, action, *arguments)

    def post(self, event, *arguments):
        """Hands the node an event, and steps it now or after some more have come."""
        self.run(self._handle, event, arguments)

    def _handle(self, event, arguments):
        event(*arguments)
        if self._rng.random() < self._world.scenario.batching:
            self._step_alarm.set(self._timeline.now + 0.001 * self._rng.random())
        else:
            self._step()

    @property
    def frozen(self):
        return self._backlog is not None

    def freeze(self):
        if self.alive and not self.frozen:
            self._backlog, self._frozen_at = [], self._timeline.now

    def thaw(self):
        if not self.frozen:
            return
        backlog, self._backlog = self._backlog, None
        self._timeline.note(self.id, "thaws")
        self._world.silences.thawed(self, self._timeline.now - self._frozen_at)
        for action, arguments in backlog:
            self.run(action, *arguments)

    def die(self):
        self.alive, self._backlog = False, None
        if self._writing is not None and self._rng.random() < 0.3:
            self.host.disk.write(self._writing)

    @property
    def stopping(self):
        return self._when_parted is not None

    def terminate(self, mode, then):
        if not self.stopping:
            self._when_parted = then
            self.post(lambda: self.node.follower.part(mode, self._clock.now()))
            self.later(PART_WITHIN, then)

    # Events.

    def describe(self):
        self.post(self._describe)

    def _describe(self):
        follower = self.node.follower
        condition = replace(follower.condition, surveyed=self.host.executor.surveyed)
        follower.describe(self.host.facts(), condition)

    def observe(self, report):
        self.node.follower.observe(report)

    def request(self, request_id, command):
        self.node.requests.add(request_id, command, self._clock.now())

    def receive(self, sender, envelope):
        message = envelope.message
        if self._timeline.trace and not isinstance(message, Heartbeat | HeartbeatReply):
            self._timeline.note(self.id, "<-", sender, repr(message)[:600])
        self._world.silences.delivered(self, sender, message)
        self.node.receive(sender, envelope, self._clock.now())

    def link_closed(self, peer):
        self.node.link_closed(peer, self._clock.now())

    def called_from(self, host):
        self.node.follower.probes.heard_from(host.address.host, self._clock.now())

    def _probe(self):
        probes = self.node.follower.probes
        self._probing = bool(probes.suspects)
        for suspect in probes.suspects:
            answered = self._world.network.connect(self.host, self._world.host_of[suspect.node])
            self.later(0.01 if answered else PROBE_EVERY, self._probed, suspect, answered)
        if self._probing:
            self.later(PROBE_EVERY, self._probe)

    def _probed(self, suspect, answered):
        self.node.follower.probes.probed(suspect, answered, self._clock.now())

    # Steps.

    def _step(self):
        world, host, node = self._world, self.host, self.node
        step = node.step(self._clock.now())
        world.history.stepped(self)
        world.silences.stepped(self)
        world.reservations.stepped(self)
        if step.write is not None:
            self._writing = step.write
            self._timeline.after(host.disk_delay(), self._written, step.write)
        if step.lease is not None:
            host.executor.set_lease(*step.lease)
        host.executor.permit_file = (node.follower.confirmed_at, node.follower.doubtful)
        if not self._probing:
            self._probe()
        for receiver, envelope in step.messages:
            self._send(receiver, envelope)
        for action in step.actions:
            self._timeline.note(self.id, "does", action)
            host.executor.act(action)
        for answer in step.answers:
            world.users.answered(answer)
        if step.compaction is not None:
            delay = self._rng.choice((0.01, 1.0)) * self._rng.random()
            self.later(delay, self.post, node.compacted, step.compaction.encode())
        if step.restoration is not None:
            self.later(self._rng.random(), self.post, node.restored, step.restoration.decode())
        if node.follower.summary.recovering and not (node.follower.recalled or self._recalling):
            self._recalling = True
            self.later(self._rng.random(), self.post, self._recall)
        self._step_alarm.set(self._clock.when(node.next_deadline(self._clock.now())))
        if self._when_parted is not None and node.may_stop:
            self.later(0, self._when_parted)

    def _written(self, write):
        if self.alive:
            self.host.disk.write(write)
            self._writing = None
            self.post(self.node.write_done)

    def _recall(self):
        history, follower = self._world.history, self.node.follower
        self._recalling = False
        if follower.summary.recovering:
            results = self.host.executor.settled.values()
            state = history.replica.state
            lacking = [each for each in results if lacks_result(state, each.key)]
            later = {each.key: each for each in lacking if may_come_later(state, each.key)}
            follower.recall([each for each in lacking if each.key not in later], later.values())

    def _send(self, receiver, envelope):
        world, message = self._world, envelope.message
        if type(message) is Vote and message.granted and not message.pre:
            world.history.vote_sent(self, receiver, message)
            world.faults.notice("voted", self.host)
        elif type(message) is Appended:
            world.faults.notice("acknowledged", self.host)
        check_size(message)
        if self._encoded:
            envelope, original = ENVELOPE.decode(ENVELOPE.encode(envelope)), envelope
            if envelope != original:
                raise Violation("codec", f"{original} arrived as {envelope}")
        other = world.host_of[receiver]
        world.network.carry(self.host, other, other.deliver, receiver, self.id, envelope)

    # Gossip.

    def join_again(self):
        self.host.disk.joined = False
        self._join()

    def _join(self):
        if not self.host.disk.joined:
            through = self._rng.choice(self._world.hosts)
            if through is not self.host and through.disk.joined:
                self._send_gossip(through, self.membership.exchange())
            self.later(JOIN_AGAIN_AFTER * self._rng.random(), self._join)

    def hear_gossip(self, message):
        if isinstance(message, Exchange) and message.is_answer:
            # A wiped host that calls its former self gets its own answer.
            self.host.disk.joined |= message.introduction.id != self.id
        self._perform(self.membership.receive(message, self._clock.now()))

    def _advance_gossip(self):
        self._perform(self.membership.advance(self._clock.now()))

    def _perform(self, effects):
        for effect in effects:
            if not isinstance(effect, Changed):
                self._send_gossip(self._world.host_at[effect.address], effect.message)
            elif (member := effect.member).id != self.id:
                self.host.disk.peers[member.id] = member
                self.post(self.node.see_peer, member.id, member.is_live, self._clock.now())
        self._gossip_alarm.set(self._clock.when(self.membership.next_deadline()))

    def _send_gossip(self, other, message):
        if self._encoded:
            message = MESSAGES.decode(MESSAGES.encode(message))
        self._world.network.carry(self.host, other, other.deliver_gossip, message)
