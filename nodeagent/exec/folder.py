"""One attempt's files. Every method that touches them blocks."""

import contextlib
import hashlib
import os
import re
import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from nodeagent.codec import Codec, Malformed
from nodeagent.errors import Reason
from nodeagent.exec import log_times
from nodeagent.exec.keeper import logfile, records, timefile
from nodeagent.exec.last_error import READ_BYTES, find_last_error
from nodeagent.exec.manifest import Manifest
from nodeagent.files import sync_folder, write_durably
from nodeagent.model.launch import Assignment, AttemptKey, Launch, Owner
from nodeagent.model.reports import TAIL_BYTES, AttemptReport, LastError

T = TypeVar("T")

LOG_SEGMENT_BYTES = 8 * 1024 * 1024
LOG_SEGMENTS = 8
_REASON_BYTES = 1500


@dataclass(frozen=True, slots=True)
class AttemptRecord:
    assignment: Assignment
    boot_id: str
    """An attempt starts only in the boot in which it was accepted."""
    found: bool = False
    """It was found running, not assigned, so it is never started from this record."""


@dataclass(frozen=True, slots=True)
class StopOrder:
    since_boot: float
    broken_rule: Reason | None = None
    """Set when the attempt is stopped for its own fault."""


_RECORD = Codec[AttemptRecord](AttemptRecord)
_STOP = Codec[StopOrder](StopOrder)
_RESULT = Codec[AttemptReport](AttemptReport)
_MANIFEST = Codec[Manifest](Manifest)
_OWNER = Codec[Owner](Owner)


def bare_assignment(key: AttemptKey, gpus: tuple[str, ...] = ()) -> Assignment:
    """Stands in for an assignment that this host never had, or has lost."""
    return Assignment(key, Owner("", -1, -1), Launch(), gpus)


def name_of(key: AttemptKey) -> str:
    """A name that suits a folder, a container and a systemd unit, whatever the job's id."""
    if re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", str(key)):
        return str(key)
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def outside_folder(key: AttemptKey) -> bytes:
    """Among a task's results, for what its container wrote outside the working folder."""
    return f"container-{name_of(key)}".encode()


def key_of(name: str) -> AttemptKey | None:
    if found := re.fullmatch(r"([A-Za-z0-9][A-Za-z0-9_.-]*)-([0-9]{1,9})-([0-9]{1,9})", name):
        return AttemptKey(found[1], int(found[2]), int(found[3]))
    return None


def read_tail(folder: Path, most: int = TAIL_BYTES) -> tuple[int, bytes]:
    """A log's size, and the bytes that lead up to it with no gap."""
    end = logfile.end_offset(str(folder))
    offset, tail = max(0, end - most), b""
    while offset < end:
        start, data = logfile.read(str(folder), offset, most)
        if not data:
            return offset if tail else end, tail
        tail = (tail if start == offset else b"") + data
        offset = start + len(data)
    return offset, tail


def shorten(reason: Reason) -> Reason:
    message = reason.message.encode(errors="replace")[:_REASON_BYTES].decode(errors="ignore")
    return Reason(reason.code, message)


@dataclass(frozen=True, slots=True)
class AttemptFolder:
    path: Path
    work: Path
    """The task's own folder, if it needs one. Unlike `path`, its user can reach it."""

    def create(
        self,
        record: AttemptRecord,
        stop: StopOrder | None = None,
        decided: "threading.Lock | None" = None,
    ) -> None:
        """Whoever else takes `decided` first knows that the record will never be written."""
        self.path.mkdir(mode=0o700, exist_ok=True)
        for slot in ("status", "result"):
            os.close(records.open_slot(str(self.path / slot)))
        if stop:
            self.write_stop(stop)
        if decided is None or decided.acquire(blocking=False):
            write_durably(self.path / "assignment", _RECORD.encode(record))
            sync_folder(self.path.parent)

    def read_record(self) -> AttemptRecord | None:
        return self.read("assignment", _RECORD)

    def write_stop(self, order: StopOrder) -> None:
        write_durably(self.path / "stop", _STOP.encode(order))

    def read_stop(self) -> StopOrder | None:
        return self.read("stop", _STOP)

    def read(self, name: str, codec: Codec[T]) -> T | None:
        try:
            return codec.decode((self.path / name).read_bytes())
        except (FileNotFoundError, NotADirectoryError, Malformed):
            return None

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def remove(self, *names: str) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    def read_status(self) -> records.KeeperStatus | None:
        """None if no keeper has claimed the attempt."""
        status = records.KeeperStatus()
        try:
            data = records.read_slot(str(self.path / "status"))
        except records.Damaged:
            return status
        if data is None:
            return None
        status.load(data)
        return status

    def claim(self, status: records.KeeperStatus) -> bool:
        """Takes the place of a keeper, unless one came first."""
        path = str(self.path / "status")
        return records.write_slot(path, status.encode(), sync=True, if_blank=True)

    def write_result(self, report: AttemptReport) -> AttemptReport:
        """Returns the report with the end of the log."""
        # The folder is missing if it was wiped under a running agent.
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        records.write_slot(str(self.path / "result"), _RESULT.encode(report), sync=True)
        self.remove("plan", "bell", "control", "session")
        return self.with_tail(report)

    def read_result(self) -> AttemptReport | None:
        result = self.read_bare_result()
        return result and self.with_tail(result)

    def read_bare_result(self) -> AttemptReport | None:
        """With nothing from the log."""
        try:
            data = records.read_slot(str(self.path / "result"))
            return None if data is None else _RESULT.decode(data)
        except (records.Damaged, Malformed):
            return None

    def read_tail(self) -> tuple[int, bytes]:
        return read_tail(self.path)

    def append_to_log(self, line: str) -> None:
        """Only for when nothing else writes it."""
        end, tail = self.read_tail()
        data = line.encode(errors="replace") + b"\n"
        if not tail.endswith(data):
            start = max(logfile.segments(str(self.path)), default=0)
            with open(self.path / f"log.{start}", "ab") as file:
                file.write(data if not end or tail.endswith(b"\n") else b"\n" + data)

    def write_manifest(self, manifest: Manifest) -> None:
        write_durably(self.path / "manifest", _MANIFEST.encode(manifest))

    def read_manifest(self) -> Manifest | None:
        return self.read("manifest", _MANIFEST)

    def settle(self) -> None:
        """Needs no space. Of the record only the owner stays, and none of the environment."""
        if record := self.read_record():
            os.rename(self.path / "assignment", self.path / "settled")
            with open(self.path / "settled", "r+b") as file:
                file.write(_OWNER.encode(record.assignment.owner))
                file.truncate()

    def read_owner(self) -> str:
        """Empty if it is not known."""
        record = self.read_record()
        owner = record.assignment.owner if record else self.read("settled", _OWNER)
        return owner.name if owner else ""

    def read_times(self, size: int) -> bytes:
        return log_times.pack(timefile.read(str(self.path), 0, size))

    def sync_log(self) -> None:
        for start in logfile.segments(str(self.path)):
            with contextlib.suppress(FileNotFoundError), open(self.path / f"log.{start}") as file:
                os.fsync(file.fileno())
        sync_folder(self.path)

    def with_tail(self, report: AttemptReport) -> AttemptReport:
        size, tail = self.read_tail()
        spans = timefile.read(str(self.path), size - len(tail), size)
        times = log_times.for_tail(spans, size, tail)
        return replace(
            report, tail=tail, log_size=size, times=times, error=self._last_error(report)
        )

    def _last_error(self, report: AttemptReport) -> LastError | None:
        """It is read anew each time, since the result's slot has no room for it."""
        has_succeeded = report.exit_code == 0 and report.reason is None
        if has_succeeded or report.exit_code is None or report.ended_at is None:
            return None
        size, log = read_tail(self.path, READ_BYTES)
        start = size - len(log)
        spans = timefile.read(str(self.path), start, size)
        spans = [(first - start, last - start, at) for first, last, at in spans]
        try:
            stopped_at = (self.path / "stop").stat().st_mtime
        except FileNotFoundError:
            stopped_at = None
        return find_last_error(log, spans, report.ended_at, stopped_at)
