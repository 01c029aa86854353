"""Trying a changed file's setup in a sandbox of its own, beside the Ray that is running.

With Docker that is a new container, which is then removed. Without, the host's own files change, so
a trial that is withdrawn is undone by doing the steps of the running file again.
"""

import asyncio
import contextlib
import copy
import filecmp
import os
import re
import shlex
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from nodeagent.exec.racing import first_of
from nodeagent.exec.tree import remove_tree
from nodeagent.ray.config import NodeSetup, PartConfig
from nodeagent.ray.folder import RayFolder
from nodeagent.ray.parts import programs
from nodeagent.ray.parts.command_runner import CommandRunner
from nodeagent.ray.parts.container import ContainerSandbox
from nodeagent.ray.parts.context import PartContext, PartFailure
from nodeagent.ray.parts.login import shell
from nodeagent.ray.parts.preparation import Preparation
from nodeagent.ray.parts.sandbox import Sandbox
from nodeagent.wording import listed

_RAY_VERSION = "Ray's version"
_PRINT_VERSION = "from importlib.metadata import version; print(version('ray'), end='')"
_REMOVES = re.compile(r"\brm\b")
_MARK = "nodeagent-environment"
_OF_ONE_SHELL = re.compile(r"_|HOSTNAME|SHLVL|OLDPWD|SSH_.*|XDG_SESSION_ID|.*_MULTISHELL_PATH")


@dataclass(frozen=True, slots=True)
class LiveRay:
    sandbox: Sandbox
    commands: CommandRunner
    python: str
    failed_command: Callable[[], PartFailure | None]

    @property
    def daemons(self) -> set[str]:
        """The texts of the setup commands that have left one running, other than Ray."""
        starter = self.commands.first_starter
        return self.commands.still_running - {starter.text if starter else ""}

    async def run_setup(self, commands: CommandRunner, setup: NodeSetup) -> None:
        """Beside this Ray, so nothing is started twice and nothing is stopped."""
        starter = self.commands.first_starter
        if starter is not None and starter is self.commands.current:
            commands.end_before(starter.text)
        stops = {command.text for command in setup.role.setup if "ray stop" in command.text}
        skipped = self.daemons | stops | ({starter.text} if starter else set())
        await commands.run(setup_only=True, skipped=skipped)


class Trial:
    def __init__(self, context: PartContext, live: LiveRay | None) -> None:
        self._context, self._live = context, live
        self._environment: dict[str, str] = {}

    @property
    def _running(self) -> NodeSetup:
        assert self._context.config.node_setup is not None
        return self._context.config.node_setup

    @property
    def initialization(self) -> set[str]:
        return {command.text for command in self._running.initialization}

    async def note_environment(self) -> None:
        """What a shell had when Ray was started from one."""
        if self._live is not None:
            with contextlib.suppress(PartFailure):
                self._environment = await _environment(self._live.sandbox, self._live.python)

    async def run(self, context: PartContext, restarts: bool) -> str | None:
        """Raises if the setup fails. Gives the reason why Ray must restart, if it finds one."""
        async with self._sandbox(context) as (preparation, sandbox):
            live, role = self._live, preparation.node_setup.role
            commands = self._runner(preparation, sandbox)
            daemons, skipped = live.daemons if live else set(), set[str]()
            if is_apart := isinstance(sandbox, ContainerSandbox):
                # It may install something too, and will find its port taken.
                commands.may_fail = daemons
            else:
                # It would clear up after an earlier Ray, in folders that the running one has.
                skipped = daemons | {it.text for it in role.start if _REMOVES.search(it.text)}
            if live is None or is_apart or restarts:
                running = commands.run(live is None or not restarts, skipped)
            else:
                running = live.run_setup(commands, preparation.node_setup)
            await first_of(running, commands.asked())
            if live is None or restarts:
                return None
            cause = await self._why_restart(live, sandbox, commands, preparation.node_setup)
            if cause is not None and is_apart and commands.first_starter is None:
                await first_of(commands.run(), commands.asked())
            return cause

    async def undo(self, context: PartContext, tried: PartConfig) -> None:
        """`context` has the running config."""
        assert tried.node_setup is not None
        try:
            if not (self._running.role.container or tried.node_setup.role.container):
                async with self._sandbox(context) as (preparation, sandbox):
                    live, commands = self._live, self._runner(preparation, sandbox)
                    running = (
                        live.run_setup(commands, self._running) if live else commands.run(True)
                    )
                    await first_of(running, commands.asked())
        finally:
            Preparation(context).restore_marks()

    def _runner(self, preparation: Preparation, sandbox: Sandbox) -> CommandRunner:
        variables = self._live.commands.role_variables if self._live else {}
        return CommandRunner(preparation, sandbox, variables)

    @contextlib.asynccontextmanager
    async def _sandbox(self, context: PartContext) -> AsyncIterator[tuple[Preparation, Sandbox]]:
        assert context.config.node_setup is not None
        scratch, path = None, context.folder.path / f"{context.config.part}-scratch"
        await asyncio.to_thread(remove_tree, path)
        if context.config.node_setup.role.container:
            scratch = copy.copy(context)
            scratch.ray_folder = RayFolder(path)
            scratch.folder = scratch.ray_folder.make(context.cluster.instance)
        preparation = Preparation(context, scratch)
        # One that was left by a part that was killed has had some of its setup.
        await _remove(preparation.sandbox(for_trial=True))
        try:
            sandbox = await preparation.prepared_sandbox(for_trial=True, kept=self.initialization)
            async with sandbox.opened():
                yield preparation, sandbox
        finally:
            with contextlib.suppress(PartFailure):
                await _remove(preparation.sandbox(for_trial=True))
            await asyncio.to_thread(remove_tree, path)

    async def _why_restart(
        self, live: LiveRay, sandbox: Sandbox, commands: CommandRunner, wanted: NodeSetup
    ) -> str | None:
        was, now = live.commands.first_starter, commands.first_starter
        texts = [command.text for command in (*wanted.role.setup, *wanted.role.start)]
        if (was and was.text not in texts) or (now and (was is None or now.text != was.text)):
            return "the command that starts Ray has changed"
        if live.failed_command():
            return "a command has failed, and is to run again"
        starting = " ".join(command.text for command in (*wanted.role.start, *filter(None, [was])))
        old, new = (
            _scripts(self._context.files_of(it), it, starting) for it in (self._running, wanted)
        )
        for name in sorted(old.keys() & new.keys()):
            if not filecmp.cmp(old[name], new[name], shallow=False):
                return f"{name} has changed, and starts Ray"
        after, before = await _environment(sandbox, live.python), self._environment
        changed = [name for name in sorted(after | before) if after.get(name) != before.get(name)]
        return f"the setup changes {listed(changed, 5)}" if before and changed else None


async def _remove(sandbox: Sandbox) -> None:
    if isinstance(sandbox, ContainerSandbox):
        await sandbox.remove()


def _scripts(upload: Path, setup: NodeSetup, commands: str) -> dict[str, Path]:
    """The mounted files whose names are in `commands`, by their paths on the hosts."""
    words = {os.path.basename(word) for word in re.findall(r"[\w./+-]+", commands)}

    def files(source: Path, target: str) -> Iterator[tuple[str, Path]]:
        if source.is_symlink():
            return
        if source.is_dir():
            for each in source.iterdir():
                yield from files(each, os.path.join(target, each.name))
        elif source.is_file() and os.path.basename(target) in words:
            yield target, source

    found: dict[str, Path] = {}
    for number, mount in enumerate(setup.mounts):
        source, target = upload / str(number), mount.target
        named = target.endswith("/") and not source.is_dir()
        found |= dict(files(source, target + os.path.basename(mount.source) * named))
    return found


async def _environment(sandbox: Sandbox, python: str) -> dict[str, str]:
    """That of a login shell, with the version of the Ray that `python` has."""
    version = shlex.join([python, "-I", "-c", _PRINT_VERSION])
    call = sandbox.call(shell(f"printf '\\0%s\\0' {_MARK}; env -0; {version} 2>/dev/null; :"), {})
    printed = await programs.ask(call.words, call.env, "command_failed", "a login shell fails")
    *entries, ray = printed.partition(f"\0{_MARK}\0")[2].split("\0")
    pairs = (entry.partition("=")[::2] for entry in entries)
    # A command that adds to PATH in ~/.bashrc does so once more each time that it runs.
    variables = {name: ":".join(dict.fromkeys(value.split(":"))) for name, value in pairs}
    kept = {name: value for name, value in variables.items() if not _OF_ONE_SHELL.fullmatch(name)}
    return kept | {_RAY_VERSION: ray}
