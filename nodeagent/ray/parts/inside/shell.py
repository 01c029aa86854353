"""A login shell beside Ray's worker, carried in frames over standard input and output.

- The terminal is made here, so that it is one of the container's own.
- A frame is a line, since Docker's own complaints come down the same pipe.
- One piece of input is sent at a time, and is answered with TAKEN. So standard input is always
  being read, and its end, which is the hang-up, is seen even if the shell reads nothing.
"""

from __future__ import annotations

import base64
import contextlib
import fcntl
import json
import os
import queue
import re
import select
import shlex
import signal
import struct
import subprocess
import sys
import tempfile
import termios
import threading
import time
from collections.abc import Sequence
from typing import NoReturn

INPUT, RESIZE = b"0", b"s"
BEGUN, OUTPUT, ERRORS, TAKEN, EXIT = b"b", b"1", b"2", b"a", b"x"
_FRAME = re.compile(rb"\x1e(.)((?:[\w+/]{4})*(?:[\w+/]{2}==|[\w+/]{3}=)?)\n")
_HANG_UP_SECONDS = 2.0
_LATE_READS = 32
"""After the exit: enough for all that was written, but not a daemon's output for ever."""
_IUTF8 = 0o40000
_THE_SHELLS_OWN = re.compile(r"_|PWD|OLDPWD|SHLVL|PS\d|PROMPT_COMMAND|SHELLOPTS|BASH.*|ENV|HIST.*")
# In POSIX mode an interactive bash reads $ENV and no other file. Only so can something come after
# the user's files, whatever those do.
_LOG_IN = """
set +o posix; shopt -u inherit_errexit 2>/dev/null; HISTFILE=~/.bash_history
[ ! -r /etc/profile ] || . /etc/profile
if [ -r ~/.bash_profile ]; then . ~/.bash_profile
elif [ -r ~/.bash_login ]; then . ~/.bash_login
elif [ -r ~/.profile ]; then . ~/.profile; fi
[ ! -r ~/.bashrc ] || . ~/.bashrc
"""


def encoded(kind: bytes, body: bytes = b"") -> bytes:
    return b"\x1e" + kind + base64.b64encode(body) + b"\n"


def decoded(line: bytes) -> tuple[bytes, bytes]:
    frame = _FRAME.fullmatch(line)
    return (frame[1], base64.b64decode(frame[2])) if frame else (ERRORS, line)


def run(env: dict[str, str], folder: str, size: Sequence[int] | None) -> NoReturn:
    """With no `size` the shell has no terminal, and takes its input for a script."""
    try:
        shell = _Shell(env, folder if os.path.isdir(folder) else "/", size)
    except OSError as error:
        print(f"Cannot run bash beside Ray's worker: {error.strerror}.", file=sys.stderr)
        sys.stdout.buffer.write(encoded(EXIT, b"126"))
        sys.exit(126)
    shell.serve()


class _Shell:
    def __init__(self, env: dict[str, str], folder: str, size: Sequence[int] | None) -> None:
        if size is None:
            (stdin, self._feed), (out, stdout), (errors, stderr) = os.pipe(), os.pipe(), os.pipe()
            self._outputs = {out: OUTPUT, errors: ERRORS}
        else:
            self._feed, stdin = os.openpty()
            self._outputs, stdout, stderr = {self._feed: OUTPUT}, stdin, stdin
            self._resize(size)
            modes = termios.tcgetattr(stdin)
            modes[0] |= _IUTF8
            termios.tcsetattr(stdin, termios.TCSANOW, modes)
        self._has_terminal = size is not None
        with tempfile.TemporaryFile() as start_up:
            variable = "ENV" if size else "BASH_ENV"
            first = f"unset {variable}; exec {start_up.fileno()}<&-\n{_LOG_IN if size else ''}"
            start_up.write(os.fsencode(first + _exports(env)))
            start_up.flush()
            self._bash = subprocess.Popen(
                ["bash", "--login", *(["--posix", "-i"] if size else [])],
                env={**env, variable: f"/dev/fd/{start_up.fileno()}"},
                cwd=folder,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[start_up.fileno()],
                start_new_session=True,
                preexec_fn=self._prepare_child,
            )
        for descriptor in {stdin, stdout, stderr}:
            os.close(descriptor)
        self._sending, self._ending = threading.Lock(), threading.Lock()
        self._input: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def _prepare_child(self) -> None:
        # One that is ignored here would be so in every command, and Ctrl-C would do nothing.
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
            signal.signal(number, signal.SIG_DFL)
        if self._has_terminal:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    def serve(self) -> NoReturn:
        exited, on_exit = os.pipe()

        def wait() -> None:
            self._bash.wait()
            os.close(on_exit)

        self._send(BEGUN)
        for work in (wait, self._receive, self._pass_input):
            threading.Thread(target=work, daemon=True).start()
        while exited not in (ready := select.select([exited, *self._outputs], [], [])[0]):
            self._pass_output(ready)
        for _ in range(_LATE_READS):
            self._pass_output(select.select(list(self._outputs), [], [], 0)[0])
        code = self._bash.returncode
        code = code if code >= 0 else 128 - code
        # After a hang-up, the rest of the session has yet to be ended.
        with self._ending:
            self._send(EXIT, b"%d" % code)
            os._exit(code)

    def _pass_output(self, ready: list[int]) -> None:
        for descriptor in ready:
            data = b""
            with contextlib.suppress(OSError):  # This is how a terminal ends.
                data = os.read(descriptor, 1 << 16)
            if data:
                self._send(self._outputs[descriptor], data)
            else:
                del self._outputs[descriptor]

    def _receive(self) -> None:
        for kind, body in map(decoded, sys.stdin.buffer):
            if kind == INPUT:
                self._input.put(body)
            elif kind == RESIZE:
                self._resize(json.loads(body))
        with self._ending:
            self._hang_up()
            os._exit(128 + signal.SIGHUP)

    def _pass_input(self) -> None:
        with contextlib.suppress(OSError):  # The shell has closed its input.
            while data := self._input.get():
                _write_all(self._feed, data)
                self._send(TAKEN)
            if not self._has_terminal:
                os.close(self._feed)

    def _resize(self, size: Sequence[int]) -> None:
        fcntl.ioctl(self._feed, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))

    def _hang_up(self) -> None:
        """What has a session of its own, as tmux has, is meant to last."""
        _signal_session(self._bash.pid, signal.SIGHUP)
        kill_at = time.monotonic() + _HANG_UP_SECONDS
        while _signal_session(self._bash.pid, signal.SIGCONT) and time.monotonic() < kill_at:
            time.sleep(0.05)
        _signal_session(self._bash.pid, signal.SIGKILL)

    def _send(self, kind: bytes, body: bytes = b"") -> None:
        # If no one reads it, the hang-up is on its way.
        with self._sending, contextlib.suppress(OSError):
            _write_all(1, encoded(kind, body))


def _exports(env: dict[str, str]) -> str:
    """A profile sets PATH anew, and may activate another environment than Ray's."""
    names = (it for it in env if re.fullmatch(r"[A-Za-z_]\w*", it, re.ASCII))
    kept = (name for name in names if not _THE_SHELLS_OWN.fullmatch(name))
    return "".join(f"export {name}={shlex.quote(env[name])} 2>/dev/null\n" for name in kept)


def _signal_session(session: int, number: int) -> bool:
    """Says whether it has any process."""
    found = False
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if os.getsid(pid) == session:
                os.kill(pid, number)
                found = True
    return found


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]
