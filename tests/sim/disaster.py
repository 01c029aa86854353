"""The end of a run with `--recover`: a majority of the voters lose power, and an operator recovers.

The new ledger comes from the freshest survivor, or from a backup made at some time during the run.
The missing hosts then come back, or are forgotten first, or are gone for good.
"""

from nodeagent.cluster.recovery import copy_of, next_generation, rebuild
from nodeagent.cluster.requests import GIVE_UP_AFTER
from nodeagent.election.lease import EXTENSION
from nodeagent.state.host_commands import Forget


class Disaster:
    def __init__(self, world):
        self._world, self._timeline, self._rng = world, world.timeline, world.rng
        self._backup = None
        self._timeline.after(self._rng.uniform(0, world.scenario.seconds), self._back_up)

    def _back_up(self):
        for host in self._world.hosts:
            if host.agent is not None and host.agent.node.leader is not None:
                self._backup = copy_of(host.agent.node.stored(committed_only=True))

    def strike(self):
        world, rng = self._world, self._rng
        roster = world.history.roster
        voters = rng.sample(roster.voters, rng.randint(roster.majority, len(roster.voters)))
        up = [host for host in world.hosts if not host.retired]
        lost = [host for host in up if host.disk.node in voters or rng.random() < 0.1]
        left = [host for host in up if host not in lost]
        if not any(host.head_priority and not host.leaving for host in left):
            return
        self._timeline.note("DISASTER", lost)
        for host in lost:
            host.cut_power()
            host.retired = True
        self._timeline.run(rng.uniform(0, 4))
        for host in left:
            host.start_agent()
        if any(host.executor.head_epoch for host in left):
            self._timeline.run(world.scenario.lease_seconds + EXTENSION)
        recovered = self._recover(left)
        world.users.keep_busy(until=self._timeline.now + 4)
        for host in lost:
            fate = rng.choice(("returns", "returns", "forgotten", "gone")) if recovered else ""
            if fate in ("forgotten", "gone"):
                world.promises.unheard.add(host)
                self._timeline.after(rng.uniform(0, 3), world.users.ask, Forget(host.disk.node))
            if fate != "gone":
                pause = 3 + GIVE_UP_AFTER if fate == "forgotten" else rng.choice((0.0, 1.0, 3.5))
                self._timeline.after(pause, self._revive, host)
        self._timeline.run(4 + GIVE_UP_AFTER)

    def _revive(self, host):
        host.retired = False
        host.start_agent()

    def _recover(self, left):
        world = self._world
        nodes = [host.agent.node for host in left if host.agent is not None]
        best = max(nodes, key=lambda n: (n.raft.log.last_term, n.raft.log.last_index), default=None)
        hosts = [h for h in left if h.agent and h.disk.joined and not (h.leaving or h.agent.frozen)]
        copies = [self._backup, best and best.raft.log.last_index and copy_of(best.stored())]
        if not (hosts and any(copies)) or any(node.leader for node in nodes):
            return False
        host, copy = self._rng.choice(hosts), self._rng.choice(list(filter(None, copies)))
        stored = rebuild(
            copy,
            "a copy",
            host.disk.node,
            generation=next_generation(copy.generation, host.clock.wall(), self._rng),
            hosts=[each.facts() for each in world.hosts if each in left or each.disk.joined],
            present={node.id for node in nodes},
            epoch=max(node.holder.epoch for node in nodes),
            at=host.clock.wall(),
        )
        self._timeline.note("RECOVER on", host, "from index", copy.index)
        world.tally["recoveries"] += 1
        world.history.begin_generation(stored)
        world.promises.recovered()
        host.agent.post(host.agent.node.begin_generation, stored, host.clock.now())
        return True
