"""How far an upload or a copy has come: one line on a terminal, and nothing anywhere else."""

import contextlib
import os
import sys
import threading
import time
from collections import deque

import click

from nodeagent.client.meter import TransferMeter
from nodeagent.ctl.progress import REDRAW_EVERY, is_live
from nodeagent.ctl.screen import duration
from nodeagent.sizes import rounded

RATE_OVER = 5.0
"""Seconds. Buffers on the way fill at once, and that must not count for long."""
_BAR_WIDTH = 20


def transfer_line(done: int, total: int | None, rate: float, width: int) -> str:
    speed = f"{rounded(rate)}/s"
    if not total:
        return f"{rounded(done)}, {speed}"[:width]
    total = max(total, done)
    left = f"{duration((total - done) / rate)} left" if rate else "stalled"
    figures = f"{100 * done // total:3}%  {rounded(done)} of {rounded(total)}"
    figures += ", finishing" if done == total else f", {speed}, {left}"
    bar = f"[{'#' * (_BAR_WIDTH * done // total):{_BAR_WIDTH}}] "
    return (bar + figures if len(bar + figures) <= width else figures)[:width]


class TransferBar(TransferMeter):
    """A thread draws it, so that a transfer that has stalled is seen to have."""

    def __init__(self) -> None:
        self.is_shown = is_live()
        self._latest: tuple[int, int | None] = (0, None)
        self._drawing: tuple[threading.Thread, threading.Event] | None = None

    def show(self, done: int, total: int | None) -> None:
        self._latest = done, total
        if self.is_shown and self._drawing is None:
            ended = threading.Event()
            thread = threading.Thread(target=self._draw, args=(done, ended), daemon=True)
            self._drawing = thread, ended
            thread.start()

    def clear(self) -> None:
        if self._drawing is not None:
            (thread, ended), self._drawing = self._drawing, None
            ended.set()
            thread.join()

    def _draw(self, first: int, ended: threading.Event) -> None:
        samples = deque([(time.monotonic(), first)], round(RATE_OVER / REDRAW_EVERY))
        with contextlib.suppress(OSError):  # The terminal has hung up.
            while not ended.wait(REDRAW_EVERY):
                (since, earlier), now, (done, total) = samples[0], time.monotonic(), self._latest
                samples.append((now, done))
                rate = max(done - earlier, 0) / (now - since)
                width = (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1
                click.echo(f"\r{transfer_line(done, total, rate, width)}\x1b[K", err=True, nl=False)
            if len(samples) > 1:
                click.echo("\r\x1b[K", err=True, nl=False)
