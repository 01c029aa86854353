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
from nodeagent.client.records import JobInfo, TaskInfo
from nodeagent.client.tasks import tasks_of
from nodeagent.client.tunnel import NOT_YET, pass_on, port_route, too_old
from nodeagent.ctl.follow import Narrator
from nodeagent.ctl.screen import Json, remark, say
from nodeagent.errors import Refusal
from nodeagent.exec.racing import first_of, for_ever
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
        self._restarting = asyncio.Event()

    async def run(self, ports: Sequence[tuple[int | None, int]]) -> None:
        """Each pair is a local port, if one was asked for, and the task's."""
        # Whose job it is comes before all else.
        await self._threads(self._look, ports[0][1])
        if ending := _ending(self._job, self._task_in(self._job)):
            raise Refusal("not_running", ending)
        with contextlib.ExitStack() as stack:
            served = []
            for local, port in ports:
                if local is None and not self._client.is_remote:
                    served.append(partial(self._serve_on_a_host, port))
                else:
                    here = stack.enter_context(_listen(local, port))
                    served.append(partial(self._serve, here, port))
            await first_of(self._await_end(), *(serve() for serve in served))

    async def _serve(self, here: LocalPort, port: int) -> None:
        self._show(here, port, await self._await_listener(port))
        await here.serve(partial(self._pass_on, port), self._tell)

    async def _serve_on_a_host(self, port: int) -> None:
        """The task may come to this very host, so its port is left free whenever it starts."""
        while True:
            place = await self._await_listener(port)
            self._restarting.clear()
            with _listen_on_a_host(port) as here:
                self._show(here, port, place)
                in_the_way = self._restarting.wait() if here.port == port else for_ever()
                await first_of(here.serve(partial(self._pass_on, port), self._tell), in_the_way)

    async def _await_listener(self, port: int) -> Json:
        while (place := await self._threads(self._look, port)) is None:
            await asyncio.sleep(_LOOK_EVERY)
        return place

    def _show(self, here: LocalPort, port: int, place: Json) -> None:
        if self._as_json:
            return say(json.dumps({"local_port": here.port, "port": port, **place}))
        whose = f"task {place['rank']} of " if self._job.task_count > 1 else ""
        where = f"port {port} of {whose}job {self._job.id}, on {place['node']}"
        say(f"127.0.0.1:{here.port} leads to {where}.")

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
        ending = await Threads("job", 1)(self._follow, asyncio.get_running_loop())
        self._over = True
        # What the task wrote before it ended may still be on its way.
        give_up_at = clock.now() + _DRAIN_SECONDS
        while self._connections and clock.now() < give_up_at:
            await asyncio.sleep(_LOOK_EVERY / 5)
        remark(ending)

    def _follow(self, loop: asyncio.AbstractEventLoop) -> str:
        narrator, running = Narrator(self._job), None
        for job in changes(self._client, self._job, remark):
            task = self._task_in(job)
            if ending := _ending(job, task):
                return ending
            was_running = running
            running = task.attempt if task and task.state in ("running", "stopping") else None
            if was_running not in (None, running):
                loop.call_soon_threadsafe(self._restarting.set)
            narrator.tell(job)
        raise AssertionError("the last version of a job has ended")

    def _task_in(self, job: JobInfo) -> TaskInfo | None:
        if self._task is None:
            return next(iter(job.tasks), None)
        find = partial(tasks_of, self._client, job, remark, self._task)
        return self._client.patiently(lambda: next(find(), None), remark)

    def _tell(self, text: str, again_after: float = _REPEAT_AFTER) -> None:
        """A browser opens many connections, and each may meet the same trouble."""
        if text not in self._told_at or clock.now() - self._told_at[text] > again_after:
            self._told_at[text] = clock.now()
            remark(f"nodeagent: {text}")


def _ending(job: JobInfo, task: TaskInfo | None) -> str | None:
    if job.ended:
        return f"Job {job.id} has ended ({job.state})."
    if job.array is not None and task is not None and task.ended:
        return f"Task {task.rank} of job {job.id} has ended ({task.state})."
    return None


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
