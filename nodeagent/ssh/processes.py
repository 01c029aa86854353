"""The `ssh` processes of one command and their private folder. None of it outlives the command.

Small shells wait on a pipe that only we hold open, so they clean up even after SIGKILL.
"""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nodeagent.ssh.errors import HostError

# It is renamed first, so that a thread that is still at work can add nothing to it.
_REMOVE_FOLDER = 'read -r line; mv "$0/ssh" "$0/gone"; rm -rf "$0"'
_END_WITH_US = 'exec 3<&0 </dev/null; { read -r line <&3; kill 0; } & exec "$@" 3<&-'


class SshProcesses:
    """Any thread may use it."""

    def __init__(self) -> None:
        private = tempfile.mkdtemp(prefix="nodeagent-")
        self.folder = Path(private, "ssh")
        self.folder.mkdir()
        self._lock = threading.Lock()
        self._running: set[subprocess.Popen[bytes]] = set()
        self._closed = False
        self._their_end, self._our_end = os.pipe()
        command = ["/bin/sh", "-c", _REMOVE_FOLDER, private]
        self._remover = subprocess.Popen(command, stdin=self._their_end, start_new_session=True)

    def start(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        """With no terminal, so that it cannot wait for one. Each must be passed to `stop`."""
        with self._lock:
            if self._closed:
                raise HostError("ssh_lost", "The SSH session was closed.")
            self._running.add(
                process := subprocess.Popen(command, start_new_session=True, **options)
            )
            return process

    def start_master(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        """For a process that would not end by itself."""
        watched = ["/bin/sh", "-c", _END_WITH_US, "sh", *command]
        return self.start(watched, stdin=self._their_end, **options)

    def stop(self, process: subprocess.Popen[bytes]) -> None:
        """With its proxy command. It is safe to repeat."""
        with self._lock:
            if process in self._running:
                self._running.remove(process)
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            running = list(self._running)
        for process in running:
            self.stop(process)
        os.close(self._our_end)
        os.close(self._their_end)
        self._remover.wait()
