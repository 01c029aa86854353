"""Jobs as people see them: a state, an exit code and a reason. No view has an env value."""

import enum
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

from nodeagent.errors import Reason
from nodeagent.model.indexes import array_text
from nodeagent.model.jobs import Job
from nodeagent.model.reports import GPU_ERROR, SAVING_RESULTS, Phase, PortFault, Written
from nodeagent.model.spec import OnLost
from nodeagent.model.task import NOWHERE, Attempt, Stage, Task
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.culprit import GANG_STOPPED, failed_by_itself, was_cut_short
from nodeagent.state.exposed_ports import ExposedView, exposed_views
from nodeagent.state.lifecycle import how_it_ended, succeeded
from nodeagent.state.story import Story
from nodeagent.state.waits import why_not_queued
from nodeagent.wording import count

FAILED_TASKS_SHOWN = 10
"""In the view of a large array."""


class State(enum.StrEnum):
    PENDING = "pending"
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    UNKNOWN = "unknown"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


STATE_IN_STAGE = {
    Stage.WAITING: State.PENDING,
    Stage.SUCCEEDED: State.SUCCEEDED,
    Stage.FAILED: State.FAILED,
    Stage.CANCELLED: State.CANCELLED,
}
"""A task that is placed may be in any of the other states."""


@dataclass(frozen=True, slots=True)
class TaskView:
    rank: int
    state: State
    since: float
    node: str | None = None
    attempt: int = 0
    exit_code: int | None = None
    gpus: tuple[str, ...] = ()
    ready: bool = False
    reason: Reason | None = None
    restarted: Reason | None = None
    """How the attempt before this one ended."""
    results: Written | None = None
    """What its last attempt has left on `node`."""
    stacks: str = ""
    """Where its Python processes stood when it last stalled. Only for its owner and admins."""
    first_attempt: int = 1
    """Earlier attempts were those of another copy of its service, which had this rank before."""
    replaces: int | None = None
    """The rank of the copy that it takes over from, once it is ready."""
    results_move: bool = False
    """They are moved from `node` to a host that stays on, if they have not been yet."""
    disk_lost: bool = False
    """The machine of its last attempt has gone, with whatever had yet to be moved from it."""


@dataclass(frozen=True, slots=True)
class Prospect:
    """Where a job's next task stands in the queue. Only the leader knows."""

    position: int | None = None
    """From 1."""
    expected_start: float | None = None
    behind: tuple[str, ...] = ()
    """A few of the jobs that must start or end first."""


@dataclass(frozen=True, slots=True)
class JobView:
    id: str
    name: str | None
    owner: str
    state: State
    submitted_at: float
    since: float
    """Since when `reason` holds."""
    tasks: tuple[TaskView, ...]
    """Of a large array only those on hosts, and the first in each other state."""
    command: tuple[str, ...] = ()
    image: str | None = None
    service: bool = False
    priority: int = 0
    updating: bool = False
    exit_code: int | None = None
    started_at: float | None = None
    ended_at: float | None = None
    reason: Reason | None = None
    erased: bool = False
    """Its results and logs were deleted with `rm`."""
    story: Story | None = None
    """Only for those who ask for it."""
    preemptible: bool = False
    held: bool = False
    after: tuple[str, ...] = ()
    after_any: tuple[str, ...] = ()
    timeout: float | None = None
    prospect: Prospect = Prospect()
    array: str | None = None
    counts: dict[str, int] = field(default_factory=dict)
    """Tasks by state, but for the states that have none."""
    gpus: int | None = None
    """Those that it holds, or else what one start takes."""
    order: int = 0
    as_of: float | None = None
    """Up to when it is known to be true. None while the leader vouches for it."""
    nodes: tuple[str, ...] = ()
    """A few of its `node_count` hosts, in a view that has no tasks."""
    node_count: int = 0
    expose: tuple[ExposedView, ...] = ()
    update_note: str | None = None
    """Whether its latest update started new copies first, if it was meant to, or why not."""
    first_rank: int = 0
    """The task that is meant when none is named."""

    def __post_init__(self) -> None:
        """An agent of feature level 1 sends every task, and no counts."""
        if not self.counts:
            self.counts.update(Counter(task.state.value for task in self.tasks))
            on_hosts = (task for task in self.tasks if task.state not in STATE_IN_STAGE.values())
            if self.gpus is None and (held := sum(len(task.gpus) for task in on_hosts)):
                object.__setattr__(self, "gpus", held)

    @property
    def task_count(self) -> int:
        return sum(self.counts.values())

    @property
    def has_every_task(self) -> bool:
        return len(self.tasks) == self.task_count


@dataclass(frozen=True, slots=True)
class Viewer:
    state: ClusterState
    why_waiting: Callable[[Job, Task], Reason]
    why_starting: Callable[[Attempt], Reason | None]
    is_up: Callable[[str], bool] = lambda node: False
    """Whether a silent host's kernel is known to answer."""
    prospect: Callable[[Job], Prospect] = lambda job: Prospect()
    port_faults: Callable[[str], tuple[PortFault, ...]] = lambda node: ()

    def job(self, job: Job, with_rank: int | None = None, brief: bool = False) -> JobView:
        """The task `with_rank` is among its tasks, even a copy that its service has retired.

        With `brief`, any array has only some.
        """
        view_of, some = self.tasks_of(job), job.tasks.large or (brief and job.spec.is_array)
        shown = _shown(job, with_rank) if some else job.tasks
        tasks = [view_of(task) for task in shown if not task.vacant]
        state, counts = _state_of(job, tasks), _counts(job, tasks, some)
        # A suspended task is where it should be, so it speaks for the job only if no other can.
        may_sleep = job.spec.service and not job.ended
        awake = [view for view in tasks if may_sleep and not _sleeps(job.tasks[view.rank])]
        telling = _telling(job, awake or tasks)
        reason = telling.reason if telling else None
        is_one_of_many = len(tasks) > 1 or job.spec.is_array
        if reason and telling and is_one_of_many and not (job.spec.gang and telling.node is None):
            reason = Reason(reason.code, f"task {telling.rank}: {reason.message}")
        if job.ended:
            reason = job.cancelled or reason
        elif job.cancelled is None and (job.halted or not tasks):
            reason = job.halted or Reason("no_host_can_run", "no host matches this service")
        since, kept_out = telling.since if telling else None, why_not_queued(self.state, job)
        if kept_out and (reason is None or reason.code == kept_out.code):
            reason, since = kept_out, job.hold.since if job.hold else job.submitted_at
        if reason and job.spec.array > 1 and (failed := counts.get(State.FAILED)):
            reason = _with_failures(reason, failed, job)
        exit_code = telling.exit_code if job.ended and telling else None
        if job.ended and job.culprit is not None:
            exit_code = _exit_code_of_gang(job, job.tasks[job.culprit].attempts[-1])
        if exit_code == 0 and state is not State.SUCCEEDED:
            # It left politely when it was stopped. A script must not take that for success.
            exit_code = None
        asked = None if with_rank is None else job.tasks.get(with_rank)
        if asked is not None and asked.vacant and asked.attempts:
            tasks.append(view_of(asked))
        return JobView(
            id=job.id,
            name=job.spec.name,
            owner=job.owner.name,
            state=state,
            submitted_at=job.submitted_at,
            since=job.submitted_at if since is None else since,
            tasks=tuple(tasks),
            command=job.spec.launch.command,
            image=job.spec.launch.image,
            service=job.spec.service,
            priority=job.priority,
            updating=_is_updating(job),
            exit_code=exit_code,
            started_at=job.started_at,
            ended_at=job.ended_at,
            reason=reason,
            erased=job.erased,
            preemptible=job.spec.preemptible,
            held=job.hold is not None and not job.ended,
            after=job.spec.after,
            after_any=job.spec.after_any,
            timeout=job.timeout_of(job.version),
            prospect=self.prospect(job),
            array=array_text(job.spec),
            counts=counts,
            gpus=_gpus(job),
            order=job.order,
            expose=exposed_views(self.state, job, self.port_faults),
            update_note=_update_note(job),
            first_rank=job.first_rank,
        )

    def tasks_of(self, job: Job) -> Callable[[Task], TaskView]:
        kept_out, limit = why_not_queued(self.state, job), job.spec.most_at_once
        if kept_out is None and limit and job.tasks.count(Stage.PLACED) >= limit:
            rule = f"its array runs at most {count(limit, 'task')} at once"
            kept_out = Reason("array_limit", f"waits for another task to end, since {rule}")
        return partial(self._task, job, kept_out)

    def _task(self, job: Job, kept_out: Reason | None, task: Task) -> TaskView:
        last = task.attempts[-1] if task.attempts else None
        if last and last.key.number < task.first_number and not task.vacant:
            last = None  # It was another copy's.
        number = last.key.number if last else 0
        if task.stage is Stage.WAITING:
            why = task.suspended or kept_out or self.why_waiting(job, task)
            return TaskView(
                task.rank, State.PENDING, task.since, attempt=number, reason=why,
                first_attempt=task.first_number, replaces=task.replaces,
            )  # fmt: skip
        if last is None:
            gone = Reason("host_lost", f"{task.pinned} is no longer in the cluster")
            why_not = gone if task.stage is Stage.FAILED else task.cancelled or job.cancelled
            return TaskView(
                task.rank, State(task.stage.value), task.since, reason=why_not,
                first_attempt=task.first_number,
            )  # fmt: skip
        state, reason, since = self._state_and_reason(job, task, last)
        report = last.report
        has_restarted = len(task.attempts) > 1 and number > task.first_number
        restarted = how_it_ended(task.attempts[-2]) if has_restarted else None
        return TaskView(
            task.rank, state, since, last.host, number, report.exit_code, report.gpus,
            task.ready, reason, restarted, report.results, first_attempt=task.first_number,
            replaces=task.replaces, disk_lost=self.state.has_lost_disk(last.node),
            results_move=self.state.moves.covers(last.node, last.host),
        )  # fmt: skip

    def _state_and_reason(
        self, job: Job, task: Task, last: Attempt
    ) -> tuple[State, Reason | None, float]:
        cancelled = task.cancelled or job.cancelled
        if not last.live or last.abandoned:
            if succeeded(last) and task.stage is not Stage.CANCELLED:
                return State.SUCCEEDED, None, task.since
            if task.vacant:
                return State.CANCELLED, how_it_ended(last), task.since
            if cancelled is None or task.stage is Stage.FAILED:
                return State.FAILED, how_it_ended(last), task.since
            return State.CANCELLED, cancelled, task.since
        if last.node == NOWHERE:
            return State.UNKNOWN, self.state.why_held(), task.since
        silent_since = self.state.hosts[last.node].silent_since
        if silent_since is not None:
            state = State.STOPPING if cancelled else State.UNKNOWN
            return state, _silence(job, task, last, self.is_up(last.node)), silent_since
        if last.stop is not None:
            return State.STOPPING, last.stop, task.since
        why = self.why_starting(last)
        if why is not None and why.code == SAVING_RESULTS:
            return State.STOPPING, why, task.since
        if last.report.phase is Phase.STARTING:
            starting = Reason("starting", f"starting on {last.host}")
            starting = self.state.why_held() if self.state.holds(job) else starting
            return State.STARTING, why or starting, task.since
        if last.idle is not None and last.fault is None:
            return State.RUNNING, last.idle.beside(last.stall), last.idle.since
        if last.stall is not None:
            return State.RUNNING, last.stall.reason, last.stall.since
        if trouble := last.fault or (why if why and why.code == GPU_ERROR else None):
            return State.RUNNING, trouble, task.since
        launch = job.spec_of(last.version).launch
        if (launch.health or launch.expose) and not last.report.ready:
            if why is None or why.code != "not_ready":
                awaited = "pass its health check" if launch.health else "open its port"
                why = Reason("not_ready", f"has yet to {awaited}")
            return State.RUNNING, why, task.since
        note = last.report.reason
        left_behind = note is not None and note.code == "results_left_behind"
        return State.RUNNING, note if left_behind else None, task.since


def _update_note(job: Job) -> str | None:
    if job.update_note is None or job.cancelled:
        return None
    replaced = (task.own_attempts[-1:] for task in job.tasks if task.vacant)
    if not any(attempt.report.results for last in replaced for attempt in last):
        return job.update_note.message
    return (
        f"{job.update_note.message} A copy that started first has a new working folder; "
        f"`nodeagentctl results {job.id}` lists what the old ones wrote."
    )


def _sleeps(task: Task) -> bool:
    return task.suspended is not None and task.replaces is None


def _shown(job: Job, rank: int | None) -> Iterable[Task]:
    ranks = set(job.tasks.ranks_in(Stage.PLACED))
    for stage in STATE_IN_STAGE:
        most = FAILED_TASKS_SHOWN if stage is Stage.FAILED else 1
        ranks.update(islice(job.tasks.ranks_in(stage), most))
    if rank is not None and job.tasks.get(rank):
        ranks.add(rank)
    return map(job.tasks.__getitem__, sorted(ranks))


def _counts(job: Job, shown: list[TaskView], only_some: bool) -> dict[str, int]:
    counts: dict[str, int] = {}
    for task in shown:
        counts[task.state.value] = counts.get(task.state.value, 0) + 1
    for stage, state in STATE_IN_STAGE.items() if only_some else ():
        if tasks := job.tasks.count(stage):
            counts[state.value] = tasks
    return counts


def _gpus(job: Job) -> int:
    held = sum(len(each.report.gpus) for each in job.live_attempts() if not each.abandoned)
    if job.spec.all_gpus:
        return held or max((task.host_gpus for task in job.tasks), default=0)
    return held or job.spec.gpus * (job.spec.nodes or 1)


def _with_failures(reason: Reason, failed: int, job: Job) -> Reason:
    failures = f"{failed} of {len(job.tasks)} tasks failed"
    if reason is job.cancelled:
        return Reason(reason.code, f"{reason.message}, after {failures}")
    return Reason(reason.code, f"{failures}; {reason.message}")


def with_stacks(view: JobView, job: Job) -> JobView:
    def latest(task: Task) -> str:
        return next((each.stall.stacks for each in reversed(task.attempts) if each.stall), "")

    tasks = (replace(task, stacks=latest(job.tasks[task.rank])) for task in view.tasks)
    return replace(view, tasks=tuple(tasks))


def _exit_code_of_gang(job: Job, culprit: Attempt) -> int | None:
    if not was_cut_short(culprit):
        return culprit.report.exit_code
    failures = filter(failed_by_itself, (task.attempts[-1] for task in job.tasks))
    return next((it.report.exit_code for it in failures if it.report.exit_code), None)


def final_state(job: Job) -> State:
    if job.cancelled is not None:
        return State.CANCELLED
    return State.FAILED if job.tasks.count(Stage.FAILED) else State.SUCCEEDED


def _is_updating(job: Job) -> bool:
    # An earlier version is also kept for an abandoned attempt, whose host may never return.
    wanted = (task for task in job.tasks if not (task.retired or task.suspended))
    done = (task.version == job.version and task.ready for task in wanted)
    return bool(job.earlier) and job.cancelled is None and not all(done)


def _silence(job: Job, task: Task, attempt: Attempt, is_up: bool) -> Reason:
    spec = job.spec_of(attempt.version)
    movable = task.pinned is None and not (job.cancelled or task.cancelled)
    if movable and spec.on_lost is OnLost.REPLACE:
        next_step = f"the task starts elsewhere after {spec.patience:g} s of silence"
    elif is_up:
        next_step = "the host is up, so the task is left to run until its agent is back"
    elif movable and spec.may_overlap:
        next_step = f"the task starts elsewhere once the host is gone for {spec.patience:g} s"
    elif movable and attempt.membership is not None:
        next_step = f"the task starts elsewhere once most hosts miss it for {spec.patience:g} s"
    else:
        next_step = f"waiting for it to return, or for `nodeagentctl node forget {attempt.host}`"
    return Reason("host_silent", f"{attempt.host} is not answering; {next_step}")


def _state_of(job: Job, tasks: list[TaskView]) -> State:
    states = {task.state for task in tasks}
    if job.cancelled is not None:
        return State.CANCELLED if job.ended else State.STOPPING
    if job.ended:
        return State.FAILED if State.FAILED in states else State.SUCCEEDED
    # A gang is as far as its worst task. Other jobs run while any of their tasks does.
    order = [State.UNKNOWN, State.STOPPING, State.STARTING, State.RUNNING]
    if not job.spec.gang:
        order = [State.RUNNING, State.STARTING, State.STOPPING, State.UNKNOWN]
    return next((state for state in order if state in states), State.PENDING)


def _is_in_trouble(job: Job, view: TaskView) -> bool:
    attempt = job.tasks[view.rank].attempts[-1]
    has_erred = view.reason is not None and view.reason.code == GPU_ERROR
    return has_erred or any((attempt.stall, attempt.fault, attempt.idle))


def _telling(job: Job, tasks: list[TaskView]) -> TaskView | None:
    """The task that best accounts for the job's state."""
    if len(tasks) == 1:
        return tasks[0]
    if job.culprit is not None and job.ended:
        return tasks[job.culprit]
    # A sweep's queue or its failed tasks must not hide one that runs, and is in trouble.
    running = (task for task in tasks if task.state is State.RUNNING and task.reason)
    troubled = next((task for task in running if _is_in_trouble(job, task)), None)
    if troubled and not any(task.state in (State.UNKNOWN, State.STOPPING) for task in tasks):
        return troubled
    order = [State.UNKNOWN, State.STOPPING, State.PENDING, State.STARTING, State.FAILED]
    order += [State.CANCELLED, State.RUNNING, State.SUCCEEDED]

    def precedence(task: TaskView) -> tuple[int, bool]:
        return order.index(task.state), task.reason is None or task.reason.code == GANG_STOPPED

    return min(tasks, key=precedence, default=None)
