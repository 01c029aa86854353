"""Asking the person on /dev/tty, as `ssh` does, whatever the standard streams are."""

import atexit
import contextlib
import os
import termios
from collections.abc import Iterator

_TTY = "/dev/tty"
_LOCAL_MODES = 3


class TtyPrompter:
    @property
    def can_ask(self) -> bool:
        """Not in the background, nor while the terminal is raw and belongs to a session."""
        with contextlib.suppress(OSError, termios.error), open(_TTY, "r+b", buffering=0) as tty:
            by_lines = termios.tcgetattr(tty)[_LOCAL_MODES] & termios.ICANON
            return bool(by_lines) and os.tcgetpgrp(tty.fileno()) == os.getpgrp()
        return False

    def turn(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def ask(self, *lines: str, secret: bool = False) -> str:
        hidden = _without_echo() if secret else contextlib.nullcontext()
        with open(_TTY, "r+b", buffering=0) as tty, hidden:
            tty.write(os.fsencode("\n".join(map(_printable, lines))))
            return os.fsdecode(tty.read(4096)).rstrip("\r\n")

    def remark(self, text: str) -> None:
        os.write(2, os.fsencode(_printable(text) + "\n"))


def _printable(text: str) -> str:
    return "".join(filter(str.isprintable, text))


@contextlib.contextmanager
def _without_echo() -> Iterator[None]:
    with open(_TTY, "r+b", buffering=0) as tty:
        modes, quiet = termios.tcgetattr(tty), termios.tcgetattr(tty)
        quiet[_LOCAL_MODES] &= ~termios.ECHO

        def restore() -> None:
            termios.tcsetattr(tty, termios.TCSANOW, modes)
            tty.write(b"\n")

        # Ctrl-C ends the program in its main thread, which may not be this one.
        atexit.register(restore)
        termios.tcsetattr(tty, termios.TCSAFLUSH, quiet)
        try:
            yield
        finally:
            atexit.unregister(restore)
            restore()
