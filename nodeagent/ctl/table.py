"""Tables. A pipe gets one whole line for each row, and a terminal gets what fits its width.

To fit, the widest columns of names are shortened. The last column is free text: it wraps at words
where it has room, and otherwise goes below its row.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Self

import click

from nodeagent.ctl.screen import columns, plain, width_of, wrap

_COLOURS = {
    **dict.fromkeys(("alive", "running", "succeeded"), "green"),
    **dict.fromkeys(("suspect", "pending", "starting", "stopping", "draining"), "yellow"),
    **dict.fromkeys(("failed", "unknown"), "red"),
}
_NAMES = ("NAME", "OWNER", "NODE", "HOST")
_DESCRIPTIONS = ("MODEL", "FREE GPUS")
_GIVING_WAY = ((_DESCRIPTIONS, 16), (_NAMES + _DESCRIPTIONS, 9))
"""Which columns are shortened, in turn, and to what width at the least."""
_ROOM_TO_WRAP = 24
_ROOM_TO_CUT = 10
_GAP = "  "
_WORD = re.compile(r"[^\W_]+")


class Excerpt(str):
    """A last cell that may lose its middle, though none of what it comes `after`."""

    kept: int

    def __new__(cls, text: str, after: str = "") -> Self:
        excerpt = super().__new__(cls, after + text)
        excerpt.kept = width_of(after)
        return excerpt


def table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    click.echo("\n".join(table_lines(headings, rows)))


def table_lines(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [list(headings), *([plain("-" if c in (None, "") else c) for c in row] for row in rows)]
    limit = columns()
    widths = _widths(cells, limit)
    for at, (heading, width) in enumerate(zip(headings, widths, strict=False)):
        if heading in _NAMES:
            short = shorten({row[at] for row in cells}, width)
        else:
            short = {row[at]: _cut(row[at], width) for row in cells}
        for row in cells:
            row[at] = short[row[at]]
    indent = sum(widths) + len(_GAP) * len(widths)
    room, lines = limit - indent, list[str]()
    for row, given in zip(cells, [None, *rows], strict=True):
        if room < -len(_GAP):
            lines += wrap(" ".join(row), limit, _GAP)
            continue
        start = "".join(map(_padded, headings, row, widths))
        if given is None:
            lines.append(click.style((start + _heading(row[-1], room)).rstrip(), bold=True))
        elif width_of(row[-1]) <= room:
            lines.append(start + row[-1])
        elif isinstance(excerpt := given[-1], Excerpt):
            if room >= excerpt.kept + _ROOM_TO_CUT:
                lines.append(start + _abridged(row[-1], excerpt.kept, room))
            else:
                room_below = max(limit - len(_GAP), excerpt.kept + _ROOM_TO_CUT)
                text = _abridged(row[-1], excerpt.kept, room_below)
                lines += [start.rstrip(), *_below(text, limit)]
        elif room >= _ROOM_TO_WRAP:
            first, *others = wrap(row[-1], room)
            lines += [start + first, *(" " * indent + line for line in others)]
        else:
            lines += [start.rstrip(), *_below(row[-1], limit)]
    return lines


def shorten(names: Collection[str], width: int) -> dict[str, str]:
    """Each keeps its start and its end, or where that leaves it like another, what differs."""
    short = {name: _without_middle(name, width) for name in sorted(names)}
    if alike := _alike(short):
        common = set.intersection(*(set(_WORD.findall(name)) for name in alike))
        short |= {name: _without_words(name, common, width) for name in alike}
    for number, name in enumerate(_alike(short), 1):
        short[name] = _without_middle(f"{name}#{number}", width)
    return short


def _alike(short: dict[str, str]) -> list[str]:
    counts = Counter(short.values())
    return [name for name, text in short.items() if counts[text] > 1 and text != name]


def _without_words(name: str, words: set[str], width: int) -> str:
    kept = _WORD.sub(lambda word: "…" if word[0] in words else word[0], name)
    kept = re.sub(r"[\W_]*…[\W_]*", "…", kept)
    if kept.startswith("…"):
        kept = _start(name, max(width - width_of(kept), 0)) + kept
    return _without_middle(kept, width)


def _widths(cells: list[list[str]], limit: int) -> list[int]:
    """Of all columns but the last."""
    *widths, last = (max(map(width_of, column)) for column in zip(*cells, strict=True))
    for kinds, least in _GIVING_WAY:
        elastic = [at for at, heading in enumerate(cells[0][:-1]) if heading in kinds]
        # A short last column, such as an age, is not worth a line of its own.
        room = limit - (last if last <= least else 0)
        while elastic and sum(widths) + len(_GAP) * len(widths) > room:
            widest = max(elastic, key=widths.__getitem__)
            if widths[widest] <= least:
                break
            widths[widest] -= 1
    return widths


def _padded(heading: str, cell: str, width: int) -> str:
    colour = _COLOURS.get(cell) if heading == "STATE" else None
    padding = " " * (width - width_of(cell)) + _GAP
    return (click.style(cell, fg=colour) if colour else cell) + padding


def _heading(text: str, room: int) -> str:
    return next((it for it in (text, text.split()[0]) if width_of(it) <= room), "")


def _below(text: str, limit: int) -> list[str]:
    if text == "-":
        return []
    return [_GAP + click.style(line, dim=True) for line in wrap(text, limit - len(_GAP))]


def _abridged(text: str, kept: int, width: int) -> str:
    """The commands of a batch tend to differ only at the end."""
    if width_of(text) <= width:
        return text
    end = _start(text[::-1], (width - kept) // 3)[::-1]
    return _cut(text, width - width_of(end)) + end


def _start(text: str, width: int) -> str:
    start = text[:width]
    while width_of(start) > width:
        start = start[:-1]
    return start


def _cut(text: str, width: int) -> str:
    return text if width_of(text) <= width else _start(text, width - 1) + "…"


def _without_middle(text: str, width: int) -> str:
    if width_of(text) <= width:
        return text
    return _start(text, (width - 1) // 2) + "…" + _start(text[::-1], width // 2)[::-1]
