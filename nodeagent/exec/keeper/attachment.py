"""The keeper's side of `run -it`: the task's command gets the terminal or pipes of a holder.

The holder connects to the `session` socket and sends three descriptors, as for a command beside a
task. The answer is the exit code. Only the first is taken, and its hanging up stops the task.
"""

import _socket
import os

from nodeagent.exec.keeper.side_processes import listen_in, receive_command

SOCKET = "session"


class Attachment:
    def __init__(self, folder: str) -> None:
        """Raises OSError."""
        self._listener = listen_in(folder, SOCKET)
        self._link: _socket.socket | None = None
        self.stdio: list[int] = []

    def descriptor(self) -> int | None:
        """What to wait for: a holder, then its descriptors, then its hanging up."""
        if self._link is not None:
            return self._link.fileno()
        return None if self._listener.fileno() < 0 else self._listener.fileno()

    def receive(self) -> None:
        """Takes one step towards `stdio`."""
        try:
            if self._link is None:
                accepted = self._listener._accept()[0]  # type: ignore[attr-defined]
                self._link = _socket.socket(fileno=accepted)
                return
            _, self.stdio = receive_command(self._link)
            self._listener.close()
        except (OSError, EOFError):
            self.drop()

    def close_stdio(self) -> None:
        for descriptor in self.stdio:
            os.close(descriptor)

    def exited(self, code: int) -> None:
        try:
            if self._link is not None:
                self._link.send(bytes([code]))
        except OSError:
            return
        finally:
            self.drop()

    def drop(self) -> None:
        if self._link is not None:
            self._link.close()
            self._link = None
