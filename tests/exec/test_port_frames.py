"""One end of a forwarded connection, with a real socket and the frames played by the test."""

import asyncio
import select
import socket

import pytest

from nodeagent import frames
from nodeagent.exec.port_frames import carry
from nodeagent.exec.tcp_reset import reset


@pytest.fixture
def ends():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        far = socket.create_connection(listener.getsockname(), 60)
        near, _ = listener.accept()
    near.setblocking(False)
    with near, far:
        yield near, far


def test_a_reset_that_a_write_meets_first_is_not_passed_on_as_an_end(ends):
    """The kernel reports it once, and gives the next read a clean end."""
    near, far = ends
    far.sendall(b"a part")
    sent, has_written = [], asyncio.Event()

    async def send(frame):
        sent.append(frame)
        await has_written.wait()

    async def receive():
        while not sent:
            await asyncio.sleep(0)
        reset(far)
        select.select([near], [], [], 60)
        has_written.set()
        return frames.DATA + b"more"

    asyncio.run(carry(near, send, receive, ends_first=True))
    assert sent == [frames.DATA + b"a part"]


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_reader_that_is_behind_can_tell_the_whole_from_a_part(ends, is_whole):
    near, far = ends
    far.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**20)
    data = bytes(200_000)
    coming = iter([frames.DATA + data, frames.END if is_whole else None, None])

    async def receive():
        return next(coming)

    asyncio.run(carry(near, asyncio.Queue().put, receive, ends_first=False))
    with far.makefile("rb") as reader:
        if is_whole:
            assert reader.read() == data
        else:
            with pytest.raises(ConnectionResetError):
                reader.read()
