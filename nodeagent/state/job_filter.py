"""Which jobs a person asks for. Text matches in any case, and no character is a wildcard."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from nodeagent.state.views import State

SEARCHED_CHARACTERS = 2000
"""Of a command, which may be a whole script."""


def folded(text: str) -> str:
    return (text if text.isascii() else unicodedata.normalize("NFKC", text)).casefold()


def searched_text(
    job_id: str, owner: str, name: str | None, command: Sequence[str], state: str
) -> str:
    """All that a search looks at. Variables are no part of it, since they may be secrets."""
    start = " ".join(command)[:SEARCHED_CHARACTERS]
    return folded(f"\n{owner}\n{state}\n{job_id}\n{name or ''}\n{start}")


@dataclass(frozen=True, slots=True)
class JobFilter:
    """A job must meet every part that is given."""

    owner: str | None = None
    states: tuple[State, ...] = ()
    name: str = ""
    """A part of it, folded."""
    words: tuple[str, ...] = ()
    """Folded, and with no white space."""
    since: float | None = None
    """It was unfinished then, or later."""

    def __bool__(self) -> bool:
        return self != _EVERY_JOB

    def admits(
        self,
        job_id: str,
        owner: str,
        name: str | None,
        command: Sequence[str],
        state: State,
        ended_at: float | None,
    ) -> bool:
        if self.owner is not None and owner != self.owner:
            return False
        if self.states and state not in self.states:
            return False
        if ended_at is not None and self.since is not None and ended_at < self.since:
            return False
        if self.name and self.name not in folded(name or ""):
            return False
        if not self.words:
            return True
        text = searched_text(job_id, owner, name, command, state)
        return all(map(text.__contains__, self.words))


_EVERY_JOB = JobFilter()
