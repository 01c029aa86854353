"""A finished job as the history stores and sends it."""

import zlib
from collections.abc import AsyncGenerator, AsyncIterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from nodeagent.codec import Codec, Malformed
from nodeagent.exec.log_times import is_whole
from nodeagent.history.summaries import JobSummary
from nodeagent.model.jobs import Job
from nodeagent.model.task import Attempt, Stage
from nodeagent.state.views import final_state

COPIED_FAILURES = 256
PIECE_BYTES = 2**20
_JOB: Codec[Job] = Codec(Job)


@dataclass(frozen=True, slots=True)
class HistoryRow:
    """What is searched and counted stands beside the record, so that copying decodes nothing."""

    id: str
    owner: str
    name: str | None
    state: str
    submitted_at: float
    ended_at: float
    tasks: int
    version: int
    """Rises as a job's logs are added and erased. It is below 0 for an adopted job."""
    lacks_logs: bool
    """The record lacks a part of some log or of its times, which has yet to be asked for."""
    record: bytes
    summary: JobSummary

    @classmethod
    def of(cls, job: Job, with_logs: bool = False) -> "HistoryRow":
        reports = (attempt.report for attempt in attempts_to_copy(job))
        version = -4 if job.adopted else 0
        if job.erased:
            version += 2
        if with_logs:
            version += 1
        return cls(
            id=job.id,
            owner=job.owner.name,
            name=job.spec.name,
            state=final_state(job).value,
            submitted_at=job.submitted_at,
            ended_at=job.ended_at or 0.0,
            tasks=len(job.tasks) or 1,
            version=version,
            lacks_logs=not with_logs and not all(map(is_whole, reports)),
            record=zlib.compress(_JOB.encode(job), 0 if job.tasks.large else 1),
            summary=JobSummary.of(job),
        )


def attempts_to_copy(job: Job) -> list[Attempt]:
    """Those whose logs get a second copy. Of a large array, only the first to fail for good."""
    if not job.tasks.large:
        return [attempt for task in job.tasks for attempt in task.attempts]
    failed = islice(job.tasks.in_stage(Stage.FAILED), COPIED_FAILURES)
    return [attempt for task in failed for attempt in task.attempts[-1:]]


def job_in(record: bytes) -> Job:
    try:
        return _JOB.decode(zlib.decompress(record))
    except zlib.error as error:
        raise Malformed(str(error)) from None


@dataclass(frozen=True, slots=True)
class Rows:
    rows: tuple[HistoryRow, ...] = ()
    piece: bytes = b""
    """In transit: a part of the next row's record."""


def in_pieces(page: Rows) -> Iterator[Rows]:
    """A large array's record goes in several messages, which `joined` puts together."""
    if small := tuple(row for row in page.rows if len(row.record) <= PIECE_BYTES):
        yield Rows(small)
    for row in page.rows:
        if len(row.record) > PIECE_BYTES:
            for start in range(0, len(row.record), PIECE_BYTES):
                yield Rows(piece=row.record[start : start + PIECE_BYTES])
            yield Rows((replace(row, record=b""),))


async def joined(messages: AsyncIterable[Rows]) -> AsyncGenerator[Rows, None]:
    pieces: list[bytes] = []
    async for message in messages:
        if message.piece:
            pieces.append(message.piece)
        elif pieces:
            yield Rows(tuple(replace(row, record=b"".join(pieces)) for row in message.rows))
            pieces = []
        else:
            yield message


@dataclass(frozen=True, slots=True)
class Version:
    id: str
    version: int
    ended_at: float

    @property
    def precedence(self) -> tuple[bool, float, int]:
        """Of two rows of one job, the one with the higher is kept.

        A host's late report of a job that has left the ledger makes an adopted one of its id. A
        recovery can give a job a second end.
        """
        return (self.version >= 0, self.ended_at, self.version)


@dataclass(frozen=True, slots=True)
class HistoryCursor:
    """A place in one store's order of writes."""

    store: str = ""
    position: int = 0


ROWS: Codec[Rows] = Codec(Rows)
