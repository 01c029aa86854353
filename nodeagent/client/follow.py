"""Following a job to its end, across its attempts, elections and the agent's restarts."""

import json
import math
import queue
import threading
import time
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import chain

from nodeagent.client.connection import ANSWER_WITHIN, READ_PASSING, AgentConnection, Remark, route
from nodeagent.client.logs import LogReader
from nodeagent.client.records import JobInfo, TaskInfo
from nodeagent.client.tasks import EndedTasks, tasks_of
from nodeagent.errors import Refusal

MAX_LOGS_AT_ONCE = 100
MAX_LOGS_WAITING = 2000
"""Each has a thread."""
LOOK_AT_A_LARGE_ARRAY_EVERY = 0.25
"""Some task of it has always just changed."""
_FIRST_ANSWER_WITHIN = 5.0
OpenLog = Callable[[str, int, int, bool, int | None], LogReader]
"""Takes the job's id, the rank, the attempt, and a reader's `tag` and `lines`."""


class WaitTimedOut(Refusal, TimeoutError):
    """The job goes on."""

    def __reduce__(self) -> tuple[object, ...]:
        return WaitTimedOut, (self.code, self.message)


def changes(
    connection: AgentConnection, job: JobInfo, remark: Remark, timeout: float = math.inf
) -> Iterator[JobInfo]:
    """`job`, and then each later version of it, up to the one in which it has ended."""
    deadline = time.monotonic() + timeout

    def ask() -> JobInfo:
        revision, left = job.raw.get("revision"), deadline - time.monotonic()
        # However short the timeout, a job that has already ended is not reported as timed out.
        within = min(left if revision else max(left, _FIRST_ANSWER_WITHIN), ANSWER_WITHIN)
        if within > 0:
            try:
                target = route("jobs", job.id, after=revision)
                with connection.open("GET", target, timeout=within) as response:
                    return JobInfo.from_json(json.load(response))
            except Refusal as refusal:
                if time.monotonic() < deadline or refusal.code not in READ_PASSING:
                    raise
        why = f": {job.reason.message.rstrip('.')}" if job.reason else ""
        raise WaitTimedOut("timed_out", f"Job {job.id} is still {job.state}{why}.")

    yield job
    while not job.ended:
        if not job.has_every_task:
            time.sleep(LOOK_AT_A_LARGE_ARRAY_EVERY)
        job = connection.patiently(ask, lambda text: remark(f"nodeagent: {text}"))
        yield job


def follow(
    connection: AgentConnection,
    job: JobInfo,
    open_log: OpenLog,
    remark: Remark,
    ranks: Collection[int] | None = None,
    first_attempt: int | None = None,
    lines: int | None = None,
    on_change: Callable[[JobInfo], None] = lambda job: None,
) -> JobInfo:
    """Returns the job once it, or each of `ranks`, has ended. With no ranks it reads no output.

    Output starts at `first_attempt`, or else at each task's latest. `lines` leaves out all but so
    many of those that each task has written by now.
    """
    outcomes: queue.SimpleQueue[JobInfo | Exception] = queue.SimpleQueue()
    readers: dict[int, threading.Thread] = {}
    next_attempts: dict[int, int] = {}
    slots, threads = threading.Semaphore(MAX_LOGS_AT_ONCE), threading.Semaphore(MAX_LOGS_WAITING)
    ended_tasks = EndedTasks(connection, remark)

    def in_background(work: Callable[[], object]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except Exception as error:  # noqa: BLE001 - it is raised again in the caller's thread
                outcomes.put(error)

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        return thread

    def read(log: LogReader, earlier: threading.Thread | None) -> None:
        if earlier is not None:
            earlier.join()
        with slots:
            try:
                log.follow()
            except Refusal as refusal:
                # An attempt that is too old to be kept is no reason to miss the later ones.
                if refusal.code != "no_such_attempt":
                    raise
                remark(refusal.message)
            finally:
                threads.release()

    def catch_up(task: TaskInfo, tag: bool, is_first_look: bool) -> None:
        start = first_attempt or max(task.attempt if is_first_look else 1, task.first_attempt)
        last_begun = task.attempt - 1 if task.state == "starting" else task.attempt
        for attempt in range(next_attempts.setdefault(task.rank, start), last_begun + 1):
            log = open_log(job.id, task.rank, attempt, tag, lines if is_first_look else None)
            threads.acquire()
            readers[task.rank] = in_background(partial(read, log, readers.get(task.rank)))
            next_attempts[task.rank] = attempt + 1
        if len(readers) > 2 * MAX_LOGS_WAITING:
            for rank in [rank for rank, reader in readers.items() if not reader.is_alive()]:
                del readers[rank]

    def chosen_in(latest: JobInfo) -> list[TaskInfo]:
        return [task for rank in ranks or () for task in tasks_of(connection, latest, remark, rank)]

    def watch() -> None:
        for latest in changes(connection, job, remark):
            chosen = connection.patiently(partial(chosen_in, latest), remark)
            tasks = chain(latest.tasks, ended_tasks.new_in(latest)) if ranks is None else chosen
            for task in tasks:
                catch_up(task, ranks is None and latest.task_count > 1, latest is job)
            if latest.ended or (ranks and all(task.ended for task in chosen)):
                break
            on_change(latest)
        for reader in readers.values():
            reader.join(ANSWER_WITHIN)
            while reader.is_alive():
                # A log may be silent for any time, so only a question finds a frozen agent.
                connection.patiently(partial(connection.get, route("status")), lambda text: None)
                reader.join(ANSWER_WITHIN)
        outcomes.put(latest)

    in_background(watch)
    if isinstance(outcome := outcomes.get(), Exception):
        raise outcome
    return outcome
