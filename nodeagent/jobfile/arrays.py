"""The value of `array`, and lists of tasks, in Slurm's notation."""

import re
from itertools import chain, pairwise

from nodeagent import values
from nodeagent.model.indexes import ranges_of, ranges_text
from nodeagent.model.spec import MAX_ARRAY_INDEX, MAX_ARRAY_TASKS, IndexRange
from nodeagent.textfile import shown
from nodeagent.values import BadValue

_RANGE = re.compile(r"([0-9]{1,20})(?:\s*-\s*([0-9]{1,20})(?:\s*:\s*([0-9]{1,20}))?)?")
_COUNT = re.compile(r"[+-]?[0-9.]+")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}(,0[0-9]{2})+")
_FORMS = "as in 7, 0-99 or 0-99:2, with commas between them"


def array(value: object) -> int | dict[str, object]:
    """A plain number of tasks, or else the fields of the spec."""
    text, percent, limit = _joined(value).partition("%")
    is_count = not isinstance(value, list | tuple) and _COUNT.fullmatch(text.strip())
    if is_count and not percent:
        return _count(text)
    ranges = (IndexRange(0, _count(text) - 1),) if is_count else _merged(_ranges(text))
    count = sum(len(each.indexes) for each in ranges)
    fields: dict[str, object] = {"array": count}
    if count == 1 or ranges[-1].last >= count:
        fields["indexes"] = ranges_text(ranges)
    if percent:
        try:
            fields["array_limit"] = values.integer(limit, 1, MAX_ARRAY_TASKS)
        except BadValue as error:
            raise BadValue(f"after %, the most tasks that run at once {error}") from None
    return fields


def index_list(value: object) -> tuple[IndexRange, ...]:
    """Here a bare number is an index. Each range ends before the next begins."""
    ranges = sorted(_ranges(_joined(value)), key=lambda each: each.first)
    are_apart = all(one.last < other.first for one, other in pairwise(ranges))
    return tuple(ranges) if are_apart else _merged(ranges)


def _joined(value: object) -> str:
    return ",".join(map(values.text, values.as_list(value)))


def _count(text: str) -> int:
    try:
        return values.integer(text, 1, MAX_ARRAY_TASKS)
    except BadValue as error:
        raise BadValue(f"as a number of tasks, it {error}; one index is written as 7-7") from None


def _ranges(text: str) -> list[IndexRange]:
    if _THOUSANDS.fullmatch(text := text.strip()):
        raise BadValue(f"{text} would be a list of indexes; write {text.replace(',', '')}")
    return [_range(piece.strip()) for piece in text.split(",")]


def _range(text: str) -> IndexRange:
    if not text:
        raise BadValue(f"lacks an index; give indexes or ranges {_FORMS}")
    if not (found := _RANGE.fullmatch(text)):
        raise BadValue(f"{shown(text)} is no index or range; write them {_FORMS}")
    first, last, step = int(found[1]), int(found[2] or found[1]), int(found[3] or 1)
    if last < first:
        raise BadValue(f"{text} runs backwards; write {last}-{first}")
    if last > MAX_ARRAY_INDEX:
        raise BadValue(f"{last} is above the highest index, {MAX_ARRAY_INDEX}")
    if not step:
        raise BadValue(f"{text} has a step of 0")
    last -= (last - first) % step
    return IndexRange(first, last, step if first < last else 1)


def _merged(ranges: list[IndexRange]) -> tuple[IndexRange, ...]:
    if (count := sum(len(each.indexes) for each in ranges)) > MAX_ARRAY_TASKS:
        raise BadValue(f"lists {count} tasks, and an array may have at most {MAX_ARRAY_TASKS}")
    if len(ranges) == 1:
        return tuple(ranges)
    return ranges_of(sorted(set(chain.from_iterable(each.indexes for each in ranges))))
