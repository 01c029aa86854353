"""A role's setup and start commands, run one after another in an open sandbox.

A command in which `ray start` calls our hook is a start command, wherever the file has it. It is
never marked as done, and it need not return. Nor is one marked that leaves a process running.
"""

import asyncio
import re
from collections.abc import Collection, Mapping
from itertools import takewhile

from nodeagent.exec.racing import first_of
from nodeagent.ray.parts import programs
from nodeagent.ray.parts.completed_steps import Validity
from nodeagent.ray.parts.context import PartFailure
from nodeagent.ray.parts.login import shell
from nodeagent.ray.parts.preparation import Preparation, command_failure, left_a_daemon
from nodeagent.ray.parts.sandbox import Sandbox
from nodeagent.ray.parts.shared_folder import HOOK_MODULE, HookMessage
from nodeagent.ray.plan import DEFAULT_START, ShellCommand

ASKS_WITHIN = 20.0
"""After the last command, which may have left `ray start` running in the background."""
_ONLY_STOPS = re.compile(r"\s*ray stop( +(-f|--force))?( *\|\| *true)?\s*")


class CommandRunner:
    def __init__(
        self, preparation: Preparation, sandbox: Sandbox, variables: Mapping[str, str]
    ) -> None:
        self._preparation, self._sandbox = preparation, sandbox
        self._context, self._node_setup = preparation.context, preparation.node_setup
        hook = {"RAY_START_HOOK": f"{HOOK_MODULE}.start", "PYTHONUNBUFFERED": "1"}
        self._variables = {**self._context.cluster.environment(), **hook, **variables}
        self.role_variables = variables
        self._left = [*self._node_setup.role.setup, *self._node_setup.role.start]
        self._output: programs.OutputPipe | None = None
        self._last: ShellCommand | None = None
        self.current: ShellCommand | None = None
        self.starter: ShellCommand | None = None
        self.first_starter: ShellCommand | None = None
        self.still_running: set[str] = set()
        """The texts of the setup commands that have started Ray or another daemon."""
        self.may_fail: Collection[str] = ()
        self._last_daemon: ShellCommand | None = None
        self._was_asked = asyncio.Event()
        self.quiet = False
        """Set while Ray is up, when a command's turn is no news."""

    async def run(self, setup_only: bool = False, skipped: Collection[str] = ()) -> None:
        """After a failure, it goes on with the command that failed."""
        setup = self._node_setup.role.setup
        while self._left and not (setup_only and self._left[0] not in setup):
            command = self._left[0]
            if command.text in skipped:
                pass
            elif command in setup:
                content = self._preparation.setup_content(command)
                key = (self._sandbox.identity, command.key)
                await self._preparation.steps.once(key, content, self._set_up)
            elif self._has_default_start:
                await self._run_default()
            elif self.starter is not None or not _ONLY_STOPS.fullmatch(command.text):
                await self._run_next()
            del self._left[0]

    def end_before(self, command: str) -> None:
        """By its text."""
        self._left = list(takewhile(lambda each: each.text != command, self._left))

    async def asked(self) -> HookMessage:
        message = await self._sandbox.folder.next_message("asked")
        self.starter = self._last
        self.first_starter = self.first_starter or self._last
        self._was_asked.set()
        self._preparation.steps.lock.release()
        return message

    @property
    def _has_default_start(self) -> bool:
        texts = tuple(command.text for command in self._node_setup.role.start)
        return texts in DEFAULT_START.values()

    async def _run_default(self) -> None:
        """Not when the setup has started Ray, which may be in a venv that only its script knows."""
        if self._was_asked.is_set() or _ONLY_STOPS.fullmatch(self._left[0].text):
            return
        try:
            await self._run_next()
        except PartFailure:
            # A script may have left its `ray start` in the background.
            if self._was_asked.is_set() or not self.still_running:
                raise
            self._last = self._last_daemon
            if await first_of(self._was_asked.wait(), asyncio.sleep(ASKS_WITHIN)):
                raise

    @property
    def is_stopping_ray(self) -> bool:
        current = self.current
        return current is not None and current is not self.starter and "ray stop" in current.text

    def tail(self) -> tuple[str, ...]:
        return self._output.tail() if self._output else ()

    async def _set_up(self) -> Validity:
        before = self._sandbox.pids()
        await self._run_next()
        again = self._last is self.starter or await left_a_daemon(self._sandbox.pids, before)
        if again and self._last:
            self._last_daemon = self._last
            self.still_running.add(self._last.text)
        return Validity.NOT_AT_ALL if again else Validity.FOR_GOOD

    async def _run_next(self) -> None:
        command = self.current = self._last = self._left[0]
        if not self.quiet:
            self._context.step("running_command", f"running {command.key}")
        self._output = output = programs.OutputPipe()
        words = shell(command.text, f"{self._sandbox.shared}/hook")
        call = self._sandbox.call(words, self._variables)
        try:
            code = await programs.run(call.words, call.env, output)
        finally:
            self.current = None
        if code and any(f"No module named '{HOOK_MODULE}'" in line for line in output.tail()):
            remedy = "write PYTHONPATH=FOLDER:$PYTHONPATH there"
            message = f"{command.key} replaces PYTHONPATH, which leads Ray to our hook; {remedy}"
            raise PartFailure("hook_lost", message, output.tail())
        if code and command.text not in self.may_fail:
            raise command_failure(command, code, output)
