"""What a keeper does, from its start to its end.

- It starts its task only if it is the one that fills the blank `status` slot, and has synced it.
  So any number of keepers may be started for one attempt.
- It records the end only when every process of the task is gone.
- SIGUSR1 stops the task, and so does SIGTERM, which means that the host is shutting down.
  SIGUSR2 asks it to write its records again, into a folder that was wiped.
- A task that may be replaced starts only under a permit, and is paused while it has none.
- It restarts a command that asks for it, at once or after a back-off that SIGHUP ends. The
  attempt goes on, so it keeps its GPUs, log and daemons, and needs neither the agent nor a quorum.
- A task that has a session starts only once that is attached, and is stopped when it hangs up.
- It writes a byte to the `bell` pipe when `status` has changed.
"""

import _thread
import marshal
import os
import select
import time

from nodeagent import clock, linux_calls
from nodeagent.exec.keeper import devices, processes, records, spawn
from nodeagent.exec.keeper.attachment import Attachment
from nodeagent.exec.keeper.container import Container
from nodeagent.exec.keeper.lease import Guard
from nodeagent.exec.keeper.logfile import LogWriter
from nodeagent.exec.keeper.pause import RESUME_WITHIN_SECONDS, Pauser, continue_all, stop_all
from nodeagent.exec.keeper.processes import signal
from nodeagent.exec.keeper.sandbox import SandboxPauser
from nodeagent.exec.keeper.side_processes import OUTLAST_SECONDS, SideProcesses
from nodeagent.exec.keeper.stop import GracefulStop

_NEVER = float("inf")
_KILL_EVERY_SECONDS = 0.1
_LONGEST_BACK_OFF_SECONDS = 60.0
_PIPE_BYTES = 1024 * 1024
_READ_BYTES = 64 * 1024


def keep(folder: str) -> None:
    os.closerange(3, 4096)
    os.chdir("/")
    signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for name in ("SIGCHLD", "SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name), lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())

    plan, status = records.KeeperPlan(), records.KeeperStatus()
    try:
        plan.load(_read(f"{folder}/plan"))
        record = _read(f"{folder}/assignment")
    except FileNotFoundError:
        return
    status.pid = os.getpid()
    status.ticks = _ticks(status.pid)
    if records.write_slot(f"{folder}/status", status.encode(), sync=True, if_blank=True):
        Keeper(folder, plan, record, status, signals).run()


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()


def _ticks(pid: int) -> int:
    process = processes.find(pid)
    return process.ticks if process else 0


class Keeper:
    def __init__(
        self,
        folder: str,
        plan: records.KeeperPlan,
        record: bytes,
        status: records.KeeperStatus,
        signals: int,
    ) -> None:
        self._folder = folder
        self._plan = plan
        self._record = record
        self._status = status
        self._signals = signals
        self._log = LogWriter(folder, plan.log_segment_bytes, plan.log_segments, 0)
        self._side_processes = SideProcesses(plan)
        self._sandbox = SandboxPauser(plan.sandbox_path, status) if plan.sandbox_path else None
        self._guard = None if plan.epoch is None else Guard(plan, self._sandbox)
        self._container = Container(plan) if plan.container else None
        self._pauser = None
        if plan.pause_after is not None:
            self._pauser = Pauser(
                plan, lambda: stop_all(self._tree), lambda: continue_all(self._tree())
            )
        self._attachment: Attachment | None = None
        self._output: int | None = None
        self._sink = -1
        self._outcome: int | None = None
        self._task_pidfd: int | None = None
        self._task_over = False
        self._all_gone = False
        self._timeout_at = _NEVER
        self._kill_at = _NEVER
        self._stopped_at = _NEVER
        self._kill_side_at = _NEVER
        self._restart_at = _NEVER
        self._back_off = self._spawned_at = 0.0

    def run(self) -> None:
        status = self._status
        self._notify_agent()
        if os.path.exists(f"{self._folder}/stop"):
            status.cause = records.STOPPED
        elif self._guard and self._guard.expired:
            status.cause = records.LEASE_ENDED
        elif cause := self._await_permit() or self._await_session():
            status.cause = cause
        else:
            self._start()
            while not self._all_gone:
                self._turn()
            if self._sandbox:
                # Its GPUs are about to be free, and a user's container need not end by itself.
                self._sandbox.locate()
                self._sandbox.kill()
            self._drain()
        status.out_of_memory = self._plan.own_cgroup and spawn.cgroup_ran_out_of_memory()
        status.ended_at = time.time()
        self._save(sync=True)

    def _await_permit(self) -> str:
        """Returns why the task is not to start after all, if it is not."""
        while self._pauser and not self._pauser.is_permitted():
            if select.select([self._signals], [], [], _KILL_EVERY_SECONDS)[0] and (
                cause := self._called_off()
            ):
                return cause
        return ""

    def _await_session(self) -> str:
        """As `_await_permit`."""
        if self._plan.attach_within is None:
            return ""
        give_up_at = clock.now() + self._plan.attach_within
        try:
            self._attachment = attachment = Attachment(self._folder)
        except OSError as error:
            self._status.detail = error.strerror or ""
            return records.NO_START
        while not attachment.stdio:
            if (left := give_up_at - clock.now()) <= 0:
                return records.NOT_ATTACHED
            awaited = filter(None, (self._signals, attachment.descriptor()))
            ready = select.select(list(awaited), [], [], left)[0]
            if self._signals in ready:
                if cause := self._called_off():
                    return cause
            elif ready:
                attachment.receive()
        return ""

    def _called_off(self) -> str:
        numbers = os.read(self._signals, 4096)
        if signal.SIGUSR2 in numbers:
            self._restore()
        if signal.SIGUSR1 in numbers:
            return records.STOPPED
        return records.SHUTDOWN if signal.SIGTERM in numbers else ""

    def _pause_as_needed(self, pauser: Pauser) -> None:
        """In a thread of its own, since the keeper's can block on the disk."""
        while True:
            pauser.turn()
            if pauser.paused and clock.now() >= self._stopped_at + RESUME_WITHIN_SECONDS:
                self._kill()

    def _start(self) -> None:
        if self._plan.own_cgroup:
            spawn.set_oom_score(-1000)
        if self._guard:
            self._guard.watch(self._kill, self._say)
        if self._plan.timeout is not None:
            self._timeout_at = clock.now() + self._plan.timeout
        if self._container:
            self._start_container(self._container)
            return
        try:
            self._start_command()
        except OSError as error:
            self._status.cause, self._status.detail = records.NO_START, error.strerror or ""
            self._all_gone = not self._status.task_pid
        if self._pauser:
            _thread.start_new_thread(self._pause_as_needed, (self._pauser,))

    def _start_container(self, container: Container) -> None:
        self._status.cause, self._status.detail = container.start()
        if container.init is not None:
            self._started()
            return
        self._all_gone = True
        if self._guard and self._guard.expired:
            self._status.cause = records.LEASE_ENDED

    def _start_command(self) -> None:
        try:
            devices.confine(self._plan)
        except OSError as error:
            _complain("keep its task from other GPUs", error)
        spawn.adopt_orphans()
        self._side_processes.listen(self._folder)
        self._output, self._sink = os.pipe()
        os.set_blocking(self._output, False)
        self._spawn()

    def _spawn(self) -> None:
        with open(os.devnull, "rb") as nothing:
            logged = [nothing.fileno(), self._sink, self._sink]
            stdio = self._attachment.stdio if self._attachment else logged
            pid, self._outcome = spawn.spawn(self._plan, self._plan, stdio)
        if self._attachment:
            self._attachment.close_stdio()
        self._status.task_pid, self._status.task_ticks = pid, _ticks(pid)
        self._spawned_at = clock.now()
        if not self._plan.may_restart:
            os.close(self._sink)
        pidfd = linux_calls.pidfd_open(pid)
        if self._task_pidfd is None:
            self._task_pidfd = pidfd
        else:
            # Under the same number, which another thread may be about to use.
            os.dup2(pidfd, self._task_pidfd, inheritable=False)
            os.close(pidfd)

    def _schedule_restart(self, code: int) -> None:
        if clock.now() - self._spawned_at > _LONGEST_BACK_OFF_SECONDS:
            self._back_off = 0.0
        doubled = min(max(2 * self._back_off, 1.0), _LONGEST_BACK_OFF_SECONDS)
        self._back_off = 0.0 if code == records.RESTART_NOW else doubled
        self._restart_at = clock.now() + self._back_off

    def _restart_if_due(self) -> None:
        if self._kill_at != _NEVER or (self._guard and self._guard.lapsed):
            self._restart_at = _NEVER
            self._task_ended()
            self._reap()
        elif clock.now() >= self._restart_at:
            try:
                self._spawn()
                self._restart_at = _NEVER
            except OSError as error:
                _complain("restart its task", error)
                self._schedule_restart(records.RESTART_AFTER_BACK_OFF)

    def _started(self) -> None:
        if self._status.started_at is None:
            self._status.started_at = time.time()
            self._status.started_since_boot = clock.now()
        self._save(sync=False)

    def _turn(self) -> None:
        init = self._container.init if self._container else None
        poll = select.poll()
        holder = self._attachment.descriptor() if self._attachment else None
        own = (self._signals, self._output, self._outcome, init, holder)
        for descriptor in (*own, *self._side_processes.descriptors()):
            if descriptor is not None:
                poll.register(descriptor, select.POLLIN)
        wait = min(self._timeout_at, self._kill_at, self._kill_side_at) - clock.now()
        if self._restart_at != _NEVER:
            # The lease may end meanwhile.
            wait = min(self._restart_at - clock.now(), _KILL_EVERY_SECONDS)
        ready = [descriptor for descriptor, _ in poll.poll(min(max(wait, 0), 3600) * 1000)]
        for descriptor in ready:
            if descriptor == self._output:
                self._copy_output()
            elif descriptor == self._outcome:
                self._read_outcome()
            elif descriptor == init:
                self._task_ended()
                self._all_gone = True
            elif descriptor == holder and self._attachment:
                self._attachment.drop()
                self._stop(records.HUNG_UP)
            elif descriptor != self._signals:
                self._side_processes.serve(descriptor)
        if self._signals in ready:
            self._obey(os.read(self._signals, 4096))
        if clock.now() >= self._timeout_at:
            self._stop(records.TIMEOUT)
        if self._restart_at != _NEVER:
            self._restart_if_due()
        if clock.now() >= self._kill_side_at:
            self._kill_side_at = _NEVER
            self._side_processes.kill_all()
        if clock.now() >= self._kill_at and not self._all_gone:
            self._kill()
            # One that is stuck in the kernel may last until a reboot, and each try reads all /proc.
            overdue = clock.now() - self._stopped_at - self._plan.stop_grace
            self._kill_at = clock.now() + min(max(overdue / 10, _KILL_EVERY_SECONDS), 5.0)

    def _obey(self, numbers: bytes) -> None:
        if signal.SIGUSR2 in numbers:
            self._restore()
        if signal.SIGUSR1 in numbers:
            self._stop(records.STOPPED)
        if signal.SIGHUP in numbers:
            self._back_off = 0.0
            if self._restart_at != _NEVER:
                self._restart_at = clock.now()
        # Before reaping: a shutdown may signal the task and the keeper in the same instant.
        if signal.SIGTERM in numbers:
            self._stop(records.SHUTDOWN)
        if not self._container:
            self._reap()

    def _reap(self) -> None:
        while True:
            try:
                pid, raw = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                self._all_gone = self._restart_at == _NEVER
                return
            if not pid:
                break
            code = os.waitstatus_to_exitcode(raw)
            code = code if code >= 0 else 128 - code
            if pid == self._status.task_pid and not self._task_over:
                self._status.exit_code = code
                self._read_outcome()
                if self._attachment:
                    self._attachment.exited(code)
                asked = code in (records.RESTART_NOW, records.RESTART_AFTER_BACK_OFF)
                if asked and self._plan.may_restart:
                    self._schedule_restart(code)
                else:
                    self._task_ended()
            else:
                self._side_processes.exited(pid, code)
        if self._task_over:
            self._stop("")

    def _task_ended(self) -> None:
        self._task_over = True
        if not self._status.cause:
            self._status.work_ended_at = time.time()
        self._side_processes.hang_up()
        self._kill_side_at = clock.now() + OUTLAST_SECONDS
        if self._guard and self._guard.lapsed and not self._status.cause:
            self._status.cause = records.LEASE_ENDED

    def _read_outcome(self) -> None:
        if self._outcome is None:
            return
        failure = os.read(self._outcome, 4096)
        os.close(self._outcome)
        self._outcome = None
        if failure:
            status = self._status
            status.cause, status.detail, status.exit_code = marshal.loads(failure)
            self._task_over = True
        else:
            self._started()

    def _stop(self, cause: str) -> None:
        self._timeout_at = _NEVER
        if self._kill_at != _NEVER or self._all_gone:
            return
        self._stopped_at = clock.now()
        self._kill_at = self._stopped_at + self._plan.stop_grace
        self._side_processes.shut()
        if not self._task_over:
            self._status.cause = cause
            if cause == records.SHUTDOWN:
                self._status.work_ended_at = time.time()
        if self._guard:
            self._guard.stopping = True
            if self._guard.paused:
                self._kill_at = self._stopped_at
                return
        _thread.start_new_thread(self._signal_programs, (self._task_over,))

    def _signal_programs(self, only_leftovers: bool) -> None:
        number = signal.SIGTERM if only_leftovers else self._plan.stop_signal
        grace = self._plan.stop_grace
        if self._container:
            self._container.stop(number, grace)
            return
        pauser, status = self._pauser, self._status
        stop = GracefulStop(
            status.pid, status.task_pid, number, grace, lambda: bool(pauser and pauser.paused)
        )
        stop.command_is_program = self._plan.stop_gently
        if only_leftovers:
            stop.await_leftovers()
        stop.run()

    def _kill(self) -> None:
        """Also called from other threads."""
        if self._container:
            self._container.kill()
            return
        if self._sandbox and self._guard and self._guard.paused:
            self._sandbox.kill()
        if self._task_pidfd is not None:
            processes.signal_pidfd(self._task_pidfd, signal.SIGKILL)
        processes.signal_each(self._tree(), signal.SIGKILL)

    def _say(self, text: str) -> None:
        """In the log of a task that may restart. The caller does not wait for a full pipe."""
        _thread.start_new_thread(os.write, (self._sink, f"nodeagent: {text}\n".encode()))

    def _tree(self) -> list[processes.Process]:
        return processes.descendants({self._status.pid}, processes.living())

    def _copy_output(self) -> bool:
        if self._output is None:
            return False
        try:
            data = os.read(self._output, _READ_BYTES)
        except BlockingIOError:
            return False
        if data:
            self._log.write(data)
        else:
            os.close(self._output)
            self._output = None
        return bool(data)

    def _drain(self) -> None:
        # Bounded, because a process outside the tree may have been handed the pipe.
        end = self._log.offset + _PIPE_BYTES
        while self._log.offset < end and self._copy_output():
            pass

    def _restore(self) -> None:
        self._log.close()
        if not self._container and not os.path.exists(f"{self._folder}/control"):
            self._side_processes.listen(self._folder)
        self._save(sync=False)
        try:
            records.replace_file(f"{self._folder}/assignment", self._record)
        except OSError as error:
            _complain("restore the assignment", error)

    def _save(self, *, sync: bool) -> None:
        try:
            records.write_slot(f"{self._folder}/status", self._status.encode(), sync=sync)
        except OSError as error:
            _complain("record its status", error)
        self._notify_agent()

    def _notify_agent(self) -> None:
        try:
            pipe = os.open(f"{self._folder}/bell", os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.write(pipe, b".")
            finally:
                os.close(pipe)
        except OSError:
            # No agent listens. The next one reads the status when it starts.
            return


def _complain(action: str, error: OSError) -> None:
    try:
        os.write(2, f"The keeper could not {action}: {error}\n".encode(errors="replace"))
    except OSError:
        return
