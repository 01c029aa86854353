"""What an agent and a holder say on the holder's socket.

Each frame follows its length, in four bytes. A connection's first frame is START with a
SessionRequest, or RESUME. The rest are the client's and the holder's own, which the agent passes on
unread.
"""

import asyncio
import json
from dataclasses import asdict, dataclass, field, fields

from nodeagent.exec.session_channel import RESUME_WITHIN_SECONDS

START, RESUME = b"(", b")"


@dataclass(frozen=True, slots=True)
class SessionRequest:
    """An upgrade replaces the holder's files before the agent restarts, so fields need defaults."""

    command: list[str] = field(default_factory=list)
    stdin: bool = False
    rows: int = 0
    """With `columns`, asks for a terminal of that size."""
    columns: int = 0
    env: dict[str, str] = field(default_factory=dict, repr=False)
    host: str = ""
    folder: str = ""
    """The attempt's, whose keeper starts the command unless there is a `container`."""
    container: str = ""
    engine_socket: str = ""
    engine_version: str = ""
    is_the_task: bool = False
    """The command is the task's own, which waits for this session."""
    resume_within: float = RESUME_WITHIN_SECONDS

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, data: bytes) -> "SessionRequest":
        given = json.loads(data)
        return cls(**{each.name: given[each.name] for each in fields(cls) if each.name in given})


class HolderLink:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def send(self, frame: bytes) -> None:
        """Raises ConnectionError."""
        if self._writer.is_closing():
            raise ConnectionResetError
        self._writer.write(len(frame).to_bytes(4) + frame)
        await self._writer.drain()

    async def receive(self) -> bytes | None:
        """None at the end, however it came."""
        try:
            return await self._reader.readexactly(int.from_bytes(await self._reader.readexactly(4)))
        except (EOFError, OSError):
            return None

    def close(self) -> None:
        self._writer.transport.abort()
