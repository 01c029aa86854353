"""What `forward` does: it serves each port, tells what it waits for, and ends with the job."""

import asyncio
import contextlib
import json
import math
import socket
from collections.abc import Sequence
from functools import partial

from nodeagent import clock
from nodeagent.client.connection import AgentConnection
from nodeagent.client.follow import changes
from nodeagent.client.local_port import LocalPort
from nodeagent.client.records import JobInfo
from nodeagent.client.tasks import tasks_of
from nodeagent.client.tunnel import NOT_YET, pass_on, port_route, too_old
from nodeagent.ctl.follow import Narrator
from nodeagent.ctl.screen import Json, remark, say
from nodeagent.errors import Refusal
from nodeagent.exec.racing import first_of
from nodeagent.exec.threads import Threads

_LOOK_EVERY = 0.5
_REPEAT_AFTER = 60.0
_DRAIN_SECONDS = 30.0
_TOLD_WITH_THE_JOB = ("not_started", "not_running")


class ForwardedPorts:
    def __init__(
        self, client: AgentConnection, job: JobInfo, task: int | None, as_json: bool
    ) -> None:
        self._client, self._job, self._task, self._as_json = client, job, task, as_json
        self._threads = Threads("forward", 4)
        self._told_at: dict[str, float] = {}
        self._connections = 0
        self._over = False

    async def run(self, ports: Sequence[tuple[int | None, int]]) -> None:
        """Each pair is a local port, if one was asked for, and the task's."""
        # Whose job it is comes before all else.
        await self._threads(self._look, ports[0][1])
        if ending := self._ending(self._job):
            raise Refusal("not_running", ending)
        with contextlib.ExitStack() as stack:
            served = []
            for local, port in ports:
                # On a host, the task may be about to listen on that very port.
                later = local is None and not self._client.is_remote
                here = None if later else stack.enter_context(_listen(local, port))
                served.append(partial(self._serve, here, port))
            await first_of(self._await_end(), *(serve() for serve in served))

    async def _serve(self, here: LocalPort | None, port: int) -> None:
        while (place := await self._threads(self._look, port)) is None:
            await asyncio.sleep(_LOOK_EVERY)
        with here or _listen_on_a_host(port) as here:
            if self._as_json:
                say(json.dumps({"local_port": here.port, "port": port, **place}))
            else:
                whose = f"task {place['rank']} of " if self._job.task_count > 1 else ""
                say(
                    f"127.0.0.1:{here.port} leads to port {port} of {whose}job {self._job.id}, "
                    f"on {place['node']}."
                )
            await here.serve(partial(self._pass_on, port), self._tell)

    async def _pass_on(self, port: int, connection: socket.socket) -> None:
        self._connections += 1
        try:
            target = port_route(self._job.id, port, self._task)
            await pass_on(self._client, target, self._tell, connection, lambda: not self._over)
        finally:
            self._connections -= 1

    def _look(self, port: int) -> Json | None:
        """Where the task is, if it listens."""
        try:
            return self._client.get(port_route(self._job.id, port, self._task))
        except Refusal as refusal:
            if refusal.code == "not_found":
                raise too_old() from None
            if refusal.code not in NOT_YET:
                raise
            if refusal.code not in _TOLD_WITH_THE_JOB:
                self._tell(f"{refusal.message} Waiting.", again_after=math.inf)
            return None

    async def _await_end(self) -> None:
        ending = await Threads("job", 1)(self._follow)
        self._over = True
        # What the task wrote before it ended may still be on its way.
        give_up_at = clock.now() + _DRAIN_SECONDS
        while self._connections and clock.now() < give_up_at:
            await asyncio.sleep(_LOOK_EVERY / 5)
        remark(ending)

    def _follow(self) -> str:
        narrator = Narrator(self._job)
        for job in changes(self._client, self._job, remark):
            if ending := self._ending(job):
                return ending
            narrator.tell(job)
        raise AssertionError("the last version of a job has ended")

    def _ending(self, job: JobInfo) -> str | None:
        if job.ended:
            return f"Job {job.id} has ended ({job.state})."
        if job.array is None:
            return None
        rank = job.tasks[0].rank if self._task is None and job.tasks else self._task
        for task in self._client.patiently(
            lambda: list(tasks_of(self._client, job, remark, rank)), remark
        ):
            if task.ended:
                return f"Task {rank} of job {job.id} has ended ({task.state})."
        return None

    def _tell(self, text: str, again_after: float = _REPEAT_AFTER) -> None:
        """A browser opens many connections, and each may meet the same trouble."""
        if text not in self._told_at or clock.now() - self._told_at[text] > again_after:
            self._told_at[text] = clock.now()
            remark(f"nodeagent: {text}")


def _listen(local: int | None, port: int) -> LocalPort:
    try:
        return LocalPort(port if local is None else local)
    except Refusal as refusal:
        advice = f"Name another, as in LOCAL:{port}, or write 0:{port} for any that is free."
        raise Refusal(refusal.code, f"{refusal.message} {advice}") from None


def _listen_on_a_host(port: int) -> LocalPort:
    try:
        return LocalPort(port)
    except Refusal as refusal:
        remark(f"nodeagent: {refusal.message} Using another.")
        return LocalPort(0)
