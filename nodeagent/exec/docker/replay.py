"""Adding to an attempt's log the frames of the engine's log that it does not have yet.

The engine replays its frames in the same order every time, but gives them no numbers. So the cursor
names one frame, the anchor, and counts the frames copied from there on. A replay that has the
anchor goes on exactly where the last one ended. One that lacks it adds nothing, unless it was begun
as what follows a gap.

Timestamps name frames but do not order them: the two streams' overlap, the pieces of a long line
share one, and the clock may be set back. The cursor is saved after the log is written, and whatever
the log holds beyond it is skipped on the next replay.

The engine logs a line only once it has ended. So an unfinished one is taken early from the tap, and
left out of the frame that later brings it. No replay could give those bytes again in the same
place, so they are saved in the cursor before they are written.
"""

import functools
import itertools
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime

from nodeagent.codec import Codec
from nodeagent.exec import folder as folders
from nodeagent.exec.docker.unfinished import Digest, Unfinished
from nodeagent.exec.folder import AttemptFolder
from nodeagent.exec.keeper import logfile, records
from nodeagent.exec.keeper.tap import PIECE_BYTES
from nodeagent.exec.session import STDERR, STDOUT
from nodeagent.frames import gap_line

Frame = tuple[int, bytes]
"""A stream, and a timestamp, a space and the output."""

LogLine = tuple[bytes, int]
"""Bytes for the log, and when they were written, in nanoseconds since the epoch."""

UNKNOWN = 2**62
_DISTINCT_PIECES = 64
"""A piece of a long line may have twins, so it is an anchor only after this many that differ."""


@dataclass(frozen=True, slots=True)
class Mark:
    """A stream's last timestamp, and how many frames bore it."""

    timestamp: bytes
    frames: int
    mid_line: bool


@dataclass(frozen=True, slots=True)
class Anchor:
    stream: int
    timestamp: bytes
    checksum: int
    unique: bool = True
    """Otherwise it is known only as the first of its like in the whole log."""


@dataclass(frozen=True, slots=True)
class ReplayCursor:
    offset: int = 0
    marks: dict[int, Mark] = field(default_factory=dict)
    anchor: Anchor | None = None
    copied: int = 0
    newest: bytes = b""
    """No frame with a later timestamp has been copied."""
    stored: int = UNKNOWN
    """At most this much of the engine's log lies before the cursor."""
    streams: dict[int, Digest] = field(default_factory=dict)
    """All that each stream's frames have held."""
    early: dict[int, Digest] = field(default_factory=dict)
    """The start of a stream's next frame, where the log has it already."""
    due: bytes = b""
    due_at: int = 0
    """Early output that belongs at `offset`, and its time."""


_CURSOR = Codec[ReplayCursor](ReplayCursor)


def stored_size(frame: Frame) -> int:
    """An upper bound. The engine's own framing takes about as much as the timestamp does here."""
    return len(frame[1]) + len(frame[1]) // 128 + 4


def anchor_at(frame: Frame) -> Anchor:
    timestamp, _, data = frame[1].partition(b" ")
    return Anchor(frame[0], timestamp, zlib.crc32(data), not _is_piece(data))


def _is_piece(data: bytes) -> bool:
    return len(data) >= PIECE_BYTES and not data.endswith(b"\n")


@functools.lru_cache(maxsize=16)
def _whole_seconds(timestamp: bytes) -> int:
    return int(datetime.fromisoformat(timestamp.decode()).timestamp())


def _nanoseconds(timestamp: bytes) -> int:
    """The engine always gives nine decimals, and then its time zone."""
    return _whole_seconds(timestamp[:19] + timestamp[29:]) * 10**9 + int(timestamp[20:29])


def _by_millisecond(stamped: list[tuple[bytes, bytes]]) -> Iterator[LogLine]:
    """A burst has millions of frames, and reading each one's timestamp would slow the copy."""
    for _, alike in itertools.groupby(stamped, lambda it: it[0][:23]):
        timestamps, parts = zip(*alike, strict=True)
        yield b"".join(parts), _nanoseconds(timestamps[0])


def _without(early: Digest, data: bytes) -> bytes:
    """A frame's output, less what was taken early. An engine that restarted has lost that part."""
    return data[early.size :] if Digest.of(data[: early.size]) == early else data


class Replay:
    """Every method blocks. With `patient`, a full disk raises OSError and loses nothing."""

    def __init__(self, folder: AttemptFolder, *, patient: bool, drops_newline: bool = True) -> None:
        """Before Docker 23, the engine drops the newline from the last piece of a long line."""
        self._drops_newline = drops_newline
        self._path, self._patient = str(folder.path / "cursor"), patient
        cursor = folder.read("cursor", _CURSOR) or ReplayCursor()
        self.anchor, self.copied, self.stored = cursor.anchor, cursor.copied, cursor.stored
        self._offset = cursor.offset
        self._newest = max([cursor.newest, *(mark.timestamp for mark in cursor.marks.values())])
        self._marks = {
            stream: (mark.timestamp, mark.frames, mark.mid_line)
            for stream, mark in cursor.marks.items()
        }
        self._pieces: set[int] = set()
        self._streams = {stream: (it.size, it.checksum) for stream, it in cursor.streams.items()}
        self._early = dict(cursor.early)
        end = max(cursor.offset, logfile.end_offset(str(folder.path)))
        self._log = logfile.LogWriter(
            str(folder.path), folders.LOG_SEGMENT_BYTES, folders.LOG_SEGMENTS, end
        )
        if cursor.due:
            self._write([(cursor.due, cursor.due_at)])
        self.begin()

    @property
    def blank(self) -> bool:
        return self.anchor is None and not self._marks

    def begin(self, after_gap: str | None = None, stored_below: int | None = None) -> None:
        """Starts a pass, which ends early where `stored` would pass `stored_below`."""
        self._gap, self._stored_below = after_gap, stored_below
        self._to_skip = 0
        self._counts: dict[int, tuple[bytes, int]] = {}
        self.first: Frame | None = None
        self.passed = 0
        """Frames before the anchor."""
        self.fresh = 0
        self.joined = False
        """The pass has met the log's end, or follows a gap."""
        self.over = False
        """The rest of the pass is of no use."""

    def start_at(self, first: Frame) -> None:
        """For a frame that is known to be the container's first."""
        self.anchor, self.copied, self.stored = anchor_at(first), 0, 0
        self._newest = self.anchor.timestamp
        self._save()

    def mark_gap(self, sentence: str) -> None:
        self._offset, self.stored = self._log.offset, UNKNOWN
        self._write([(gap_line(sentence), time.time_ns())])
        self._save()

    def take(self, frames: list[Frame]) -> None:
        fresh: list[tuple[bytes, bytes]] = []
        for frame in frames:
            if self.over or frame[0] not in (STDOUT, STDERR):
                continue
            if self.first is None:
                self._open_with(frame)
            timestamp, _, data = frame[1].partition(b" ")
            if not self.joined and not self._joins(frame[0], timestamp, data):
                self.passed += 1
            elif self._to_skip and (_is_piece(data) or self._to_skip == self.copied):
                self._to_skip -= 1
            elif self._to_skip:
                # Only pieces follow an anchor, so that was a twin, and the anchor itself is gone.
                self.joined, self.over = False, True
            elif self._stored_below and self.stored + stored_size(frame) > self._stored_below:
                self.stored, self.over = UNKNOWN, True
            else:
                fresh.append((timestamp, self._advance(frame, timestamp, data)))
        self.fresh += len(fresh)
        if fresh:
            self._write(list(_by_millisecond(fresh)))
            self._save()

    def take_early(self, lines: dict[int, Unfinished]) -> None:
        """Adds what is new of each stream's unfinished line, if the log has all before it."""
        for stream, line in lines.items():
            if data := self._next_bytes(stream, lines):
                moment = line.grew_at if stream in self._early else line.began_at
                self._early[stream] = Digest.of(line.data)
                self._save(data, moment)
                self._write([(data, moment)])

    def _next_bytes(self, stream: int, lines: dict[int, Unfinished]) -> bytes:
        line, early = lines[stream], self._early.get(stream, Digest())
        if (
            self._log.offset != self._offset
            or self._streams.get(stream, (0, 0)) != (line.before.size, line.before.checksum)
            or any(self._streams.get(it, (0, 0))[0] < lines[it].before.size for it in lines)
        ):
            return b""
        return line.data[early.size :]

    def _open_with(self, frame: Frame) -> None:
        self.first, anchor = frame, anchor_at(frame)
        if self._gap is not None:
            self.anchor, self.copied, self._marks = anchor, 0, {}
            self._newest = max(self._newest, anchor.timestamp)
            self.mark_gap(self._gap)
        elif self.blank or (self.anchor is not None and anchor.timestamp > self._newest):
            self.over = True

    def _joins(self, stream: int, timestamp: bytes, data: bytes) -> bool:
        anchor = self.anchor
        if anchor is None:
            self.joined = not self.blank and self._is_past_marks(stream, timestamp)
        elif timestamp == anchor.timestamp and stream == anchor.stream:
            self.joined = zlib.crc32(data) == anchor.checksum
            self._to_skip = self.copied if self.joined else 0
        return self.joined

    def _is_past_marks(self, stream: int, timestamp: bytes) -> bool:
        """For a cursor that was saved without an anchor, which needs a pass over the whole log."""
        last = self._counts.get(stream)
        count = last[1] + 1 if last and last[0] == timestamp else 1
        self._counts[stream] = (timestamp, count)
        if stream in self._marks and (timestamp, count) <= self._marks[stream][:2]:
            return False
        self.over = not self.passed
        return not self.over

    @property
    def caught_up(self) -> bool:
        """Whether a pass that has ended showed that the log lacks nothing before its end."""
        if self.anchor is None:
            return bool(self.passed) and not self.over
        return self.joined and not self._to_skip

    def _advance(self, frame: Frame, timestamp: bytes, data: bytes) -> bytes:
        stream, checksum = frame[0], zlib.crc32(data)
        last = self._marks.get(stream)
        count = last[1] + 1 if last and last[0] == timestamp and last[2] else 1
        if is_piece := _is_piece(data):
            self._pieces.add(checksum)
        if not is_piece or len(self._pieces) > _DISTINCT_PIECES or self.anchor is None:
            unique = not is_piece or self.anchor is not None
            self.anchor, self.copied = Anchor(stream, timestamp, checksum, unique), 0
            self._pieces.clear()
        self.copied += 1
        self.stored = min(self.stored + stored_size(frame), UNKNOWN)
        self._newest = max(self._newest, timestamp)
        if self._drops_newline and count > 1 and len(data) < PIECE_BYTES:
            data = data.removesuffix(b"\n") + b"\n"
        self._marks[stream] = (timestamp, count, not data.endswith(b"\n"))
        size, running = self._streams.get(stream, (0, 0))
        self._streams[stream] = (size + len(data), zlib.crc32(data, running))
        return _without(self._early.pop(stream), data) if stream in self._early else data

    def _write(self, outputs: list[LogLine]) -> None:
        log, offset = self._log, self._offset
        write = log.append if self._patient else log.store
        try:
            for data, moment in outputs:
                if new := data[max(log.offset - offset, 0) :]:
                    log.times.note(max(log.offset, offset), new, moment)
                offset += len(data)
            write(b"".join(data for data, _ in outputs)[log.offset - self._offset :])
        finally:
            log.close()
        self._offset = offset

    def _save(self, due: bytes = b"", due_at: int = 0) -> None:
        marks = {stream: Mark(*mark) for stream, mark in self._marks.items()}
        streams = {stream: Digest(*digest) for stream, digest in self._streams.items()}
        cursor = ReplayCursor(
            self._offset, marks, self.anchor, self.copied, self._newest, self.stored
        )
        cursor = replace(cursor, streams=streams, early=self._early, due=due, due_at=due_at)
        try:
            records.replace_file(self._path, _CURSOR.encode(cursor))
        except OSError:
            # The old cursor stays, and the log's own length makes up for it.
            if self._patient:
                raise
