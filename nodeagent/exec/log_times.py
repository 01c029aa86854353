"""A log's times as they travel in reports and between agents."""

import asyncio
from collections.abc import Callable, Iterator
from typing import TypeVar

from nodeagent.codec import Codec
from nodeagent.exec.keeper.timefile import Span, between
from nodeagent.model.reports import TAIL_SPANS, AttemptReport

T = TypeVar("T")

_FEW_BYTES = 4096
_STEPS = Codec[tuple[int, ...]](tuple[int, ...])


async def working_on(times: bytes, work: Callable[[], T]) -> T:
    """In a thread if they are many, since the event loop has heartbeats to send."""
    return work() if len(times) <= _FEW_BYTES else await asyncio.to_thread(work)


def pack(spans: list[Span]) -> bytes:
    """Each number is the step from the one before it, which takes about 7 bytes for a span."""
    steps, position, clock = list[int](), 0, 0
    for start, end, moment in spans:
        steps += (start - position, end - start, moment - clock)
        position, clock = end, moment
    return _STEPS.encode(tuple(steps)) if steps else b""


def unpack(data: bytes) -> list[Span]:
    steps = _STEPS.decode(data) if data else ()
    spans, position, clock = list[Span](), 0, 0
    for gap, length, delay in zip(steps[::3], steps[1::3], steps[2::3], strict=False):
        start = position + gap
        position, clock = start + length, clock + delay
        spans.append((start, position, clock))
    return spans


def cut(data: bytes, start: int, end: int) -> bytes:
    return pack(between(unpack(data), start, end))


def for_tail(spans: list[Span], size: int, tail: bytes) -> bytes:
    return pack(between(spans, size - len(tail), size)[-TAIL_SPANS:])


def is_whole(report: AttemptReport) -> bool:
    """Whether the report has all that its host has of the log and its times."""
    return report.log_size <= len(report.tail) and len(unpack(report.times)) < TAIL_SPANS


def covers(data: bytes, start: int, end: int) -> bool:
    return sum(last - first for first, last, _ in between(unpack(data), start, end)) == end - start


def split(offset: int, data: bytes, times: bytes) -> Iterator[tuple[int, bytes, int | None]]:
    """The output in pieces, each with its offset, and its time if that is known."""
    position, limit = offset, offset + len(data)
    for start, end, moment in between(unpack(times), offset, limit):
        if start > position:
            yield position, data[position - offset : start - offset], None
        if end > (start := max(start, position)):
            yield start, data[start - offset : end - offset], moment
            position = end
    if position < limit:
        yield position, data[position - offset :], None
