"""A map in the file, whose values are read one by one, and what is said about them."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from nodeagent import values
from nodeagent.document.tree import Document, KeyPath, Value
from nodeagent.jobfile.problems import MAX_PROBLEMS, spelled
from nodeagent.jobfile.schema import Schema
from nodeagent.textfile import shown
from nodeagent.values import BadValue

T = TypeVar("T")

_PLACEHOLDER = re.compile(r"\bYOUR[_ -]|<[^<>]+>|^(\.\.\.|\u2026)$|\{\{.*\}\}|(?i:^/?path/to/)")


@dataclass(slots=True)
class Remarks:
    name: str
    document: Document
    errors: list[tuple[int, str]] = field(default_factory=list)
    warnings: list[tuple[int, str]] = field(default_factory=list)

    def lines(self, remarks: Iterable[tuple[int, str]]) -> list[str]:
        ordered = sorted(dict.fromkeys(remarks), key=lambda remark: remark[0])
        return [f"{self.name}:{line}: {text}" for line, text in ordered[:MAX_PROBLEMS]]


@dataclass(frozen=True, slots=True)
class Section:
    """A place in the file, and what is there: None where that is nothing."""

    remarks: Remarks = field(repr=False, compare=False)
    path: KeyPath
    value: Value = field(repr=False, compare=False)

    @property
    def key(self) -> str:
        steps = (
            f"[{step + 1}]" if isinstance(step, int) else f".{spelled(step)}" for step in self.path
        )
        return "".join(steps).removeprefix(".")

    @property
    def line(self) -> int:
        return self.remarks.document.line(*self.path)

    @property
    def place(self) -> str:
        return f"{self.remarks.name}:{self.line}: {self.key}"

    @property
    def given(self) -> bool:
        return self.value is not None and not (
            isinstance(self.value, str) and not self.value.strip()
        )

    def refuse(self, cause: str) -> None:
        self.remarks.errors.append((self.line, f"{self.key}: {cause}"))

    def warn(self, cause: str) -> None:
        self.remarks.warnings.append((self.line, f"{self.key}: {cause}"))

    def __getitem__(self, key: str) -> "Section":
        inner = self.value.get(key) if isinstance(self.value, dict) else None
        return Section(self.remarks, (*self.path, key), inner)

    def read(self, reader: Callable[[object], T]) -> T | None:
        """None where the value is missing, blank or refused."""
        try:
            return reader(self.value) if self.given else None
        except BadValue as error:
            self.refuse(error.message)
            return None

    def read_or(self, reader: Callable[[object], T], default: T) -> T:
        result = self.read(reader)
        return default if result is None else result

    def items(self) -> list["Section"]:
        """A list's items, less the blank ones. A single value is a list of one."""
        if isinstance(self.value, list):
            items = (Section(self.remarks, (*self.path, n), v) for n, v in enumerate(self.value))
            return [item for item in items if item.given]
        if isinstance(self.value, dict):
            if self.value:
                self.refuse("must be a list, with '- ' before each item")
            return []
        return [self] if self.given else []

    def read_items(self, reader: Callable[[object], T]) -> list[tuple["Section", T]]:
        results = ((item, item.read(reader)) for item in self.items())
        return [(item, result) for item, result in results if result is not None]

    def members(self) -> dict[str, "Section"]:
        if isinstance(self.value, dict):
            return {key: self[key] for key in self.value}
        if self.given and self.value != []:
            self.refuse("must be a map, with 'key: value' on each indented line below it")
        return {}

    def check_keys(
        self, used: Collection[str], ignored: Mapping[str, str], strict: bool = False
    ) -> None:
        """`ignored` gives the reason for each key that is known and has no effect."""
        members = self.members()
        for key, member in members.items():
            if key in ignored:
                member.warn(f"is ignored: {ignored[key]}")
        # The search for a like key is slow, and only so many remarks are shown.
        if len(self.remarks.errors if strict else self.remarks.warnings) >= MAX_PROBLEMS:
            return
        # Values are read later, since how to read one depends on others.
        schema = Schema(dict.fromkeys([*used, *ignored], lambda member: member))
        by_spelling = {spelled(key): member for key, member in members.items()}
        for problem in schema.validate(members).problems:
            if strict:
                by_spelling[problem.key].refuse(problem.message)
            else:
                by_spelling[problem.key].warn(f"is ignored: {problem.message}")


def filled(value: object) -> str:
    """One line that is not an example's stand-in for the real thing."""
    text = values.line(value)
    if is_placeholder(text):
        raise placeholder(text)
    return text


def is_placeholder(text: str) -> bool:
    return _PLACEHOLDER.search(text) is not None


def placeholder(text: str) -> BadValue:
    return BadValue(f"{shown(text)} is a placeholder; put the real value in its place")


def amount(value: object) -> int:
    return values.integer(value, 0, 1_000_000)


def headcount(value: object) -> int:
    """Of workers. People write a huge one for no limit."""
    return values.integer(value, 0, 2**63 - 1)
