"""The cluster as the ledger has it, with the indexes that keep each look-up cheap."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from nodeagent.election.lease import Lease
from nodeagent.errors import Reason
from nodeagent.ledger.voters import MOST_VOTERS
from nodeagent.levels import since
from nodeagent.model.dependency import EndNotice
from nodeagent.model.hosts import GpuDrain, Host, HostProvider
from nodeagent.model.jobs import Erasure, Holding, Job, ServiceController
from nodeagent.model.launch import AttemptKey
from nodeagent.model.moves import ResultMoves
from nodeagent.model.policy import Policy
from nodeagent.model.spec import MAX_TASKS
from nodeagent.model.task import Attempt, Task
from nodeagent.state.accounts import Accounts, FrozenAccounts
from nodeagent.state.dependents import Dependents
from nodeagent.state.events import EventLog, FrozenEventLog
from nodeagent.state.quotas import PACKED_TASK_BYTES, LedgerUsage
from nodeagent.wording import listed

EVERY_OWNER = "*"
# The latest finished jobs stay here, up to this many attempts or bytes. All are kept on disk.
HISTORY_ATTEMPTS = 5000
HISTORY_BYTES = 16 * 2**20


@dataclass(frozen=True, slots=True)
class Recovery:
    """Jobs up to `last_order` start nothing, since an awaited host may have run them already."""

    last_order: int
    awaited: tuple[str, ...]
    since: float


@dataclass(frozen=True, slots=True)
class FrozenState:
    """A ClusterState's hosts and jobs. They never change, so another thread may encode it."""

    hosts: tuple[Host, ...] = ()
    jobs: tuple[Job, ...] = ()
    gpu_caps: dict[str, int] = field(default_factory=dict)
    submissions: int = 0
    hosts_version: int = 0
    recovery: Recovery | None = None
    level: int = field(default=1, metadata=since(2))
    policy: Policy = field(default=Policy(), metadata=since(2))
    end_notices: tuple[EndNotice, ...] = field(default=(), metadata=since(2))
    accounts: FrozenAccounts = field(default_factory=FrozenAccounts, metadata=since(2))
    moves: ResultMoves = field(default_factory=ResultMoves, metadata=since(2))


class ClusterState:
    def __init__(self, frozen: FrozenState | None = None) -> None:
        frozen = frozen or FrozenState()
        self.name, self.lease, self.head_since = "", Lease(), 0.0
        self.event_log = EventLog(FrozenEventLog(), 0.0)
        self.extensions: dict[str, Any] = {}
        """The features' records. Each is replaced whole, and never changed."""
        self.hosts: dict[str, Host] = {host.id: host for host in frozen.hosts}
        self.gpu_caps, self.policy = dict(frozen.gpu_caps), frozen.policy
        self.submissions, self.hosts_version = frozen.submissions, frozen.hosts_version
        self.recovery, self.level = frozen.recovery, frozen.level
        self.moves = frozen.moves
        self.jobs: dict[str, Job] = {}
        self.unfinished: dict[str, Job] = {}
        self.services: dict[str, Job] = {}
        self.exposing: dict[str, Job] = {}
        """The services that have exposed ports."""
        self.exposing_changes = 0
        """It rises when one of those changes, and means nothing to another replica."""
        self.gpus_held: Counter[str] = Counter()
        """By owner. What preemptible tasks hold is in `gpus_borrowed` instead."""
        self.gpus_borrowed: Counter[str] = Counter()
        self.accounts = Accounts(frozen.accounts)
        self.usage, self.dependents = LedgerUsage(), Dependents()
        self._live: defaultdict[str, dict[AttemptKey, Attempt]] = defaultdict(dict)
        self._history: dict[str, tuple[int, int]] = {}
        self._history_attempts = self._history_bytes = 0
        # What has changed since the leader last looked.
        self.changed_jobs: set[str] = set()
        self.changed_hosts: set[str] = set()
        self.changed_tenants: set[str] = set()
        self.changed_tasks: list[tuple[Job, Task]] = []
        self.resumed: list[tuple[str, str | None]] = []
        """Each node, or GPU of one, whose rests a person has ended."""
        self.for_history: list[Job | Erasure] = []
        """Finished jobs and erasures that have yet to be handed to the history on disk."""
        for job in frozen.jobs:
            self.put_job(job)
        self.dependents.restore(frozen.end_notices)

    def freeze(self) -> FrozenState:
        # History goes in its own order, so that every replica drops the same job next.
        jobs = [job for job in self.jobs.values() if job.id not in self._history]
        jobs += [self.jobs[job_id] for job_id in self._history]
        hosts, caps = tuple(self.hosts.values()), dict(self.gpu_caps)
        return FrozenState(
            hosts, tuple(jobs), caps, self.submissions, self.hosts_version, self.recovery,
            self.level, policy=self.policy, accounts=self.accounts.freeze(),
            end_notices=tuple(self.dependents.notices.values()), moves=self.moves,
        )  # fmt: skip

    def retired(self) -> list[Job]:
        """The finished jobs that are still here, and on no host."""
        return [self.jobs[job_id] for job_id in self._history]

    def awaits(self, node: str) -> bool:
        return self.recovery is not None and node in self.recovery.awaited

    def holds(self, job: Job) -> bool:
        return self.recovery is not None and job.order <= self.recovery.last_order

    def why_held(self) -> Reason:
        names = listed(sorted(host.name for host in self.members() if self.awaits(host.id)))
        remedy = "give up a host that is off with `nodeagentctl node forget`"
        return Reason("recovering", f"the recovery waits to hear what {names} ran; {remedy}")

    def placeable(self, job_id: str) -> Job | None:
        job = self.unfinished.get(job_id)
        return None if job is None or job.hold or job.awaited or self.holds(job) else job

    def members(self) -> Iterator[Host]:
        return (host for host in self.hosts.values() if not host.left)

    def members_as_of(self, hosts_version: int) -> Iterator[Host]:
        """Those that had joined by then, and are still here."""
        return (host for host in self.members() if host.joined <= hosts_version)

    def host_named(self, name: str) -> Host | None:
        return next((host for host in self.hosts.values() if host.name == name), None)

    def is_retiring(self, name: str) -> bool:
        return any(provider.is_retiring(name) for provider in self._providers())

    def may_be_switched_off(self, name: str) -> bool:
        return any(provider.manages(name) for provider in self._providers())

    def may_be_taken_back(self, name: str) -> bool:
        return any(provider.may_be_taken_back(name) for provider in self._providers())

    def most_voters(self) -> int:
        names = [host.name for host in self.members()]
        return min((each.most_voters(names) for each in self._providers()), default=MOST_VOTERS)

    def gives_up_results(self, name: str) -> bool:
        return any(provider.gives_up_results(name) for provider in self._providers())

    def keeps_disk(self, name: str) -> bool:
        return all(provider.keeps_disk(name) for provider in self._providers())

    def awaits_move(self, host: Host) -> bool:
        """It must not be switched off yet. A silent one may be, if its disk stays."""
        if host.id not in self.moves.unmoved or not self.gives_up_results(host.name):
            return False
        return not (host.silent and self.keeps_disk(host.name))

    def is_emptied(self, host: Host) -> bool:
        """It is a pool's worker that is known to have no user's results, even if it is silent."""
        is_worker = not host.facts.head_priority and self.gives_up_results(host.name)
        return is_worker and host.id not in self.moves.unmoved

    def has_lost_disk(self, node: str) -> bool:
        """It went away with results that had yet to be moved."""
        unmoved = self.moves.unmoved.get(node)
        return unmoved is not None and not unmoved.keeps_disk and node not in self.hosts

    def is_provided(self, word: str) -> bool:
        return any(provider.provides(word) for provider in self._providers())

    def gpu_drains_of(self, name: str) -> tuple[GpuDrain, ...]:
        """Also for a host that is switched off."""
        if (host := self.host_named(name)) is not None:
            return host.gpu_drains
        return tuple(drain for each in self._providers() for drain in each.gpu_drains_of(name))

    def _providers(self) -> Iterator[HostProvider]:
        return (record for record in self.extensions.values() if isinstance(record, HostProvider))

    def controller_of(self, job: str) -> ServiceController | None:
        records = (it for it in self.extensions.values() if isinstance(it, ServiceController))
        return next((record for record in records if record.whole_of(job)), None)

    def holding_of(self, job: str) -> Holding:
        controller = self.controller_of(job)
        return controller.holding_of(job) if controller else Holding()

    def live_on(self, node: str) -> dict[AttemptKey, Attempt]:
        return self._live.get(node, {})

    def gpu_cap(self, owner: str) -> int | None:
        return self.gpu_caps.get(owner, self.gpu_caps.get(EVERY_OWNER))

    def put_host(self, host: Host) -> None:
        self.hosts[host.id] = host
        self._host_changed(host.id)
        if host.silent_since is not None:
            self.accounts.suspend(self.live_on(host.id), host.silent_since, self.event_log.now)

    def end_rests(self, node: str, gpu: str | None) -> None:
        """Those of one GPU, or with None all of the host's."""
        host = self.hosts[node]
        kept = tuple(rest for rest in host.rests if gpu not in (None, rest.gpu))
        if kept != host.rests:
            self.put_host(replace(host, rests=kept))
        self.resumed.append((node, gpu))

    def drop_host(self, node: str) -> None:
        assert not self.live_on(node)
        del self.hosts[node]
        self._live.pop(node, None)
        self._host_changed(node)

    def _host_changed(self, node: str) -> None:
        self.hosts_version += 1
        self.changed_hosts.add(node)

    def put_job(self, job: Job) -> None:
        old = self.jobs.get(job.id)
        if job is old:
            return
        self.jobs[job.id] = job
        self.changed_jobs.add(job.id)
        for task in job.tasks.live() if old is None else ():
            self._index(job, task.attempts, +1)
        changes = job.tasks.changes_since(old.tasks) if old else []
        for before, after in changes:
            self._task_changed(job, before, after)
        # A gang is judged only when the charges of all its tasks have ended.
        for before, after in changes:
            if before is not None:
                self.accounts.judge(job, before, after)
        if old is not None and self.level >= 2:
            self.event_log.job_changed(old, job, changes)
        self.usage.update(old, job)
        self.dependents.update(old, job)
        self._index_exposing(job)
        if not job.ended:
            self._unretire(job.id)
            self.unfinished[job.id] = job
            if job.spec.service:
                self.services[job.id] = job
            return
        self.unfinished.pop(job.id, None)
        self.services.pop(job.id, None)
        if job.id not in self._history and not any(job.live_attempts()):
            self._retire(job)

    def _index_exposing(self, job: Job) -> None:
        if job.spec.service and job.exposed_ports and not job.ended:
            self.exposing[job.id] = job
        elif self.exposing.pop(job.id, None) is None:
            return
        self.exposing_changes += 1

    def _task_changed(self, job: Job, before: Task | None, after: Task) -> None:
        if before is None or before.attempts is not after.attempts:
            self._index(job, before.attempts if before else (), -1)
            self._index(job, after.attempts, +1)
            if self.level >= 2:
                self.accounts.follow(job, after, self.event_log.now)
        if before is not None:
            self.changed_tasks.append((job, after))
            self.event_log.task_changed(job, before, after)

    def put_erased(self, job: Job) -> None:
        self.put_job(job)
        if job.id in self._history:
            self._weigh(job)

    def _index(self, job: Job, attempts: tuple[Attempt, ...], sign: int) -> None:
        for attempt in attempts:
            if not attempt.live:
                continue
            if sign > 0:
                self._live[attempt.node][attempt.key] = attempt
            else:
                del self._live[attempt.node][attempt.key]
            if attempt.report.gpus and not attempt.abandoned:
                held = self.gpus_borrowed if attempt.preemptible else self.gpus_held
                held[job.owner.name] += sign * len(attempt.report.gpus)
            self.changed_tenants.add(attempt.node)

    def begin_accounts(self, now: float) -> None:
        self.accounts.begin(now)
        for node, host in sorted(self.hosts.items()):
            for key in sorted(self.live_on(node)):
                job = self.jobs[key.job]
                self.accounts.follow(job, job.tasks[key.rank], now)
            if host.silent:
                self.accounts.suspend(self.live_on(node), now, now)

    def _retire(self, job: Job) -> None:
        self.for_history.append(job)
        self._weigh(job)
        while len(self._history) > 1 and (
            self._history_attempts > HISTORY_ATTEMPTS or self._history_bytes > HISTORY_BYTES
        ):
            oldest = next(iter(self._history))
            self._unretire(oldest)
            del self.jobs[oldest]

    def _weigh(self, job: Job) -> None:
        launch = job.spec.launch
        size = sum(map(len, (*launch.command, *launch.env, *launch.env.values())))
        if job.tasks.large:
            # What its packed tasks really take depends on the host's zlib. It must not push out
            # all the jobs that ended just before it.
            attempts = MAX_TASKS
            size += min(PACKED_TASK_BYTES * len(job.tasks), HISTORY_BYTES // 2)
        else:
            reports = (attempt.report for task in job.tasks for attempt in task.attempts)
            size += sum(
                len(it.tail) + len(it.times) + len(it.error.lines if it.error else b"")
                for it in reports
            )
            size += sum(task.past.size for task in job.tasks)
            attempts = sum(len(task.attempts) or 1 for task in job.tasks) or 1
        old_attempts, old_size = self._history.get(job.id, (0, 0))
        self._history[job.id] = (attempts, size)
        self._history_attempts += attempts - old_attempts
        self._history_bytes += size - old_size

    def _unretire(self, job_id: str) -> None:
        attempts, size = self._history.pop(job_id, (0, 0))
        self._history_attempts -= attempts
        self._history_bytes -= size
