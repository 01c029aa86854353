"""Asking Ray's processes directly whether they are alive."""

import asyncio
import contextlib
import enum

from nodeagent.exec.keeper.processes import read_proc
from nodeagent.exec.tcp_sockets import inodes_held_by

_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes.fromhex("000000040000000000")
_LISTENING = b"0A"


class ProbeResult(enum.Enum):
    ANSWERED = enum.auto()
    REFUSED = enum.auto()
    SILENT = enum.auto()


async def probe(ip: str, port: int, within: float, greet: bool = True) -> ProbeResult:
    """The kernel accepts connections for a frozen process, so a gRPC server must also reply.

    A greeting needs no token and no copy of Ray. One with TLS replies by hanging up.
    """
    try:
        async with asyncio.timeout(within):
            reader, writer = await asyncio.open_connection(ip, port)
            with contextlib.closing(writer), contextlib.suppress(ConnectionError):
                if greet:
                    writer.write(_HTTP2_GREETING)
                    await reader.read(1)
    except TimeoutError:
        return ProbeResult.SILENT
    except OSError:
        return ProbeResult.REFUSED
    return ProbeResult.ANSWERED


def listening_ports(pid: int) -> list[int]:
    """None for a process that is not ours to look at."""
    held = inodes_held_by([pid])
    tables = (read_proc(pid, f"net/{name}").splitlines()[1:] for name in ("tcp", "tcp6"))
    return sorted(
        int(row[1].rpartition(b":")[2], 16)
        for table in tables
        for row in map(bytes.split, table)
        if row[3] == _LISTENING and int(row[9]) in held
    )
