"""What the cloud lists, checked against the ledger. One audit lives as long as its head does.

- A listing says nothing of a name whose turn or instance has changed since it was asked for, or
  for which a call has been under way meanwhile. So a late one cannot end a fresh launch.
- A cloud may list an instance late, or as it was a while ago. One that has run has ended when
  listings have agreed on that for a few seconds. For any other, that takes much longer.
- A start that no call is seeing to takes the instance with its name. With none, it is made again.
- An instance that serves no name is ended, unless a host of the cluster has its address.
- A recovered ledger may lack launches. What it has not launched itself is left running.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence, Set
from dataclasses import dataclass, field

from nodeagent.cloud.records import Instance, InstanceState
from nodeagent.errors import Reason
from nodeagent.ledger.records import FIRST_GENERATION
from nodeagent.model.hosts import Host
from nodeagent.pools.cloud_commands import EndStray, InstanceEnded, SetInstance
from nodeagent.pools.commands import FLEET, Ran
from nodeagent.pools.hosts import work_on
from nodeagent.pools.records import CALLED_OFF, NOTHING_LAUNCHED, Fault, Machine, Pool, Power
from nodeagent.state.cluster_state import ClusterState

SHOWS_WITHIN = {"aws": 15.0, "azure": 90.0}
"""For a call that got no answer to take effect, and for that to be listed."""
CONFIRMED_AFTER, NEVER_LISTED_AFTER = 3.0, 60.0
END_AGAIN_AFTER = 10.0
OFTEN, SLOWER, SELDOM = 2.0, 15.0, 60.0
SLOWER_AFTER = 120.0


@dataclass(frozen=True, slots=True)
class InstanceEnding:
    instance: Instance
    turn: int | None = None
    """Of the stop that it is for."""
    stray: EndStray | None = None
    terminate: bool = False
    """Whatever the file says, since its disk has nothing."""


@dataclass(slots=True)
class AuditFindings:
    commands: list[SetInstance | InstanceEnded | EndStray | Ran] = field(default_factory=list)
    launch: list[Machine] = field(default_factory=list)
    join: list[tuple[Machine, Instance]] = field(default_factory=list)
    end: list[InstanceEnding] = field(default_factory=list)
    spared: dict[str, str] = field(default_factory=dict)
    """Instances that run for no name and are left alone, each with why."""


class CloudAudit:
    def __init__(self, state: ClusterState, generation: int) -> None:
        self._state = state
        self._mark = "" if generation == FIRST_GENERATION else f"-{generation:x}"
        self._asked_at, self._asked = -math.inf, dict[str, tuple[int, str]]()
        self._since, self._still = dict[Hashable, float](), dict[Hashable, float]()
        self._seen_on: set[str] = set()
        self._ended_at: dict[str, float] = {}
        self._moving: tuple[frozenset[Hashable], float] = (frozenset(), 0.0)
        self._found = AuditFindings()

    def launch_id(self, machine: Machine) -> str:
        return f"{machine.name}-{machine.turn}{self._mark}"

    def is_due(self, now: float) -> bool:
        """Whatever has been in motion for long, as a silent host may be, gets fewer listings."""
        silent = {host.name for host in self._state.members() if host.silent}
        moving = frozenset(
            (machine.name, machine.turn, machine.instance)
            for _, machine in FLEET.of(self._state).cloud_machines()
            if machine.power in (Power.STARTING, Power.STOPPING)
            or (machine.power is not Power.OFF and (machine.name in silent or not machine.instance))
        ).union(self._since)
        if moving != self._moving[0]:
            self._moving = (moving, now)
        pause = OFTEN if now - self._moving[1] < SLOWER_AFTER else SLOWER
        return now - self._asked_at >= (pause if moving else SELDOM)

    def begin(self, busy: Set[str], now: float) -> None:
        """Just before the cloud is asked. `busy` are the names that a call is under way for."""
        machines = (machine for _, machine in FLEET.of(self._state).cloud_machines())
        self._asked = {it.name: (it.turn, it.instance) for it in machines if it.name not in busy}
        self._asked_at = now

    def judge(self, listed: Sequence[Instance], busy: Set[str]) -> AuditFindings:
        fleet, hosts = FLEET.of(self._state), {h.name: h for h in self._state.hosts.values()}
        self._found, self._still = AuditFindings(), {}
        machines = {machine.name: (pool, machine) for pool, machine in fleet.cloud_machines()}
        serving = {machine.instance for _, machine in machines.values()}
        self._seen_on = (self._seen_on | {each.id for each in listed if each.is_on}) & serving
        by_name: defaultdict[str, list[Instance]] = defaultdict(list)
        for instance in sorted(listed, key=lambda each: each.id):
            if instance.state is not InstanceState.STOPPED:
                by_name[instance.host].append(instance)
        may_lose = self._may_lose(listed, serving, hosts)
        for name, (pool, machine) in machines.items():
            if name in busy or self._asked.get(name) != (machine.turn, machine.instance):
                continue
            if machine.power is Power.OFF:
                self._off(pool, machine, by_name[name])
            elif machine.power is Power.STOPPING:
                self._stopping(pool, machine, hosts.get(name), by_name[name])
            elif not self._identify(pool, machine, hosts.get(name), by_name[name]) and may_lose:
                stopped = any(each.host == name for each in listed if each not in by_name[name])
                self._missing(machine, hosts.get(name), stopped)
        for name in by_name.keys() - machines.keys():
            for instance in by_name[name]:
                self._stray(instance, None, f"the cluster has no host named {name}")
        self._since = self._still
        recent = self._asked_at - END_AGAIN_AFTER
        self._ended_at = {each: at for each, at in self._ended_at.items() if at > recent}
        return self._found

    def _has_held(self, fact: Hashable, seconds: float) -> bool:
        """In every listing for that long, this one too."""
        since = self._still[fact] = self._since.get(fact, self._asked_at)
        return self._asked_at - since >= seconds

    def _has_shown(self, fact: Hashable) -> bool:
        cloud = FLEET.of(self._state).cloud
        assert cloud is not None
        return self._has_held(fact, SHOWS_WITHIN[cloud.kind])

    def _may_lose(
        self, listed: Sequence[Instance], serving: set[str], hosts: dict[str, Host]
    ) -> bool:
        """Not by a listing that lacks all the hosts that answer: it is of some other place.

        Nor while a recovery waits, and the work of a host that is gone may have moved to an
        instance that this ledger has never heard of.
        """
        fleet, names = FLEET.of(self._state), {each.host for each in listed}
        up = {m.name for _, m in fleet.cloud_machines() if m.instance and _is_up(hosts.get(m.name))}
        unknown = any(it.is_on and it.id not in serving and self._is_older(it) for it in listed)
        return not (up and up.isdisjoint(names)) and not (self._state.recovery and unknown)

    def _is_older(self, instance: Instance) -> bool:
        """Than the last recovery."""
        return not instance.launch.endswith(self._mark)

    def _identify(
        self, pool: Pool, machine: Machine, host: Host | None, alive: list[Instance]
    ) -> bool:
        """Sees to a name that should have one instance. False if that seems to have ended."""
        own = next((each for each in alive if each.id == machine.instance), None)
        joined = next((each for each in alive if host and each.private_ip == host.facts.ip), None)
        on = [each for each in alive if each.is_on]
        if joined and joined is not own and (_is_up(host) or not machine.instance):
            self._record(machine, joined)
        elif own is not None:
            self._served(machine, own, on)
        elif machine.instance:
            return False
        elif machine.power is Power.STARTING and host is None:
            self._unanswered(pool, machine, on)
        elif len(on) == 1:
            self._record(machine, on[0])
        else:
            return bool(alive)
        return True

    def _record(self, machine: Machine, instance: Instance) -> None:
        command = SetInstance(machine.name, machine.turn, instance.id, machine.instance)
        self._found.commands.append(command)

    def _served(self, machine: Machine, own: Instance, on: list[Instance]) -> None:
        ready = own.state is InstanceState.RUNNING and own.private_ip
        if ready and machine.power is Power.STARTING and machine.run is None:
            self._found.join.append((machine, own))
        for other in on:
            if own.is_on and other is not own:
                why = f"{own.id} already serves as {machine.name}"
                self._stray(other, machine, why, terminate=other.launch == own.launch)

    def _unanswered(self, pool: Pool, machine: Machine, on: list[Instance]) -> None:
        if machine.run is not None:
            return
        if on:
            self._record(machine, max(on, key=lambda it: it.launch == self.launch_id(machine)))
        elif not (FLEET.of(self._state).launching and machine.name in pool.spec.hosts):
            self._found.commands.append(Ran(machine.name, machine.turn, CALLED_OFF))
        elif self._has_shown(("unanswered", machine.name, machine.turn)):
            self._found.launch.append(machine)

    def _missing(self, machine: Machine, host: Host | None, stopped: bool) -> None:
        is_on = machine.power is Power.ON
        if _is_up(host) or (stopped and host is not None and host.draining and is_on):
            return  # An operator who has drained a host may well stop it.
        state = self._state
        never_listed = not (machine.instance or stopped)
        if never_listed and host is not None and (work_on(state, host) or state.awaits_move(host)):
            return  # It may be no instance at all, and only have the name of one.
        fresh = machine.power is Power.STARTING and host is None
        has_run = machine.instance in self._seen_on or (bool(machine.instance) and not fresh)
        fact = ("missing", machine.name, machine.instance)
        if self._has_held(fact, CONFIRMED_AFTER if has_run else NEVER_LISTED_AFTER):
            fate = "stopped" if stopped else "terminated"
            why = " ".join(f"the cloud has {fate} its instance {machine.instance}".split())
            early = Reason("instance_lost", f"The cloud {fate} an instance before it had joined.")
            fault = Fault(early) if fresh else None
            ended = InstanceEnded(machine.name, machine.turn, machine.instance, why, fault)
            self._found.commands.append(ended)

    def _stopping(
        self, pool: Pool, machine: Machine, host: Host | None, alive: list[Instance]
    ) -> None:
        # A launch that failed may have left an instance that is yet to be listed.
        shown = self._has_shown(("stopping", machine.name, machine.turn))
        shown = shown or bool(machine.instance) or machine.run == NOTHING_LAUNCHED
        ours = [each for each in alive if each.id == machine.instance or not self._is_older(each)]
        if not ours and shown and not _is_up(host):
            self._found.commands.append(InstanceEnded(machine.name, machine.turn, machine.instance))
        unlisted = not ours and _is_up(host) and machine.run != NOTHING_LAUNCHED
        if unlisted and self._has_held(("answers", machine.name, machine.turn), NEVER_LISTED_AFTER):
            self._found.commands.append(Ran(machine.name, machine.turn, NOTHING_LAUNCHED))
        # After `down`, it is `up` that starts the leading hosts again.
        if not (self._state.recovery or (pool.spec.leads and not FLEET.of(self._state).launching)):
            for instance in ours:
                self._end(InstanceEnding(instance, machine.turn))

    def _off(self, pool: Pool, machine: Machine, alive: list[Instance]) -> None:
        # A leading host is always wanted, so its next start takes the instance.
        if not pool.spec.leads:
            for instance in alive:
                self._stray(instance, machine, f"{machine.name} is off")

    def _stray(
        self, instance: Instance, machine: Machine | None, why: str, terminate: bool = False
    ) -> None:
        if not instance.is_on:
            return
        hosts = (host for host in self._state.members() if host.facts.ip == instance.private_ip)
        if host := next(hosts, None):
            self._found.spared[instance.id] = f"it has joined as {host.name}"
        elif self._state.recovery or self._is_older(instance):
            self._found.spared[instance.id] = "it may have work from before the recovery"
        elif self._has_shown(("stray", instance.id)):
            turn = machine.turn if machine else None
            stray = EndStray(instance.host, turn, instance.id, why)
            if machine is not None and machine.power is Power.OFF:
                self._found.commands.append(stray)
            else:
                self._end(InstanceEnding(instance, stray=stray, terminate=terminate))

    def _end(self, ending: InstanceEnding) -> None:
        if ending.instance.is_on and ending.instance.id not in self._ended_at:
            self._ended_at[ending.instance.id] = self._asked_at
            self._found.end.append(ending)


def _is_up(host: Host | None) -> bool:
    return host is not None and not (host.silent or host.left)
