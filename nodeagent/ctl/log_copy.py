"""Copying one attempt's log to standard output."""

import os
import sys
import threading
from functools import partial
from http.client import HTTPResponse

from nodeagent import frames
from nodeagent.api.timestamps import Stamper
from nodeagent.client.connection import AgentConnection, AgentGone, route
from nodeagent.ctl.output import EscapeFilter
from nodeagent.ctl.screen import remark
from nodeagent.errors import Refusal

MAX_LINE_BYTES = 64 * 1024
_NO_TIMES = (
    "nodeagent: some lines have no recorded time. An earlier release wrote or serves this log, "
    "or there was no room for their times."
)

_writing = threading.Lock()


def require_log_options(response: HTTPResponse) -> None:
    if response.getheader(frames.LOG_OPTIONS_HEADER) is None:
        raise Refusal(
            "agent_too_old",
            "This host's agent is of an earlier release, which has no --tail or --timestamps; "
            "upgrade and restart it, or ask from another host.",
        )


class LogCopy:
    """It can pick up where it was cut off."""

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
        self._client = client
        self._route = partial(route, "jobs", job, "logs", task=rank, attempt=attempt, framed=1)
        self._prefix = f"[{rank}] ".encode() if tag else b""
        self._offset, self._line = 0, b""
        self._lines = lines
        """None once the agent has said where they begin."""
        self._stamper = Stamper() if timestamps else None
        self._timestamp, self._said_no_times = b"", False
        self._harmless = EscapeFilter() if sys.stdout.isatty() else None

    def run(self, follow: bool) -> None:
        options = {"lines": self._lines, "timestamps": 1 if self._stamper else None}
        target = self._route(offset=self._offset, follow=int(follow), **options)
        with self._client.open("GET", target, timeout=None) as response:
            if self._lines is not None or self._stamper:
                require_log_options(response)
            while len(header := response.read(frames.LOG_HEADER.size)) == frames.LOG_HEADER.size:
                kind, offset, length = frames.LOG_HEADER.unpack(header)
                body = response.read(length)
                if kind == frames.END:
                    self._write(b"\n" if self._line else b"")
                    return _put(self._harmless.finish() if self._harmless else b"")
                if kind == frames.ERROR:
                    cause = body[:4096].decode(errors="replace")
                    raise Refusal("no_log", cause or "The log broke off.")
                if kind == frames.REMARK:
                    remark(f"nodeagent: {body.decode(errors='replace')}")
                elif kind == frames.TIME:
                    self._timestamp = body
                elif kind == frames.STDOUT:
                    self._take(offset, body)
        raise AgentGone("agent_lost", f"The agent at {self._client.path} went away.")

    def _take(self, offset: int, data: bytes) -> None:
        if self._lines is None and (size := offset - self._offset) > 0:
            remark(f"nodeagent: {size} bytes of output are not shown")
            if not sys.stdout.isatty():
                self._write(frames.gap_line(f"output is missing here: {size} bytes"))
                self._stamper = self._stamper and Stamper()
        self._offset, self._lines = offset + len(data), None
        if self._stamper and data:
            if not (self._timestamp or self._said_no_times):
                self._said_no_times = True
                remark(_NO_TIMES)
            data = self._stamper.stamp(data, self._timestamp)
        self._write(data)

    def _write(self, data: bytes) -> None:
        if self._prefix:
            lines = (self._line + data).splitlines(keepends=True)
            unfinished = lines and not lines[-1].endswith(b"\n") and len(lines[-1]) < MAX_LINE_BYTES
            self._line = lines.pop() if unfinished else b""
            data = b"".join(self._prefix + line for line in lines)
        _put(self._harmless.feed(data) if self._harmless else data)


def _put(data: bytes) -> None:
    with _writing:
        while data:
            data = data[os.write(sys.stdout.fileno(), data) :]
