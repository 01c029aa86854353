"""Copying one attempt's log to standard output."""

import sys
import threading

from nodeagent.client.connection import AgentConnection
from nodeagent.client.logs import LogReader
from nodeagent.ctl.output import EscapeFilter
from nodeagent.ctl.screen import remark
from nodeagent.ctl.terminal import write_all
from nodeagent.timestamps import Stamper

_NO_TIMES = (
    "nodeagent: some lines have no recorded time. An earlier release wrote or serves this log, "
    "or there was no room for their times."
)

_writing = threading.Lock()


class LogCopy(LogReader):
    """It adds timestamps, and keeps a job's output from commanding the terminal."""

    def __init__(
        self,
        client: AgentConnection,
        job: str,
        rank: int,
        attempt: int,
        tag: bool,
        lines: int | None = None,
        timestamps: bool = False,
    ) -> None:
        super().__init__(client, self._show, remark, job, rank, attempt, tag, lines, timestamps)
        self._stamper = Stamper()
        self._said_no_times = False
        self._escapes = EscapeFilter() if sys.stdout.isatty() else None

    def _mark_gap(self, size: int) -> None:
        if not sys.stdout.isatty():
            super()._mark_gap(size)
            self._stamper.mid_line = False

    def _take(self, data: bytes, timestamp: bytes) -> None:
        if self._timestamps and data:
            if not (timestamp or self._said_no_times):
                self._said_no_times = True
                remark(_NO_TIMES)
            data = self._stamper.stamp(data, timestamp)
        super()._take(data, timestamp)

    def _finish(self) -> None:
        super()._finish()
        if self._escapes:
            _put(self._escapes.finish())

    def _show(self, data: bytes) -> None:
        _put(self._escapes.feed(data) if self._escapes else data)


def _put(data: bytes) -> None:
    with _writing:
        write_all(sys.stdout.fileno(), data)
