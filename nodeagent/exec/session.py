"""A command that runs beside a task, and the frames that carry its input and output."""

from collections.abc import AsyncIterator
from typing import Protocol

from nodeagent import frames
from nodeagent.errors import Refusal

STDOUT = 1
STDERR = 2
HANG_UP_SECONDS = 2.0
"""For a shell to save its history, and an editor its text."""
_COMMON_TERMINALS = (
    "ansi", "dumb", "linux", "screen", "screen-256color", "vt100", "vt102", "vt220", "xterm",
    "xterm-256color", "xterm-color",
)  # fmt: skip
"""Those that an image describes if it describes any."""


def known_terminal(term: str) -> str:
    """What TERM is to be in a container."""
    return term if term in _COMMON_TERMINALS else "xterm-256color"


class Session(Protocol):
    """Whoever opens one closes it. It ends with its task at the latest."""

    async def read(self) -> tuple[int, bytes] | None:
        """The next output and its stream, or None at the end. A terminal has only STDOUT."""

    async def write(self, data: bytes) -> None:
        """Input that the command no longer reads is dropped."""

    async def close_input(self) -> None: ...

    async def resize(self, rows: int, columns: int) -> None: ...

    async def wait(self) -> int:
        """The exit code. A command whose output is not read may never exit."""

    async def close(self) -> None:
        """Kills the command if it is still running. One on a terminal is first hung up on."""


async def output_frames(session: Session) -> AsyncIterator[bytes]:
    """The last is EXIT or ERROR."""
    try:
        while output := await session.read():
            yield (frames.STDOUT if output[0] == STDOUT else frames.STDERR) + output[1]
        yield frames.EXIT + b"%d" % await session.wait()
    except Refusal as refusal:
        yield frames.ERROR + refusal.message.encode()


async def feed(session: Session, frame: bytes) -> None:
    """Ignores all but STDIN and RESIZE."""
    if frame == frames.STDIN:
        await session.close_input()
    elif frame[:1] == frames.STDIN:
        await session.write(frame[1:])
    elif size := size_in(frame):
        await session.resize(*size)


def size_in(frame: bytes) -> tuple[int, int] | None:
    if frame[:1] != frames.RESIZE or len(frame) != 1 + frames.SIZE.size:
        return None
    rows, columns = frames.SIZE.unpack(frame[1:])
    return rows, columns
