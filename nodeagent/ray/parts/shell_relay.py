"""The command of `ray attach`'s session. It joins its own streams to `inside/shell.py`.

It runs as the caller. The worker gets two pipes from it, and never the terminal.
"""

import asyncio
import contextlib
import json
import os
import queue
import signal
import sys
import threading

from nodeagent.ctl import terminal
from nodeagent.errors import Refusal
from nodeagent.ray.config import VARIABLE, RayCluster, unpack
from nodeagent.ray.parts.driver_socket import shell_request
from nodeagent.ray.parts.inside import shell
from nodeagent.ray.parts.local_worker import NO_WORKER, LocalWorker, job_variables


class _Relay:
    def __init__(self, into: int, restoring: contextlib.ExitStack) -> None:
        self._into, self._restoring = into, restoring
        self._sending, self._taken = threading.Lock(), threading.Semaphore(0)
        self._resized = queue.SimpleQueue[None]()
        self.began = False
        self.code: int | None = None

    def pass_output(self, out: int) -> None:
        """Until the shell has ended, or whatever ran it."""
        with open(out, "rb") as lines:
            for line in lines:
                kind, body = shell.decoded(line)
                if kind == shell.BEGUN:
                    self._begin()
                elif kind == shell.TAKEN:
                    self._taken.release()
                elif kind == shell.EXIT:
                    self.code = int(body)
                    return
                else:
                    stream = terminal.STDOUT if kind == shell.OUTPUT else terminal.STDERR
                    terminal.write_all(stream, body)

    def _begin(self) -> None:
        self.began = True
        if os.isatty(terminal.STDIN):
            # Up to here, Ctrl-C has ended the wait.
            self._restoring.enter_context(terminal.raw_mode())
            signal.signal(signal.SIGWINCH, lambda *_: self._resized.put(None))
            self._resized.put(None)
            threading.Thread(target=self._pass_sizes, daemon=True).start()
        threading.Thread(target=self._pass_input, daemon=True).start()

    def _pass_sizes(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._resized.get()
                self._send(shell.RESIZE, json.dumps(terminal.size()).encode())

    def _pass_input(self) -> None:
        with contextlib.suppress(OSError):
            while data := terminal.read_input():
                self._send(shell.INPUT, data)
                self._taken.acquire()
            self._send(shell.INPUT, b"")

    def _send(self, kind: bytes, body: bytes) -> None:
        with self._sending:
            terminal.write_all(self._into, shell.encoded(kind, body))


def _relay(cluster: RayCluster) -> int:
    worker = LocalWorker(cluster, lambda text: print(text, file=sys.stderr, flush=True))
    (their_input, into), (out, their_output) = os.pipe(), os.pipe()
    link = asyncio.run(worker.connect(their_input, their_output))
    os.close(their_input)
    os.close(their_output)
    env = job_variables() | {"RAY_API_SERVER_ADDRESS": cluster.dashboard}
    size = None
    if os.isatty(terminal.STDIN):
        env["TERM"], size = os.environ.get("TERM", "xterm"), terminal.size()
    with contextlib.suppress(BrokenPipeError):
        terminal.write_all(into, shell_request(env, size))
    with contextlib.ExitStack() as restoring:
        relay = _Relay(into, restoring)
        relay.pass_output(out)
    if relay.code is not None:
        return relay.code
    link.setblocking(True)
    if not relay.began and link.recv(1) == b"\0":
        raise Refusal(
            "worker_too_old",
            f"Ray's worker on {worker.host} was started by an older nodeagent, and gives no shell "
            "until it is restarted; use `nodeagentctl ray submit -- COMMAND` meanwhile.",
        )
    raise worker.stopped("shell")


def _main() -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # It is never closed, so the job ends only after this process has its exit code.
    os.write(os.open(sys.argv[1], os.O_WRONLY), b"+")
    try:
        return _relay(unpack(os.environ[VARIABLE]).cluster)
    except Refusal as refusal:
        print(f"nodeagent: {refusal.message}", file=sys.stderr)
        return NO_WORKER


if __name__ == "__main__":
    sys.exit(_main())
