"""An attempt that is a container.

- Its name follows from its key, so it is created once however often that is asked.
- It is started only if the engine says that it has never run. The `container` file is written
  first, so a container that has vanished since is lost, and is not made again.
- One that is not recorded as `prepared` may be half made, and is made anew.
- While the engine is down the attempt keeps its phase, and carries on afterwards.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TypeVar

import structlog

from nodeagent import clock
from nodeagent.background import Background
from nodeagent.errors import Reason, Refusal
from nodeagent.exec import attached, endings
from nodeagent.exec.accounts import Account, owner_account
from nodeagent.exec.attempt import CalledOff
from nodeagent.exec.context import ExecContext
from nodeagent.exec.docker import labels, limits, request, written
from nodeagent.exec.docker.creation import AttemptCreation
from nodeagent.exec.docker.engine import Engine, EngineDown, EngineError
from nodeagent.exec.docker.exec_session import open_container_session
from nodeagent.exec.docker.images import Images
from nodeagent.exec.docker.labels import BY_FORCE, ContainerState
from nodeagent.exec.docker.output import copy_output
from nodeagent.exec.docker.placeholders import Placeholders
from nodeagent.exec.docker.remains import ContainerProcesses
from nodeagent.exec.docker.request import mounts_by_target
from nodeagent.exec.docker.results import ContainerResults
from nodeagent.exec.docker.stop import stop_container
from nodeagent.exec.docker.unfinished import start_tap
from nodeagent.exec.docker.volumes import Volumes
from nodeagent.exec.dying import Remains
from nodeagent.exec.endings import Termination
from nodeagent.exec.endpoints import CopyEndpoint, in_a_container, on_the_host
from nodeagent.exec.host_files import HostFiles
from nodeagent.exec.keeper import records
from nodeagent.exec.keeper.container import first_process
from nodeagent.exec.racing import first_of, for_ever
from nodeagent.exec.session import Session
from nodeagent.exec.store import Unsettled
from nodeagent.exec.stuck import WatchedAttempt
from nodeagent.exec.task_listeners import TaskListeners
from nodeagent.exec.work import WorkFolders
from nodeagent.files import write_durably
from nodeagent.model.reports import AttemptReport, Ending, Written, with_unsaved

T = TypeVar("T")

_RETRY_SECONDS = 0.5
_SALVAGE_SECONDS = 2.0
_KILLED_CODES = (137, 143, 255)
"""SIGKILL, SIGTERM, and what the engine gives a container that it finds dead."""

log = structlog.get_logger()


def _since_boot(wall: float) -> float:
    return clock.now() - max(0.0, time.time() - wall)


class ContainerAttempt(WatchedAttempt):
    def __init__(
        self,
        stored: Unsettled,
        context: ExecContext,
        background: Background,
        on_report: Callable[[AttemptReport], None],
        engine: Engine,
        images: Images,
    ) -> None:
        super().__init__(stored, context, background, on_report)
        self.engine, self._images = engine, images
        self.container = labels.container_name(self.assignment.key, context.host)
        self.read_disk = asyncio.Event()
        self._ulimits: limits.Ulimits | None = None
        self._results = ContainerResults(self, engine, self.inspect, self._account)
        self._volumes: Volumes | None = None
        """Set if this agent made the container."""
        self._dies_with_engine: int | None = None
        """With live-restore off, `engine.restarts` when it was last seen running."""
        self._id: str | None = None
        self._running: ContainerState | None = None
        self._processes: ContainerProcesses | None = None

    async def run_to_end(self) -> Termination:
        last = await self.context.disk(self._read_start)
        await self._results.recall()
        if self.rebooted:
            # The engine's exit code would not say whether the shutdown caused it.
            if last:
                self.ran(last[0])
            await self.salvage_output()
            return endings.rebooted(self.host)
        if last:
            self.running(*last)
        self.read_disk.set()
        try:
            return await self.retrying(self._advance)
        except CalledOff as called_off:
            return called_off.outcome

    def find_remains(self) -> Remains:
        if self._processes is None and self.started.is_set():
            made = (it.name.removeprefix("prepared-") for it in self.folder.path.glob("prepared-*"))
            if ids := [self._id] if self._id else list(made):
                self._processes = ContainerProcesses(ids)
        return self._processes.remains() if self._processes else Remains()

    def ending_of(self, remains: Remains) -> Termination | None:
        return endings.stopped(self.stop_order, remains.code_or_killed, self.host)

    async def open_exec(
        self,
        command: tuple[str, ...],
        terminal: tuple[int, int] | None,
        stdin: bool,
        env: dict[str, str],
    ) -> Session:
        if fault := self.engine.fault:
            raise Refusal(fault.code, fault.message)
        return await open_container_session(
            self.engine, self.container, command, terminal, stdin, env, self.host
        )

    async def find_endpoints(self) -> tuple[CopyEndpoint, ...]:
        with contextlib.suppress(EngineDown, EngineError):
            self._running = self._running or await self.inspect()
        if (state := self._running) is None:
            raise Refusal("docker_down", "Docker has yet to say how the container stands")
        init = await self.context.leftovers(first_process, state.id)
        if self.launch.network_mode == "host":
            listeners = TaskListeners(init, state.id)
            return await self.context.leftovers(on_the_host, self.assignment, listeners)
        return await in_a_container(self.assignment, state.ip, init.pid if init else None)

    async def looked_up(self) -> None:
        await first_of(self.read_disk.wait(), self.known.wait())

    async def collect_results(self, work: WorkFolders, ran: bool) -> Written | None:
        if ran:
            await self._results.save(work)
        unsaved = await HostFiles(self).save(work) if ran else None
        on_host = await super().collect_results(work, ran)
        return with_unsaved(self._results.reported(on_host), unsaved)

    async def clear_up(self) -> None:
        # One that never ran has only the files that it was given.
        disposable = self._results.saved or self.report.ending is Ending.NOT_STARTED
        with contextlib.suppress(EngineDown, EngineError):
            if (state := await self.inspect()) and disposable:
                await labels.remove_container(self.engine, state.id)
            elif state:
                await written.remove_unless_written(self.engine, state.id, self.assignment)
            await self._remove_placeholders(state)
        await self._results.remove_earlier()

    async def retrying(self, step: Callable[[], Awaitable[T]]) -> T:
        """Repeats the step until the engine sees it through."""
        said = ""
        while True:
            try:
                return await step()
            except (EngineDown, EngineError) as error:
                if isinstance(error, EngineError) and error.message != said:
                    log.warning("engine_refused", attempt=self.name, error=error.message)
                    said = error.message
                trouble = Reason("docker_down", f"Docker on {self.host} is in trouble: {error}.")
                self.waiting(self.engine.fault or trouble)
                await asyncio.sleep(_RETRY_SECONDS)

    async def inspect(self) -> ContainerState | None:
        state = await labels.inspect(self.engine, self.container, self.context.host)
        return state if state and state.ours else None

    async def await_engine(self) -> None:
        await self.engine.tried.wait()
        while self.engine.fault:
            self.waiting(self.engine.fault)
            await asyncio.sleep(_RETRY_SECONDS / 5)

    async def create(self) -> ContainerState:
        """The container, made if need be. Nothing here starts it."""
        await self.await_engine()
        state = await self.inspect()
        if self._results.continues and not (state and state.started_at):
            state = await self._results.resume(self._make_anew)
        elif state is None or not (state.started_at or await self._is_prepared(state)):
            state = await self._make_anew()
        if state.started_at is None and self.launch.session:
            self.waiting(attached.awaiting_client(self.host))
            await attached.await_holder(self.folder, state.id, self.context.disk, self.host)
        elif state.started_at is None:
            has_keeper = self.assignment.epoch is not None
            number = 0 if has_keeper else state.stop_signal
            await start_tap(self, self.engine, state.id, number)
        return state

    async def follow_output(self, container: str) -> None:
        """Never returns. What it misses is copied when the container has ended."""
        if self.launch.session:
            # The output is its holder's, and the task is to last no longer than that.
            await attached.await_holders_end(self.folder, self.context.disk)
            self.stop(endings.session_ended(self.host))
            await for_ever()
        while True:
            with contextlib.suppress(EngineDown, EngineError, OSError):
                await copy_output(
                    self.engine, container, self.folder, self.context.disk, follow=True
                )
            await asyncio.sleep(2 * _RETRY_SECONDS)

    async def store_output(self, container: str) -> None:
        if self.launch.session:
            return
        # A log that the engine cannot read must not keep the attempt from ending.
        with contextlib.suppress(EngineError, FileNotFoundError):
            await copy_output(self.engine, container, self.folder, self.context.disk, follow=False)
        with contextlib.suppress(OSError):
            await self.context.disk(self.folder.sync_log)

    async def salvage_output(self) -> None:
        """For a container that is known to be gone, whose end must not wait for Docker."""
        with contextlib.suppress(EngineDown, TimeoutError):
            async with asyncio.timeout(_SALVAGE_SECONDS):
                await self.engine.tried.wait()
                return await self.store_output(self.container)
        if self.report.started_at is not None:
            line = "[nodeagent: output may be missing here, which Docker did not give in time]"
            with contextlib.suppress(OSError):
                await self.context.disk(self.folder.append_to_log, line)

    def saw_running(self) -> None:
        self._dies_with_engine = None if self.engine.live_restore else self.engine.restarts

    def vanished(self) -> Termination:
        return endings.lost("container_removed", f"The container on {self.host} was removed.")

    async def outcome_of(self, state: ContainerState) -> Termination:
        """How a container that has run came to end."""
        await self.store_output(state.id)
        self.ran(state.started_at or time.time())
        code, order = state.exit_code, self.stop_order
        _, output = await self.context.disk(self.folder.read_tail)
        if failure := request.command_failure(code, output, self.launch, self.host):
            outcome = failure
        elif order and order.since_boot <= _since_boot(state.finished_at or time.time()):
            outcome = endings.stopped(order, code, self.host)
        elif await self.context.disk(self.folder.has, records.SHUTDOWN):
            outcome = endings.shut_down(self.host)
        elif state.out_of_memory and code:
            outcome = endings.out_of_memory(self.launch, code, self.host)
        elif await self._killed_by_engine(state):
            message = f"Docker on {self.host} restarted without live-restore, ending the task."
            outcome = endings.lost("docker_restarted", message)
        else:
            outcome = Termination(Ending.EXITED, None, code)
        return replace(outcome, ended_at=state.finished_at)

    async def _advance(self) -> Termination:
        if self.record.found or await self.context.disk(self.folder.has, "container"):
            await self.await_engine()
            state = await self.inspect()
        else:
            state = await self.unless_stopped(self.create())
        if state and state.started_at is None and not self.record.found:
            await self._start(state.id)
            state = await self.inspect()
        while state and state.running:
            await self._supervise(state)
            if (state := await self.inspect()) and state.running:
                await asyncio.sleep(_RETRY_SECONDS / 5)
        if state is None or state.started_at is None:
            return self.vanished()
        return await self.outcome_of(state)

    async def _is_prepared(self, state: ContainerState) -> bool:
        return await self.context.disk(self.folder.has, f"prepared-{state.id}")

    async def _make_anew(self) -> ContainerState:
        # One that is there may hold half of a checkpoint.
        if earlier := await self.inspect():
            await self.engine.call("DELETE", f"/containers/{earlier.id}", BY_FORCE, seconds=None)
        await self.await_boot()
        account = await self._account()
        if self._ulimits is None:
            known = limits.limits_of(self.engine)
            # A head job's keeper starts it only once.
            guess = known.certain or self.assignment.epoch is None
            self._ulimits = known.choices[0] if guess else ()
        creation = AttemptCreation(self, self.engine, account, self._ulimits)
        state = await creation.run(self._images)
        self._volumes = creation.volumes
        await self.context.disk.finish((self.folder.path / f"prepared-{state.id}").touch)
        return state

    async def _remove_placeholders(self, last: ContainerState | None) -> None:
        """A container that is kept needs its links."""
        placeholders = Placeholders.of_attempt(self.context.host.state_dir, self.name)
        if not await self.context.disk(placeholders.folder.exists):
            return
        if last is None or await labels.inspect(self.engine, last.id, self.context.host) is None:
            await self.context.disk(placeholders.remove)

    async def _account(self) -> Account:
        owner = self.assignment.owner
        return await self.context.lookups.patiently(self.waiting, owner_account, owner, self.host)

    async def _watch_volumes(self) -> None:
        mounts = mounts_by_target(self.launch, self.context.host.mounts).values()
        targets = {
            it.source: it.target for it in mounts if it.source[0] == "/" and not it.read_only
        }
        if targets:
            await HostFiles(self).watch_volumes(targets, await self._account())

    async def _start(self, container: str) -> None:
        if self.assignment.disk_goes and not self.stop_order:
            await self.unless_stopped(self._watch_volumes())
        if self._volumes and self._volumes.checked and not self.stop_order:
            await self.unless_stopped(self._volumes.check_unmoved())
        async with self.context.container_starts:
            if self.stop_order:
                # An earlier agent's request to start it may still be on its way.
                await self.engine.call("DELETE", f"/containers/{container}", BY_FORCE)
                raise CalledOff(endings.never_started(self.host))
            await self.context.disk.finish(write_durably, self.folder.path / "container", b"")
            try:
                await self.engine.call("POST", f"/containers/{container}/start", seconds=None)
                return limits.limits_of(self.engine).started_with(self._ulimits)
            except EngineError as error:
                message = error.message
        # An engine that failed because it is going down raises here, and is tried again.
        await self.inspect()
        lower = limits.limits_of(self.engine).after(self._ulimits)
        if lower is None or "rlimit" not in message.lower():
            raise CalledOff(request.refused(message, self.launch, self.host))
        # A rootless or nested engine cannot raise limits, and most jobs do without.
        self._ulimits = lower
        await self.context.disk.finish(self.folder.remove, "container")
        await labels.remove_container(self.engine, container)
        await self._start((await self.unless_stopped(self.create())).id)

    async def _supervise(self, state: ContainerState) -> None:
        """Returns when a running container may have ended."""
        self.saw_running()
        self._id = state.id
        started = await self.context.disk.finish(self._note_start, state.started_at or time.time())
        self.running(*started)
        self.known.set()
        await first_of(
            self.engine.act(state.id, "wait"),
            self.follow_output(state.id),
            self._enforce_timeout(started[1]),
            self._enforce_stop(state),
        )

    async def _enforce_timeout(self, started: float) -> None:
        if self.launch.timeout is not None:
            await asyncio.sleep(started + self.launch.timeout - clock.now())
            self.stop(endings.timed_out(self.launch, self.host))
        await for_ever()

    async def _enforce_stop(self, state: ContainerState) -> None:
        await self.stopping.wait()
        await stop_container(self, self.engine, state)

    async def _killed_by_engine(self, state: ContainerState) -> bool:
        if self._dies_with_engine is not None:
            return self._dies_with_engine != self.engine.restarts
        if self.engine.live_restore or state.exit_code not in _KILLED_CODES:
            return False
        return await self.engine.has_restarted_since_start_of(state.id)

    def _read_start(self) -> tuple[float, float] | None:
        """When it started, by the wall and since boot, if an agent has seen it run."""
        try:
            wall, since_boot = map(float, (self.folder.path / "container").read_bytes().split())
        except (FileNotFoundError, ValueError):
            return None
        return wall, since_boot

    def _note_start(self, wall: float) -> tuple[float, float]:
        started = self._read_start()
        if started is None:
            started = wall, _since_boot(wall)
            with contextlib.suppress(OSError):
                write_durably(self.folder.path / "container", b"%r %r" % started)
        return started
