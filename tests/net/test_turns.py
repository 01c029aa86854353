"""However many connections there are, a pass of the loop works for few of them."""

import asyncio
import contextlib
import ssl
from collections import Counter

from nodeagent.daemon import calls
from nodeagent.daemon.logs import LOG, Chunk, ReadLog
from nodeagent.model.launch import AttemptKey
from nodeagent.net import handshake
from nodeagent.net.turns import Turns
from tests.net.hosts import with_hosts
from tests.net.test_streams import serving

CROWD = 100


class Passes(contextlib.AbstractContextManager):
    """Counts what is noted in each pass of the loop."""

    def __init__(self):
        self._counts, self._number = Counter(), 0
        self._tick()

    def _tick(self):
        self._number += 1
        self._next = asyncio.get_running_loop().call_soon(self._tick)

    def note(self):
        self._counts[self._number] += 1

    def note_calls(self, monkeypatch, owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: self.note() or real(*args))

    @property
    def most(self):
        return max(self._counts.values())

    def __exit__(self, *_):
        self._next.cancel()


def test_turns_come_in_order_and_one_that_is_given_up_holds_up_no_other():
    async def run():
        turns, served = Turns(3), []

        async def work(number):
            await turns.wait()
            passes.note()
            served.append(number)

        with Passes() as passes:
            workers = [asyncio.create_task(work(number)) for number in range(CROWD)]
            await asyncio.sleep(0)
            workers[50].cancel()
            await asyncio.wait(workers)
        assert served == [number for number in range(CROWD) if number != 50]
        assert passes.most == 3

    asyncio.run(run())


@with_hosts
async def test_a_crowd_of_dials_shakes_hands_in_turn(hosts, monkeypatch):
    monkeypatch.setattr("nodeagent.net.transport.STREAM_HELLO_SECONDS", 50)
    monkeypatch.setattr(handshake, "STRANGER_SECONDS", 50)
    client, server = await hosts.start("client"), await serving(hosts)
    with Passes() as passes:
        passes.note_calls(monkeypatch, ssl.SSLObject, "do_handshake")
        await asyncio.gather(
            *(client.transport.open_stream(server.address, "test") for _ in range(CROWD))
        )
    # Both ends are on this loop, and the turns of two passes can meet in one.
    assert passes.most <= 4 * handshake.HANDSHAKE_STEPS_PER_PASS


@with_hosts
async def test_a_crowd_of_streams_sends_in_turn(hosts, monkeypatch):
    client, server = await hosts.start("client"), await serving(hosts)
    streams = [await client.transport.open_stream(server.address, "test") for _ in range(CROWD)]

    async def talk(stream):
        for frame in (b"one", b"two"):
            await stream.send(frame)
        return [await stream.receive(), await stream.receive()]

    with Passes() as passes:
        passes.note_calls(monkeypatch, ssl.SSLObject, "write")
        assert await asyncio.gather(*map(talk, streams)) == [[b"one", b"two"]] * CROWD
    assert passes.most <= 8 * handshake.STREAM_STEPS_PER_PASS


@with_hosts
async def test_readers_who_wake_together_get_their_replies_in_turn(hosts):
    host, written, waiting = await hosts.start("host"), asyncio.Event(), []
    asking = calls.Calls(host.transport, lambda node: None, hosts.background)

    async def follow(question):
        waiting.append(question)
        if len(waiting) == CROWD:
            written.set()
        await written.wait()
        yield Chunk(0, b"output")

    async def read():
        async for chunk in asking.call(host.id, LOG, ReadLog(AttemptKey("job", 0, 1))):
            passes.note()
            return chunk.data

    asking.serve(LOG, follow)
    with Passes() as passes:
        assert await asyncio.gather(*(read() for _ in range(CROWD))) == [b"output"] * CROWD
    assert passes.most <= 2 * calls.STEPS_PER_PASS
