"""The agent's side of a keeper: starting it, watching it, and finding it again."""

import asyncio
import contextlib
import io
import os
import signal
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from pathlib import Path

from nodeagent import clock, linux_calls
from nodeagent.errors import Refusal
from nodeagent.exec import dying, endings, systemd
from nodeagent.exec import folder as folders
from nodeagent.exec.attempt import LocalAttempt
from nodeagent.exec.detached import bare_environment, bare_python
from nodeagent.exec.dying import Remains
from nodeagent.exec.endings import Termination
from nodeagent.exec.folder import AttemptRecord, bare_assignment, name_of
from nodeagent.exec.keeper import processes, records
from nodeagent.exec.pausing import plan_pausing
from nodeagent.exec.racing import first_of, for_ever, readable
from nodeagent.exec.store import AttemptStore
from nodeagent.model.launch import AttemptKey

_SCRIPT = Path(records.__file__).resolve().with_name("__main__.py")
_CLAIM_SECONDS = 60.0
_RESTORE_SECONDS = 2.0


class KeeperLink:
    def __init__(self, attempt: LocalAttempt) -> None:
        self._attempt = attempt
        self._folder = attempt.folder
        self._context = attempt.context
        self.seen_alive = False

    async def status(self) -> records.KeeperStatus | None:
        return await self._context.disk(self._folder.read_status)

    async def withdraw(self, detail: str = "") -> bool:
        """Makes sure that no keeper ever starts the attempt. False if one already has."""
        status = records.KeeperStatus()
        status.cause, status.detail, status.ended_at = records.WITHDRAWN, detail, time.time()
        return await self._context.disk(self._folder.claim, status)

    async def start(self, plan: records.KeeperPlan) -> None:
        """Returns once the attempt is claimed or withdrawn."""
        attempt, context = self._attempt, self._context
        plan.timeout, plan.stop_grace = attempt.launch.timeout, attempt.launch.stop_grace
        plan.log_segment_bytes, plan.log_segments = folders.LOG_SEGMENT_BYTES, folders.LOG_SEGMENTS
        plan.own_cgroup = context.under_systemd
        plan.boot_id, plan.lease_path = context.host.boot_id, context.store.lease_path
        plan.epoch = attempt.assignment.epoch
        plan_pausing(plan, attempt.assignment, context.host)
        async with context.starts:
            await context.disk.finish(self._prepare, plan)
            async with self._status_pipe() as pipe:
                try:
                    failure = await self._launch(pipe)
                except Refusal as refusal:
                    failure = refusal.message
        if failure:
            await self.withdraw(failure[-500:])

    async def follow(self) -> records.KeeperStatus:
        """Returns the keeper's last status when it has gone. Only for a claimed attempt."""
        status = await self.status() or records.KeeperStatus()
        pidfd = None if self._attempt.rebooted else processes.open_pidfd(status.pid, status.ticks)
        if pidfd is not None:
            try:
                await first_of(self._watch(pidfd, status), self._pass_on_stop(pidfd))
                # It is a child unless it was started by systemd or by an earlier agent.
                with contextlib.suppress(ChildProcessError):
                    os.waitid(linux_calls.P_PIDFD, pidfd, os.WEXITED | os.WNOHANG)
            finally:
                os.close(pidfd)
        return await self.status() or status

    def ending_of(self, remains: Remains) -> Termination | None:
        """For a stopped task that is stuck. Blocks. None until the keeper has said how it ended."""
        attempt, status = self._attempt, self._folder.read_status() or records.KeeperStatus()
        if (keeper := dying.still_there(status.pid, status.ticks)) is None:
            return endings.keeper_killed(attempt.host)
        if not status.cause and status.exit_code is None:
            # Unasked, it would write those only when all of the task is gone.
            processes.signal_each([keeper], signal.SIGUSR2)
            return None
        if status.exit_code is None:
            status.exit_code = remains.code_or_killed
        outcome = endings.of_keeper(status, attempt.launch, attempt.stop_order, attempt.host)
        return replace(outcome, ended_at=status.work_ended_at)

    async def _watch(self, pidfd: int, status: records.KeeperStatus) -> None:
        if status.started_at is None and status.ended_at is None:
            async with self._status_pipe() as pipe:
                while (status := await self.status() or status).started_at is None:
                    self._attempt.known.set()
                    if await first_of(readable(pidfd), _status_changed(pipe)) == 0:
                        return
        keeper = processes.find(status.pid)
        if status.started_at is not None and not status.ended_at and keeper and not keeper.dead:
            self.seen_alive = True
            self._attempt.running(status.started_at, status.started_since_boot)
            self._attempt.known.set()
        await readable(pidfd)

    async def _pass_on_stop(self, pidfd: int) -> None:
        await self._attempt.stopping.wait()
        processes.signal_pidfd(pidfd, signal.SIGUSR1)
        await for_ever()

    def _prepare(self, plan: records.KeeperPlan) -> None:
        records.replace_file(str(self._folder.path / "plan"), plan.encode())

    @contextlib.asynccontextmanager
    async def _status_pipe(self) -> AsyncIterator[int]:
        with await self._context.disk(self._open_pipe) as pipe:
            yield pipe.fileno()

    def _open_pipe(self) -> io.FileIO:
        path = self._folder.path / "bell"
        if not path.exists():
            os.mkfifo(path, 0o600)
        # Opened for writing too, so that it never reads as closed.
        return io.FileIO(os.open(path, os.O_RDWR | os.O_NONBLOCK))

    async def _launch(self, pipe: int) -> str | None:
        """Returns what went wrong, if no keeper has claimed the attempt."""
        attempt, key = self._attempt, self._attempt.assignment.key
        command = [*bare_python(_SCRIPT), str(self._folder.path)]
        command += [ascii(key.job)[1:-1], str(key.rank), str(key.number)]
        command.append(",".join(attempt.assignment.gpus))
        if self._context.under_systemd:
            await systemd.start_unit(attempt.name, attempt.launch, command, attempt.host)
            ended = systemd.await_unit_end(attempt.name)
            await first_of(_status_changed(pipe), ended, asyncio.sleep(_CLAIM_SECONDS))
            return None if await self.status() else "its keeper failed; see the journal"
        pid = await self._context.disk.finish(self._spawn, command)
        pidfd = linux_calls.pidfd_open(pid)
        try:
            await first_of(_status_changed(pipe), readable(pidfd), asyncio.sleep(_CLAIM_SECONDS))
            status = await self.status()
            if status and status.pid == pid:
                return None
            # It failed, or lost to a keeper that an earlier agent had started.
            if status or await self.withdraw(await self._context.disk(self._last_words)):
                processes.signal_pidfd(pidfd, signal.SIGKILL)
                await readable(pidfd)
                os.waitpid(pid, os.WNOHANG)
            return None
        finally:
            os.close(pidfd)

    def _spawn(self, command: list[str]) -> int:
        errors = str(self._folder.path / "errors")
        return os.posix_spawn(
            command[0],
            command,
            bare_environment(),
            file_actions=[
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDWR, 0),
                (os.POSIX_SPAWN_DUP2, 0, 1),
                (os.POSIX_SPAWN_OPEN, 2, errors, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600),
            ],
            setsid=True,
        )

    def _last_words(self) -> str:
        lines = (self._folder.path / "errors").read_text(errors="replace").splitlines()
        return f"its keeper failed ({lines[-1][-300:]})" if lines else "its keeper failed"


async def _status_changed(pipe: int) -> None:
    await readable(pipe)
    with contextlib.suppress(BlockingIOError):
        os.read(pipe, 4096)


def restore_keepers(store: AttemptStore, boot_id: str, recorded: set[str]) -> list[str]:
    """Gives live keepers whose records are gone their folders back. Blocks; returns their names."""
    found = {
        name_of(record.assignment.key): (record, keeper)
        for record, keeper in _find_keepers(store, boot_id)
        if name_of(record.assignment.key) not in recorded
    }
    for name, (record, keeper) in found.items():
        # All that is known of a keeper that is frozen. One that is awake writes the rest.
        folder, status = store.folder(name), records.KeeperStatus()
        folder.create(record)
        status.pid, status.ticks, status.started_at = keeper.pid, keeper.ticks, time.time()
        folder.claim(status)
        processes.signal_each([keeper], signal.SIGUSR2)
    give_up_at = clock.now() + _RESTORE_SECONDS
    for name, (record, _) in found.items():
        while store.folder(name).read_record() == record and clock.now() < give_up_at:
            time.sleep(0.01)
    return list(found)


def _find_keepers(
    store: AttemptStore, boot_id: str
) -> Iterator[tuple[AttemptRecord, processes.Process]]:
    for process in processes.living():
        # A keeper leads its session, which tells it from a child that has yet to exec.
        if process.session != process.pid:
            continue
        words = os.fsdecode(processes.read_proc(process.pid, "cmdline")).split("\0")[:-1]
        if len(words) != 9 or not words[3].endswith("/keeper/__main__.py"):
            continue
        path, job, rank, number, gpus = words[4:]
        owners = processes.read_proc(process.pid, "status").partition(b"\nUid:")[2].split()[:1]
        if owners != [b"%d" % os.getuid()] or not (rank + number).isdecimal():
            continue
        key = AttemptKey(job, int(rank), int(number))
        if path == str(store.folder(name_of(key)).path) and _shares_folder(process.pid, store):
            assignment = bare_assignment(key, tuple(filter(None, gpus.split(","))))
            yield AttemptRecord(assignment, boot_id, found=True), process


def _shares_folder(pid: int, store: AttemptStore) -> bool:
    """An agent in a container on this machine may have a different folder at the same path."""
    try:
        return store.attempts.samefile(f"/proc/{pid}/root{store.attempts}")
    except PermissionError:
        return True
    except OSError:
        return False
