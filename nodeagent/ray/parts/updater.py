"""Taking edits in a part that is up, while its Ray goes on.

- A candidate is tried, and one that is then withdrawn is undone.
- A new config's files and setup go into the sandbox that is running.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import NoReturn

from nodeagent.errors import Refusal
from nodeagent.exec.racing import first_of
from nodeagent.ray.config import Part, PartConfig
from nodeagent.ray.parts.command_runner import CommandRunner
from nodeagent.ray.parts.context import UPDATES_EVERY, PartContext, PartFailure
from nodeagent.ray.parts.preparation import Preparation
from nodeagent.ray.parts.trial import LiveRay, Trial
from nodeagent.ray.updates import PartUpdate, UpdateProgress


class PartUpdater:
    def __init__(self, context: PartContext, live: LiveRay | None) -> None:
        """A standby has no `live`."""
        self._context, self._live, self._trial = context, live, Trial(context, live)
        self._tried: PartConfig | None = None
        self.failure: PartFailure | None = None
        """Of the setup in the running sandbox."""

    async def run(self) -> NoReturn:
        self._context.takes_updates = True
        try:
            await self._trial.note_environment()
            update = None
            while True:
                update = await self._next_after(update)
                await first_of(self._follow(update), self._is_withdrawn(update))
        finally:
            self._context.takes_updates = False

    async def _next_after(self, last: PartUpdate | None) -> PartUpdate:
        while True:
            update = self._context.latest_update()
            retry = self.failure is not None and self._context.take_retry_request()
            if update is not None and (update != last or retry):
                return update
            await asyncio.sleep(UPDATES_EVERY)

    async def _is_withdrawn(self, update: PartUpdate) -> None:
        """A command that hangs is ended by applying another file."""
        while self._context.latest_update() in (None, update):
            await asyncio.sleep(UPDATES_EVERY)

    async def _follow(self, update: PartUpdate) -> None:
        progress = UpdateProgress(update.digest(), done=False)

        def beside(config: PartConfig, verb: str) -> PartContext:
            def say(step: str) -> None:
                self._context.answer_update(replace(progress, step=f"{verb}, {step}"))

            return _Beside.of(self._context, config, say)

        tried, self._tried = self._tried, self._tried if update.candidate else None
        # A trial that is next puts its own files and setup in the place of the last one's.
        if tried is not None and update.candidate is None and tried != update.config:
            await _failure_of(self._trial.undo(beside(update.config, "undoing"), tried))
        if update.config.node_setup != self._context.config.node_setup or (
            self.failure is not None and update.candidate is None
        ):
            self.failure = await _failure_of(self._set_up(beside(update.config, "applying")))
        self._context.config = update.config
        if update.candidate is not None:
            self._tried = update.candidate
            trying = asyncio.ensure_future(
                self._trial.run(beside(update.candidate, "trying"), update.restarts)
            )
            if failure := await _failure_of(trying):
                progress = replace(progress, failure=failure.reason, output=failure.output)
            else:
                progress = replace(progress, restart=trying.result())
        elif self.failure is not None:
            self._context.ready("running", failed_command=self.failure)
        while not self._context.answer_update(replace(progress, done=True)):
            await asyncio.sleep(UPDATES_EVERY)

    async def _set_up(self, context: PartContext) -> None:
        if (live := self._live) is None:
            return
        preparation = Preparation(context)
        await preparation.prepare_host(kept=self._trial.initialization)
        commands = CommandRunner(preparation, live.sandbox, live.commands.role_variables)
        await live.run_setup(commands, preparation.node_setup)
        live.commands.still_running |= commands.still_running
        if context.config.part is Part.HEAD:
            preparation.set_head_sandbox(live.sandbox.identity)


async def _failure_of(work: Awaitable[object]) -> PartFailure | None:
    try:
        await work
    except PartFailure as failure:
        return failure
    except Refusal as refusal:
        return PartFailure(refusal.code, refusal.message.rstrip("."))
    except OSError as error:
        return PartFailure("host_error", str(error))
    return None


class _Beside(PartContext):
    """The part's context with another config, for steps that leave its own progress as it is."""

    _say: Callable[[str], None]

    @classmethod
    def of(cls, context: PartContext, config: PartConfig, say: Callable[[str], None]) -> "_Beside":
        beside = cls.__new__(cls)
        vars(beside).update(vars(context), config=config, _say=say)
        return beside

    def step(self, code: str, message: str) -> None:
        self._say(message)
