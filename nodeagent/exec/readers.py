"""Keeps a folder or a log from being moved away from under whoever is reading it."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator

from nodeagent.errors import Refusal


def log_of(attempt: str) -> str:
    """An attempt's log goes by this, and a folder by its name."""
    return f"logs/{attempt}"


class Readers:
    def __init__(self, host: str) -> None:
        self._host = host
        self._readers = Counter[str]()
        self._leaving: set[str] = set()

    def is_leaving(self, name: str) -> bool:
        """Another host has all of it."""
        return name in self._leaving

    def is_free(self, name: str) -> bool:
        return not (name in self._readers or name in self._leaving)

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[None]:
        if name in self._leaving:
            raise Refusal("file_changed", f"It has just been moved from {self._host}; try again.")
        self._readers[name] += 1
        try:
            yield
        finally:
            self._readers[name] -= 1
            if not self._readers[name]:
                del self._readers[name]

    @contextlib.contextmanager
    def leaving(self, names: Iterable[str]) -> Iterator[None]:
        """They must be free."""
        own = set(names)
        self._leaving |= own
        try:
            yield
        finally:
            self._leaving -= own
