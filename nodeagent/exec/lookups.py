"""Calls that may hang on another machine: look-ups of users, and whatever touches users' paths.

- Callers who ask the same thing share one call, and each user's calls take a bounded share of the
  threads. So any number of one user's tasks hold up no other's.
- A call that is overdue raises Hung, which names what it waits for. It goes on, and those who ask
  again get its answer when there is one.
- A path is touched only by a child process, with its user's rights. A thread that waits for a mount
  may be unkillable, and would keep the agent's port and lock after its exit.
"""

import asyncio
import contextlib
import errno
import os
import select
import subprocess
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, TypeVar, TypeVarTuple

from nodeagent import clock, linux_calls
from nodeagent.errors import Reason
from nodeagent.exec.threads import Threads

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

OVERDUE_SECONDS = 2.0
RENEW_SECONDS = 30.0
"""A child that waits this long is replaced, since the mount may have been made anew under it."""
FORGET_SECONDS = 30.0
"""For this long a late answer is kept, and a call goes on that nobody has asked about."""
CALLS_FOR_EACH_USER = 16
MOST_CALLS = 512
MOST_OUTPUT_BYTES = 1024 * 1024
_MOST_NOTICES = 5
_DIRECTORY = "the directory of users"


class Hung(OSError):
    def __init__(self, subject: str, host: str) -> None:
        super().__init__(errno.ETIMEDOUT, f"{subject} does not answer")
        self.reason = Reason(
            "path_hung", f"{host} is waiting for {subject}, which does not answer."
        )


@dataclass
class _Call:
    user: object
    began_at: float
    asked_at: float
    subject: str = _DIRECTORY
    child: "subprocess.Popen[bytes] | None" = None
    answer: "asyncio.Future[Any]" = field(init=False)

    @property
    def wanted(self) -> bool:
        return clock.now() - self.asked_at < FORGET_SECONDS


_serving = threading.local()


class Lookups:
    def __init__(self, host: str) -> None:
        self._host = host
        self._threads = Threads("lookup", MOST_CALLS)
        self._calls: dict[Hashable, _Call] = {}
        self._late: dict[Hashable, asyncio.Future[Any]] = {}

    @property
    def notices(self) -> tuple[Reason, ...]:
        before = clock.now() - OVERDUE_SECONDS
        hung = {c.subject for c in self._calls.values() if c.began_at < before and c.wanted}
        return tuple(
            Reason("path_hung", f"On {self._host}, {subject} does not answer; tasks wait for it.")
            for subject in sorted(hung)[:_MOST_NOTICES]
        )

    async def __call__(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Raises Hung. The call counts against the first argument that has a `uid`."""
        key = (work, repr(arguments))
        user = next((each.uid for each in arguments if hasattr(each, "uid")), None)
        if (answer := self._late.get(key)) is None:
            while key not in self._calls and (ahead := self._calls_in_the_way(user)):
                await self._await_any(ahead)
            call = self._calls.get(key) or self._begin(key, user, lambda: work(*arguments))
            await self._await_any([call])
            answer = call.answer
        if isinstance(answer.exception(), _Unwanted):
            return await self(work, *arguments)
        result: T = answer.result()
        return result

    async def patiently(
        self,
        on_wait: Callable[[Reason | None], None],
        work: Callable[[*Arguments], T],
        *arguments: *Arguments,
    ) -> T:
        """Waits for as long as it takes, and meanwhile tells `on_wait` why."""
        waited = False
        while True:
            try:
                result = await self(work, *arguments)
            except Hung as hung:
                waited = True
                on_wait(hung.reason)
                await asyncio.sleep(OVERDUE_SECONDS / 4)
            else:
                if waited:
                    on_wait(None)
                return result

    def close(self) -> None:
        self._threads.close()
        for call in self._calls.values():
            call.asked_at = -FORGET_SECONDS
            if child := call.child:
                child.kill()

    def _calls_in_the_way(self, user: object) -> list[_Call]:
        own = [call for call in self._calls.values() if call.user == user]
        if len(own) >= CALLS_FOR_EACH_USER:
            return own
        return list(self._calls.values()) if len(self._calls) >= MOST_CALLS else []

    async def _await_any(self, calls: list[_Call]) -> None:
        """`calls` are in the order in which they began."""
        answers = [call.answer for call in calls]
        calls[0].asked_at = clock.now()
        if (left := calls[-1].began_at + OVERDUE_SECONDS - clock.now()) > 0:
            await asyncio.wait(answers, timeout=left, return_when=asyncio.FIRST_COMPLETED)
        if not any(answer.done() for answer in answers):
            raise Hung(calls[0].subject, self._host)
        await asyncio.sleep(0)  # An answer is done a turn before its call is taken off the list.

    def _begin(self, key: Hashable, user: object, work: Callable[[], object]) -> _Call:
        call = self._calls[key] = _Call(user, clock.now(), clock.now())

        def serve() -> object:
            _serving.call = call
            return work()

        def finished(answer: "asyncio.Future[Any]") -> None:
            del self._calls[key]
            unwanted = answer.cancelled() or isinstance(answer.exception(), _Unwanted)
            if not unwanted and clock.now() - call.began_at > OVERDUE_SECONDS:
                self._late[key] = answer
                answer.get_loop().call_later(FORGET_SECONDS, self._late.pop, key, None)

        call.answer = self._threads.start(serve)
        call.answer.add_done_callback(finished)
        return call


class _Unwanted(Exception):
    """Ends a call that nobody has asked about for a while."""


def run_child(
    subject: str,
    command: Sequence[str],
    options: dict[str, Any],
    feed: bytes = b"",
    seconds: float | None = None,
) -> tuple[int, bytes]:
    """Blocks, and gives the exit code and output. `options` are Popen's.

    It raises TimeoutExpired after `seconds`. With none, the command is run again now and then.
    """
    call: _Call = getattr(_serving, "call", None) or _Call(None, clock.now(), float("inf"))
    call.subject, patience = subject, seconds or RENEW_SECONDS
    try:
        while call.wanted:
            with _in_memory(feed) as given, _in_memory(b"") as output:
                child = call.child = subprocess.Popen(
                    command,
                    stdin=given,
                    stdout=output,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    **options,
                )
                if _ends_within(child, patience):
                    return child.returncode, os.pread(output.fileno(), MOST_OUTPUT_BYTES, 0)
            child.kill()
            if seconds:
                raise subprocess.TimeoutExpired(command, seconds)
            if not _ends_within(child, OVERDUE_SECONDS):
                patience *= 2  # Children that cannot be killed must not pile up.
        raise _Unwanted
    finally:
        call.subject, call.child = _DIRECTORY, None


def _ends_within(child: "subprocess.Popen[bytes]", seconds: float) -> bool:
    if child.poll() is None:
        # Popen's own wait would poll.
        with open(linux_calls.pidfd_open(child.pid), "rb", buffering=0) as ended:
            watch = select.poll()
            watch.register(ended, select.POLLIN)
            watch.poll(seconds * 1000)
    return child.poll() is not None


@contextlib.contextmanager
def _in_memory(data: bytes) -> Iterator[IO[bytes]]:
    """Unlike a pipe, it needs nobody at the other end."""
    with open(linux_calls.memfd_create("lookup"), "r+b", buffering=0) as file:
        os.pwrite(file.fileno(), data, 0)
        yield file
