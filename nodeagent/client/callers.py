"""Whether a connection to this machine's loopback was made by this user.

- Linux's kernel says who owns the other end. Root passes too, as it could take the port anyway.
- WSL 2 is Linux, but a browser there is Windows's. It comes through a relay of root's or, with
  mirrored networking, has no socket here. Neither tells which Windows user it is, nor does WSL 1.
- Elsewhere `lsof`, which macOS has, must list the other end among the user's own open files.
"""

import asyncio
import contextlib
import os
import shutil
import socket
import subprocess
import sys

from nodeagent.errors import Refusal
from nodeagent.exec.threads import Threads

_LSOF_WITHIN = 30.0
_TCP_ESTABLISHED = b"\x01"


class CallerCheck:
    """For the connections to one port."""

    def __init__(self, port: int) -> None:
        self._port, self._thread = port, Threads("lsof", 1)
        self._listing, self._listings_begun = asyncio.Lock(), 0
        self._own: set[str] = set()

    async def require_own(self, connection: socket.socket) -> None:
        """Raises a Refusal that says why not."""
        with contextlib.suppress(OSError):  # It has been reset.
            if await self._is_own(connection):
                return
        raise Refusal("forbidden", "it is not yours, or closed before that could be told")

    async def _is_own(self, connection: socket.socket) -> bool:
        if sys.platform == "linux":
            return _is_own_on_linux(connection)
        else:
            own = await self._own_sockets()
            return f"{_name(connection.getpeername())}->{_name(connection.getsockname())}" in own

    async def _own_sockets(self) -> set[str]:
        """From a listing that begins after this call. Those who wait together share one."""
        begun_before = self._listings_begun
        async with self._listing:
            if self._listings_begun == begun_before:
                self._listings_begun, self._own = begun_before + 1, set()
                self._own = await self._thread(_list_own_sockets, self._port)
            return self._own


def _list_own_sockets(port: int) -> set[str]:
    """As `127.0.0.1:50000->127.0.0.1:8888`, with the socket's own end first."""
    # cron's PATH lacks the folder where macOS keeps it.
    lsof = shutil.which("lsof", path="/usr/sbin") or "lsof"
    # -b keeps it from waiting for a network drive, and -a makes it heed both -u and -i.
    command = [lsof, "-bnPw", "-a", "-u", str(os.geteuid()), f"-iTCP:{port}", "-Fn"]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_LSOF_WITHIN
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = str(error)
    else:
        if lines := os.fsdecode(done.stdout).splitlines():  # There is at least our listener.
            return {line[1:] for line in lines if line.startswith("n")}
        cause = os.fsdecode(done.stderr).strip().partition("\n")[0] or "it lists nothing"
    raise Refusal("forbidden", f"`lsof` cannot tell whose it is ({cause})")


def _name(address: tuple[str, int]) -> str:
    ip, port = address[:2]
    return f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"


if sys.platform == "linux":

    def _is_own_on_linux(connection: socket.socket) -> bool:
        from nodeagent.exec.tcp_sockets import CONNECTED_OR_CONNECTING, other_end, tcp_sockets

        release = os.uname().release
        if release.endswith("-Microsoft"):  # WSL 1 has no kernel to ask.
            return True
        if caller := other_end(connection):
            # A socket that has been closed has no inode, and shows as root's.
            return bool(caller.inode) and caller.uid in (0, os.geteuid())
        if "microsoft" not in release.lower():
            return False
        # It is Windows's, unless its socket has gone, or is hidden by being bound to a device.
        end = connection.getpeername()[:2]
        if any((str(it.ip), it.port) == end for it in tcp_sockets(CONNECTED_OR_CONNECTING)):
            return False
        return connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1) == _TCP_ESTABLISHED
