"""This end of a command that runs elsewhere: standard streams that may be a terminal."""

import contextlib
import errno
import os
import select
import shutil
import termios
import tty
from collections.abc import Iterator

STDIN, STDOUT, STDERR = 0, 1, 2
_READ_BYTES = 64 * 1024


def size() -> tuple[int, int]:
    # Any of the three may be redirected, and LINES and COLUMNS do not follow a resize.
    terminal = next(filter(os.isatty, (STDIN, STDOUT, STDERR)), None)
    found = shutil.get_terminal_size() if terminal is None else os.get_terminal_size(terminal)
    return found.lines or 24, found.columns or 80


def read_input() -> bytes:
    """Blocks, even if a program that shares the input has asked it not to. Empty at the end."""
    while True:
        try:
            return os.read(STDIN, _READ_BYTES)
        except BlockingIOError:
            select.select([STDIN], [], [])
        except OSError as error:
            # This is how `nohup` says that there is no input.
            if error.errno == errno.EBADF:
                return b""
            raise


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


@contextlib.contextmanager
def raw_mode() -> Iterator[None]:
    saved = termios.tcgetattr(STDIN)
    try:
        tty.setraw(STDIN, termios.TCSANOW)
        yield
    finally:
        # The window may have been closed.
        with contextlib.suppress(termios.error):
            termios.tcsetattr(STDIN, termios.TCSADRAIN, saved)
