"""Asking another agent a question, on a stream of its own, and reading a series of replies.

A frame's first byte says what it is. An explicit end tells a whole answer from a cut one, and a
frame each second tells an agent with nothing to say from one that is frozen. Questions and replies
take turns, since hundreds may be reading one log.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from nodeagent.background import Background
from nodeagent.codec import Codec, Malformed
from nodeagent.errors import Reason, Refusal
from nodeagent.net.address import Address
from nodeagent.net.streams import LinkError, Stream
from nodeagent.net.transport import Transport
from nodeagent.net.turns import Turns

Question = TypeVar("Question")
Reply = TypeVar("Reply")

KEEP_ALIVE_EVERY = 1.0
FROZEN_AFTER = 4.0
STEPS_PER_PASS = 8
_REPLY, _REFUSAL, _END, _STILL_HERE = b"r", b"x", b"e", b"."
REASON: Codec[Reason] = Codec(Reason)


class Service(Generic[Question, Reply]):
    def __init__(self, name: str, question: type[Question], reply: type[Reply]) -> None:
        self.name = name
        self.question: Codec[Question] = Codec(question)
        self.reply: Codec[Reply] = Codec(reply)


class Calls:
    def __init__(
        self,
        transport: Transport,
        address_of: Callable[[str], Address | None],
        background: Background,
    ) -> None:
        self._transport, self._address_of, self._background = transport, address_of, background
        self._handlers: dict[str, Callable[[Any], AsyncGenerator[Any, None]]] = {}
        self._turns = Turns(STEPS_PER_PASS)

    def serve(
        self,
        service: Service[Question, Reply],
        handler: Callable[[Question], AsyncGenerator[Reply, None]],
    ) -> None:
        async def in_turn(question: Question) -> AsyncGenerator[Reply, None]:
            await self._turns.wait()
            async with contextlib.aclosing(handler(question)) as replies:
                async for reply in replies:
                    await self._turns.wait()
                    yield reply

        async def answer(stream: Stream) -> None:
            question = service.question.decode(await receive_promptly(stream))
            with kept_alive(stream, _STILL_HERE, self._background):
                try:
                    async with contextlib.aclosing(in_turn(question)) as replies:
                        async for reply in replies:
                            await stream.send(_REPLY + service.reply.encode(reply))
                except Refusal as refusal:
                    await stream.send(_REFUSAL + REASON.encode(refusal.reason))
                else:
                    await stream.send(_END)

        self._handlers[service.name] = in_turn
        self._transport.serve(service.name, answer)

    async def open(self, node: str, service: str) -> Stream:
        address = self._address_of(node)
        if address is None:
            raise LinkError("unreachable", "That node's address is not known here.")
        return await self._transport.open_stream(address, service, node)

    async def call(
        self, node: str, service: Service[Question, Reply], question: Question
    ) -> AsyncGenerator[Reply, None]:
        """Raises LinkError, or the Refusal that the other side raised. Close it when done."""
        if node == self._transport.node_id:
            async with contextlib.aclosing(self._handlers[service.name](question)) as replies:
                async for reply in replies:
                    yield reply
            return
        async with await self.open(node, service.name) as stream:
            await stream.send(service.question.encode(question))
            while (frame := await receive_promptly(stream)) != _END:
                try:
                    if frame[:1] == _REPLY:
                        yield service.reply.decode(frame[1:])
                    elif frame[:1] == _REFUSAL:
                        reason = REASON.decode(frame[1:])
                        raise Refusal(reason.code, reason.message)
                except Malformed as error:
                    message = f"Another agent's answer cannot be read ({error})."
                    raise LinkError("link_lost", message) from None

    async def gather(
        self, node: str, service: Service[Question, Reply], question: Question
    ) -> list[Reply]:
        async with contextlib.aclosing(self.call(node, service, question)) as replies:
            return [reply async for reply in replies]

    async def ask_each(
        self, nodes: Iterable[str], service: Service[Question, Reply], question: Question
    ) -> tuple[dict[str, Reply], dict[str, Refusal]]:
        """For a service with one reply: the nodes that gave it, and why the others did not."""
        replies: dict[str, Reply] = {}
        failures: dict[str, Refusal] = {}

        async def ask(node: str) -> None:
            try:
                (replies[node],) = await self.gather(node, service, question)
            except Refusal as refusal:
                failures[node] = refusal

        await asyncio.gather(*map(ask, nodes))
        return replies, failures


async def next_within(replies: AsyncGenerator[Reply, None], seconds: float | None) -> Reply | None:
    """None at their end. Raises TimeoutError, also where the other agent keeps the call alive."""
    async with asyncio.timeout(seconds):
        return await anext(replies, None)


async def receive_promptly(stream: Stream) -> bytes:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(FROZEN_AFTER):
            if (frame := await stream.receive()) is not None:
                return frame
    raise LinkError("link_lost", "The other agent stopped answering.")


@contextlib.contextmanager
def kept_alive(stream: Stream, frame: bytes, background: Background) -> Iterator[None]:
    """Sends `frame` each second, and cancels the current task once the other side has gone."""
    serving = asyncio.current_task()
    assert serving is not None

    async def keep_alive() -> None:
        with contextlib.suppress(LinkError):
            while True:
                await asyncio.sleep(KEEP_ALIVE_EVERY)
                await stream.send(frame)
        serving.cancel()

    keeping = background.spawn(keep_alive())
    try:
        yield
    finally:
        keeping.cancel()
