"""Each host's step, live on standard error: redrawn in place on a terminal, else a line a change.

Any thread may use it.
"""

import contextlib
import enum
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import click

from nodeagent.ctl.screen import plain, remark

REDRAW_EVERY = 0.2
_WIDEST_NAME = 32


class StepState(enum.Enum):
    """In the order in which they matter when the screen is too short for all."""

    FAILED = "failed"
    WORKING = "at work"
    READY = "ready"


_MARKS = {
    StepState.FAILED: ("!", "red"),
    StepState.WORKING: ("-", "yellow"),
    StepState.READY: ("+", "green"),
}


@dataclass(frozen=True, slots=True)
class HostRow:
    state: StepState
    text: str
    since: float = field(default_factory=time.monotonic, compare=False)


def is_live() -> bool:
    """Whether standard error is a terminal on which a line can be redrawn."""
    return sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


def layout(
    rows: Mapping[str, HostRow], height: int, now: float
) -> list[tuple[StepState | None, str]]:
    """At most `height` lines, of which the last is a tally."""
    counts = Counter(row.state for row in rows.values())
    tally = ", ".join(f"{counts[state]} {state.value}" for state in StepState if counts[state])
    hosts = list(rows)
    if len(hosts) >= height:
        # Of those at work, the one that has been at its step for longest may be stuck.
        hosts.sort(key=lambda host: (list(StepState).index(rows[host].state), rows[host].since))
        hosts = hosts[: max(height - 1, 0)]
        tally += f" ({len(rows) - len(hosts)} not shown)"
    width = min(max((len(plain(host)) for host in hosts), default=0), _WIDEST_NAME)
    lines: list[tuple[StepState | None, str]] = []
    for host in hosts:
        row = rows[host]
        age = f"{now - row.since:.0f}s" if row.state is StepState.WORKING else ""
        lines.append((row.state, f"{plain(host):<{width}} {age:>5}  {plain(row.text)}"))
    return [*lines, (None, tally)] if rows else []


class ProgressDisplay:
    """A context manager. Once it has ended, it shows nothing more."""

    def __init__(self) -> None:
        self._live = is_live()
        self._rows: dict[str, HostRow] = {}
        self._lock = threading.Lock()
        self._ended = threading.Event()
        self._drawn = 0
        self._held: list[str] | None = None

    def __enter__(self) -> "ProgressDisplay":
        if self._live:
            threading.Thread(target=self._keep_drawing, daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._draw()
            self._ended.set()

    def show(self, host: str, state: StepState, text: str) -> None:
        with self._lock:
            if self._rows.get(host) != (row := HostRow(state, text)):
                self._rows[host] = row
                if not self._live:
                    prefix = "failed: " if state is StepState.FAILED else ""
                    self._remark(plain(f"{host}: {prefix}{text}"))

    def keep_only(self, hosts: set[str]) -> None:
        with self._lock:
            self._rows = {host: row for host, row in self._rows.items() if host in hosts}

    def remark(self, text: str) -> None:
        """It stays, above the hosts' lines."""
        with self._lock:
            self._remark(text)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves the terminal alone, for a question. One caller at a time."""
        with self._lock:
            self._paint([])
            held: list[str] = []
            self._held = held
        try:
            yield
        finally:
            with self._lock:
                self._held = None
                for text in held:
                    self._remark(text)

    def _remark(self, text: str) -> None:
        if self._held is not None:
            self._held.append(text)
        elif not self._ended.is_set():
            self._paint([])
            remark(text)

    def _keep_drawing(self) -> None:
        while not self._ended.wait(REDRAW_EVERY):
            with self._lock:
                self._draw()

    def _draw(self) -> None:
        if self._live and self._held is None and not self._ended.is_set():
            height = os.get_terminal_size(sys.stderr.fileno()).lines or 24
            self._paint(layout(self._rows, height - 1, time.monotonic()))

    def _paint(self, lines: list[tuple[StepState | None, str]]) -> None:
        if self._ended.is_set() or not (lines or self._drawn):
            return
        text = f"\r\x1b[{self._drawn}A" if self._drawn else ""
        # With wrapping off, the terminal itself cuts each line, however wide its characters are.
        text += "\x1b[?7l"
        for state, line in lines:
            mark = click.style(_MARKS[state][0], fg=_MARKS[state][1]) if state else " "
            text += f"\x1b[2K{mark} {line}\n"
        click.echo(f"{text}\x1b[J\x1b[?7h", err=True, nl=False)
        self._drawn = len(lines)
