"""What finished attempts have left on this host, in SQLite: results, logs and working folders.

Each call has a connection of its own, so any thread may make one, and blocks. The journal is a
rollback journal, with which reading needs no room on the disk. Failures are raised as OSError.
"""

import contextlib
import os
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import structlog

from nodeagent.codec import Codec
from nodeagent.model.launch import AttemptKey, Owner
from nodeagent.model.reports import FILES_NOT_SAVED, AttemptReport, Written

_BUSY_SECONDS = 60.0
_SCHEMA = """
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS attempts (
    name TEXT NOT NULL UNIQUE, job TEXT NOT NULL, owner TEXT NOT NULL, settled_at REAL NOT NULL,
    log_bytes INTEGER, result BLOB, log BLOB);
CREATE INDEX IF NOT EXISTS attempts_by_job ON attempts (job);
CREATE INDEX IF NOT EXISTS attempts_by_age ON attempts (settled_at);
CREATE TABLE IF NOT EXISTS folders (
    name TEXT NOT NULL UNIQUE, job TEXT NOT NULL, rank INTEGER NOT NULL, owner TEXT NOT NULL,
    on_disk INTEGER NOT NULL, ended_at REAL, record BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS folders_by_task ON folders (job, rank);
CREATE INDEX IF NOT EXISTS folders_by_age ON folders (ended_at);
COMMIT;
"""

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Archived:
    name: str
    job: str
    owner: str
    """Empty where it is not known."""
    settled_at: float
    log_bytes: int | None
    """None once the log has been removed."""
    result: AttemptReport | None
    """Without its tail or last error, and with the times of all of `log`. None if it was lost."""
    log: bytes | None
    """None for a large log, whose segments are in a folder."""

    @property
    def why_unsaved(self) -> str | None:
        written = self.result.results if self.result else None
        return written.unsaved.message if written and written.unsaved else None

    def without_unsaved(self, and_container: bool = False) -> "Archived":
        if self.result is None or self.result.results is None:
            return self
        container = None if and_container else self.result.results.container
        written = replace(self.result.results, container=container, unsaved=None)
        return replace(self, result=replace(self.result, results=written))


@dataclass(frozen=True, slots=True)
class StoredLog:
    name: str
    job: str
    owner: str
    size: int


@dataclass(frozen=True, slots=True)
class WorkFolder:
    name: str
    key: AttemptKey
    """The last attempt to have had it."""
    owner: Owner
    uid: int
    gid: int
    """Of the task's user on this host."""
    upload: str | None = None
    changed: dict[bytes, bytes] = field(default_factory=dict)
    """For each file of the upload that the task changed, the upload's content."""
    written: Written | None = None
    on_disk: int = 0
    ended_at: float | None = None
    """None until its attempt has ended and it has been measured."""


_RESULT = Codec[AttemptReport](AttemptReport)
_FOLDER = Codec[WorkFolder](WorkFolder)


class Index:
    def __init__(self, path: Path) -> None:
        self.path = path

    # Attempts

    def add_attempts(self, attempts: Iterable[Archived], replacing: bool = False) -> None:
        """Without `replacing`, one that is there already stays as it is."""
        query = f"INSERT OR {'REPLACE' if replacing else 'IGNORE'} INTO attempts"
        with self._writing() as db:
            for it in attempts:
                result = _RESULT.encode(it.result) if it.result else None
                row = (it.name, it.job, it.owner, it.settled_at, it.log_bytes, result, it.log)
                db.execute(f"{query} VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    def attempt(self, name: str) -> Archived | None:
        if not (rows := self._read("SELECT * FROM attempts WHERE name = ?", name)):
            return None
        _, job, owner, settled_at, log_bytes, encoded, data = rows[0]
        result = _RESULT.decode(encoded) if encoded else None
        return Archived(name, job, owner, settled_at, log_bytes, result, data)

    def attempts_of_latest_jobs(self, most: int) -> list[str]:
        """All the attempts of the jobs that the latest `most` belong to."""
        latest = "SELECT job FROM attempts ORDER BY settled_at DESC LIMIT ?"
        rows = self._read(f"SELECT name FROM attempts WHERE job IN ({latest})", most)
        return [name for (name,) in rows]

    def attempts_before(self, moment: float, most: int) -> list[str]:
        rows = self._read("SELECT name FROM attempts WHERE settled_at < ? LIMIT ?", moment, most)
        return [name for (name,) in rows]

    def logs_of(self, job: str) -> dict[str, str]:
        """The owner of each attempt that has a log."""
        query = "SELECT name, owner FROM attempts WHERE job = ? AND log_bytes IS NOT NULL"
        return dict(self._read(query, job))

    def logs(self) -> list[StoredLog]:
        """Those that are not empty."""
        rows = self._read("SELECT name, job, owner, log_bytes FROM attempts WHERE log_bytes > 0")
        return [StoredLog(*row) for row in rows]

    def kept_containers(self, prefix: str) -> list[str]:
        """Those that attempts have reported, whose names have that prefix."""
        rows = self._read("SELECT result FROM attempts WHERE instr(result, ?)", prefix.encode())
        return [name for (result,) in rows if (name := _RESULT.decode(result).kept_container)]

    def unsaved(self, job: str | None = None) -> list[Archived]:
        """Without their logs: those that have left files in the host's folders only."""
        query = "SELECT name, job, owner, settled_at, result FROM attempts WHERE instr(result, ?)"
        only = (job,) if job else ()
        rows = self._read(query + " AND job = ?" * len(only), FILES_NOT_SAVED.encode(), *only)
        found = (
            Archived(name, job, owner, settled_at, None, _RESULT.decode(result), None)
            for name, job, owner, settled_at, result in rows
        )
        return [it for it in found if it.why_unsaved]

    def give_up_unsaved(self, job: str) -> None:
        for it in self.unsaved(job):
            if result := it.without_unsaved().result:
                with self._writing() as db:
                    change = "UPDATE attempts SET result = ? WHERE name = ?"
                    db.execute(change, (_RESULT.encode(result), it.name))

    def log_bytes(self) -> int:
        return sum(size or 0 for (size,) in self._read("SELECT sum(log_bytes) FROM attempts"))

    def drop_attempts(self, names: Iterable[str]) -> None:
        with self._writing() as db:
            db.executemany("DELETE FROM attempts WHERE name = ?", [(name,) for name in names])

    def drop_logs(self, names: Iterable[str]) -> None:
        """The results stay, since they keep the attempts from being started again."""
        with self._writing() as db:
            db.execute("PRAGMA secure_delete = ON")
            query = "SELECT result FROM attempts WHERE name = ?"
            change = "UPDATE attempts SET log = NULL, log_bytes = NULL, result = ? WHERE name = ?"
            for name in names:
                for (result,) in db.execute(query, (name,)).fetchall():
                    bare = result and _RESULT.encode(replace(_RESULT.decode(result), times=b""))
                    db.execute(change, (bare, name))

    # Working folders

    def put_folder(self, folder: WorkFolder) -> None:
        with self._writing() as db:
            db.execute("INSERT OR REPLACE INTO folders VALUES (?, ?, ?, ?, ?, ?, ?)", _row(folder))

    def adopt_folders(self, folders: Iterable[WorkFolder]) -> None:
        """Adds those that are older than the index. One that is there already stays as it is."""
        with self._writing() as db:
            query = "INSERT OR IGNORE INTO folders VALUES (?, ?, ?, ?, ?, ?, ?)"
            db.executemany(query, map(_row, folders))
            db.execute("PRAGMA user_version = 1")

    def has_adopted(self) -> bool:
        return self._read("PRAGMA user_version") == [(1,)]

    def drop_folder(self, name: str) -> None:
        with self._writing() as db:
            db.execute("DELETE FROM folders WHERE name = ?", (name,))

    def folder(self, name: str) -> WorkFolder | None:
        return next(iter(self._folders("name = ?", name)), None)

    def folders_of(self, job: str, rank: int | None) -> list[WorkFolder]:
        if rank is None:
            return self._folders("job = ?", job)
        return self._folders("job = ? AND rank = ?", job, rank)

    def open_folders(self) -> list[WorkFolder]:
        return self._folders("ended_at IS NULL")

    def folders_before(self, moment: float, most: int) -> list[WorkFolder]:
        return self._folders("ended_at < ? ORDER BY random() LIMIT ?", moment, most)

    def folders_after(self, name: str, owner: str | None, most: int) -> list[WorkFolder]:
        where = "name > ? AND owner = coalesce(?, owner) ORDER BY name LIMIT ?"
        return self._folders(where, name, owner, most)

    def bytes_by_owner(self) -> dict[str, int]:
        return dict(self._read("SELECT owner, sum(on_disk) FROM folders GROUP BY owner"))

    def _folders(self, where: str, *values: object) -> list[WorkFolder]:
        rows = self._read(f"SELECT record FROM folders WHERE {where}", *values)
        return [_FOLDER.decode(record) for (record,) in rows]

    def _read(self, query: str, *values: object) -> list[Any]:
        if not self.path.exists():
            return []
        with self._connection() as db:
            return db.execute(query, values).fetchall() if _has_tables(db) else []

    @contextlib.contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        # The folder is missing if it was wiped under a running agent.
        self.path.parent.mkdir(mode=0o700, exist_ok=True)
        with self._connection() as db:
            if not _has_tables(db):
                db.executescript(_SCHEMA)
            db.execute("BEGIN IMMEDIATE")
            yield db
            db.execute("COMMIT")

    @contextlib.contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        try:
            db = sqlite3.connect(self.path, _BUSY_SECONDS, isolation_level=None)
            with contextlib.closing(db):
                yield db
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                # Otherwise no task could ever start here. Working folders are found again.
                log.error("index_damaged", path=str(self.path), error=str(error))
                os.rename(self.path, self.path.with_suffix(".db.damaged"))
            raise OSError(0, f"{self.path}: {error}") from error


def _row(it: WorkFolder) -> tuple[object, ...]:
    record = _FOLDER.encode(it)
    return it.name, it.key.job, it.key.rank, it.owner.name, it.on_disk, it.ended_at, record


def _has_tables(db: sqlite3.Connection) -> bool:
    return db.execute("SELECT 1 FROM sqlite_master").fetchone() is not None
