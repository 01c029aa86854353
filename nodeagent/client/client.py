"""The way into a cluster for a Python program."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Self

from nodeagent.client.choice import choose_connection
from nodeagent.client.connection import CHANGE_PASSING, route
from nodeagent.client.handle import JobHandle, log
from nodeagent.client.job_lists import PARTIAL, filters, get_jobs
from nodeagent.client.moments import as_duration_or_moment
from nodeagent.client.records import CancelledInfo, ClusterStatus, JobInfo, UsageInfo
from nodeagent.client.submission import JobSender
from nodeagent.errors import Refusal
from nodeagent.wording import count


class PartlySubmitted(Refusal):
    """A request of `submit_many` has failed. Its code is the cause's."""

    def __init__(self, cause: Refusal, submitted: list[JobHandle]) -> None:
        before = f" The first {count(len(submitted), 'job')} had been taken." if submitted else ""
        super().__init__(cause.code, cause.message + before)
        self._cause, self.submitted = cause, submitted

    def __reduce__(self) -> tuple[object, ...]:
        return PartlySubmitted, (self._cause, self.submitted)


class Client:
    """Talks to this host's agent as the program's user, or over SSH as the user who logs in.

    Threads may share one, and it still works after a fork. Its calls carry on through an election
    or the agent's restart, and every failure is a `Refusal`.
    """

    def __init__(
        self,
        socket: str | os.PathLike[str] | None = None,
        *,
        ssh: str | Sequence[str] | None = None,
    ) -> None:
        """`ssh` is "[USER@]HOST", or several hosts of one cluster. It logs in when first used.

        With neither argument, it uses the agent that `nodeagentctl` would.
        """
        hosts = ssh if ssh is None or isinstance(ssh, str) else ",".join(ssh)
        self._connection = choose_connection(os.fspath(socket or ""), hosts, log.warning)
        if not self._connection.is_remote:
            self._connection.path = os.path.abspath(os.path.expanduser(self._connection.path))

    def submit(self, /, **keys: object) -> JobHandle:
        """Takes a job file's keys, and returns once the job is on a majority of voters' disks.

        As with `nodeagentctl run`, a process gets the current folder, the virtual environment and
        the variables that are not secrets, unless it has `inherit=False`. From another machine it
        gets none of them, and only `upload` sends files.
        """
        from nodeagent.client.preparation import JobPreparer

        body, upload = JobPreparer(self._connection, log.warning).prepare(keys)
        sender = JobSender(self._connection, log.warning, log.info)
        job = sender.send(route("jobs"), sender.attach(body, upload))
        return JobHandle(job.id, self._connection)

    def submit_many(self, jobs: Iterable[Mapping[str, object]]) -> list[JobHandle]:
        """Each job is a map of what `submit` takes. They are queued in order, 500 to a request.

        All are checked before any is sent. If a later request fails, PartlySubmitted has the jobs
        that were taken.
        """
        from nodeagent.client.batch import prepare_all, send_all
        from nodeagent.client.preparation import JobPreparer

        sender = JobSender(self._connection, log.warning, log.info)
        bodies = prepare_all(jobs, JobPreparer(self._connection, log.warning), sender)
        handles: list[JobHandle] = []
        try:
            for job_id in send_all(sender, bodies):
                handles.append(JobHandle(job_id, self._connection))
        except Refusal as refusal:
            raise PartlySubmitted(refusal, handles) from None
        return handles

    def job(self, id_or_name: str) -> JobHandle:
        """A name that several unfinished jobs share is refused."""
        found = self._get(route("jobs", id_or_name.strip(), unique=1))
        return JobHandle(found["id"], self._connection)

    def jobs(
        self,
        *,
        mine: bool = False,
        owner: str | None = None,
        state: str | Iterable[str] = (),
        name: str | None = None,
        since: str | datetime | timedelta | None = None,
        search: str | None = None,
        queue: bool = False,
        limit: int | None = None,
        finished: int | None = None,
    ) -> list[JobInfo]:
        """Oldest first, and filtered as by the options of `nodeagentctl jobs`.

        `finished` keeps only so many of those that have ended.
        """
        wanted = {**filters(mine, owner, state, name, since, search), "finished": finished}
        ask = partial(get_jobs, self._connection, wanted, limit, queue)
        if (page := self._connection.retrying(ask, log.warning)).partial:
            log.warning(PARTIAL)
        return list(map(JobInfo.from_json, page.jobs))

    def cancel_mine(self) -> CancelledInfo:
        """Asks all your unfinished jobs to stop, but no service, and does not wait for that."""

        def ask() -> Any:
            with self._connection.open("POST", route("cancel-mine"), b"", timeout=None) as answer:
                return json.load(answer)

        return CancelledInfo.from_json(self._connection.retrying(ask, log.warning, CHANGE_PASSING))

    def status(self) -> ClusterStatus:
        """The head, quorum, nodes, GPUs, and whatever is wrong."""
        return ClusterStatus.from_json(self._get(route("status")))

    def usage(self, since: str | datetime | timedelta | None = None) -> list[UsageInfo]:
        """Each owner's GPU-hours, the most first. `since` is a time, or a duration such as "7d"."""
        since = None if since is None else as_duration_or_moment(since)
        return [UsageInfo.from_json(each) for each in self._get(route("usage", since=since))]

    def close(self) -> None:
        """Hangs up for good. Jobs go on."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _get(self, target: str) -> Any:
        return self._connection.retrying(partial(self._connection.get, target), log.warning)
