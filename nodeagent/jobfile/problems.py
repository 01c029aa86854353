"""What is wrong with a job, a pool or the settings, key by key."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from nodeagent.document.tree import Document
from nodeagent.errors import Refusal
from nodeagent.textfile import shown_key
from nodeagent.values import BadEntries, BadValue

MAX_PROBLEMS = 100


@dataclass(frozen=True, slots=True)
class KeyProblem:
    key: str
    """As it was typed. Empty when the job as a whole is at fault."""
    message: str
    entry: int | str | None = field(default=None, repr=False)
    """The index or name at fault, for finding its line. Never shown: it may hold a secret."""

    def __str__(self) -> str:
        return f"{self.key}: {self.message}" if self.key else self.message


class InvalidJob(Refusal):
    """Also for a pool, whose keys are read as a job's are, with a `code` of its own."""

    def __init__(self, problems: Iterable[KeyProblem], code: str = "invalid_job") -> None:
        self.problems = list(problems)[:MAX_PROBLEMS]
        super().__init__(code, "\n".join(map(str, self.problems)))


def spelled(key: str) -> str:
    """A key for a message: as it is, unless it is long or may hold a value typed into it."""
    return key if re.fullmatch(r"[\w.~/-]{1,60}", key) else shown_key(key)


def problems_in(key: str, error: BadValue) -> list[KeyProblem]:
    faults = error.faults if isinstance(error, BadEntries) else [error]
    return [KeyProblem(key, fault.message, fault.entry) for fault in faults]


def located(problems: Iterable[KeyProblem], parsed: Document, path: Path) -> list[str]:
    """Each with its file and line, in the file's order."""
    typed = {spelled(key): key for key in parsed.value} if isinstance(parsed.value, dict) else {}

    def line(problem: KeyProblem) -> int:
        entry = () if problem.entry is None else (problem.entry,)
        return parsed.line(typed.get(problem.key, problem.key), *entry)

    return [f"{path}:{line(problem)}: {problem}" for problem in sorted(problems, key=line)]
