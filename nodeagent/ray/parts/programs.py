"""Running other programs, with their output in this part's log and its last lines kept."""

import asyncio
import collections
import contextlib
import os
import re
import signal
import subprocess
from collections.abc import AsyncIterator, Mapping, Sequence

from nodeagent.excerpt import LINE_CHARACTERS, short_lines, tidy
from nodeagent.ray.parts.context import PartFailure

TAIL_LINES = 15
_ANSWER_WITHIN = 120.0
_DIES_WITHIN = 2.0
# What an interactive bash says when it has no terminal.
_NOISE = re.compile(
    r"bash: (cannot set terminal process group|no job control|.*tcsetattr).*|logout"
    r"|mesg: ttyname failed.*"
)


class OutputPipe:
    """A pipe for a program to write to. It stays open for whatever that leaves running."""

    def __init__(self) -> None:
        self._source, self.sink = os.pipe()
        os.set_blocking(self._source, False)
        self._lines = collections.deque[str](maxlen=TAIL_LINES)
        self._unfinished = b""
        self._open = True
        asyncio.get_running_loop().add_reader(self._source, self._read)

    def tail(self) -> tuple[str, ...]:
        for _ in range(32):
            self._read()
        lines = (*self._lines, tidy(self._unfinished))
        return tuple(line[:LINE_CHARACTERS] for line in lines if line)

    def outlive_this_process(self) -> None:
        """For a daemon, whose next write after this part's restart would otherwise kill it."""
        if self._open:
            os.set_blocking(self._source, True)
            actions = [(os.POSIX_SPAWN_DUP2, self._source, 0)]
            os.posix_spawnp("cat", ["cat"], os.environ, file_actions=actions)
            self._close()

    def _close(self) -> None:
        self._open = False
        asyncio.get_running_loop().remove_reader(self._source)
        os.close(self._source)

    def _read(self) -> None:
        try:
            data = os.read(self._source, 64 * 1024) if self._open else None
        except BlockingIOError:
            return
        if data == b"":
            self._close()
        elif data:
            *lines, rest = (self._unfinished + data).split(b"\n")
            # A progress bar redraws one line for ever.
            self._unfinished = rest[-4096:]
            for line in map(tidy, lines):
                if line and not _NOISE.fullmatch(line):
                    self._lines.append(line)
                    print(line, flush=True)


@contextlib.asynccontextmanager
async def running(
    words: Sequence[str],
    env: Mapping[str, str] | None,
    stdout: int,
    stderr: int,
    stdin: int = subprocess.DEVNULL,
) -> AsyncIterator[asyncio.subprocess.Process]:
    """Kills the program's process group on the way out, unless the program has ended."""
    process = await asyncio.create_subprocess_exec(
        *words, env=env, stdin=stdin, stdout=stdout, stderr=stderr, cwd="/", start_new_session=True
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError, TimeoutError):
                os.killpg(process.pid, signal.SIGKILL)
                # It also waits for the pipes, which something that has left the group may hold.
                async with asyncio.timeout(_DIES_WITHIN):
                    await process.wait()


async def run(
    words: Sequence[str],
    env: Mapping[str, str] | None,
    output: OutputPipe,
    stdin: int = subprocess.DEVNULL,
) -> int:
    try:
        async with running(words, env, output.sink, output.sink, stdin) as process:
            code = await process.wait()
    finally:
        os.close(output.sink)
    return code if code >= 0 else 128 - code


async def ask(words: Sequence[str], env: Mapping[str, str] | None, code: str, what: str) -> str:
    """The program's standard output. `what` begins the sentence that says it failed."""
    async with running(words, env, subprocess.PIPE, subprocess.PIPE) as process:
        try:
            async with asyncio.timeout(_ANSWER_WITHIN):
                out, err = await process.communicate()
        except TimeoutError:
            raise PartFailure(code, f"{what}: no answer within {_ANSWER_WITHIN:g} s") from None
    if process.returncode:
        said = [line for line in short_lines(err) if not _NOISE.fullmatch(line)][-TAIL_LINES:]
        cause = next((line for line in reversed(said) if "--help" not in line), "it said nothing")
        raise PartFailure(code, f"{what}: {cause.rstrip('.')}", said if len(said) > 1 else ())
    return os.fsdecode(out)
