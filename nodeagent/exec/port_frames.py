"""One TCP connection in frames. The client has one end, and the agent on the task's host the other.

- Each way is DATA frames and then END, which is a half-close.
- A way that stops before its END was cut, so its reader gets a reset, and cannot take a part for
  the whole. The kernel sees to that, so it holds even if this process is killed.
- Nothing is read from one side before the other has taken what came earlier.
"""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable

from nodeagent import frames
from nodeagent.errors import Refusal
from nodeagent.exec.racing import first_of, for_ever
from nodeagent.exec.tcp_reset import reset_at_close

_READ_BYTES = 64 * 1024


async def carry(
    connection: socket.socket,
    send: Callable[[bytes], Awaitable[None]],
    receive: Callable[[], Awaitable[bytes | None]],
    *,
    ends_first: bool,
) -> None:
    """Closes `connection`. `receive` gives None at the end of the frames, however that came.

    One end `ends_first`, once both ways have ended. The other waits for that, since its leaving
    could cut what it has sent.
    """
    loop = asyncio.get_running_loop()
    sent_all, received_all = asyncio.Event(), asyncio.Event()
    was_reset = False

    async def outwards() -> None:
        while True:
            data = await loop.sock_recv(connection, _READ_BYTES)
            if was_reset and not data:
                return
            try:
                await send(frames.DATA + data if data else frames.END)
            except (OSError, Refusal):
                break  # What the other end sent before it went is still to be read.
            if not data:
                break
            await asyncio.sleep(0)  # A sender that never pauses must not keep the loop to itself.
        sent_all.set()
        await for_ever()

    async def inwards() -> None:
        nonlocal was_reset
        try:
            while (frame := await receive()) is not None:
                if frame[:1] == frames.DATA:
                    await loop.sock_sendall(connection, frame[1:])
                elif frame == frames.END:
                    received_all.set()
                    reset_at_close(connection, False)
                    connection.shutdown(socket.SHUT_WR)
        except OSError as error:
            # The kernel reports a reset only once, so a read would now find a clean end.
            was_reset = isinstance(error, ConnectionResetError)
            await sent_all.wait()  # A server may answer, and close, before it has read everything.

    async def both_ended() -> None:
        await sent_all.wait()
        await received_all.wait()

    with connection, contextlib.suppress(OSError):
        reset_at_close(connection, True)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await first_of(outwards(), inwards(), both_ended() if ends_first else for_ever())
