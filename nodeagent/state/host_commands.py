"""The commands that change a host, and what follows for the jobs on it."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace

from nodeagent.errors import Reason, Refusal
from nodeagent.levels import since
from nodeagent.model.hosts import Facts, Host
from nodeagent.model.launch import AttemptKey
from nodeagent.model.permissions import LEADER_ONLY, admins
from nodeagent.model.reports import Resources
from nodeagent.model.spec import Placement
from nodeagent.model.task import NOWHERE, Stage
from nodeagent.state import dependencies, lifecycle, moves, services, story, successors
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.command import Command
from nodeagent.state.faults import follow_faults
from nodeagent.state.job_commands import put_rolled
from nodeagent.state.suspension import suspend_newcomers
from nodeagent.wording import count


@dataclass(frozen=True, slots=True)
class HostCommand(Command):
    """Changes a host that the ledger has, and tells the event log."""

    node: str

    @abstractmethod
    def change(self, state: ClusterState, host: Host, at: float) -> None:
        """The change alone, for another command that notes an event of its own."""

    def apply(self, state: ClusterState, at: float) -> None:
        if (host := state.hosts.get(self.node)) is None:
            raise Refusal("no_such_node", "That node is no longer in the cluster.")
        self.change(state, host, at)
        # A host that is being switched off is expected to fall silent.
        if not (isinstance(self, SetSilent) and state.is_retiring(host.name)):
            state.event_log.host_changed(host, state.hosts.get(self.node), replaces=False)


@dataclass(frozen=True, slots=True)
class SetSilent(HostCommand):
    PERMISSION = LEADER_ONLY
    since: float | None

    def change(self, state: ClusterState, host: Host, at: float) -> None:
        put_host(state, replace(host, silent_since=self.since), at)
        if state.level >= 2 and self.since is not None:
            story.note_silence(state, host.id, self.since)


@dataclass(frozen=True, slots=True)
class Drain(HostCommand):
    PERMISSION = admins("drain a node")
    evict: bool = False
    """Also stop and requeue the jobs that would otherwise run to their end."""

    def change(self, state: ClusterState, host: Host, at: float) -> None:
        reason = lifecycle.drained(host.name)
        for key in sorted(state.live_on(host.id)):
            job, attempt = state.jobs[key.job], state.live_on(host.id)[key]
            if (self.evict or job.spec.service) and not attempt.abandoned:
                moving = None if self.evict else successors.move_off(job, job.tasks[key.rank], at)
                state.put_job(moving or lifecycle.evict(job, key.rank, reason))
        put_host(state, host if host.draining else replace(host, draining_since=at), at)


@dataclass(frozen=True, slots=True)
class Resume(HostCommand):
    PERMISSION = admins("resume a node")

    def change(self, state: ClusterState, host: Host, at: float) -> None:
        put_host(state, replace(host, draining_since=None), at)
        state.end_rests(host.id, None)


@dataclass(frozen=True, slots=True)
class Forget(HostCommand):
    PERMISSION = admins("forget a node")
    force: bool = field(default=False, metadata=since(2))
    """Even if the host is up, and may still run tasks that would start again elsewhere."""

    def change(self, state: ClusterState, host: Host, at: float) -> None:
        _lose_all(state, host.id, f"{host.name} was forgotten while the task was on it", at)
        state.drop_host(host.id)
        _stop_awaiting(state, host.id, at)
        _release_pinned(state, host, at)


@dataclass(frozen=True, slots=True)
class Leave(HostCommand):
    PERMISSION = admins("take a host out of the cluster")

    def change(self, state: ClusterState, host: Host, at: float) -> None:
        if tasks := len(state.live_on(host.id)):
            raise Refusal(
                "still_busy",
                f"{host.name} still runs {count(tasks, 'task')}; "
                f"run `nodeagentctl node drain {host.name}` and let them end first.",
            )
        if not any(other.id != host.id for other in state.members()):
            message = f"{host.name} is the only node; use `nodeagent reset` instead."
            raise Refusal("last_node", message)
        state.put_host(replace(host, left=True, silent_since=None, draining_since=None))
        _stop_awaiting(state, host.id, at)
        _release_pinned(state, host, at)


@dataclass(frozen=True, slots=True)
class Register(Command):
    PERMISSION = LEADER_ONLY
    facts: Facts
    replaces: str | None = None
    """A silent node of the same name: this host, before it was wiped."""
    found: tuple[AttemptKey, ...] = ()

    def apply(self, state: ClusterState, at: float) -> None:
        before = state.hosts.get(self.facts.id)
        self.change(state, at)
        host = state.hosts.get(self.facts.id)
        state.event_log.host_changed(before, host, replaces=self.replaces is not None)
        if host is not None and host.facts == self.facts and state.level >= 2:
            follow_faults(state, before.facts.resources if before else Resources(), host, at)
        # One that turns up while it is being switched off must get no work.
        if host is not None and state.is_retiring(host.name) and not host.draining:
            Drain(host.id).change(state, host, at)

    def change(self, state: ClusterState, at: float) -> None:
        facts = self.facts
        known, namesake = state.hosts.get(facts.id), state.host_named(facts.name)
        if namesake is known:
            namesake = None
        if (known and known.left) or (namesake and namesake.id != self.replaces):
            return
        if known is None:
            known = Host(facts, at, draining_since=namesake.draining_since if namesake else None)
            if state.level >= 2:
                wiped = namesake is not None and not namesake.left
                joined = namesake.joined if namesake and wiped else state.hosts_version + 1
                known = replace(known, joined=joined, gpu_drains=state.gpu_drains_of(facts.name))
            if (recovery := state.recovery) is not None:
                state.recovery = replace(recovery, awaited=(*recovery.awaited, facts.id))
        state.put_host(replace(known, facts=facts, changed_at=at, silent_since=None))
        if namesake is not None:
            self._take_over(state, namesake, at)
        _follow_hosts(state, at)

    def _take_over(self, state: ClusterState, namesake: Host, at: float) -> None:
        for key, attempt in list(state.live_on(namesake.id).items()):
            if key in self.found:
                job = state.jobs[key.job]
                task = job.tasks[key.rank].with_attempt(replace(attempt, node=self.facts.id))
                state.put_job(job.with_task(task))
        why = f"{self.facts.name} was wiped, and no longer has the task"
        _lose_all(state, namesake.id, why, at)
        state.drop_host(namesake.id)
        same_machine = namesake.facts.fingerprint == self.facts.fingerprint
        if same_machine and namesake.id in state.moves.unmoved:
            moves.unmark(state, namesake.id)
            moves.mark(state, self.facts.id)
        _stop_awaiting(state, namesake.id, at)


@dataclass(frozen=True, slots=True)
class Accounted(Command):
    """The recovered ledger now has all that this host runs and has run."""

    PERMISSION = LEADER_ONLY
    node: str

    def apply(self, state: ClusterState, at: float) -> None:
        moves.mark(state, self.node)  # The copy may be from before its tasks.
        _stop_awaiting(state, self.node, at)


def put_host(state: ClusterState, host: Host, at: float) -> None:
    """With what follows from it for services."""
    state.put_host(host)
    _follow_hosts(state, at)


def _follow_hosts(state: ClusterState, at: float) -> None:
    for job in list(state.services.values()):
        if job.spec.placement is Placement.EVERY_NODE and job.cancelled is None:
            job = suspend_newcomers(state, job, services.resize(job, state.members(), at))
        put_rolled(state, services.evict_unlisted(job, state.hosts))


def _stop_awaiting(state: ClusterState, node: str, at: float) -> None:
    if (recovery := state.recovery) is None:
        return
    awaited = tuple(other for other in recovery.awaited if other != node)
    state.recovery = replace(recovery, awaited=awaited) if awaited else None
    if not awaited:
        _lose_all(state, NOWHERE, "no host had the task after the recovery", at)
        dependencies.judge_all(state)
        state.changed_jobs.update(state.unfinished)
        state.changed_hosts.update(state.hosts)


def _lose_all(state: ClusterState, node: str, why: str, at: float) -> None:
    for key in sorted(state.live_on(node)):
        attempt = state.live_on(node)[key]
        lost = Reason(lifecycle.HOST_LOST, why)
        state.put_job(lifecycle.lose(state.jobs[key.job], attempt, lost, at))


def _release_pinned(state: ClusterState, gone: Host, at: float) -> None:
    for job in list(state.unfinished.values()):
        if job.spec.placement is Placement.EVERY_NODE and not job.spec.service:
            for task in job.tasks:
                if task.pinned == gone.name and task.stage is Stage.WAITING:
                    job = job.with_task(replace(task, stage=Stage.FAILED, since=at))
            state.put_job(lifecycle.conclude(job, at))
    _follow_hosts(state, at)
