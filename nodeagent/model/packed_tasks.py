"""The form in which a large array keeps the tasks that are over, in memory and on disk.

What their attempts wrote is kept apart from the rest, so that erasing it decodes nothing.
"""

import functools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from nodeagent.codec import Codec, Malformed
from nodeagent.model.reports import Written
from nodeagent.model.task import Attempt, Task


@dataclass(frozen=True, slots=True)
class AttemptOutput:
    """All that `rm` removes from an attempt's record."""

    tail: bytes = b""
    times: bytes = b""
    log_size: int = 0
    results: Written | None = None
    error_lines: bytes = b""
    stacks: str = ""


_NO_OUTPUT = AttemptOutput()
_TASK: Codec[Task] = Codec(Task)
_OUTPUTS: Codec[tuple[AttemptOutput, ...]] = Codec(tuple[AttemptOutput, ...])
_PIECES: Codec[tuple[bytes, ...]] = Codec(tuple[bytes, ...])


def _output_of(attempt: Attempt) -> AttemptOutput:
    report, stacks = attempt.report, attempt.stall.stacks if attempt.stall else ""
    lines = report.error.lines if report.error else b""
    return AttemptOutput(report.tail, report.times, report.log_size, report.results, lines, stacks)


def _with_output(attempt: Attempt, output: AttemptOutput) -> Attempt:
    error = attempt.report.error and replace(attempt.report.error, lines=output.error_lines)
    report = replace(
        attempt.report,
        tail=output.tail,
        times=output.times,
        log_size=output.log_size,
        results=output.results,
        error=error,
    )
    stall = attempt.stall and replace(attempt.stall, stacks=output.stacks)
    return replace(attempt, report=report, stall=stall)


def without_output(task: Task) -> Task:
    if not task.attempts:
        return task
    return replace(task, attempts=tuple(_with_output(each, _NO_OUTPUT) for each in task.attempts))


class PackedTask(NamedTuple):
    record: bytes
    output: bytes = b""

    @classmethod
    def of(cls, task: Task) -> "PackedTask":
        outputs = tuple(map(_output_of, task.attempts))
        if all(each == _NO_OUTPUT for each in outputs):
            return cls(_TASK.encode(task))
        return cls(_TASK.encode(without_output(task)), _OUTPUTS.encode(outputs))


@functools.lru_cache(maxsize=128)
def unpack(packed: PackedTask) -> Task:
    """A task that has just ended is looked up several times, until its host has settled it."""
    task = _TASK.decode(packed.record)
    if not packed.output:
        return task
    attempts = map(_with_output, task.attempts, _OUTPUTS.decode(packed.output))
    return replace(task, attempts=tuple(attempts))


@dataclass(frozen=True, slots=True)
class PackedPage:
    """Neighbouring tasks, which are much alike, compressed together."""

    records: bytes
    outputs: bytes = b""

    @classmethod
    def of(cls, tasks: Sequence[PackedTask]) -> "PackedPage":
        records, outputs = zip(*tasks, strict=True)
        return cls(_squeezed(records), _squeezed(outputs) if any(outputs) else b"")


@functools.lru_cache(maxsize=4)
def tasks_on(page: PackedPage) -> tuple[PackedTask, ...]:
    records = _PIECES.decode(inflated(page.records))
    if not page.outputs:
        return tuple(map(PackedTask, records))
    return tuple(map(PackedTask, records, _PIECES.decode(inflated(page.outputs))))


@dataclass(frozen=True, slots=True)
class PackedTasks:
    """All of a large array. Each of its byte strings is compressed."""

    LEVEL: ClassVar[int] = 2
    """Of every job that is so large."""
    stages: bytes
    """A byte for each task, as has `activity`."""
    activity: bytes
    pages: tuple[PackedPage, ...]
    ranks: bytes = b""
    """Four bytes for each task, the lowest first. Empty if they count from 0."""
    unsettled: tuple[Task, ...] = ()
    """They are blank on their pages, so that a snapshot's size tells how long it takes to read."""


def _squeezed(pieces: tuple[bytes, ...]) -> bytes:
    return deflated(_PIECES.encode(pieces))


def deflated(data: bytes) -> bytes:
    return zlib.compress(data, 1)


def inflated(data: bytes) -> bytes:
    try:
        return zlib.decompress(data)
    except zlib.error as error:
        raise Malformed(str(error)) from None
