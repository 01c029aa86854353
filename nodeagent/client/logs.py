"""Reading the log of one attempt of one task."""

from collections.abc import Callable, Iterator
from functools import partial
from http.client import HTTPResponse

from nodeagent import frames
from nodeagent.client.connection import ANSWER_WITHIN, AgentConnection, Remark, route
from nodeagent.client.records import JobInfo
from nodeagent.client.tasks import tasks_of
from nodeagent.errors import Refusal

MAX_LINE_BYTES = 64 * 1024


def require_logs(
    connection: AgentConnection, job: JobInfo, remark: Remark, rank: int | None
) -> None:
    """Refuses if there can be no log of the task of that rank, or of any."""
    if rank is not None and not list(tasks_of(connection, job, remark, rank)):
        raise Refusal("no_such_task", f"Job {job.id} has no task {rank}.")
    if job.erased:
        raise Refusal("no_log", f"Job {job.id}'s logs were deleted with `rm`.")


def require_log_options(response: HTTPResponse) -> None:
    if response.getheader(frames.LOG_OPTIONS_HEADER) is None:
        raise Refusal(
            "agent_too_old",
            "The agent in use is of an earlier release, which has no --tail or --timestamps; "
            "upgrade and restart it, or ask from another host.",
        )


class LogReader:
    """Gives the log to `write`. If `run` is cut off, the next one picks up from there."""

    def __init__(
        self,
        connection: AgentConnection,
        write: Callable[[bytes], object],
        remark: Remark,
        job: str,
        rank: int,
        attempt: int,
        tag: bool,
        lines: int | None = None,
        timestamps: bool = False,
    ) -> None:
        """With `tag`, each line starts with the rank. `lines` leaves out all but the last ones."""
        self._connection, self._write, self._remark = connection, write, remark
        self._route = partial(route, "jobs", job, "logs", task=rank, attempt=attempt, framed=1)
        self._prefix = f"[{rank}] ".encode() if tag else b""
        self._offset, self._unfinished_line = 0, b""
        self._lines = lines
        """None once the agent has said where they begin."""
        self._timestamps, self._timestamp = timestamps, b""

    def follow(self) -> None:
        """To the attempt's end, through any restarts of the agent."""
        self._connection.patiently(partial(self.run, follow=True), lambda text: None)

    def run(self, follow: bool = False) -> None:
        options = {"lines": self._lines, "timestamps": 1 if self._timestamps else None}
        target = self._route(offset=self._offset, follow=int(follow), **options)
        timeout = None if follow else ANSWER_WITHIN
        with self._connection.open("GET", target, timeout=timeout) as response:
            if self._lines is not None or self._timestamps:
                require_log_options(response)
            for kind, offset, body in read_frames(response):
                if kind == frames.END:
                    return self._finish()
                if kind == frames.ERROR:
                    cause = body[:4096].decode(errors="replace")
                    raise Refusal("no_log", cause or "The log broke off.")
                if kind == frames.REMARK:
                    self._remark(f"nodeagent: {body.decode(errors='replace')}")
                elif kind == frames.TIME:
                    self._timestamp = body
                elif kind == frames.STDOUT:
                    if self._lines is None and (missing := offset - self._offset) > 0:
                        self._remark(f"nodeagent: {missing} bytes of output are not shown")
                        self._mark_gap(missing)
                    self._offset, self._lines = offset + len(body), None
                    self._take(body, self._timestamp)
        raise self._connection.lost()

    def _mark_gap(self, size: int) -> None:
        self._put(frames.gap_line(f"output is missing here: {size} bytes"))

    def _take(self, data: bytes, timestamp: bytes) -> None:
        self._put(data)

    def _finish(self) -> None:
        if self._unfinished_line:
            self._put(b"\n")

    def _put(self, data: bytes) -> None:
        if self._prefix:
            lines = (self._unfinished_line + data).splitlines(keepends=True)
            unfinished = lines and not lines[-1].endswith(b"\n") and len(lines[-1]) < MAX_LINE_BYTES
            self._unfinished_line = lines.pop() if unfinished else b""
            data = b"".join(self._prefix + line for line in lines)
        self._write(data)


def read_frames(response: HTTPResponse) -> Iterator[tuple[bytes, int, bytes]]:
    """The kind, offset and body of each whole frame."""
    while len(header := response.read(frames.LOG_HEADER.size)) == frames.LOG_HEADER.size:
        kind, offset, length = frames.LOG_HEADER.unpack(header)
        if len(body := response.read(length)) < length:
            return
        if kind == frames.END:
            response.read()  # Only an answer that was read to its end leaves the connection free.
        yield kind, offset, body
