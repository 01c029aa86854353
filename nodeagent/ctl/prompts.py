"""Asking the person at the terminal, from any host's thread, one question at a time."""

import contextlib
import os
import termios
import threading
from collections.abc import Iterator

from nodeagent.ctl.progress import ProgressDisplay
from nodeagent.ctl.screen import plain

_STDIN, _STDERR = 0, 2


class TerminalPrompter:
    def __init__(self, display: ProgressDisplay) -> None:
        self._display = display
        self._turn = threading.Lock()
        self.can_ask = os.isatty(_STDIN) and os.isatty(_STDERR)
        self._modes = termios.tcgetattr(_STDIN) if self.can_ask else None
        self._hidden = False

    @property
    def is_asking(self) -> bool:
        return self._turn.locked()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Look again once you have it, since an earlier answer may have settled the matter."""
        with self._turn, self._display.paused():
            yield

    def ask(self, *lines: str, secret: bool = False) -> str:
        """Empty at the end of input."""
        if secret:
            modes = termios.tcgetattr(_STDIN)
            modes[3] &= ~termios.ECHO
            self._hidden = True
            termios.tcsetattr(_STDIN, termios.TCSAFLUSH, modes)
        try:
            # Not sys.stdin: Python cannot exit while another thread is reading that.
            os.write(_STDERR, os.fsencode("\n".join(map(plain, lines))))
            return os.fsdecode(os.read(_STDIN, 4096)).rstrip("\r\n")
        finally:
            self.restore()

    def remark(self, text: str) -> None:
        self._display.remark(text)

    def restore(self) -> None:
        """Also for Ctrl-C, which the asking thread never sees."""
        if self._hidden and self._modes is not None:
            self._hidden = False
            termios.tcsetattr(_STDIN, termios.TCSANOW, self._modes)
            os.write(_STDERR, b"\n")
