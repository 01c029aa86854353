"""Finding where a log's last lines begin, by reading ever longer parts back from its end."""

import contextlib
from collections.abc import AsyncGenerator, Callable

FIRST_PART_BYTES = 4096
GROWTH = 4

Read = Callable[[int, int | None], AsyncGenerator[tuple[int, bytes], None]]
"""Gives offsets and output from an offset on, or from a number of bytes before the end."""


async def find_last_lines(read: Read, lines: int, floor: int) -> tuple[int, int]:
    """Their start, which is no less than `floor`, and the log's end. A gap has no lines."""
    size, end, last = FIRST_PART_BYTES, floor, b""
    counts: list[tuple[int, int]] = []
    async with contextlib.aclosing(read(floor, size)) as chunks:
        async for offset, data in chunks:
            end, last = offset + len(data), data[-1:]
            counts.append((offset, data.count(b"\n")))
    if not counts or not lines:
        return end, end
    start = counts[0][0]
    # The newline at the log's very end starts no line.
    wanted = lines + 1 if last == b"\n" else lines
    while True:
        for offset, count in reversed(counts):
            if count >= wanted:
                return await _after_newline(read, offset, count - wanted + 1), end
            wanted -= count
        if start <= floor:
            return floor, end
        size *= GROWTH
        stop, start = start, max(start - size, floor)
        counts = await _count_newlines(read, start, stop)


async def _count_newlines(read: Read, start: int, stop: int) -> list[tuple[int, int]]:
    """For each chunk, its offset and how many it has."""
    counts = []
    async with contextlib.aclosing(read(start, None)) as chunks:
        async for offset, data in chunks:
            counts.append((offset, data.count(b"\n", 0, max(stop - offset, 0))))
            if offset + len(data) >= stop:
                break
    return counts


async def _after_newline(read: Read, start: int, number: int) -> int:
    async with contextlib.aclosing(read(start, None)) as chunks:
        async for offset, data in chunks:
            if offset != start:
                break  # That part has been dropped meanwhile, and the reader will see the gap.
            if (count := data.count(b"\n")) >= number:
                return offset + len(data) - len(data.split(b"\n", number)[-1])
            start, number = offset + len(data), number - count
    return start
