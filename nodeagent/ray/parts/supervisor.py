"""Runs a head or a worker, from its first command until a process of it dies or hangs."""

import asyncio
import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn, Protocol

from nodeagent import clock
from nodeagent.errors import Reason
from nodeagent.exec.keeper import processes
from nodeagent.exec.keeper.sandbox import SANDBOX_VARIABLE, name_sandbox
from nodeagent.exec.racing import first_of, for_ever, readable
from nodeagent.ray.config import DASHBOARD_OFF, Part
from nodeagent.ray.parts.command_runner import ASKS_WITHIN, CommandRunner
from nodeagent.ray.parts.context import PartFailure, TransientFailure
from nodeagent.ray.parts.libraries import library_defaults
from nodeagent.ray.parts.preparation import Preparation
from nodeagent.ray.parts.probe import ProbeResult, listening_ports, probe
from nodeagent.ray.parts.sandbox import Sandbox
from nodeagent.ray.parts.shared_folder import HookMessage
from nodeagent.ray.parts.trial import LiveRay
from nodeagent.ray.parts.updater import PartUpdater
from nodeagent.ray.plan import Ports
from nodeagent.ray.ports import agent_ports

STARTS_WITHIN = 180.0
HUNG_AFTER = 30.0
PROBE_EVERY = 5.0
START_EXITS_WITHIN = 15.0
LAST_COMMANDS_WITHIN = 2.0
UNHOOKED_FOR = 60.0
"""Less than this may be a setup command's trial of `ray.init()`."""
_LOOK_EVERY = 0.25


@dataclass(frozen=True, slots=True)
class RunningRay:
    started: HookMessage
    processes: Mapping[str, processes.Process]


class RayRole(Protocol):
    """What differs between a head and a worker."""

    vital: tuple[str, ...]
    """The processes without which it is dead."""

    async def start_options(self) -> dict[str, object]:
        """Waits until Ray may start, and gives the hook's answer."""

    async def watch_dependencies(self) -> NoReturn:
        """Raises when the state of Ray that it started on is gone."""

    async def serve(self, ray: RunningRay) -> None: ...

    async def until_serving(self, ray: RunningRay) -> None:
        """Waits for what `ray start` has not waited for."""

    def remark(self, ray: RunningRay) -> Reason | None: ...


class RaySupervisor:
    def __init__(
        self,
        preparation: Preparation,
        sandbox: Sandbox,
        role: RayRole,
        variables: Mapping[str, str],
    ) -> None:
        self._context, self._sandbox, self._role = preparation.context, sandbox, role
        self._commands = CommandRunner(preparation, sandbox, variables)
        self._commands_ended = asyncio.Event()
        self._failed_command: PartFailure | None = None
        self.ray: RunningRay | None = None

    async def run(self) -> None:
        async with self._sandbox.opened():
            # The head names its own, once it is fit to be paused.
            first = processes.find(self._sandbox.first_pid)
            if first and self._context.config.part is Part.WORKER:
                with contextlib.suppress(OSError):
                    name_sandbox(os.environ[SANDBOX_VARIABLE], first, [])
            await first_of(self._run_commands(), self._answer_hook())

    async def _run_commands(self) -> NoReturn:
        while True:
            try:
                await self._commands.run()
                self._commands_ended.set()
                await for_ever()
            except PartFailure as failure:
                # The message that Ray has started may be on its way, and so may word that it died.
                await asyncio.sleep(2 * _LOOK_EVERY)
                if self.ray is None:
                    raise
                self._failed_command = failure
                self._commands_ended.set()
            while not self._context.take_retry_request():
                await asyncio.sleep(_LOOK_EVERY)
            self._failed_command = None
            self._commands_ended.clear()

    async def _answer_hook(self) -> NoReturn:
        while True:
            asking = asyncio.ensure_future(self._commands.asked())
            await first_of(asking, self._never_asked())
            answer = await self._role.start_options()
            cluster, is_head = self._context.cluster, self._context.config.part is Part.HEAD
            answer["defaults"] = library_defaults(cluster)
            answer["agent_ports"] = agent_ports(cluster, is_head)
            self._sandbox.folder.write(f"answer-{asking.result().id}", answer | {"running": False})
            try:
                await first_of(self._start_and_watch(), self._role.watch_dependencies())
            except TransientFailure as failure:
                if failure.code != "process_ended" or not self._commands.is_stopping_ray:
                    raise
            self.ray, self._commands.quiet = None, False

    async def _never_asked(self) -> NoReturn:
        hooked_at = busy_at = clock.now()
        while True:
            await asyncio.sleep(1.0)
            now, unhooked = clock.now(), self._sandbox.find("raylet")
            hooked_at = hooked_at if unhooked else now
            busy_at = busy_at if self._commands_ended.is_set() else now
            if unhooked and (now - hooked_at > UNHOOKED_FOR or now - busy_at > ASKS_WITHIN):
                remedy = "let `ray start` keep its environment, with no sudo, su or `env -i`"
                message = f"Ray was started without our hook, so it cannot be taken over; {remedy}"
                raise PartFailure("hook_lost", message, self._commands.tail())
            if now - busy_at > ASKS_WITHIN:
                message = "every command has ended, and none left Ray running"
                raise PartFailure("ray_not_started", message, self._commands.tail())

    async def _start_and_watch(self) -> None:
        self._context.step("starting_ray", "starting Ray")
        starting = asyncio.ensure_future(self._sandbox.folder.next_message("started", "failed"))
        await first_of(starting, self._watch_start())
        ray = self.ray = self._started(starting.result())
        self._commands.quiet = True
        watches = [self._watch(name, process) for name, process in ray.processes.items()]
        live = LiveRay(
            self._sandbox, self._commands, ray.started.python, lambda: self._failed_command
        )
        updater = PartUpdater(self._context, live)
        await first_of(
            *watches,
            self._role.serve(ray),
            self._report(ray, updater),
            self._decline_more(),
            updater.run(),
        )

    async def _watch_start(self) -> NoReturn:
        """`ray start` would wait for a dead GCS for as long as we have told Ray to be patient."""
        seen, give_up_at = set[str](), clock.now() + STARTS_WITHIN
        while clock.now() < give_up_at:
            found = set(self._sandbox.find(*self._role.vital))
            for name in seen - found:
                # So that `ray start` can say why, if it knows.
                await asyncio.sleep(1.0)
                raise self._ended_early(name)
            seen |= found
            await asyncio.sleep(_LOOK_EVERY)
        message = f"`ray start` has not ended within {STARTS_WITHIN:g} s"
        raise PartFailure("ray_start_hung", message, self._commands.tail())

    def _started(self, message: HookMessage) -> RunningRay:
        if message.kind == "failed":
            raise PartFailure(
                "ray_start_failed", f"`ray start` failed: {message.error}", self._commands.tail()
            )
        found = self._sandbox.find(*self._role.vital)
        for name in set(self._role.vital) - set(found):
            raise self._ended_early(name)
        env = message.env | {"RAY_ADDRESS": self._context.cluster.address}
        self._sandbox.folder.write("context", {"env": env, "cwd": message.cwd})
        return RunningRay(message, found)

    def _ended_early(self, name: str) -> TransientFailure:
        message = f"{name} ended as it started"
        return TransientFailure("process_ended", message, self._commands.tail())

    async def _watch(self, name: str, process: processes.Process) -> NoReturn:
        if await first_of(ended(process), self._hung(process)):
            raise TransientFailure("process_hung", f"{name} has not answered for {HUNG_AFTER:g} s")
        raise TransientFailure("process_ended", f"{name} ended")

    async def _hung(self, process: processes.Process) -> None:
        for port in listening_ports(process.pid)[:1]:
            ip = (await self._context.head_notice()).ip
            # Twice, since this process or the whole host may be what stood still.
            silent = 0
            while silent < 2:
                await asyncio.sleep(0 if silent else PROBE_EVERY)
                result = await probe(ip, port, HUNG_AFTER / 2)
                silent = silent + 1 if result is ProbeResult.SILENT else 0
            return
        await for_ever()

    async def _report(self, ray: RunningRay, updater: PartUpdater) -> NoReturn:
        # On a busy host its exit alone can use up the time in which a next command would fail.
        if not ray.started.flags.get("block") and (start := self._sandbox.find("ray").get("ray")):
            await first_of(ended(start), asyncio.sleep(START_EXITS_WITHIN))
        await self._role.until_serving(ray)
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LAST_COMMANDS_WITHIN):
                    await self._commands_ended.wait()
            remark = self._role.remark(ray)
            if remark is None or remark.code == DASHBOARD_OFF:
                remark = self._ignored_port(ray) or remark
            self._context.ready("running", remark, self._failed_command or updater.failure)
            await asyncio.sleep(1.0)

    def _ignored_port(self, ray: RunningRay) -> Reason | None:
        """To move the GCS's port would restart every worker."""
        cluster, asked = self._context.cluster, ray.started.flags.get("port")
        is_first_head = self._context.config.part is Part.HEAD and not cluster.slot
        if (
            is_first_head
            and cluster.ports.gcs == Ports().gcs
            and asked not in (None, 0, Ports().gcs)
        ):
            remedy = "give it to a `ray start` in head_start_ray_commands too"
            flag = f"--port={str(asked)[:100]}"
            return Reason("flag_ignored", f"{flag} counts only in the file itself; {remedy}")
        return None

    async def _decline_more(self) -> NoReturn:
        while True:
            message = await self._commands.asked()
            self._sandbox.folder.write(f"answer-{message.id}", {"running": True})


async def ended(process: processes.Process) -> None:
    if (pidfd := processes.open_pidfd(process.pid, process.ticks)) is not None:
        try:
            await readable(pidfd)
        finally:
            os.close(pidfd)
