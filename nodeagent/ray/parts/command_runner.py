"""A role's setup and start commands, run one after another in an open sandbox.

A command in which `ray start` calls our hook is a start command, wherever the file has it. It is
never marked as done, and it need not return. Nor is one marked that leaves a process running.
"""

import re
from collections.abc import Mapping

from nodeagent.ray.config import digest
from nodeagent.ray.parts import programs
from nodeagent.ray.parts.completed_steps import Validity
from nodeagent.ray.parts.context import PartFailure
from nodeagent.ray.parts.login import shell
from nodeagent.ray.parts.preparation import Preparation, command_failure, left_a_daemon
from nodeagent.ray.parts.sandbox import Sandbox
from nodeagent.ray.parts.shared_folder import HOOK_MODULE, HookMessage
from nodeagent.ray.plan import ShellCommand

_ONLY_STOPS = re.compile(r"\s*ray stop( +(-f|--force))?( *\|\| *true)?\s*")


class CommandRunner:
    def __init__(
        self, preparation: Preparation, sandbox: Sandbox, variables: Mapping[str, str]
    ) -> None:
        self._preparation, self._sandbox = preparation, sandbox
        self._context, self._node_setup = preparation.context, preparation.node_setup
        hook = {"RAY_START_HOOK": f"{HOOK_MODULE}.start", "PYTHONUNBUFFERED": "1"}
        self._variables = {**self._context.cluster.environment(), **hook, **variables}
        self._left = [*self._node_setup.role.setup, *self._node_setup.role.start]
        self._output: programs.OutputPipe | None = None
        self._last: ShellCommand | None = None
        self.current: ShellCommand | None = None
        self.starter: ShellCommand | None = None
        self.quiet = False
        """Set while Ray is up, when a command's turn is no news."""

    async def run(self, setup_only: bool = False) -> None:
        """After a failure, it goes on with the command that failed."""
        setup = self._node_setup.role.setup
        while self._left and not (setup_only and self._left[0] not in setup):
            command = self._left[0]
            if command in setup:
                texts = [each.text for each in setup[: setup.index(command) + 1]]
                content = digest(self._node_setup.user, self._node_setup.upload, texts)
                key = (self._sandbox.identity, command.key)
                await self._preparation.steps.once(key, content, self._set_up)
            elif self.starter is not None or not _ONLY_STOPS.fullmatch(command.text):
                await self._run_next()
            del self._left[0]

    async def asked(self) -> HookMessage:
        message = await self._sandbox.folder.next_message("asked")
        self.starter = self._last
        self._preparation.steps.lock.release()
        return message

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
        if code:
            raise command_failure(command, code, output)
