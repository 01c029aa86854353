"""An attempt that is a plain process, under a keeper."""

import asyncio
import os
import resource
import signal
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar, TypeVarTuple

from nodeagent.errors import Reason, Refusal
from nodeagent.exec import dying, endings, systemd
from nodeagent.exec.accounts import Account, is_folder, process_account, read_file
from nodeagent.exec.attached import awaiting_client
from nodeagent.exec.attempt import CalledOff
from nodeagent.exec.distributed import set_in_nccl_conf
from nodeagent.exec.dying import Remains
from nodeagent.exec.endings import Termination
from nodeagent.exec.endpoints import CopyEndpoint, on_the_host
from nodeagent.exec.gpu_confinement import plan_confinement
from nodeagent.exec.host_files import HostFiles
from nodeagent.exec.inherited import require_named, require_programs, working_folder
from nodeagent.exec.keeper import attachment, logfile, processes, records
from nodeagent.exec.keeper.sandbox import SANDBOX_VARIABLE
from nodeagent.exec.keeper_link import KeeperLink
from nodeagent.exec.lookups import OVERDUE_SECONDS, Hung
from nodeagent.exec.process_session import connect_to_keeper, open_process_session
from nodeagent.exec.racing import first_of, for_ever
from nodeagent.exec.session import Session
from nodeagent.exec.stuck import WatchedAttempt
from nodeagent.exec.task_listeners import TaskListeners
from nodeagent.exec.work import WorkFolders
from nodeagent.model.launch import ATTACH_WITHIN_SECONDS, Inherited
from nodeagent.model.reports import Written, with_unsaved

_MARK = "NODEAGENT_KEEPER"
"""A variable by which a task's processes are known when their keeper has been killed."""
_UNNAMED = {"locks": 10}
"""Linux's limits that Python has no name for."""
_OPEN_FILES = 65536
"""DataLoaders and Ray outgrow systemd's 1,024. Much more slows programs that close every one."""

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


def _soft_limits(inherited: Inherited) -> tuple[tuple[int, int], ...]:
    limits = inherited.limits | {"nofile": max(_OPEN_FILES, inherited.limits.get("nofile", 0))}
    return tuple((getattr(resource, f"RLIMIT_{name.upper()}"), it) for name, it in limits.items())


class ProcessAttempt(WatchedAttempt):
    _leftovers: tuple[processes.Process, ...] = ()
    """Of a task whose keeper was killed."""

    async def run_to_end(self) -> Termination:
        keeper = KeeperLink(self)
        if await keeper.status() is None:
            if self.rebooted:
                return endings.rebooted(self.host)
            self.known.set()
            try:
                await keeper.start(await self.unless_stopped(self._plan()))
            except CalledOff as called_off:
                # An earlier agent's keeper may be on its way.
                if await keeper.withdraw():
                    return called_off.outcome
        following = asyncio.ensure_future(keeper.follow())
        await first_of(following, self._explain_slow_start(), self._invite_client())
        status = following.result()
        await self.context.disk(logfile.release_reserve, str(self.folder.path))
        if status.started_at is not None:
            self.ran(status.started_at)
        if status.ended_at is not None:
            outcome = endings.of_keeper(status, self.launch, self.stop_order, self.host)
            return replace(outcome, ended_at=status.work_ended_at or status.ended_at)
        if self.rebooted:
            return endings.rebooted(self.host)
        if status.started_at is not None:
            self.running(status.started_at, status.started_since_boot)
        await self._end_leftovers(status, keeper.seen_alive)
        return endings.keeper_killed(self.host)

    def find_remains(self) -> Remains:
        status = self.folder.read_status()
        # A sandbox's processes are not the keeper's children.
        if status is None or self.rebooted or self.folder.has("sandbox"):
            return Remains()
        command = dying.still_there(status.task_pid, status.task_ticks)
        is_starting = status.started_at is None and not self.stopping.is_set()
        if is_starting or (command and not dying.is_dying(command)):
            return Remains()
        tree = [it for it in self._leftovers if dying.still_there(it.pid, it.ticks)]
        if dying.still_there(status.pid, status.ticks):
            tree = processes.descendants({status.pid}, processes.living())
        return Remains.of(tree, dying.exit_code(command) if command else None)

    def ending_of(self, remains: Remains) -> Termination | None:
        return KeeperLink(self).ending_of(remains)

    async def open_exec(
        self,
        command: tuple[str, ...],
        terminal: tuple[int, int] | None,
        stdin: bool,
        env: dict[str, str],
    ) -> Session:
        link = await self.context.disk(connect_to_keeper, self.folder.path, self.host)
        return open_process_session(link, command, terminal, stdin, env, self.host)

    async def find_endpoints(self) -> tuple[CopyEndpoint, ...]:
        def find() -> tuple[CopyEndpoint, ...]:
            status = self.folder.read_status() or records.KeeperStatus()
            keeper = dying.still_there(status.pid, status.ticks)
            return on_the_host(self.assignment, TaskListeners(keeper, None))

        return await self.context.leftovers(find)

    async def collect_results(self, work: WorkFolders, ran: bool) -> Written | None:
        if self.assignment.serves_host:
            await self.context.disk(self.context.progress.remove, self.assignment.key)
        unsaved = await HostFiles(self).save(work) if ran else None
        return with_unsaved(await super().collect_results(work, ran), unsaved)

    @property
    def _mark(self) -> str:
        return f"{self.context.host.identity}-{self.name}"

    async def _plan(self) -> records.KeeperPlan:
        launch, context = self.launch, self.context
        if not launch.command:
            raise Refusal(
                "no_command", f"The job has neither a command nor an image on {self.host}."
            )
        await self.await_boot()
        owner = self.assignment.owner
        owner = replace(owner, admin=True) if self.assignment.serves_host else owner
        account = await self._look_up(process_account, owner, launch.user, self.host)
        inherited = launch.inherited or Inherited()
        if inherited.programs:
            await self._look_up(require_programs, inherited.programs, account, self.host)
        workdir = await self._working_folder(account, inherited)
        if inherited.named:
            await self._look_up(require_named, inherited.named, workdir, account, self.host)
        env = await self._environment(account, inherited, workdir)
        await HostFiles(self).watch_workdir(workdir, account, env)
        if self.assignment.serves_host:
            env |= await context.disk.finish(context.progress.create, self.assignment.key)
        await self.await_lease()
        env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        env["CUDA_VISIBLE_DEVICES"] = await self.ask_gpus(context.gpus.visible_devices)
        if self.assignment.gpus:
            env["NODEAGENT_GPU_DEVICES"] = ",".join(await self.ask_gpus(context.gpus.device_nodes))
        env[_MARK] = self._mark

        plan = records.KeeperPlan()
        if self.assignment.serves_host:
            plan.sandbox_path = env[SANDBOX_VARIABLE] = str(self.folder.path / "sandbox")
        plan.arguments = tuple(map(os.fsencode, launch.command))
        plan.env = tuple((os.fsencode(name), os.fsencode(value)) for name, value in env.items())
        plan.workdir = os.fsencode(workdir)
        plan.limits, plan.soft_limits = self._limits(), _soft_limits(inherited)
        plan.umask = inherited.umask
        if context.under_systemd:
            plan_confinement(plan, self.assignment, context.gpus)
        plan.stop_gently, plan.may_restart = launch.stop_gently, self.assignment.serves_host
        plan.takes_commands = not self.assignment.outranks_owner
        plan.stop_signal = signal.Signals[launch.stop_signal or "SIGTERM"].value
        if launch.session:
            plan.attach_within, plan.terminal = ATTACH_WITHIN_SECONDS, bool(launch.session.rows)
        if not os.geteuid():
            plan.user = (account.uid, account.gid, account.groups)
        return plan

    async def _look_up(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        return await self.context.lookups.patiently(self.waiting, work, *arguments)

    async def _working_folder(self, account: Account, inherited: Inherited) -> str:
        launch, base = self.launch, account.home
        if (folder := inherited.folder) is not None:
            base = await self._look_up(working_folder, folder, inherited.named, account, self.host)
        if launch.upload or base is None or account.home is None:
            await self.make_work_folder((account.uid, account.gid))
        if launch.upload:
            inside = launch.workdir and not os.path.isabs(launch.workdir)
            return str(self.folder.work / (launch.workdir or "") if inside else self.folder.work)
        workdir = os.path.normpath(os.path.join(base or self.folder.work, launch.workdir or ""))
        if launch.workdir:
            # A keeper's child that hung there could not always be killed, and `cancel` would wait.
            await self._look_up(is_folder, workdir, account)
        return workdir

    async def _environment(
        self, account: Account, inherited: Inherited, workdir: str
    ) -> dict[str, str]:
        context, home = self.context, account.home or str(self.folder.work)
        path = None if context.under_systemd else os.environ.get("PATH")
        defaults = {"LANG": os.environ.get("LANG") or "C.UTF-8", **inherited.env}
        if "TMPDIR" in defaults and not await self._look_up(is_folder, defaults["TMPDIR"], account):
            del defaults["TMPDIR"]
        defaults |= {"PATH": path or systemd.DEFAULT_PATH, "PWD": workdir, "HOME": home}
        defaults |= {"USER": account.name, "LOGNAME": account.name}
        if self.launch.session:
            defaults.setdefault("SHELL", account.shell)
        configured: set[str] = set()
        for conf in ("/etc/nccl.conf", f"{home}/.nccl.conf") if self.assignment.gpus else ():
            content = await self._look_up(read_file, conf, account)
            configured |= set_in_nccl_conf(content or b"")
        env = self.task_environment(defaults, configured)
        if "PATH" in inherited.env and "PATH" not in self.launch.env:
            folders = f"{inherited.env['PATH']}:{env['PATH']}".split(":")
            env["PATH"] = ":".join(dict.fromkeys(folders))
        return env

    async def _invite_client(self) -> None:
        """Never returns."""
        if self.launch.session:
            while not await self.context.disk(self.folder.has, attachment.SOCKET):
                await asyncio.sleep(0.02)
            self.waiting(awaiting_client(self.host))
        await for_ever()

    async def _explain_slow_start(self) -> None:
        """Never returns. The keeper's child may hang on its way to the folder or the program."""
        while not self.started.is_set():
            await asyncio.sleep(OVERDUE_SECONDS)
            if not self.started.is_set() and (reason := await self._what_hangs()):
                self.waiting(reason)
        await for_ever()

    async def _what_hangs(self) -> Reason | None:
        plan, lookups = records.KeeperPlan(), self.context.lookups
        try:
            plan.load(await self.context.disk((self.folder.path / "plan").read_bytes))
            owner, user = self.assignment.owner, self.launch.user
            account = await lookups(process_account, owner, user, self.host)
            program, search = plan.arguments[0], dict(plan.env).get(b"PATH", b"").split(b":")
            places = [program] if b"/" in program else [os.path.join(p, program) for p in search]
            for path in (plan.workdir, *(os.path.join(plan.workdir, each) for each in places)):
                await lookups(is_folder, os.fsdecode(path), account)
        except Hung as hung:
            return hung.reason
        except (OSError, Refusal):
            return None
        return None

    def _limits(self) -> tuple[tuple[int, int, int, bool], ...]:
        limits = {resource.RLIMIT_MEMLOCK: (resource.RLIM_INFINITY, resource.RLIM_INFINITY, True)}
        for limit in self.launch.ulimits:
            which = getattr(resource, f"RLIMIT_{limit.name.upper()}", _UNNAMED.get(limit.name))
            if which is None:
                raise Refusal("bad_ulimit", f"{self.host} has no ulimit named {limit.name}.")
            limits[which] = (limit.soft, limit.hard, False)
        return tuple((which, *limit) for which, limit in limits.items())

    async def _end_leftovers(self, status: records.KeeperStatus, just_died: bool) -> None:
        known = {(status.task_pid, status.task_ticks)}
        delay = 0.02
        while await self.context.leftovers(self._kill_leftovers, status, just_died, known):
            await asyncio.sleep(delay)
            self.known.set()
            delay = min(2 * delay, 1.0)

    def _kill_leftovers(
        self, status: records.KeeperStatus, just_died: bool, known: set[tuple[int, int]]
    ) -> bool:
        mark = f"{_MARK}={self._mark}".encode()
        everyone = [process for process in processes.living() if process.ticks >= status.ticks]
        ours = [
            process
            for process in everyone
            if (process.pid, process.ticks) in known
            or mark in processes.read_proc(process.pid, "environ").split(b"\0")
        ]
        # After a long absence the session's number may have passed to a stranger.
        if just_died or any(process.session == status.pid for process in ours):
            ours += [process for process in everyone if process.session == status.pid]
        ours += processes.descendants({process.pid for process in ours}, everyone)
        known.update((process.pid, process.ticks) for process in ours)
        processes.signal_each(ours, signal.SIGKILL)
        self._leftovers = tuple(ours)
        return bool(ours)
