"""A local socket that leads to a remote one where sshd forwards none, by a session a connection."""

import contextlib
import os
import secrets
import socket
import subprocess
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from nodeagent.ssh.shared_login import SharedLogin

NOTHING_LISTENS = 3
"""The exit code of `relay_command`."""
# A login script may print first.
_GREETING = b"nodeagent-socket"
# It is on one line, for the sake of csh.
_SCRIPT = (
    "import os, socket, subprocess, sys; s = socket.socket(socket.AF_UNIX); "
    f"s.connect_ex(sys.argv[1]) and sys.exit({NOTHING_LISTENS}); "
    f'print(); print("{_GREETING.decode()}", flush=True); '
    'subprocess.Popen("cat", stdin=s); os.close(1); '
    'subprocess.call("cat", stdout=s); s.shutdown(socket.SHUT_RDWR)'
)


def relay_command(remote: str) -> list[str]:
    return ["python3", "-ISc", _SCRIPT, remote]


def has_greeted(output: bytes) -> bool:
    return _GREETING in output.splitlines()


class SessionRelay:
    """It takes connections for as long as it is referred to."""

    def __init__(self, login: SharedLogin, remote: str, prefix: Sequence[str] = ()) -> None:
        self.path = login.folder / secrets.token_hex(6)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(self.path))
        listener.listen()
        weakref.finalize(self, _stop, self.path, os.getpid())
        arguments = (listener, self.path, login.session([*prefix, *relay_command(remote)]))
        threading.Thread(target=_accept, args=arguments, daemon=True).start()


def _stop(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        path.unlink(missing_ok=True)


def _accept(listener: socket.socket, path: Path, command: list[str]) -> None:
    listener.settimeout(5)
    with listener:
        while path.exists():
            with contextlib.suppress(TimeoutError):
                accepted, _ = listener.accept()
                threading.Thread(target=_relay, args=(accepted, command), daemon=True).start()


def _relay(accepted: socket.socket, command: list[str]) -> None:
    pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
    with (
        accepted,
        contextlib.suppress(OSError),
        subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=nowhere, start_new_session=True
        ) as ssh,
    ):
        assert ssh.stdin is not None and ssh.stdout is not None
        sender = threading.Thread(target=_send, args=(accepted, ssh.stdin), daemon=True)
        sender.start()
        try:
            if any(map(has_greeted, ssh.stdout)):
                while data := ssh.stdout.read1(65536):  # type: ignore[attr-defined]
                    accepted.sendall(data)
        finally:
            ssh.kill()
            accepted.shutdown(socket.SHUT_RDWR)
            sender.join()


def _send(accepted: socket.socket, stdin: IO[bytes]) -> None:
    with contextlib.suppress(OSError, ValueError), stdin:
        while data := accepted.recv(65536):
            stdin.write(data)
            stdin.flush()
