"""What goes wrong, where and when.

Faults come at random times, half of them aimed at the leader or the head. Others strike a host in
the instant after it has done something that it must not forget, such as voting.
"""

from nodeagent.election.lease import Mode
from nodeagent.ledger.raft import Role
from nodeagent.state.host_commands import Forget, Leave
from tests.sim.host import QUICK_DISK
from tests.sim.network import Weather, both_ways

KINDS = (
    "kill", "reboot", "restart", "shut_down", "freeze", "isolate", "split", "one_way",
    "cut_one_link", "storm", "slow_disk", "step_wall_clock", "drop_link", "wipe", "retire",
    "blackout", "reconfigure", "leave",
)  # fmt: skip
LONG_KINDS = ("kill", "freeze", "reboot", "isolate", "isolate", "split", "one_way", "cut_one_link")
"""Those that decide whether a task is left alone, paused or replaced."""
MOMENTS = {
    "voted": 0.3,
    "elected": 0.3,
    "acknowledged": 0.01,
    "installed": 0.3,
    "changed the roster": 0.2,
    "became head": 0.3,
    "started a task": 0.05,
    "settled": 0.05,
}
"""How likely each is to draw a fault, in the scenarios that aim at it."""
_SUDDEN = ("kill", "reboot", "freeze", "isolate", "one_way")


class Faults:
    def __init__(self, world):
        self._world, self._timeline, self._rng = world, world.timeline, world.rng
        self._network, self._hosts = world.network, world.hosts
        self.active = False

    def begin(self):
        self.active = True
        self._network.weather = self._world.scenario.weather
        first = self._rng.uniform(0, 3) + 6 * self._world.scenario.long_faults
        self._timeline.after(first, self._strike_now_and_then)

    def end(self):
        self.active = False
        self._network.calm()
        for host in self._hosts:
            host.disk_latency = QUICK_DISK
            if host.agent is not None:
                host.agent.thaw()
            host.start_agent()

    def notice(self, moment, host):
        aimed = self.active and moment in self._world.scenario.moments
        if aimed and self._rng.random() < MOMENTS[moment]:
            delay = self._rng.choice((0.0, 0.003, 0.02)) * self._rng.random()
            self._timeline.after(delay, self._strike, self._rng.choice(_SUDDEN), host, True)

    def _strike_now_and_then(self):
        if self.active:
            scenario = self._world.scenario
            self._strike(self._rng.choice(scenario.faults), self._victim(), False)
            pause = self._rng.expovariate(scenario.faults_per_second)
            self._timeline.after(pause, self._strike_now_and_then)

    def _victim(self):
        hosts = self._hosts
        pausing = [run.host for run in self._world.promises.running if run.assignment.pause]
        if self._world.scenario.long_faults and pausing and self._rng.random() < 0.7:
            return self._rng.choice(pausing)
        leaders = [h for h in hosts if h.agent and h.agent.node.raft.role is Role.LEADER]
        heads = [host for host in hosts if host.executor.head_epoch is not None]
        return self._rng.choice(self._rng.choice((hosts, hosts, leaders, heads)) or hosts)

    def _strike(self, kind, host, brief):
        if self.active and not host.retired:
            longest = self._rng.choice((0.02, 0.02, 1.0, 5.0) if brief else (0.1, 1, 4, 7, 12))
            if self._world.scenario.long_faults and not brief:
                longest = self._world.scenario.longest_fault
            seconds = longest * self._rng.uniform(0.3, 1)
            self._timeline.note("FAULT", kind, host, f"for {seconds:.3f} s")
            self._world.tally["faults"] += 1
            getattr(self, kind)(host, seconds)

    # Agents and hosts.

    def kill(self, host, seconds):
        host.kill_agent()
        self._timeline.after(seconds, host.start_agent)

    def reboot(self, host, seconds):
        host.cut_power()
        self._timeline.after(seconds, host.start_agent)

    def blackout(self, _, seconds):
        fault = self._rng.choice((self.kill, self.reboot))
        for host in self._hosts:
            if host.agent is not None:
                fault(host, min(seconds, 3) * self._rng.random())

    def restart(self, host, seconds):
        if host.agent is not None:
            host.agent.terminate(Mode.EXTENDED, lambda: self.kill(host, seconds))

    def shut_down(self, host, seconds):
        def switch_off():
            host.kill_agent()
            self.reboot(host, seconds)

        if host.agent is not None:
            host.agent.terminate(Mode.RESIGNED, switch_off)

    def freeze(self, host, seconds):
        if host.agent is not None:
            host.agent.freeze()
            self._timeline.after(seconds, host.agent.thaw)

    def slow_disk(self, host, seconds):
        host.disk_latency = self._rng.choice((0.05, 0.5, 4.0))
        self._timeline.after(seconds, setattr, host, "disk_latency", QUICK_DISK)

    def step_wall_clock(self, host, _):
        host.clock.wall_error += self._rng.choice((-1, 1)) * self._rng.choice((5, 3600, 1e8))

    def wipe(self, host, seconds):
        if self._may_lose_disk(host):
            self._world.tally["wipes"] += 1
            if self._rng.random() < 0.3:
                host.cut_power()
            host.wipe()
            self._timeline.after(min(seconds, 3), host.start_agent)

    def retire(self, host, seconds):
        if self._has_heir(host) and self._may_lose_disk(host):
            self._world.tally["hosts lost for good"] += 1
            host.cut_power()
            host.retired = True
            self._timeline.after(seconds, self._world.users.ask, Forget(host.disk.node))

    def leave(self, host, seconds):
        if self._has_heir(host) and self._rosters_are_whole():
            self._world.tally["hosts that left"] += 1
            host.leaving = True
            self._world.users.drain(host, evict=True)
            self._timeline.after(seconds, self._world.users.ask, Leave(host.disk.node))

    def reconfigure(self, host, _):
        if host.agent is not None and self._has_heir(host):
            host.head_priority = self._rng.choice((0, 1, 2))
            self._world.users.head_moves += not host.head_priority
            host.agent.describe()

    def _has_heir(self, host):
        return any(h.head_priority and not (h.retired or h.leaving) for h in self._others(host))

    def _rosters(self):
        """Every roster that is in force somewhere, or would be after a crash."""
        hosts = [host for host in self._hosts if not host.retired]
        on_disk = [host.disk.roster for host in hosts]
        in_memory = [host.agent.node.raft.log.roster for host in hosts if host.agent]
        return [self._world.history.roster, *on_disk, *in_memory]

    def _rosters_are_whole(self):
        kept = {host.disk.node for host in self._hosts if not (host.retired or host.leaving)}
        return not any(host.leaving for host in self._hosts) and all(
            kept.issuperset(roster.members) for roster in self._rosters()
        )

    def _may_lose_disk(self, host):
        """Promise 2's limit: whichever roster comes into force, a majority keep their disks."""
        victim, others = host.disk.node, [h for h in self._others(host) if not h.retired]
        if not (self._rosters_are_whole() and any(other.disk.joined for other in others)):
            return False
        # A learner may be made one of two voters at any moment, and three may shrink to two.
        return not any(
            victim in roster.members and (len(roster.voters) < 3 or len(others) < 2)
            for roster in self._rosters()
        )

    # The network.

    def _cut(self, pairs, seconds):
        self._network.cut(pairs)
        # A firewall may reset the links that it cuts, which starts an election at once.
        for sender, receiver in pairs if self._rng.random() < 0.5 else ():
            if sender is not receiver:
                receiver.see_link_close(sender.disk.node)
        self._timeline.after(seconds, self._network.mend, pairs)

    def _others(self, *side):
        return [host for host in self._hosts if host not in side]

    def isolate(self, host, seconds):
        self._cut(both_ways([host], self._others(host)), seconds)

    def split(self, host, seconds):
        side = [host, *self._rng.sample(self._others(host), (len(self._hosts) - 1) // 3)]
        self._cut(both_ways(side, self._others(*side)), seconds)

    def one_way(self, host, seconds):
        deaf = self._rng.random() < 0.5
        self._cut([(o, host) if deaf else (host, o) for o in self._others(host)], seconds)

    def cut_one_link(self, host, seconds):
        self._cut(both_ways([host], [self._rng.choice(self._hosts)]), seconds)

    def depose(self, *_):
        """Cuts the head off for about as long as its lease, where fencing is tightest."""
        for head in self._hosts:
            if head.executor.head_epoch is not None and not self._network.is_cut:
                fault = self._rng.choice((self.isolate, self.isolate, self.split, self.one_way))
                fault(head, self._world.scenario.lease_seconds * self._rng.uniform(0.9, 1.8))

    def drop_link(self, host, _):
        other = self._rng.choice(self._hosts)
        if other is not host:
            host.see_link_close(other.disk.node)
            other.see_link_close(host.disk.node)

    def storm(self, _, seconds):
        choice = self._rng.choice
        self._network.weather = Weather(
            loss=choice((0, 0.1, 0.4)),
            doubling=choice((0, 0.3)),
            latency=choice((0.002, 0.05, 0.25)),
            straggling=choice((0, 0.3)),
        )
        self._timeline.after(seconds, self._end_storm)

    def _end_storm(self):
        if self.active:
            self._network.weather = self._world.scenario.weather
