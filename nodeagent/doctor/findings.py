"""What `doctor` says: one finding for each thing that is wrong, however many hosts have it."""

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace


class Level(enum.StrEnum):
    PROBLEM = "problem"
    WARNING = "warning"
    OK = "ok"


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    level: Level
    code: str
    message: str
    remedy: str | None = None
    nodes: tuple[str, ...] = ()


def problem(check: str, code: str, message: str, remedy: str, nodes: Iterable[str] = ()) -> Finding:
    return Finding(check, Level.PROBLEM, code, message, remedy, tuple(sorted(nodes)))


def warning(check: str, code: str, message: str, remedy: str, nodes: Iterable[str] = ()) -> Finding:
    return replace(problem(check, code, message, remedy, nodes), level=Level.WARNING)


def or_else(check: str, findings: Iterable[Finding], all_well: str | None) -> Iterator[Finding]:
    """With no findings it says `all_well`, unless that is None because nothing was measured."""
    found = list(findings)
    yield from found
    if all_well and not found:
        yield Finding(check, Level.OK, "ok", all_well)
