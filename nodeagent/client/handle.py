"""What a program can do with one job."""

import contextlib
import copy
import io
import logging
import math
import operator
import os
import socket
import threading
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

from nodeagent.client.connection import CHANGE_PASSING, READ_PASSING, AgentConnection, route
from nodeagent.client.follow import changes, follow
from nodeagent.client.logs import LogReader, require_logs
from nodeagent.client.records import JobInfo, TaskInfo
from nodeagent.client.submission import JobSender
from nodeagent.client.tasks import tasks_of
from nodeagent.errors import Refusal

COPY_STALLED_AFTER = 600.0
"""The agent may walk millions of files before it sends the next."""

log = logging.getLogger("nodeagent.client")


@dataclass(frozen=True)
class JobHandle:
    """A job's id, and the way to its agent. Each method asks the agent anew."""

    id: str
    _connection: AgentConnection = field(repr=False, compare=False)

    def info(self) -> JobInfo:
        """The job as it stands now."""
        ask = partial(self._connection.get, route("jobs", self.id))
        return JobInfo.from_json(self._connection.retrying(ask, log.warning))

    def explain(self, *, task: int | None = None) -> JobInfo:
        """As `info`, and with the `story` that `nodeagentctl explain` tells."""
        ask = partial(self._connection.get, route("jobs", self.id, story=1, task=task))
        return JobInfo.from_json(self._connection.retrying(ask, log.warning))

    def tasks(self) -> Iterator[TaskInfo]:
        """Every task, in order. Those of a large array are fetched a thousand at a time."""
        return tasks_of(self._connection, self.info(), log.warning)

    def wait(self, timeout: float | None = None) -> int:
        """Gives the job's exit code once it has ended, as `nodeagentctl wait` does.

        After `timeout` seconds it raises `timed_out`, which is also a TimeoutError.
        """
        seconds = math.inf if timeout is None else timeout
        versions = changes(self._connection, JobInfo(id=self.id), log.warning, seconds)
        return next(job.outcome for job in versions if job.outcome is not None)

    def logs(
        self, *, task: int | None = None, attempt: int | None = None, tail: int | None = None
    ) -> str:
        """The output so far, as `nodeagentctl logs` prints it. Empty until the job starts."""
        require_logs(self._connection, job := self.info(), log.warning, task)
        output, tag = io.BytesIO(), task is None and job.task_count > 1
        open_log = partial(LogReader, self._connection, output.write, log.warning, self.id)
        for each in tasks_of(self._connection, job, log.warning, task, started=True):
            reader = open_log(each.rank, attempt or each.attempt, tag, tail)
            self._connection.retrying(reader.run, log.warning)
        return output.getvalue().decode(errors="replace")

    def follow(
        self, *, task: int | None = None, tail: int | None = None
    ) -> Generator[str, None, None]:
        """Each line of output as it is written, until the job ends. Leaving early is harmless."""
        require_logs(self._connection, job := self.info(), log.warning, task)
        # A connection of its own, since closing that is what stops the threads that use it.
        connection = copy.copy(self._connection)
        # The threads wait while this is full, so a slow reader costs no memory.
        inlet, outlet = socket.socketpair()
        writing = threading.Lock()
        errors: list[Exception] = []

        def write(data: bytes) -> None:
            with writing:
                inlet.sendall(data, socket.MSG_NOSIGNAL)

        def pump() -> None:
            open_log = partial(LogReader, connection, write, log.warning)
            ranks = None if task is None else [task]
            try:
                follow(connection, job, open_log, log.warning, ranks, lines=tail)
            except Exception as error:  # noqa: BLE001 - it is raised again in the reader's thread
                errors.append(error)
            with contextlib.suppress(OSError):  # The reader has left.
                inlet.shutdown(socket.SHUT_WR)

        with inlet, outlet, contextlib.closing(connection):
            threading.Thread(target=pump, daemon=True).start()
            with outlet.makefile(encoding="utf-8", errors="replace", newline="") as lines:
                yield from lines
        if errors:
            raise errors[0]

    def cancel(self) -> JobInfo:
        """Asks the job to stop, and does not wait for that. One that has ended stays as it is."""
        return self._change("cancel")

    def cancel_tasks(self, tasks: int | str | Iterable[int]) -> JobInfo:
        """As `cancel`, for some tasks of an array: an index, several, or text as in "3,20-29"."""
        if not isinstance(tasks, int | str):
            from nodeagent.model.indexes import ranges_of, ranges_text

            tasks = ranges_text(ranges_of(sorted(set(map(operator.index, tasks)))))
        return self._change("tasks/cancel", {"tasks": str(tasks)})

    def hold(self) -> JobInfo:
        """It starts no task until it is released. What it runs already goes on."""
        return self._change("hold")

    def release(self) -> JobInfo:
        """Ends a hold. Only an admin can end an admin's."""
        return self._change("release")

    def set_priority(self, priority: int) -> JobInfo:
        """Yours orders only your own jobs. An admin's counts among everyone's."""
        return self._change("priority", {"priority": priority})

    def _change(self, verb: str, body: object = None) -> JobInfo:
        # The key tells the connection that asking twice does no harm.
        target = route("jobs", self.id, *verb.split("/"))
        ask = partial(self._connection.post, target, body, key=self.id)
        return JobInfo.from_json(self._connection.retrying(ask, log.warning, CHANGE_PASSING))

    def rerun(self, *, failed: bool = False, cancelled: bool = False) -> "JobHandle":
        """A new job like this one, or of only its failed or cancelled tasks, by their indexes."""
        sender = JobSender(self._connection, log.warning, log.info)
        body = {"failed": failed, "cancelled": cancelled}
        return JobHandle(sender.send(route("jobs", self.id, "rerun"), body).id, self._connection)

    def copy(
        self,
        path: str | os.PathLike[str],
        destination: str | os.PathLike[str],
        *,
        task: int | None = None,
    ) -> None:
        """Copies `path` from a task's working folder, by default the first's, as `cp` does.

        With "" for `path`, it copies all that the task wrote into the folder `destination`.
        """
        from nodeagent.client.download import download

        paths = os.fspath(path), os.fspath(destination)
        fetch = partial(download, self._connection, self.id, task, None, *paths, COPY_STALLED_AFTER)
        caveats = fetch(remark=log.warning, passing=READ_PASSING).caveats
        for caveat in caveats:
            log.warning(f"{caveat.message}.")
        if missing := [f"{caveat.message}." for caveat in caveats if caveat.missing]:
            raise Refusal("incomplete_copy", " ".join(missing))
