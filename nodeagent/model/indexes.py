"""An array's indexes as ranges, and as the text that `--array` takes."""

from collections.abc import Iterable, Sequence

from nodeagent.model.spec import IndexRange, JobSpec

_LONG, _MOST_KEPT = 100, 64
_long_texts: dict[int, tuple[Sequence[IndexRange], str]] = {}
"""By identity, since hashing 30,000 ranges costs as much as writing them out."""


def ranges_of(indexes: Sequence[int]) -> tuple[IndexRange, ...]:
    """They must rise. Two make a range only as neighbours, and three at any even step."""
    ranges, start, size = [], 0, len(indexes)
    while start < size:
        end = min(start + 1, size - 1)
        step = indexes[end] - indexes[start]
        while end + 1 < size and indexes[end + 1] - indexes[end] == step:
            end += 1
        if step != 1 and end - start < 2:
            end, step = start, 1
        ranges.append(IndexRange(indexes[start], indexes[end], step))
        start = end + 1
    return tuple(ranges)


def ranges_text(ranges: Iterable[IndexRange]) -> str:
    def text(each: IndexRange) -> str:
        if each.first == each.last:
            return str(each.first)
        return f"{each.first}-{each.last}" + (f":{each.step}" if each.step > 1 else "")

    return ",".join(map(text, ranges))


def array_text(spec: JobSpec) -> str | None:
    if not spec.is_array:
        return None
    if not spec.indexes:
        text = str(spec.array)
    elif spec.array == 1:
        text = f"{spec.indexes[0].first}-{spec.indexes[0].first}"  # A bare number is a count.
    else:
        text = _remembered_text(spec.indexes)
    return text if spec.array_limit is None else f"{text}%{spec.array_limit}"


def _remembered_text(ranges: Sequence[IndexRange]) -> str:
    if len(ranges) < _LONG:
        return ranges_text(ranges)
    if (known := _long_texts.get(id(ranges))) is None:
        if len(_long_texts) >= _MOST_KEPT:
            _long_texts.clear()
        known = _long_texts[id(ranges)] = (ranges, ranges_text(ranges))
    return known[1]
