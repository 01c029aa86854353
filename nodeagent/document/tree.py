"""A parsed file, and the limits on what it may hold."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

from nodeagent.textfile import BadText

MAX_DEPTH = 32
MAX_VALUES = 10_000
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"

Value: TypeAlias = "str | bool | list[Value] | dict[str, Value] | None"
KeyPath: TypeAlias = tuple[str | int, ...]
"""The keys and indexes that lead from the top of a document to a value."""


@dataclass(frozen=True, slots=True)
class Document:
    value: Value = field(repr=False)
    lines: dict[KeyPath, int] = field(default_factory=dict, repr=False)
    repeats: list[BadText] = field(default_factory=list)
    """The keys that were given again, where the reader lets the last one win."""

    def line(self, *path: str | int) -> int:
        """The line of this key or item, or else of the nearest one that encloses it."""
        while path and path not in self.lines:
            path = path[:-1]
        return self.lines.get(path, 1)


def check_limits(value: object, most_values: int = MAX_VALUES) -> None:
    """For what `json` or `tomllib` has read. Raises BadText."""
    level: list[Any] = [value]
    count = 1
    for _ in range(MAX_DEPTH + 1):
        above, level = level, []
        for each in above:
            if type(each) is dict:
                level += each.values()
            elif type(each) is list:
                level += each
        if not level:
            return
        count += len(level)
        if count > most_values:
            raise BadText(None, f"holds more than {most_values} values")
    raise BadText(None, TOO_DEEP)
