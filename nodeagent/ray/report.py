"""How a Ray cluster stands: each part on each host, with a reason unless it is ready."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from nodeagent.codec import stored_as
from nodeagent.errors import Reason
from nodeagent.model.hosts import Host
from nodeagent.model.reports import Progress
from nodeagent.model.task import Attempt, Task
from nodeagent.pools.commands import FLEET
from nodeagent.pools.hosts import work_on
from nodeagent.pools.plan_input import HostPhase
from nodeagent.pools.views import MachineView
from nodeagent.ray.config import LOOPBACK, WAITING_FOR_HEAD, Part
from nodeagent.ray.layout import host_meant
from nodeagent.ray.plan import TypeTerms
from nodeagent.ray.record import EditFailure, PartService
from nodeagent.ray.serve_ports import serve_port
from nodeagent.state.fit import Need, lasting_obstacle
from nodeagent.state.lifecycle import how_it_ended
from nodeagent.state.views import Viewer

HOST_STARTING = "host_starting"
OUTDATED = "outdated_instance"
# Less than this may be no more than the turn of a task that is being replaced.
STUCK_AFTER = 20.0
_AWAY = (HostPhase.OFF, HostPhase.STARTING, HostPhase.STOPPING)
_QUEUED = ("no_room", "gpu_cap", "larger_than_gpu_cap")


@dataclass(frozen=True, slots=True)
class PartStatus:
    part: Part
    host: str
    reason: Reason
    since: float
    joined: bool = True
    ready: bool = False
    failed: bool = False
    """It will not get ready by waiting."""
    output: tuple[str, ...] = ()
    remark: Reason | None = None
    queued: bool = False
    """It waits for GPUs that other jobs hold, or for its owner's cap."""


@dataclass(frozen=True, slots=True)
class EditReport:
    id: str
    trying: bool
    steps: dict[str, str]
    """What each host is still doing about it."""
    failures: tuple[EditFailure, ...] = ()


@dataclass(frozen=True, slots=True)
class TypeReport:
    """The workers of one of the node types that `up` launches."""

    terms: TypeTerms
    hosts: tuple[str, ...]
    """Those that are on, or are wanted."""
    ready: int
    starting: int
    queued: int
    failed: int

    @property
    def unaccounted(self) -> int:
        """How many of `min_workers` are neither in Ray nor on their way, and have not failed."""
        return max(self.terms.least - self.ready - self.starting - self.queued - self.failed, 0)


@dataclass(frozen=True, slots=True)
class RayReport:
    name: str
    address: str
    dashboard: str
    parts: tuple[PartStatus, ...] = field(metadata=stored_as("standings"))
    switched_off: tuple[str, ...] = field(default=(), metadata=stored_as("resting"))
    """Its hosts that a pool has switched off, or is about to, as the services name them."""
    idle: tuple[str, ...] = ()
    """Its hosts whose worker has given its GPUs back."""
    owner: str | None = None
    """None for the admins."""
    client: str | None = None
    serve: str | None = None
    edit: EditReport | None = None
    node_types: tuple[TypeReport, ...] = ()

    def of(self, part: Part) -> list[PartStatus]:
        return [status for status in self.parts if status.part is part]

    @property
    def head(self) -> str | None:
        return next((status.host for status in self.of(Part.HEAD) if status.ready), None)

    @property
    def standbys(self) -> list[str]:
        """Those that could take over now."""
        copies = {status.host for status in self.of(Part.REDIS) if status.ready}
        ready = (status.host for status in self.of(Part.STANDBY) if status.ready)
        return [host for host in ready if host in copies and host != self.head]


@dataclass(frozen=True, slots=True)
class Reporter:
    viewer: Viewer
    progress_of: Callable[[Attempt], Progress | None]
    head: str | None
    """The id of the node that holds the lease."""
    wall_clock: float
    pooled: Sequence[MachineView] = ()
    _away: dict[str, MachineView] = field(init=False)
    """By name and by address."""

    def __post_init__(self) -> None:
        away = (each for each in reversed(self.pooled) if each.phase in _AWAY)
        by_word = {word: each for each in away for word in (each.ip, each.name)}
        object.__setattr__(self, "_away", by_word)

    def report(self, services: Sequence[PartService]) -> RayReport:
        hosts = list(self.viewer.state.members())
        parts = [each for service in services for each in self._statuses(service, hosts)]
        heads = [status for status in parts if status.part is Part.HEAD]
        if all(status.failed for status in heads):
            parts = [
                replace(each, failed=True) if each.reason.code == WAITING_FOR_HEAD else each
                for each in parts
            ]
        cluster = services[0].config.cluster
        words = dict.fromkeys(word for service in services for word in service.job.spec.hosts)
        types = tuple(_of_type(it, it.node_type, parts) for it in services if it.node_type)
        # A name that no instance has is no host, and there may be a thousand.
        off = (word for word in words if (m := self._away.get(word)) and not m.wanted)
        switched_off = () if types else tuple(off)
        tasks = (task for service in services for task in service.job.tasks if not task.retired)
        return RayReport(
            cluster.name,
            cluster.address,
            cluster.dashboard,
            tuple(parts),
            switched_off,
            idle=tuple(it.pinned for it in tasks if it.pinned and it.suspended),
            owner=cluster.owner.name if cluster.owner else None,
            client=f"ray://{LOOPBACK}:{cluster.ports.client}",
            serve=f"http://{LOOPBACK}:{serve_port(cluster)}",
            node_types=tuple(sorted(types, key=lambda each: not each.terms.leads)),
        )

    def _statuses(self, service: PartService, hosts: list[Host]) -> Iterator[PartStatus]:
        job, part = service.job, service.config.part
        tasks = [task for task in job.tasks if not task.retired]
        if part is Part.HEAD:
            yield self._head(service, tasks[0], hosts)
            return
        pinned = {task.pinned: task for task in tasks}
        for word in job.spec.hosts:
            if machine := self._away.get(word):
                if machine.wanted:
                    yield _awaited(part, machine)
            elif (host := host_meant(word, hosts)) is None:
                reason = Reason("not_joined", "has not joined the cluster")
                yield PartStatus(part, word, reason, job.submitted_at, joined=False, failed=True)
            elif not ((task := pinned.get(host.name)) and task.suspended):
                status = self._on_host(service, task, host)
                yield _replaced(status) if self._is_to_be_replaced(status, host) else status

    def _is_to_be_replaced(self, status: PartStatus, host: Host) -> bool:
        """Its worker has failed, and the file has since changed what its type is launched from."""
        if status.part is not Part.WORKER or status.ready or not status.failed:
            return False
        pool = FLEET.of(self.viewer.state).pool_of(host.name)
        outdated = pool is not None and not pool.spec.leads and pool.machines[host.name].outdated
        return outdated and host.in_service and not work_on(self.viewer.state, host)

    def _head(self, service: PartService, task: Task, hosts: list[Host]) -> PartStatus:
        state, words = self.viewer.state, service.job.spec.hosts
        able = [
            host
            for host in filter(None, (host_meant(word, hosts) for word in words))
            if host.facts.head_priority and host.in_service
        ]
        coming = [m for m in map(self._away.get, words) if m is not None]
        if not able and coming:
            return _awaited(Part.HEAD, coming[0])
        if not able:
            reason = Reason("no_standby", "no host that may be Ray's head is up and in service")
            host = host_meant(words[0], hosts)
            name, joined = (host.name, True) if host else (words[0], False)
            return PartStatus(Part.HEAD, name, reason, task.since, joined, failed=True)
        attempt = task.current
        if attempt is not None and attempt.node == self.head and attempt.stop is None:
            return self._on_host(service, task, state.hosts[attempt.node])
        last = task.attempts[-1] if task.attempts and task.streak > 1 else None
        if attempt is None and last and last.node == self.head and last.report.exit_code:
            return self._on_host(service, task, state.hosts[last.node])
        successor = next((host for host in able if host.id == self.head), able[0])
        return PartStatus(
            Part.HEAD, successor.name, Reason("taking_over", "is being placed"), task.since
        )

    def _on_host(self, service: PartService, task: Task | None, host: Host) -> PartStatus:
        job, part = service.job, service.config.part

        def failed(code: str, message: str, since: float | None) -> PartStatus:
            reason = Reason(code, message)
            return PartStatus(part, host.name, reason, since or host.changed_at, failed=True)

        if host.silent:
            return failed("host_silent", "its host is not answering", host.silent_since)
        if host.draining:
            return failed("draining", "its host is draining", host.draining_since)
        if task is None:
            obstacle = lasting_obstacle(Need.of(job.spec), host)
            why = obstacle.value[0] if obstacle else "cannot run it"
            return failed("no_host_can_run", f"its host {why}", None)
        attempt = task.current
        if attempt is None:
            if task.streak:
                ending = how_it_ended(task.attempts[-1])
                tail = task.attempts[-1].report.tail.decode(errors="replace").splitlines()[-10:]
                status = failed(ending.code, ending.message, task.since)
                lost = ending.code in ("host_rebooted", "host_lost", "host_shutdown")
                return replace(status, failed=task.streak > 1 and not lost, output=tuple(tail))
            stuck = self.wall_clock - task.since > STUCK_AFTER
            reason = self.viewer.why_waiting(job, task)
            queued = part is Part.WORKER and reason.code in _QUEUED
            return PartStatus(
                part, host.name, reason, task.since, failed=stuck and not queued, queued=queued
            )
        if attempt.stop is not None:
            return PartStatus(part, host.name, attempt.stop, task.since)
        if (progress := self.progress_of(attempt)) is None:
            reason = self.viewer.why_starting(attempt) or Reason("starting", "starting")
            return PartStatus(part, host.name, reason, task.since)
        return PartStatus(
            part, host.name, progress.reason, progress.since, True,
            progress.ready, progress.failed, progress.output, progress.remark,
        )  # fmt: skip


def _of_type(service: PartService, terms: TypeTerms, parts: Sequence[PartStatus]) -> TypeReport:
    names = set(service.job.spec.hosts)
    workers = [each for each in parts if each.part is Part.WORKER and each.host in names]
    absent = [each for each in workers if not each.ready]
    failed, queued = sum(each.failed for each in absent), sum(each.queued for each in absent)
    hosts = tuple(each.host for each in workers)
    ready, starting = len(workers) - len(absent), len(absent) - failed - queued
    return TypeReport(terms, hosts, ready, starting, queued, failed)


def _replaced(status: PartStatus) -> PartStatus:
    why = "its instance is from an earlier node_config, and is replaced"
    return replace(status, reason=Reason(OUTDATED, f"{status.reason.message}; {why}"), failed=False)


def _awaited(part: Part, machine: MachineView) -> PartStatus:
    if (fault := machine.fault) is not None:
        reason = Reason(fault.reason.code, f"its pool cannot start it: {fault.reason.message}")
        return PartStatus(
            part, machine.name, reason, machine.since, failed=True, output=fault.output
        )
    reason = Reason(HOST_STARTING, f"its host {machine.note or 'is about to start'}")
    return PartStatus(part, machine.name, reason, machine.since)
