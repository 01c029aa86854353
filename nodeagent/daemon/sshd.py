"""Asking a task's host to make sshd ready there. It answers with the command for `exec`."""

import asyncio
import subprocess
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from weakref import WeakValueDictionary

from nodeagent.daemon.calls import Calls, Service
from nodeagent.errors import Refusal
from nodeagent.exec.attempt import LocalAttempt
from nodeagent.exec.executor import Executor
from nodeagent.exec.sshd.command import sshd_command
from nodeagent.exec.sshd.lending import lend
from nodeagent.exec.sshd.programs import NSS_WRAPPER, find_openssh
from nodeagent.model.launch import AttemptKey

READY_WITHIN = 30.0


@dataclass(frozen=True, slots=True)
class PrepareSshd:
    key: AttemptKey
    login: str


@dataclass(frozen=True, slots=True)
class SshdCommand:
    command: tuple[str, ...]


PREPARE_SSHD = Service("sshd.prepare", PrepareSshd, SshdCommand)


class SshdPreparer:
    def __init__(self, executor: Executor, calls: Calls) -> None:
        self._executor, self._calls = executor, calls
        self._turns: WeakValueDictionary[AttemptKey, asyncio.Lock] = WeakValueDictionary()
        """An editor opens several connections at once, and one copy in a container serves all."""
        calls.serve(PREPARE_SSHD, self._prepare_own)

    async def prepare(self, node: str, key: AttemptKey, login: str) -> tuple[str, ...]:
        (answer,) = await self._calls.gather(node, PREPARE_SSHD, PrepareSshd(key, login))
        return answer.command

    async def _prepare_own(self, question: PrepareSshd) -> AsyncGenerator[SshdCommand, None]:
        attempt = self._executor.running(question.key)
        failed = f"sshd cannot be made ready on {attempt.host}"
        try:
            async with (
                asyncio.timeout(READY_WITHIN),
                self._turns.setdefault(question.key, asyncio.Lock()),
            ):
                command = await _command(attempt, question.login)
        except (TimeoutError, subprocess.TimeoutExpired):
            cause = f"it took over {READY_WITHIN:g} s, as it does if the task is paused"
            raise Refusal("no_sshd", f"{failed}: {cause}.") from None
        except OSError as error:
            raise Refusal("no_sshd", f"{failed}: {error}.") from None
        yield SshdCommand(command)


async def _command(attempt: LocalAttempt, login: str) -> tuple[str, ...]:
    openssh = await attempt.context.disk(find_openssh, attempt.host)
    if attempt.launch.image:
        return sshd_command(await lend(openssh, attempt), None, login)
    return sshd_command(openssh.programs, openssh.libraries[NSS_WRAPPER], login)
