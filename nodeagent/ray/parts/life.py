"""One life of a head or a worker: from its first command until a process of it dies or hangs."""

import asyncio
import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn, Protocol

from nodeagent import clock
from nodeagent.errors import Reason
from nodeagent.exec.keeper import processes
from nodeagent.exec.racing import first_of, for_ever, readable
from nodeagent.ray.parts.exchange import Note
from nodeagent.ray.parts.post import Failure, Mishap
from nodeagent.ray.parts.preparation import Preparation
from nodeagent.ray.parts.probe import Answer, knock, listening_ports
from nodeagent.ray.parts.sandbox import Sandbox
from nodeagent.ray.parts.script import Script

STARTS_WITHIN = 180.0
HUNG_AFTER = 30.0
PROBE_EVERY = 5.0
ASKS_WITHIN = 20.0
"""After the last command, which may have left `ray start` running in the background."""
LAST_COMMANDS_WITHIN = 2.0
UNHOOKED_FOR = 60.0
"""Less than this may be a setup command's trial of `ray.init()`."""
_LOOK_EVERY = 0.25


@dataclass(frozen=True, slots=True)
class Running:
    started: Note
    processes: Mapping[str, processes.Process]


class Role(Protocol):
    """What differs between a head and a worker."""

    vital: tuple[str, ...]
    """The processes without which it is dead."""

    async def clearance(self) -> dict[str, object]:
        """Waits until Ray may start, and gives the hook's answer."""

    async def still_cleared(self) -> NoReturn:
        """Raises when what it was cleared for has changed."""

    async def serve(self, ray: Running) -> NoReturn: ...

    async def is_serving(self, ray: Running) -> None:
        """Waits for what `ray start` has not waited for."""

    def remark(self, ray: Running) -> Reason | None: ...


class Life:
    def __init__(
        self, preparation: Preparation, sandbox: Sandbox, role: Role, variables: Mapping[str, str]
    ) -> None:
        self._post, self._sandbox, self._role = preparation.post, sandbox, role
        self._script = Script(preparation, sandbox, variables)
        self._performed = asyncio.Event()
        self._trouble: Failure | None = None
        self.ray: Running | None = None

    async def live(self) -> None:
        async with self._sandbox.opened():
            try:
                await first_of(self._perform(), self._attend())
            finally:
                self.ray = None

    async def _perform(self) -> NoReturn:
        while True:
            try:
                await self._script.perform()
                self._performed.set()
                await for_ever()
            except Failure as failure:
                # The note that Ray has started may be on its way, and so may word that it died.
                await asyncio.sleep(2 * _LOOK_EVERY)
                if self.ray is None:
                    raise
                self._trouble = failure
                self._performed.set()
            while not self._post.take_nudge():
                await asyncio.sleep(_LOOK_EVERY)
            self._trouble = None
            self._performed.clear()

    async def _attend(self) -> NoReturn:
        while True:
            asking = asyncio.ensure_future(self._script.asked())
            await first_of(asking, self._never_asked())
            answer = await self._role.clearance()
            self._sandbox.exchange.write(
                f"answer-{asking.result().id}", answer | {"running": False}
            )
            try:
                await first_of(self._start_and_watch(), self._role.still_cleared())
            except Mishap as mishap:
                if mishap.code != "process_ended" or not self._script.is_stopping_ray:
                    raise
            self.ray, self._script.quiet = None, False

    async def _never_asked(self) -> NoReturn:
        hooked_at = busy_at = clock.now()
        while True:
            await asyncio.sleep(1.0)
            now, unhooked = clock.now(), self._sandbox.find("raylet")
            hooked_at = hooked_at if unhooked else now
            busy_at = busy_at if self._performed.is_set() else now
            if unhooked and (now - hooked_at > UNHOOKED_FOR or now - busy_at > ASKS_WITHIN):
                remedy = "let `ray start` keep its environment, with no sudo, su or `env -i`"
                message = f"Ray was started without our hook, so it cannot be taken over; {remedy}"
                raise Failure("hook_lost", message, self._script.tail())
            if now - busy_at > ASKS_WITHIN:
                message = "every command has ended, and none left Ray running"
                raise Failure("ray_not_started", message, self._script.tail())

    async def _start_and_watch(self) -> None:
        self._post.step("starting_ray", "starting Ray")
        starting = asyncio.ensure_future(self._sandbox.exchange.next_note("started", "failed"))
        await first_of(starting, self._watch_start())
        ray = self.ray = self._started(starting.result())
        self._script.quiet = True
        watches = [self._watch(name, process) for name, process in ray.processes.items()]
        await first_of(*watches, self._role.serve(ray), self._report(ray), self._decline_more())

    async def _watch_start(self) -> NoReturn:
        """`ray start` would wait for a dead GCS for as long as we have told Ray to be patient."""
        seen, give_up_at = set[str](), clock.now() + STARTS_WITHIN
        while clock.now() < give_up_at:
            found = set(self._sandbox.find(*self._role.vital))
            for name in seen - found:
                # So that `ray start` can say why, if it knows.
                await asyncio.sleep(1.0)
                raise Mishap("process_ended", f"{name} ended as it started", self._script.tail())
            seen |= found
            await asyncio.sleep(_LOOK_EVERY)
        message = f"`ray start` has not ended within {STARTS_WITHIN:g} s"
        raise Failure("ray_start_hung", message, self._script.tail())

    def _started(self, note: Note) -> Running:
        if note.kind == "failed":
            raise Failure(
                "ray_start_failed", f"`ray start` failed: {note.error}", self._script.tail()
            )
        found = self._sandbox.find(*self._role.vital)
        for name in set(self._role.vital) - set(found):
            raise Mishap("process_ended", f"{name} ended as it started", self._script.tail())
        env = note.env | {"RAY_ADDRESS": self._post.cluster.address}
        self._sandbox.exchange.write("context", {"env": env, "cwd": note.cwd})
        return Running(note, found)

    async def _watch(self, name: str, process: processes.Process) -> NoReturn:
        if await first_of(ended(process), self._hung(process)):
            raise Mishap("process_hung", f"{name} has not answered for {HUNG_AFTER:g} s")
        raise Mishap("process_ended", f"{name} ended")

    async def _hung(self, process: processes.Process) -> None:
        for port in listening_ports(process.pid)[:1]:
            ip = (await self._post.outlook()).ip
            # Twice, since this process or the whole host may be what stood still.
            silent = 0
            while silent < 2:
                await asyncio.sleep(0 if silent else PROBE_EVERY)
                silent = silent + 1 if await knock(ip, port, HUNG_AFTER / 2) is Answer.NONE else 0
            return
        await for_ever()

    async def _report(self, ray: Running) -> NoReturn:
        await self._role.is_serving(ray)
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LAST_COMMANDS_WITHIN):
                    await self._performed.wait()
            self._post.ready("running", self._role.remark(ray), self._trouble)
            await asyncio.sleep(1.0)

    async def _decline_more(self) -> NoReturn:
        while True:
            note = await self._script.asked()
            self._sandbox.exchange.write(f"answer-{note.id}", {"running": True})


async def ended(process: processes.Process) -> None:
    if (pidfd := processes.open_pidfd(process.pid, process.ticks)) is not None:
        try:
            await readable(pidfd)
        finally:
            os.close(pidfd)
