"""The executor's part of the state folder. Every method but `folder` blocks."""

import contextlib
import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import TypeVar

import structlog

from nodeagent.codec import Codec, Malformed
from nodeagent.errors import Refusal
from nodeagent.exec import log_times
from nodeagent.exec.endpoints import ENDPOINTS, CopyEndpoint
from nodeagent.exec.folder import (
    AttemptFolder,
    AttemptRecord,
    StopOrder,
    key_of,
    name_of,
    read_tail,
)
from nodeagent.exec.index import Archived, Index
from nodeagent.exec.keeper import records, timefile
from nodeagent.files import sync_folder, write_durably
from nodeagent.model.launch import AttemptKey, Stamp
from nodeagent.model.reports import TAIL_BYTES, AttemptReport

T = TypeVar("T")

FORMAT = 2
RECENT_RESULTS = 10_000

_STAMP = Codec[Stamp](Stamp)
log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Unsettled:
    record: AttemptRecord
    stop: StopOrder | None = None
    result: AttemptReport | None = None
    ready: bool = False
    endpoints: tuple[CopyEndpoint, ...] = ()


class AttemptStore:
    def __init__(self, state_dir: Path) -> None:
        self.root = state_dir / "exec"
        self.attempts = self.root / "attempts"
        self.logs = self.root / "logs"
        self.log_drafts = self.root / "log-drafts"
        """Large logs that are arriving from another host."""
        self.work = state_dir / "work"
        self.drafts = self.work / ".drafts"
        """Folders that are being made or removed, which only the agent can reach."""
        self.index = Index(self.root / "index.db")
        self.lease_path = str(self.root / "lease")

    def folder(self, name: str) -> AttemptFolder:
        return AttemptFolder(self.attempts / name, self.work / name)

    def new_draft(self) -> Path:
        """A name that is not taken."""
        self.work.mkdir(mode=0o711, exist_ok=True)
        self.drafts.mkdir(mode=0o700, exist_ok=True)
        return self.drafts / secrets.token_hex(8)

    def open(self) -> Stamp:
        self.root.parent.mkdir(mode=0o711, parents=True, exist_ok=True)
        for path, mode in ((self.root, 0o700), (self.attempts, 0o700), (self.work, 0o711)):
            path.mkdir(mode=mode, exist_ok=True)
            path.chmod(mode)
        self._check_format()
        # Made now, since both are needed when the disk is full.
        with contextlib.suppress(OSError):
            self.new_draft()
            os.close(records.open_slot(str(self.root / "probe")))
        for slot in ("lease", "stamp"):
            os.close(records.open_slot(str(self.root / slot)))
        try:
            data = records.read_slot(str(self.root / "stamp"))
            return Stamp() if data is None else _STAMP.decode(data)
        except (records.Damaged, Malformed):
            log.warning("stamp_damaged", folder=str(self.root))
            return Stamp()

    def write_stamp(self, stamp: Stamp) -> None:
        records.write_slot(str(self.root / "stamp"), _STAMP.encode(stamp), sync=True)

    def was_surveyed(self) -> bool:
        return (self.root / "surveyed").exists()

    def mark_surveyed(self) -> None:
        (self.root / "surveyed").touch(0o600)

    def load(self) -> tuple[list[Unsettled], list[str], list[str]]:
        """The unsettled attempts, the settled ones not yet archived, and those with no record."""
        unsettled, settled, unreadable = [], [], []
        for name in os.listdir(self.attempts):
            if self.folder(name).has("settled"):
                settled.append(name)
            elif found := self.load_one(name):
                unsettled.append(found)
            else:
                unreadable.append(name)
        return unsettled, settled, unreadable

    def load_one(self, name: str) -> Unsettled | None:
        folder = self.folder(name)
        record = folder.read_record()
        if record is None:
            return None
        stop, result, ready = folder.read_stop(), folder.read_result(), folder.has("ready")
        endpoints = folder.read("ready", ENDPOINTS) if record.assignment.launch.expose else None
        return Unsettled(record, stop, result, ready, endpoints or ())

    def settled_result(self, name: str) -> tuple[bool, AttemptReport | None]:
        """Whether the attempt is settled, and its result unless that was lost."""
        folder = self.folder(name)
        # The folder may be archived meanwhile, and is in the index before any of it goes.
        with contextlib.suppress(FileNotFoundError):
            result = folder.read_result()
            if folder.has("settled") and self.index.attempt(name) is None:
                return True, result
        archived = self.index.attempt(name)
        return (True, self._with_tail(archived)) if archived else (False, None)

    def recent_keys(self, most: int = RECENT_RESULTS) -> list[AttemptKey]:
        """Those not yet archived, the latest that are, and the rest of the latest ones' jobs."""
        names = set[str]()
        # In the order in which archiving moves them.
        with contextlib.suppress(OSError):
            names.update(os.listdir(self.attempts))
        with contextlib.suppress(OSError):
            names.update(self.index.attempts_of_latest_jobs(most))
        keys = [key for key in map(key_of, names) if key]
        hashed = (self._result(name) for name in names if not key_of(name))
        keys += (result.key for result in hashed if result)
        return sorted(keys, key=attrgetter("job", "rank", "number"))

    def results(self, keys: Iterable[AttemptKey]) -> Iterator[AttemptReport]:
        """Of those that have one."""
        return filter(None, map(self._result, map(name_of, keys)))

    def _result(self, name: str) -> AttemptReport | None:
        with contextlib.suppress(OSError):
            if result := self.folder(name).read_result():
                return result
        with contextlib.suppress(OSError):
            if archived := self.index.attempt(name):
                return self._with_tail(archived)
        return None

    def from_log_folders(self, name: str, read: Callable[[str], T]) -> Iterator[T]:
        """Reads each folder that has an attempt's log, in the order in which archiving moves it."""
        for parent in (self.attempts, self.logs):
            with contextlib.suppress(FileNotFoundError):
                yield read(str(parent / name))

    def read_times(self, name: str, start: int, end: int) -> bytes:
        """When that part of an attempt's log was written, as far as that is known."""
        with contextlib.suppress(OSError):
            for spans in self.from_log_folders(name, lambda it: timefile.read(it, start, end)):
                if spans:
                    return log_times.pack(spans)
            if (archived := self.index.attempt(name)) and archived.result:
                return log_times.cut(archived.result.times, start, end)
        return b""

    def _with_tail(self, archived: Archived) -> AttemptReport | None:
        if archived.result is None:
            return None
        if archived.log is not None:
            size, tail, times = len(archived.log), archived.log[-TAIL_BYTES:], archived.result.times
        else:
            tails = self.from_log_folders(archived.name, lambda it: read_tail(Path(it)))
            size, tail = max(tails, default=(0, b""))
            times = self.read_times(archived.name, size - len(tail), size)
        times = log_times.for_tail(log_times.unpack(times), size, tail)
        return replace(archived.result, tail=tail, log_size=size, times=times)

    def _check_format(self) -> None:
        marker, current = self.root / "format", b"%d\n" % FORMAT
        if not marker.exists():
            write_durably(marker, current)
            sync_folder(self.root.parent)
        elif marker.read_bytes() == b"1\n":
            # Format 1's agent would delete results. In place, this works on a full disk too.
            with open(marker, "r+b", buffering=0) as file:
                file.write(current)
                os.fsync(file.fileno())
        elif marker.read_bytes() != current:
            raise Refusal(
                "state_format",
                f"{self.root} is not in format {FORMAT} or earlier, which this release reads. "
                "Install the release that wrote it.",
            )
