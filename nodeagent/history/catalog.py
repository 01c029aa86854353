"""The history's tables for filtering and listing. They hold nothing that the records do not.

- Rows are keyed by the second of their submission, so every index is in the order of a list, and a
  page costs the same wherever it is. Within a second the keys differ from store to store.
- Indexes only propose rows. Each is then held against the whole filter.
- A part of the filter that few rows meet proposes them. Otherwise the index of trigrams does, or
  with no word to look up, a pass over a narrow index.
"""

import contextlib
import json
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from nodeagent.history.records import HistoryRow
from nodeagent.history.summaries import JobSummary, view_in
from nodeagent.state.job_filter import JobFilter, folded
from nodeagent.state.views import JobView

FEW_ROWS = 5000
MOST_COUNTED = 10_000
_SLOT_BITS = 24
_LAST_KEY = 2**63 - 1
_AS_NAME = {code: 0xF0000 + code for code in range(128)}
"""Names are indexed again in letters of their own, or commands would answer for them."""
_AS_INDEXED = {0xFFFE: 0xFFFD, 0xFFFF: 0xFFFD}
"""SQLite's tokenizer reads both as the replacement character."""
SCHEMA = """
CREATE TABLE IF NOT EXISTS summaries (
    key INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, submitted_at REAL NOT NULL,
    number INTEGER NOT NULL, owner TEXT NOT NULL, state TEXT NOT NULL, ended_at REAL NOT NULL,
    name TEXT NOT NULL, text TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS summaries_in_order ON summaries (key, owner, state, ended_at);
CREATE INDEX IF NOT EXISTS summaries_by_owner ON summaries (owner);
CREATE INDEX IF NOT EXISTS summaries_by_state ON summaries (state);
CREATE INDEX IF NOT EXISTS summaries_by_end ON summaries (ended_at);
CREATE TABLE IF NOT EXISTS views (
    key INTEGER PRIMARY KEY, brief BLOB NOT NULL, tasks BLOB NOT NULL
);
CREATE VIRTUAL TABLE IF NOT EXISTS trigrams USING fts5(
    body, content = '', columnsize = 0, detail = none, tokenize = 'trigram case_sensitive 1'
);
CREATE VIRTUAL TABLE IF NOT EXISTS trigram_uses USING fts5vocab(trigrams, instance);
"""

Submission = tuple[float, int, str]
"""A job's time of submission, `order` and id. Lists are sorted by it, on every node alike."""


class StoredJob(NamedTuple):
    submitted_at: float
    order: int
    id: str


@dataclass(frozen=True, slots=True)
class _Plan:
    """Clauses of a SELECT that gives rows in the order of `key` without sorting them."""

    source: str
    key: str
    condition: str
    values: dict[str, object]
    first_key: int = 0

    def select(
        self, columns: str, descending: bool, also: str = "1", low: int = 0, high: int = _LAST_KEY
    ) -> str:
        return (
            f"SELECT {columns} FROM {self.source} "
            f"AND {self.key} BETWEEN {max(low, self.first_key)} AND {high} "
            f"AND {self.condition} AND {also} ORDER BY {self.key} {'DESC' if descending else ''}"
        )


class Catalog:
    """Its writes are part of the store's transaction."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database, self._query = database, database.execute

    # Writing.

    def put(self, rows: Iterable[HistoryRow]) -> None:
        """No two may have one id."""
        bodies = []
        for row in rows:
            summary = row.summary
            select = "SELECT key, submitted_at, text FROM summaries WHERE id = ?"
            key, *known = self._query(select, (row.id,)).fetchone() or [None]
            if known != [row.submitted_at, summary.text]:
                if known:
                    self.drop([row.id])
                key = self._free_key(row.submitted_at)
                bodies.append((key, _body(summary.text, summary.name)))
            place = (key, row.id, row.submitted_at, summary.order)
            values = (*place, row.owner, row.state, row.ended_at, summary.name, summary.text)
            self._query("REPLACE INTO summaries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", values)
            self._query("REPLACE INTO views VALUES (?, ?, ?)", (key, summary.brief, summary.tasks))
        # FTS5 writes a segment each time that a key is lower than the last.
        insert = "INSERT INTO trigrams (rowid, body) VALUES (?, ?)"
        self._database.executemany(insert, sorted(bodies))

    def drop(self, ids: Sequence[str]) -> None:
        delete = f"DELETE FROM summaries WHERE id IN {_items('ids')} RETURNING key, text, name"
        gone = sorted(self._query(delete, {"ids": json.dumps(ids)}).fetchall())
        self._database.executemany("DELETE FROM views WHERE key = ?", (row[:1] for row in gone))
        self._database.executemany(
            "INSERT INTO trigrams (trigrams, rowid, body) VALUES ('delete', ?, ?)",
            ((key, _body(text, name)) for key, text, name in gone),
        )

    def _free_key(self, submitted_at: float) -> int:
        first, last = _keys_of(submitted_at)
        select = "SELECT max(key) FROM summaries WHERE key BETWEEN ? AND ?"
        (taken,) = self._query(select, (first, last)).fetchone()
        return first if taken is None else int(taken) + 1

    # Reading.

    def summary(self, job_id: str) -> JobSummary:
        select = "SELECT number, name, text, brief, tasks FROM summaries JOIN views USING (key)"
        return JobSummary(*self._query(f"{select} WHERE id = ?", (job_id,)).fetchone())

    def page(
        self,
        wanted: JobFilter,
        newest_first: bool,
        after: Submission | None,
        most: int,
        last_ended: int | None = None,
        besides: Collection[str] = (),
    ) -> list[StoredJob]:
        """With `last_ended`, only of so many that ended last, not counting those of `besides`."""
        plan = self._plan(wanted)
        if last_ended is not None:
            plan = _last_ended(plan, last_ended, besides, MOST_COUNTED if wanted else 0)
        also, values, low, high = "1", plan.values, 0, _LAST_KEY
        if after is not None:
            first, last = _keys_of(after[0])
            low, high = (low, last) if newest_first else (first, high)
            values = values | dict(zip(("at", "number", "id"), after, strict=True))
            also = f"(submitted_at, number, id) {'<' if newest_first else '>'} (:at, :number, :id)"
        select = plan.select("submitted_at, number, id", newest_first, also, low, high)
        found: list[Submission] = []
        with contextlib.closing(self._query(select, values)) as rows:
            for row in rows:
                if len(found) >= most and int(row[0]) != int(found[-1][0]):
                    break
                found.append(row)
        return [StoredJob(*row) for row in sorted(found, reverse=newest_first)[:most]]

    def count(self, wanted: JobFilter, besides: Collection[str]) -> tuple[int, bool]:
        """How many match `besides` those, which must match too, and whether that is all."""
        if not replace(wanted, owner=None, states=()):
            condition, values = _condition(wanted)
            total = self._number(f"SELECT total(jobs) FROM totals WHERE {condition}", values)
            known = f"SELECT count(*) FROM summaries WHERE id IN {_items('ids')}"
            return total - self._number(known, {"ids": json.dumps(list(besides))}), True
        plan = self._plan(wanted)
        select = plan.select("1", True, f"id NOT IN {_items('ids')}")
        values = plan.values | {"ids": json.dumps(list(besides))}
        total = self._number(f"SELECT count(*) FROM ({select} LIMIT {MOST_COUNTED})", values)
        return total, total < MOST_COUNTED

    def views(self, ids: Sequence[str], tasks: int | None) -> dict[str, JobView | None]:
        """Of the first of `ids`, until they have that many tasks. With None, they have none."""
        select = f"SELECT brief, {'NULL' if tasks is None else 'tasks'} FROM summaries JOIN views"
        views: dict[str, JobView | None] = {}
        for job_id in ids:
            row = self._query(f"{select} USING (key) WHERE id = ?", (job_id,)).fetchone()
            views[job_id] = view = view_in(*row) if row else None
            if tasks is not None and view and (tasks := tasks - (len(view.tasks) or 1)) <= 0:
                break
        return views

    def _number(self, select: str, values: dict[str, object]) -> int:
        return int(self._query(select, values).fetchone()[0] or 0)

    def _plan(self, wanted: JobFilter) -> _Plan:
        condition, values = _condition(wanted)
        for select, given in _ways_to_few(wanted):
            probe = f"SELECT count(*), json_group_array(key) FROM ({select} LIMIT {FEW_ROWS})"
            found, keys = self._query(probe, given).fetchone()
            if found < FEW_ROWS:
                source = f"summaries NOT INDEXED WHERE key IN {_items('keys')}"
                return _Plan(source, "key", condition, values | {"keys": keys})
        first = 0
        if wanted.since is not None:
            earliest = "SELECT min(+key) FROM summaries INDEXED BY summaries_by_end"
            first = self._number(f"{earliest} WHERE ended_at >= :since", values)
        if trigrams := _trigrams(wanted):
            source = (
                "trigrams CROSS JOIN summaries ON key = trigrams.rowid WHERE trigrams MATCH :all"
            )
            return _Plan(source, "trigrams.rowid", condition, values | {"all": trigrams}, first)
        source = f"summaries INDEXED BY {_index_for(wanted)} WHERE 1"
        return _Plan(source, "key", condition, values, first)


def _items(parameter: str) -> str:
    return f"(SELECT value FROM json_each(:{parameter}))"


def _keys_of(submitted_at: float) -> tuple[int, int]:
    second = int(submitted_at)
    return second << _SLOT_BITS, (second + 1 << _SLOT_BITS) - 1


def _body(text: str, name: str) -> str:
    """It ends so that every character begins a trigram."""
    return f"{text}\n{name.translate(_AS_NAME)}\n\n"


def _sought(wanted: JobFilter) -> list[str]:
    return [text for text in (*wanted.words, wanted.name.translate(_AS_NAME)) if text]


def _trigrams(wanted: JobFilter) -> str:
    """An FTS5 query, or nothing if no word is long enough for one."""
    texts = [text for text in _sought(wanted) if len(text) >= 3]
    if texts and wanted.owner is not None:
        texts.append(folded(f"\n{wanted.owner}\n"))
    if texts and len(wanted.states) == 1:
        texts.append(f"\n{wanted.states[0].value}\n")
    trigrams = {text[at : at + 3] for text in texts for at in range(len(text) - 2)}
    return " ".join('"' + each.replace('"', '""') + '"' for each in sorted(trigrams))


def _condition(wanted: JobFilter) -> tuple[str, dict[str, object]]:
    words = {f"word{number}": word for number, word in enumerate(wanted.words)}
    clauses = [f"instr(text, :{word})" for word in words]
    if wanted.name:
        clauses.append("instr(name, :name)")
    if wanted.owner is not None:
        clauses.append("owner = :owner")
    states = {f"state{number}": state.value for number, state in enumerate(wanted.states)}
    if states:
        clauses.append(f"state IN ({', '.join(f':{name}' for name in states)})")
    if wanted.since is not None:
        clauses.append("ended_at >= :since")
    values = {"name": wanted.name, "owner": wanted.owner, "since": wanted.since}
    return " AND ".join(clauses) or "1", {**values, **words, **states}


def _ways_to_few(wanted: JobFilter) -> Iterator[tuple[str, dict[str, object]]]:
    """Queries that each read one stretch of an index, which has every row that matches."""
    alone = (
        JobFilter(owner=wanted.owner),
        JobFilter(states=wanted.states),
        JobFilter(since=wanted.since),
    )
    for condition, values in map(_condition, filter(None, alone)):
        yield f"SELECT key FROM summaries WHERE {condition}", values
    for text in _sought(wanted):
        if len(text) < 3:
            select = "SELECT doc AS key FROM trigram_uses WHERE term >= :first AND term <= :last"
            start = text.translate(_AS_INDEXED)
            yield select, {"first": start, "last": start + "\U0010ffff" * 2}


def _index_for(wanted: JobFilter) -> str:
    """Each is in the order of the keys, among the rows that it is asked for."""
    if wanted.owner is not None and not replace(wanted, owner=None):
        return "summaries_by_owner"
    if len(wanted.states) == 1 and not replace(wanted, states=()):
        return "summaries_by_state"
    return "summaries_in_order"


def _last_ended(plan: _Plan, count: int, besides: Collection[str], window: int) -> _Plan:
    """To bound the work, they are picked from the last to end and the last matches to come."""
    window = max(count + len(besides), window)
    ended = f"SELECT key FROM summaries ORDER BY ended_at DESC, key DESC LIMIT {window}"
    came = f"{plan.select('key', True)} LIMIT {window}"
    picked = (
        f"SELECT key FROM summaries NOT INDEXED "
        f"WHERE key IN (SELECT * FROM ({ended}) UNION ALL SELECT * FROM ({came})) "
        f"AND {plan.condition} AND id NOT IN {_items('besides')} "
        f"ORDER BY ended_at DESC, key DESC LIMIT {count}"
    )
    values = plan.values | {"besides": json.dumps(list(besides))}
    return _Plan(f"summaries NOT INDEXED WHERE key IN ({picked})", "key", "1", values)
