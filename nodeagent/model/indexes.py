"""An array's indexes as ranges, and as the text that `--array` takes."""

from collections.abc import Iterable, Sequence

from nodeagent.model.spec import IndexRange, JobSpec

FEWEST_WITH_A_STEP = 8


def ranges_of(indexes: Sequence[int]) -> tuple[IndexRange, ...]:
    """They must rise. A few make a range only as neighbours, since a list of them reads better."""
    ranges, start, size = [], 0, len(indexes)
    while start < size:
        end = min(start + 1, size - 1)
        step = indexes[end] - indexes[start]
        while end + 1 < size and indexes[end + 1] - indexes[end] == step:
            end += 1
        if step != 1 and end - start + 1 < FEWEST_WITH_A_STEP:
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


def indexes_in(text: str) -> list[int]:
    """Of what `ranges_text` has written."""
    indexes: list[int] = []
    for piece in text.split(","):
        if "-" in piece:
            first, last, *step = map(int, piece.replace(":", "-").split("-"))
            indexes += range(first, last + 1, *step)
        else:
            indexes.append(int(piece))
    return indexes


def array_text(spec: JobSpec) -> str | None:
    if not spec.is_array:
        return None
    text = spec.indexes or str(spec.array)
    if spec.array == 1:
        text = f"{text}-{text}"  # A bare number is a count.
    return text if spec.array_limit is None else f"{text}%{spec.array_limit}"


def indexes_of_array(text: str) -> Sequence[int]:
    """Of what `array_text` has written."""
    text = text.partition("%")[0]
    return range(int(text)) if text.isdigit() else indexes_in(text)
