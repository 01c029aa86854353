"""Ending a connection so that its other end sees an error, and cannot take a part for the whole."""

import asyncio
import contextlib
import socket
import struct


def reset(connection: socket.socket | asyncio.StreamWriter) -> None:
    """It may be closed already."""
    if isinstance(connection, socket.socket):
        sock, close = connection, connection.close
    else:
        sock, close = connection.get_extra_info("socket"), lambda: abort(connection)
    with contextlib.suppress(OSError):
        reset_at_close(sock, True)
    close()


def reset_at_close(connection: socket.socket, wanted: bool) -> None:
    """The kernel sees to it, so it holds even if this process is killed."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", wanted, 0))


def abort(writer: asyncio.StreamWriter) -> None:
    """Closes without waiting for what is unsent, and asks for no reset."""
    # Python 3.11's own fails once a `close` that had bytes left to send has finished.
    if writer.get_extra_info("socket").fileno() >= 0:
        writer.transport.abort()
