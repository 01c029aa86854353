import asyncio
import socket

from nodeagent.exec.tcp_reset import reset


def test_a_stream_may_be_reset_after_a_close_that_had_bytes_left_to_send():
    async def scene():
        ends = [await asyncio.open_connection(sock=end) for end in socket.socketpair()]
        (_, writer), (reader, other) = ends
        writer.write(bytes(3_000_000))
        assert writer.transport.get_write_buffer_size()
        writer.close()
        assert len(await reader.read()) == 3_000_000
        await writer.wait_closed()
        reset(writer)
        other.close()

    asyncio.run(scene())
