"""The history on SQLite. Every method blocks. Several connections may be open to one file.

Writing a row is idempotent and commutative, so stores that are given the same rows in any order
end up equal.
"""

import contextlib
import os
import secrets
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import fields
from operator import attrgetter
from pathlib import Path

from nodeagent.errors import newer_format
from nodeagent.history import catalog
from nodeagent.history.records import HistoryCursor, HistoryRow, Rows, Version, job_in
from nodeagent.model.jobs import Erasure, Job
from nodeagent.state import lifecycle

FORMAT = 1
KEPT_SECONDS = 90 * 24 * 3600
MAX_TASKS = 2_000_000
MAX_BYTES = 32 * 2**30
PAGE_ROWS = 500
PAGE_BYTES = 2**20
_BUSY_SECONDS = 60.0
_NAMES = [each.name for each in fields(HistoryRow) if each.name != "summary"]
_COLUMNS, _values = ", ".join(_NAMES), attrgetter(*_NAMES)
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS identity (id TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS cursors (node TEXT PRIMARY KEY, store TEXT, position INTEGER);
CREATE TABLE IF NOT EXISTS jobs (
    position INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, owner TEXT NOT NULL,
    name TEXT, state TEXT NOT NULL, submitted_at REAL NOT NULL, ended_at REAL NOT NULL,
    tasks INTEGER NOT NULL, version INTEGER NOT NULL, lacks_logs INTEGER NOT NULL,
    record BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS by_name ON jobs (owner, name, submitted_at) WHERE name IS NOT NULL;
CREATE INDEX IF NOT EXISTS by_end ON jobs (ended_at);
CREATE INDEX IF NOT EXISTS by_owner ON jobs (owner, ended_at);
CREATE INDEX IF NOT EXISTS lacking_logs ON jobs (position) WHERE lacks_logs;
CREATE TABLE IF NOT EXISTS totals (
    owner TEXT, state TEXT, jobs INTEGER, tasks INTEGER, bytes INTEGER, PRIMARY KEY (owner, state)
);
CREATE TRIGGER IF NOT EXISTS count_in AFTER INSERT ON jobs BEGIN
    INSERT INTO totals VALUES (new.owner, new.state, 1, new.tasks, length(new.record))
    ON CONFLICT (owner, state) DO UPDATE
    SET jobs = jobs + 1, tasks = tasks + new.tasks, bytes = bytes + length(new.record);
END;
CREATE TRIGGER IF NOT EXISTS count_out AFTER DELETE ON jobs BEGIN
    UPDATE totals SET jobs = jobs - 1, tasks = tasks - old.tasks, bytes = bytes - length(old.record)
    WHERE owner = old.owner AND state = old.state;
END;
INSERT INTO identity SELECT '{{}}' WHERE NOT EXISTS (SELECT * FROM identity);
{catalog.SCHEMA}
PRAGMA user_version = {FORMAT};
COMMIT;
"""


def path_in(state_dir: Path, cluster_id: str) -> Path:
    """By cluster, so that it outlives a `reset` and is shown to no other."""
    return state_dir / "history" / f"{cluster_id}.db"


def set_aside(path: Path) -> None:
    """Keeps what is left of a damaged store, in place of the last one that was set aside."""
    for suffix in ("", "-wal", "-shm"):
        with contextlib.suppress(FileNotFoundError):
            os.replace(f"{path}{suffix}", f"{path}.damaged{suffix}")


class HistoryStore:
    def __init__(self, path: Path) -> None:
        """Creates the file if need be."""
        path.parent.mkdir(0o700, exist_ok=True)
        self._database = sqlite3.connect(path, _BUSY_SECONDS, check_same_thread=False)
        self._query = self._database.execute
        self.catalog = catalog.Catalog(self._database)
        self._last_large: tuple[int, Job | None] = 0, None
        """Its logs are read one by one. A row that is written again has a new position."""
        try:
            (found,) = self._query("PRAGMA user_version").fetchone()
            if found > FORMAT:
                raise newer_format(path, found, FORMAT)
            if found < FORMAT:
                self._query("PRAGMA journal_mode = WAL")
                self._database.executescript(_SCHEMA.format(secrets.token_hex(8)))
            self._query("PRAGMA synchronous = FULL")
            (self.id,) = self._query("SELECT id FROM identity").fetchone()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._database.close()

    # Writing.

    def apply(self, changes: Iterable[Job | Erasure]) -> None:
        def rows() -> Iterator[HistoryRow]:
            for change in changes:
                if isinstance(change, Job):
                    yield HistoryRow.of(change)
                elif (job := self.get(change.job)) and change.by.may_touch(job.owner.name):
                    yield HistoryRow.of(lifecycle.erase(job))

        self.merge(rows())

    def merge(self, rows: Iterable[HistoryRow]) -> None:
        with self._database:
            self.catalog.put({row.id: row for row in rows if self._put(row)}.values())

    def _put(self, row: HistoryRow) -> bool:
        if lacking := self.lacks(Version(row.id, row.version, row.ended_at)):
            self._query("DELETE FROM jobs WHERE id = ?", (row.id,))
            marks = ", ".join("?" * len(_NAMES))
            self._query(f"INSERT INTO jobs ({_COLUMNS}) VALUES ({marks})", _values(row))
        return lacking

    def prune(self, now: float) -> bool:
        """Drops some of what is beyond the bounds. True if there may be more."""
        with self._database:
            if self._drop_oldest("ended_at < ?", now - KEPT_SECONDS, PAGE_ROWS):
                return True
            for measure, bound in (("tasks", MAX_TASKS), ("bytes", MAX_BYTES)):
                shares = f"SELECT sum({measure}), owner FROM totals GROUP BY owner"
                owners = self._query(shares).fetchall()
                if sum(share for share, _ in owners) > bound:
                    # Whoever has most gives way, so that a flood costs its own owner first.
                    return self._drop_oldest("owner = ?", max(owners)[1], 1)
        return False

    def _drop_oldest(self, condition: str, value: object, most: int) -> bool:
        oldest = f"SELECT position FROM jobs WHERE {condition} ORDER BY ended_at LIMIT ?"
        delete = f"DELETE FROM jobs WHERE position IN ({oldest}) RETURNING id"
        if ids := [job_id for (job_id,) in self._query(delete, (value, most))]:
            self.catalog.drop(ids)
        return bool(ids)

    # Looking up.

    def get(self, job_id: str) -> Job | None:
        return next(self._jobs("WHERE id = ?", job_id), None)

    def candidates(self, text: str, owner: str) -> list[Job]:
        """What `text` may mean: the owner's newest job of that name, and ids that start so."""
        named = "WHERE owner = ? AND name = ? ORDER BY submitted_at DESC LIMIT 1"
        begun = "WHERE id >= ? AND id < ? ORDER BY id LIMIT 5"
        return [*self._jobs(named, owner, text), *self._jobs(begun, text, f"{text}\U0010ffff")]

    def counts(self) -> dict[str, int]:
        return dict(self._query("SELECT state, sum(jobs) FROM totals GROUP BY state"))

    def last_end(self) -> float:
        return self._query("SELECT max(ended_at) FROM jobs").fetchone()[0] or 0.0

    def size(self) -> int:
        return int(self._query("SELECT total(bytes) FROM totals").fetchone()[0])

    def next_lacking_logs(self, after: int) -> tuple[int, Job] | None:
        lacking = "SELECT position, record FROM jobs WHERE lacks_logs AND position > ?"
        row = self._query(f"{lacking} ORDER BY position LIMIT 1", (after,)).fetchone()
        return (row[0], job_in(row[1])) if row else None

    def _jobs(self, clause: str, *values: object) -> Iterator[Job]:
        known, large = self._last_large
        select = f"SELECT position, CASE WHEN position != {known} THEN record END FROM jobs"
        with contextlib.closing(self._query(f"{select} {clause}", values)) as rows:
            for position, record in rows:
                job = large if large and record is None else job_in(record)
                if job.tasks.large and not self._database.in_transaction:
                    self._last_large = position, job
                yield job

    # Copying from one store to another.

    def versions(self, after: HistoryCursor) -> tuple[HistoryCursor, tuple[Version, ...]]:
        """The next of those that were written since. A cursor of another store is the start."""
        start = after.position if after.store == self.id else 0
        listing = "SELECT position, id, version, ended_at FROM jobs WHERE position > ?"
        rows = self._query(f"{listing} ORDER BY position LIMIT ?", (start, PAGE_ROWS)).fetchall()
        cursor = HistoryCursor(self.id, rows[-1][0] if rows else start)
        return cursor, tuple(Version(*row[1:]) for row in rows)

    def lacks(self, theirs: Version) -> bool:
        select = "SELECT version, ended_at FROM jobs WHERE id = ?"
        own = self._query(select, (theirs.id,)).fetchone()
        return own is None or Version(theirs.id, *own).precedence < theirs.precedence

    def rows(self, ids: list[str]) -> Rows:
        """Takes as many from the end of `ids` as make a page."""
        rows: list[HistoryRow] = []
        size = 0
        while ids and size < PAGE_BYTES:
            for *plain, lacks_logs, record in self._query(
                f"SELECT {_COLUMNS} FROM jobs WHERE id = ?", (ids.pop(),)
            ):
                summary = self.catalog.summary(plain[0])
                rows.append(HistoryRow(*plain, bool(lacks_logs), record, summary))  # type: ignore[call-arg]
                size += len(record) + len(summary.text) + len(summary.brief) + len(summary.tasks)
        return Rows(tuple(rows))

    def cursor_of(self, node: str) -> HistoryCursor:
        row = self._query("SELECT store, position FROM cursors WHERE node = ?", (node,)).fetchone()
        return HistoryCursor(*row) if row else HistoryCursor()

    def set_cursor(self, node: str, cursor: HistoryCursor) -> None:
        with self._database:
            values = (node, cursor.store, cursor.position)
            self._query("INSERT OR REPLACE INTO cursors VALUES (?, ?, ?)", values)
