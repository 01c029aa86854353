"""A job's tasks by rank, in a table that never changes and shares its pages with its successors.

A job of up to MAX_TASKS has an object for each task, and is stored as a list. In a large array:

- Tasks that never ran share one object, and pages of them one page.
- A task is settled once it is over and no host runs it. It is then kept as bytes, and a page of
  such tasks is compressed. That is never seen from outside.
- So walking through all of it takes seconds. Two bytes for each task say which to look at, and
  every method but `__iter__` costs only what it yields or changes.
"""

import re
import struct
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, compress, count
from operator import is_not

from nodeagent.codec import Malformed, Packable
from nodeagent.model.indexes import indexes_in
from nodeagent.model.packed_tasks import (
    PackedPage,
    PackedTask,
    PackedTasks,
    deflated,
    inflated,
    tasks_on,
    unpack,
    without_output,
)
from nodeagent.model.spec import MAX_TASKS, IndexRange, JobSpec
from nodeagent.model.task import Stage, Task

# These three are part of the stored form.
PAGE = 64
_STAGES = (Stage.WAITING, Stage.PLACED, Stage.SUCCEEDED, Stage.FAILED, Stage.CANCELLED)
_NEVER_RAN, _SETTLED, _BETWEEN_ATTEMPTS, _LIVE = range(4)

_CODES = {stage: code for code, stage in enumerate(_STAGES)}
_WAITING, _PLACED = _CODES[Stage.WAITING], _CODES[Stage.PLACED]
_IS_OPEN = bytes(code in (_WAITING, _PLACED) for code in range(256))
_RUN = re.compile(b"|".join(b"\\x%02x+" % code for code in _CODES.values()))

_LEFT_OUT = PackedTask(b"")

_Entry = Task | PackedTask
"""A task that never ran may stand for several, and so have another's rank."""
_Page = tuple[_Entry, ...] | PackedPage


def _activity_of(task: Task) -> int:
    if not task.attempts:
        return _NEVER_RAN
    if any(attempt.live for attempt in task.attempts):
        return _LIVE
    return _BETWEEN_ATTEMPTS if task.open else _SETTLED


def _compact(ranks: Sequence[int]) -> Sequence[int]:
    """They must rise."""
    return range(len(ranks)) if not ranks or ranks[-1] == len(ranks) - 1 else array("L", ranks)


def _paged(entries: tuple[_Entry, ...]) -> tuple[_Page, ...]:
    return tuple([entries[start : start + PAGE] for start in range(0, len(entries), PAGE)])


def _entries(page: _Page) -> tuple[_Entry, ...]:
    return tasks_on(page) if isinstance(page, PackedPage) else page


def _packed(page: _Page) -> PackedPage:
    if isinstance(page, PackedPage):
        return page
    distinct = {id(each): each for each in page if isinstance(each, Task)}
    packed = {
        key: PackedTask.of(task) if _activity_of(task) in (_NEVER_RAN, _SETTLED) else _LEFT_OUT
        for key, task in distinct.items()
    }
    return PackedPage.of([packed[id(each)] if isinstance(each, Task) else each for each in page])


def _found(marks: bytes, mark: int, start: int = 0) -> Iterator[int]:
    while (start := marks.find(mark, start)) >= 0:
        yield start
        start += 1


def _found_backwards(marks: bytes, mark: int) -> Iterator[int]:
    end = len(marks)
    while (end := marks.rfind(mark, 0, end)) >= 0:
        yield end


def _with_byte(marks: bytes, position: int, mark: int) -> bytes:
    if marks[position] == mark:
        return marks
    return marks[:position] + bytes([mark]) + marks[position + 1 :]


class Tasks(Packable):
    __slots__ = ("_activity", "_pages", "_stages", "ranks")
    LISTED = tuple[Task, ...]
    PACKED = PackedTasks

    def __init__(self, tasks: Iterable[Task] = ()) -> None:
        """Their ranks must rise."""
        listed = tuple(tasks)
        self.ranks: Sequence[int] = _compact([task.rank for task in listed])
        self._pages = _paged(listed)
        self._stages = bytes([_CODES[task.stage] for task in listed])
        self._activity = bytes(map(_activity_of, listed))

    @classmethod
    def of_array(cls, spec: JobSpec, at: float) -> "Tasks":
        ranks: Sequence[int] = range(spec.array)
        if spec.indexes:
            ranks = _compact(indexes_in(spec.indexes))
        if len(ranks) <= MAX_TASKS:
            return cls(Task(rank, at) for rank in ranks)
        page, (whole, rest) = (Task(0, at),) * PAGE, divmod(len(ranks), PAGE)
        pages = (page,) * whole + ((page[:rest],) if rest else ())
        stages, activity = bytes([_WAITING]) * len(ranks), bytes([_NEVER_RAN]) * len(ranks)
        return cls._made(ranks, pages, stages, activity)

    @classmethod
    def _made(
        cls, ranks: Sequence[int], pages: tuple[_Page, ...], stages: bytes, activity: bytes
    ) -> "Tasks":
        made = cls.__new__(cls)
        made.ranks, made._pages, made._stages, made._activity = ranks, pages, stages, activity
        return made

    # Reading.

    def __len__(self) -> int:
        return len(self._stages)

    @property
    def large(self) -> bool:
        return len(self._stages) > MAX_TASKS

    def __iter__(self) -> Iterator[Task]:
        return map(self._at, range(len(self._stages)))

    def __getitem__(self, rank: int) -> Task:
        return self._at(self._position(rank))

    def get(self, rank: int) -> Task | None:
        try:
            return self._at(self._position(rank))
        except KeyError:
            return None

    def has(self, rank: int) -> bool:
        position = bisect_left(self.ranks, rank)
        return position < len(self.ranks) and self.ranks[position] == rank

    def has_run(self, rank: int) -> bool:
        return self._activity[self._position(rank)] != _NEVER_RAN

    def count(self, stage: Stage) -> int:
        return self._stages.count(_CODES[stage])

    @property
    def any_open(self) -> bool:
        return _WAITING in self._stages or _PLACED in self._stages

    def ranks_in(self, stage: Stage, start: int = 0) -> Iterator[int]:
        """From the rank `start` on."""
        positions = _found(self._stages, _CODES[stage], bisect_left(self.ranks, start))
        return map(self.ranks.__getitem__, positions)

    def in_stage(self, stage: Stage, start: int = 0, *, backwards: bool = False) -> Iterator[Task]:
        """From the rank `start` on, or else from the last one back."""
        code = _CODES[stage]
        if backwards:
            return map(self._at, _found_backwards(self._stages, code))
        return map(self._at, _found(self._stages, code, bisect_left(self.ranks, start)))

    def live(self) -> Iterator[Task]:
        """Those with an attempt that has not ended, even an abandoned one."""
        return map(self._at, _found(self._activity, _LIVE))

    def unsettled(self) -> Iterator[Task]:
        """Those that have had an attempt, and are still open or live."""
        marks = self._activity
        return map(self._at, sorted([*_found(marks, _LIVE), *_found(marks, _BETWEEN_ATTEMPTS)]))

    def runs(self) -> Iterator[tuple[Stage, Sequence[int]]]:
        """The ranks of neighbours that are in one stage. They have gaps where the array has."""
        for run in _RUN.finditer(self._stages):
            yield _STAGES[self._stages[run.start()]], self.ranks[run.start() : run.end()]

    def _position(self, rank: int) -> int:
        ranks = self.ranks
        position = rank if type(ranks) is range else bisect_left(ranks, rank)
        if not 0 <= position < len(ranks) or ranks[position] != rank:
            raise KeyError(rank)
        return position

    def _at(self, position: int) -> Task:
        entry = _entries(self._pages[position // PAGE])[position % PAGE]
        task, rank = entry if isinstance(entry, Task) else unpack(entry), self.ranks[position]
        return task if task.rank == rank else replace(task, rank=rank)

    # What has changed. In a large array, a task that was settled and still is does not count.

    def changed_ranks(self, old: "Tasks", below: int) -> list[int]:
        """Of the tasks that are new, or other objects than in `old`."""
        end = bisect_left(self.ranks, below)
        return [self.ranks[position] for position in self._changed(old, end, False)]

    def changes_since(self, old: "Tasks") -> list[tuple[Task | None, Task]]:
        """Each such task that has had an attempt, as it was and as it is."""
        changed = map(self._at, self._changed(old, len(self), True))
        return [(old.get(task.rank), task) for task in changed]

    def _changed(self, old: "Tasks", end: int, only_ran: bool) -> Iterator[int]:
        if self.ranks is not old.ranks and self.ranks != old.ranks:
            yield from self._changed_among_others(old, end, only_ran)
            return
        activity, large = self._activity, self.large
        for number in compress(range(-(-end // PAGE)), map(is_not, self._pages, old._pages)):
            start, stop = number * PAGE, min(number * PAGE + PAGE, end)
            if only_ran and activity.count(_NEVER_RAN, start, stop) == stop - start:
                continue
            new, was = self._pages[number], old._pages[number]
            positions: Iterable[int] = range(start, stop)
            if isinstance(new, tuple) and isinstance(was, tuple):
                positions = compress(positions, map(is_not, new, was))
            else:
                positions = (it for it in positions if self._marks(it) != old._marks(it))
            for position in positions:
                if only_ran and activity[position] == _NEVER_RAN:
                    continue
                if not (large and activity[position] == old._activity[position] == _SETTLED):
                    yield position

    def _marks(self, position: int) -> tuple[int, int]:
        return self._stages[position], self._activity[position]

    def _changed_among_others(self, old: "Tasks", end: int, only_ran: bool) -> Iterator[int]:
        """A service has grown, or an adopted job."""
        before = dict(zip(old.ranks, old._all_entries(), strict=True))
        differs = map(is_not, self._all_entries(), map(before.get, self.ranks))
        for position in compress(range(end), differs):
            mark, rank = self._activity[position], self.ranks[position]
            if self.large and mark == _SETTLED and rank in before:
                if old._activity[old._position(rank)] != _SETTLED:
                    yield position
            elif mark != _NEVER_RAN or not only_ran:
                yield position

    def _all_entries(self) -> Iterator[_Entry]:
        return chain.from_iterable(map(_entries, self._pages))

    # Changing.

    def with_task(self, task: Task) -> "Tasks":
        position, mark = self._position(task.rank), _activity_of(task)
        stages = _with_byte(self._stages, position, _CODES[task.stage])
        activity = _with_byte(self._activity, position, mark)
        number, offset = divmod(position, PAGE)
        entries, packs = _entries(self._pages[number]), mark == _SETTLED and self.large
        entry = PackedTask.of(task) if packs else task
        page: _Page = (*entries[:offset], entry, *entries[offset + 1 :])
        if packs and _is_over(stages, activity, number):
            page = _packed(page)
        pages = list(self._pages)
        pages[number] = page
        return self._made(self.ranks, tuple(pages), stages, activity)

    def with_open(
        self, change: Callable[[Task], Task], among: Sequence[IndexRange] | None = None
    ) -> "Tasks":
        """Changes each task that waits or is placed. Gives `self` if every one stays as it is.

        `change` may be called once for many tasks that never ran, so it must not read `rank`.
        """
        chosen = self._stages.translate(_IS_OPEN)
        if among is not None:
            both = int.from_bytes(chosen) & int.from_bytes(self._mask(among))
            chosen = both.to_bytes(len(chosen))
        changed: dict[int, tuple[Task, int, int]] = {}
        done: dict[tuple[int, bytes], tuple[_Page, bytes, bytes]] = {}

        def changed_page(page: _Page, span: slice) -> tuple[_Page, bytes, bytes]:
            entries = list(_entries(page))
            stages, activity = bytearray(self._stages[span]), bytearray(self._activity[span])
            for offset in compress(count(), chosen[span]):
                if (key := id(old := entries[offset])) not in changed:
                    assert isinstance(old, Task)
                    task = change(old)
                    changed[key] = task, _CODES[task.stage], _activity_of(task)
                entries[offset], stages[offset], activity[offset] = changed[key]
            is_same = not any(map(is_not, entries, _entries(page)))
            return page if is_same else tuple(entries), bytes(stages), bytes(activity)

        pages = list(self._pages)
        stages, activity = bytearray(self._stages), bytearray(self._activity)
        for number, page in enumerate(self._pages):
            span = slice(number * PAGE, number * PAGE + PAGE)
            if 1 in (mask := chosen[span]):
                if (key := (id(page), mask)) not in done:
                    done[key] = changed_page(page, span)
                pages[number], stages[span], activity[span] = done[key]
        if not any(map(is_not, pages, self._pages)):
            return self
        return self._made(self.ranks, tuple(pages), bytes(stages), bytes(activity))

    def _mask(self, among: Sequence[IndexRange]) -> bytearray:
        ranks, mask = self.ranks, bytearray(len(self))
        for each in among:
            start, stop = bisect_left(ranks, each.first), bisect_left(ranks, each.last + 1)
            for position in compress(
                count(start), map(each.indexes.__contains__, ranks[start:stop])
            ):
                mask[position] = 1
        return mask

    def with_missing(self, tasks: Iterable[Task]) -> "Tasks":
        """Adds those whose ranks it lacks."""
        ranks, entries = list(self.ranks), list(self._all_entries())
        stages, activity = bytearray(self._stages), bytearray(self._activity)
        for task in tasks:
            position = bisect_left(ranks, task.rank)
            if ranks[position : position + 1] != [task.rank]:
                ranks.insert(position, task.rank)
                entries.insert(position, task)
                stages.insert(position, _CODES[task.stage])
                activity.insert(position, _activity_of(task))
        return self._made(_compact(ranks), _paged(tuple(entries)), bytes(stages), bytes(activity))

    def without_output(self) -> "Tasks":
        def bare(entry: _Entry) -> _Entry:
            return without_output(entry) if isinstance(entry, Task) else PackedTask(entry.record)

        pages = list(self._pages)
        for number, page in enumerate(pages):
            if isinstance(page, PackedPage):
                pages[number] = PackedPage(page.records)
            elif any(self._activity[number * PAGE : number * PAGE + PAGE]):
                pages[number] = tuple(map(bare, page))
        return self._made(self.ranks, tuple(pages), self._stages, self._activity)

    # Storing and comparing.

    def stored(self) -> tuple[Task, ...] | PackedTasks:
        if not self.large:
            return tuple(self)
        distinct = {id(page): page for page in self._pages}
        packed = {key: _packed(page) for key, page in distinct.items()}
        pages, ranks = tuple(packed[id(page)] for page in self._pages), b""
        if not isinstance(self.ranks, range):
            ranks = deflated(struct.pack(f"<{len(self)}I", *self.ranks))
        stages, activity = deflated(self._stages), deflated(self._activity)
        return PackedTasks(stages, activity, pages, ranks, tuple(self.unsettled()))

    @classmethod
    def restored(cls, stored: tuple[Task, ...] | PackedTasks) -> "Tasks":
        if isinstance(stored, tuple):
            return cls(stored)
        stages, activity = inflated(stored.stages), inflated(stored.activity)
        ranks: Sequence[int] = range(len(stages))
        if stored.ranks:
            data = inflated(stored.ranks)
            ranks = array("L", struct.unpack_from(f"<{len(data) // 4}I", data))
        if not len(stages) == len(activity) == len(ranks) or len(stored.pages) != len(
            ranks[::PAGE]
        ):
            raise Malformed("the parts of an array differ in length")
        unsettled = iter(stored.unsettled)
        if len(stored.unsettled) != activity.count(_BETWEEN_ATTEMPTS) + activity.count(_LIVE):
            raise Malformed("an array lacks some of its tasks")

        def entry(packed: PackedTask, mark: int) -> _Entry:
            if mark == _SETTLED:
                return packed
            return unpack(packed) if mark == _NEVER_RAN else next(unsettled)

        pages, blank = list[_Page](), dict[PackedPage, _Page]()
        for number, page in enumerate(stored.pages):
            marks = activity[number * PAGE : number * PAGE + PAGE]
            if _is_over(stages, activity, number):
                pages.append(page)
            elif any(marks):
                pages.append(tuple(map(entry, tasks_on(page), marks)))
            else:
                if page not in blank:
                    blank[page] = tuple(map(unpack, tasks_on(page)))
                pages.append(blank[page])
        return cls._made(ranks, tuple(pages), stages, activity)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Tasks):
            return NotImplemented
        if (self._stages, self._activity, self.ranks) != (
            other._stages,
            other._activity,
            other.ranks,
        ):
            return False
        return all(
            self._at(position) == other._at(position)
            for number, (own, theirs) in enumerate(zip(self._pages, other._pages, strict=True))
            if own != theirs
            for position in range(len(self))[number * PAGE : number * PAGE + PAGE]
        )

    def __hash__(self) -> int:
        return hash(self._stages)

    def __repr__(self) -> str:
        return f"<{len(self)} tasks>" if self.large else repr(tuple(self))


def _is_over(stages: bytes, activity: bytes, page: int) -> bool:
    span = slice(page * PAGE, page * PAGE + PAGE)
    return 1 not in stages[span].translate(_IS_OPEN) and _LIVE not in activity[span]


NO_TASKS = Tasks()
