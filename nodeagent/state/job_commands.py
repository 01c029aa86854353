"""The commands that change a job.

This is where a GPU is given to one attempt only, and a task to one host only.
"""

from dataclasses import dataclass, field, replace

from nodeagent.codec import stored_as
from nodeagent.errors import Reason, Refusal
from nodeagent.levels import since
from nodeagent.model.dependency import Dependency, dependency_words, with_ids
from nodeagent.model.hosts import Host
from nodeagent.model.jobs import Erasure, Job
from nodeagent.model.launch import AttemptKey, Owner
from nodeagent.model.permissions import ANYONE, LEADER_ONLY, owners
from nodeagent.model.reports import TOO_LITTLE_DISK, AttemptReport, Phase
from nodeagent.model.spec import JobSpec, level_of
from nodeagent.model.task import BACKFILL_MISSED, Attempt, Rendezvous, Stage, Task
from nodeagent.state import (
    dependencies,
    failed_starts,
    lifecycle,
    moves,
    services,
    story,
    successors,
    time_limits,
)
from nodeagent.state.adoption import adopt, may_adopt
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.command import Command, Outcome
from nodeagent.state.exclusions import require_known
from nodeagent.state.exposed_ports import require_free
from nodeagent.state.feasibility import never_fits
from nodeagent.state.fit import Need, Presence, Room

MAX_UNFINISHED_JOBS = {1: 50_000, 2: 60_000}
"""By feature level. `quotas.py` keeps any one owner from taking them all."""


@dataclass(frozen=True, slots=True)
class Submit(Command):
    PERMISSION = ANYONE
    job: str
    owner: Owner
    spec: JobSpec
    by_name: bool = False
    """`apply`: an unfinished job of this owner and name is kept or updated, not doubled."""
    looked_up: dict[str, Dependency] = field(default_factory=dict, metadata=since(2))
    """By the words of `after` and `after_any`. The id of a job in the ledger needs no look-up."""

    def level(self) -> int:
        return level_of(self.spec)

    def apply(self, state: ClusterState, at: float) -> Outcome:
        spec = self.spec
        if job := state.jobs.get(self.job):
            self.require_same(job)
            return Outcome("unchanged", job.id)
        if job := self._namesake(state):
            return self._update(state, job, at)
        require_room(state, 1)
        require_known(state, spec.exclude)
        if spec.service:
            require_free(state, spec.launch, self.job)
        time_limits.require_allowed(state.policy, self.owner, spec)
        found = dependencies.find(state, dependency_words(spec), self.looked_up)
        dependencies.require_able_to_succeed(state, (found[word].job for word in spec.after))
        job = Job(self.job, self.owner, spec, state.submissions + 1, at)
        if state.level >= 2:
            default = time_limits.default_for(state.policy, spec)
            job = replace(job, stall_restarts=True, default_timeout=default)
        job = services.resize(job, state.members(), at)
        if not job.tasks and not spec.service and (never := _never_fits(state, Need.of(spec))):
            message = f"This every-node job would have no task: it {never.message}."
            raise Refusal("no_matching_host", message)
        state.submissions += 1
        dependencies.put_new(state, job, found, at)
        return Outcome("created", job.id)

    def require_same(self, job: Job) -> None:
        if (job.spec, job.owner.name) != (self._spec_for(job), self.owner.name):
            raise Refusal("key_reused", f"That Idempotency-Key made job {job.id}, which differs.")

    def _spec_for(self, job: Job) -> JobSpec:
        """A name means what it meant to that job, though another may have taken it since."""
        ids = {word: each.job for word, each in self.looked_up.items()}
        return with_ids(self.spec, ids | job.dependency_ids)

    def _namesake(self, state: ClusterState) -> Job | None:
        if self.spec.name is None or not (self.by_name or self.spec.service):
            return None
        jobs = (state.unfinished if self.by_name else state.services).values()
        wanted = (self.spec.name, self.owner.name, None)
        found = [job for job in jobs if (job.spec.name, job.owner.name, job.cancelled) == wanted]
        return max(found, key=lambda job: (job.spec.service, job.order), default=None)

    def _update(self, state: ClusterState, job: Job, at: float) -> Outcome:
        spec = self._spec_for(job)
        if not self.by_name:
            raise Refusal(
                "name_in_use",
                f"You already have a service named {spec.name} ({job.id}); "
                "update it with `apply`, or cancel it first.",
            )
        # Its host runs such a task as root, trusting that no ordinary user has written it.
        controller = state.controller_of(job.id)
        if controller and not (job.owner.admin and self.owner.admin):
            whole = controller.whole_of(job.id)
            raise Refusal("name_in_use", f"{spec.name} is part of {whole}; choose another name.")
        spec = dependencies.kept_in_update(job, spec)
        if job.spec == spec and job.halted is None:
            return Outcome("unchanged", job.id)
        updated = services.update(job, spec)
        require_free(state, spec.launch, job.id)
        if spec.priority != job.spec.priority:
            updated = replace(updated, owners_priority=None)
        require_known(state, sorted({*spec.exclude} - {*job.spec.exclude}))
        # Hosts may be listed before they join.
        awaited = not any(host.allowed_by(spec.hosts) for host in state.members())
        need = Need.of(replace(spec, hosts=()) if awaited else spec)
        if any(job.live_attempts()) and (never := _never_fits(state, need)):
            raise Refusal(
                "cannot_update",
                f"No known host could run the new version of {spec.name}, so the old one stays: "
                f"it {never.message}.",
            )
        updated = services.resize(updated, state.members(), at)
        put_rolled(state, updated if job.hold else services.evict_unlisted(updated, state.hosts))
        return Outcome("updated", job.id)


@dataclass(frozen=True, slots=True)
class Cancel(Command):
    PERMISSION = owners("cancel it")
    job: str
    by: Owner

    def apply(self, state: ClusterState, at: float) -> Outcome:
        job = state.jobs.get(self.job)
        if job is None:
            raise Refusal("no_such_job", f"There is no job {self.job}.")
        self.PERMISSION.require_on(job.id, job.owner.name, self.by)
        state.put_job(
            lifecycle.cancel(job, Reason("cancelled", f"cancelled by {self.by.name}"), at)
        )
        return Outcome("unchanged" if job.ended else "done", job.id)


@dataclass(frozen=True, slots=True)
class Erase(Command, Erasure):
    """Drops the ends of a finished job's logs from its record, and notes that it has no results."""

    PERMISSION = owners("remove its results")
    LEVEL = 2

    def apply(self, state: ClusterState, at: float) -> None:
        if job := state.jobs.get(self.job):
            self.PERMISSION.require_on(job.id, job.owner.name, self.by)
            if not job.ended:
                raise Refusal("not_ended", f"Job {job.id} has not ended; cancel it first.")
            state.put_erased(lifecycle.erase(job))
        state.for_history.append(self)


@dataclass(frozen=True, slots=True)
class Allocation:
    key: AttemptKey
    node: str
    gpus: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Place(Command):
    """Allocations that their hosts have claimed: one, or a whole gang's. All are taken or none."""

    PERMISSION = LEADER_ONLY
    allocations: tuple[Allocation, ...] = field(metadata=stored_as("seats"))
    version: int = 1
    epoch: int | None = None
    rendezvous: Rendezvous | None = None

    def apply(self, state: ClusterState, at: float) -> None:
        job = state.placeable(self.allocations[0].key.job)
        if job is None or not all(
            _is_open(state, job, allocation, self.version) for allocation in self.allocations
        ):
            return
        if (limit := job.spec.array_limit) and job.tasks.count(Stage.PLACED) >= limit:
            return
        for allocation in self.allocations:
            report = AttemptReport(allocation.key, Phase.STARTING, allocation.gpus)
            name = state.hosts[allocation.node].name
            attempt = Attempt(
                allocation.node, name, report, at, self.version, self.epoch, self.rendezvous
            )
            if job.spec_of(self.version).pauses and _can_pause(state, state.hosts[allocation.node]):
                attempt = replace(attempt, membership=state.hosts_version)
            if state.level >= 2:
                job = story.remember(job, allocation.key.rank)
                preemptible = job.spec_of(self.version).preemptible
                attempt = replace(attempt, level=2, preemptible=preemptible)
            job = lifecycle.place(job, attempt, at)
            if moves.leaves_results(state, job):
                moves.mark(state, allocation.node)
        state.put_job(job)


@dataclass(frozen=True, slots=True)
class Observe(Command):
    PERMISSION = LEADER_ONLY
    node: str
    reports: tuple[AttemptReport, ...]

    def apply(self, state: ClusterState, at: float) -> None:
        for report in self.reports:
            _observe(state, self.node, report, at)


@dataclass(frozen=True, slots=True)
class GiveUp(Command):
    """The attempt's host has been silent for `lost_after`, or has lost the lease it ran under."""

    PERMISSION = LEADER_ONLY
    key: AttemptKey
    reason: Reason

    def apply(self, state: ClusterState, at: float) -> None:
        if found := _still_wanted(state, self.key):
            job, attempt = found
            attempt = story.note_giving_up(state, attempt, at) if state.level >= 2 else attempt
            put_rolled(state, lifecycle.give_up(job, attempt, self.reason, at))


@dataclass(frozen=True, slots=True)
class Evict(Command):
    """Stops an attempt through no fault of its own, so that it starts again elsewhere."""

    PERMISSION = LEADER_ONLY
    key: AttemptKey
    reason: Reason

    def apply(self, state: ClusterState, at: float) -> None:
        if (found := _still_wanted(state, self.key)) is None:
            return
        job, attempt = found
        has_started = attempt.report.phase is not Phase.STARTING
        if state.level >= 2 and self.reason.code == BACKFILL_MISSED and has_started:
            return
        is_held_up = self.reason.code in (TOO_LITTLE_DISK, *failed_starts.HELD_UP)
        if state.level >= 2 and is_held_up and attempt.stop is None:
            if attempt.report.phase is not Phase.STARTING:
                return
            job = failed_starts.without_host(state, job, attempt, self.reason) or job
        put_rolled(state, lifecycle.evict(job, self.key.rank, self.reason))


def require_room(state: ClusterState, jobs: int) -> None:
    most = MAX_UNFINISHED_JOBS[state.level]
    if len(state.unfinished) + jobs > most:
        has = min(most, len(state.unfinished))
        message = f"The cluster already has {has} unfinished jobs; wait or cancel some."
        raise Refusal("queue_full", message)


def _still_wanted(state: ClusterState, key: AttemptKey) -> tuple[Job, Attempt] | None:
    job = state.jobs.get(key.job)
    attempt = job.attempt(key) if job else None
    if job is None or attempt is None or not attempt.live or attempt.abandoned:
        return None
    return job, attempt


def put_rolled(state: ClusterState, job: Job) -> None:
    """Stores the job, with the next step of its rolling update if one is due."""

    def host_of(task: Task) -> Host | None:
        if task.current is not None:
            return state.hosts.get(task.current.node)
        return state.host_named(task.pinned) if task.pinned else None

    def is_silent(task: Task) -> bool:
        return task.current is not None and (host := host_of(task)) is not None and host.silent

    def is_parked(task: Task) -> bool:
        host = host_of(task)
        return task.pinned is not None and (host is None or not host.in_service)

    # A held service could not start again the copy that the step would stop.
    if job.spec.service and job.hold is None and job.cancelled is None:
        now = state.event_log.now
        job = services.roll(successors.settle(job, state.hosts, now), is_silent, is_parked, now)
    state.put_job(job)


def _can_pause(state: ClusterState, host: Host) -> bool:
    """Of two hosts, neither can tell the other's loss from its own."""
    return min(state.level, host.facts.level) >= 2 and sum(1 for _ in state.members()) >= 3


def _is_open(state: ClusterState, job: Job, allocation: Allocation, version: int) -> bool:
    task, host = job.tasks[allocation.key.rank], state.hosts.get(allocation.node)
    if (task.stage, task.next_number, task.version) != (
        Stage.WAITING,
        allocation.key.number,
        version,
    ):
        return False
    if host is None or host.left or host.draining or task.pinned not in (None, host.name):
        return False
    spec, resources = job.spec_of(version), host.resources
    if not host.allowed_by(spec.hosts, spec.exclude):
        return False
    if spec.all_gpus:
        healthy = {gpu.uuid for gpu in resources.gpus if gpu.healthy}
        if resources.gpu_fault or set(allocation.gpus) != healthy:
            return False
    faulty = (gpu.uuid for gpu in resources.gpus if not gpu.healthy)
    if state.level >= 2 and not set(allocation.gpus).isdisjoint(faulty):
        return False
    held = (
        gpu for attempt in state.live_on(allocation.node).values() for gpu in attempt.report.gpus
    )
    return not allocation.gpus or set(allocation.gpus).isdisjoint(held)


def _observe(state: ClusterState, node: str, report: AttemptReport, at: float) -> None:
    if node in state.hosts and may_adopt(state, report.key):
        adopt(state, state.hosts[node], report, at)
    if report.key in state.live_on(node):
        job = failed_starts.move_on(state, state.jobs[report.key.job], report)
        if state.level >= 2:
            job = story.note_clock(lifecycle.void_late_stop(job, report), report, at)
        job = lifecycle.observe(job, time_limits.explained(job, report), at)
        if job.spec.service and report.phase is Phase.ENDED:
            job = services.note_failure(job, report.key.rank)
        put_rolled(state, job)


def _never_fits(state: ClusterState, need: Need) -> Reason | None:
    return never_fits(need, (Room.of(host, Presence(), ()) for host in state.members()))
