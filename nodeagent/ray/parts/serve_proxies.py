"""Finding one cluster's Serve proxies on this host, from outside, with no copy of Ray.

A proxy is known by its process's title, and belongs to the cluster whose raylet shares its pid
space. Of its ports, the one for HTTP is the one that answers Serve's health check.
"""

import asyncio
import contextlib
import os
import ssl
from dataclasses import dataclass

from nodeagent.exec.keeper.processes import all_pids, read_proc
from nodeagent.exec.tcp_sockets import LISTENING, IpAddress, inodes_held_by, tcp_sockets

_PROXY_TITLE = b"ray::ProxyActor\n"
_HEALTH_CHECK = b"GET /-/healthz HTTP/1.0\r\n\r\n"
_ANSWERS_WITHIN = 2.0


@dataclass(frozen=True, slots=True)
class ProxySocket:
    ip: IpAddress
    port: int
    inode: int

    @property
    def is_public(self) -> bool:
        return self.ip.is_unspecified

    def address(self, own_ip: str) -> tuple[str, int]:
        """Not loopback for a public one, which would take any caller for a local user."""
        return (own_ip if self.is_public else str(self.ip)), self.port

    def loses_calls_to(self, other: "ProxySocket", own_ip: str) -> bool:
        """Serve sets SO_REUSEPORT, so the kernel deals connections out among one user's proxies."""
        same_address = (self.ip, self.port) == (other.ip, other.port)
        return same_address or self.address(own_ip) == (str(other.ip), other.port)


class LocalProxies:
    def __init__(self, token: str) -> None:
        self._token_variable = f"RAY_AUTH_TOKEN={token}".encode()
        self._spaces: dict[int, str] = {}
        self._over_tls: dict[ProxySocket, bool | None] = {}
        """None for a port that speaks no HTTP."""
        self.healthy: list[ProxySocket] = []
        self.shared_port: int | None = None
        """One on which another cluster's proxy listens too. It is not used."""

    @property
    def is_public(self) -> bool:
        return any(each.is_public for each in self.healthy)

    async def look(self, own_ip: str) -> None:
        own, others = await asyncio.to_thread(self._sockets)
        shared = [each for each in own if any(each.loses_calls_to(it, own_ip) for it in others)]
        self.shared_port = shared[0].port if shared else None
        own = [each for each in own if each not in shared]
        self.healthy = [each for each in self.healthy if each in own]
        self._over_tls = {each: tls for each, tls in self._over_tls.items() if each in own}
        verdicts = await asyncio.gather(*(self._is_healthy(each, own_ip) for each in own))
        self.healthy = [each for each, healthy in zip(own, verdicts, strict=True) if healthy]

    def _sockets(self) -> tuple[list[ProxySocket], list[ProxySocket]]:
        """Those on which this cluster's proxies listen, and all others of the host."""
        # Most of a host's processes are in no sandbox, and are looked at only once.
        self._spaces = {pid: self._spaces.get(pid) or _pid_space(pid) for pid in all_pids()}
        outside = self._spaces[os.getpid()]
        titles = {pid: read_proc(pid, "comm") for pid, it in self._spaces.items() if it != outside}
        if not (proxies := [pid for pid, title in titles.items() if title == _PROXY_TITLE]):
            return [], []
        sandboxes = {
            self._spaces[pid]
            for pid, title in titles.items()
            if title == b"raylet\n"
            if self._token_variable in read_proc(pid, "environ").split(b"\0")
        }
        proxies = [pid for pid in proxies if self._spaces[pid] in sandboxes]
        # In this order, or a socket that is opened in between would count as another's.
        found = tcp_sockets(LISTENING) if proxies else ()
        listening = [ProxySocket(each.ip, each.port, each.inode) for each in found]
        held = inodes_held_by(proxies)
        own = [each for each in listening if each.inode in held]
        return own, [each for each in listening if each.inode not in held]

    async def _is_healthy(self, socket: ProxySocket, own_ip: str) -> bool:
        known = self._over_tls
        if socket in known and known[socket] is None:
            return False
        try:
            for tls in [bool(known[socket])] if socket in known else [False, True]:
                if status := await _health_status(socket.address(own_ip), tls):
                    known[socket] = tls
                    return status == b"200"
        except TimeoutError:
            # A busy proxy is better than none.
            return socket in self.healthy
        except OSError:
            return False
        known.setdefault(socket, None)
        return False


async def _health_status(address: tuple[str, int], tls: bool) -> bytes | None:
    """None if what listens there speaks another protocol."""
    unverified = None
    if tls:
        unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
    with contextlib.suppress(ssl.SSLError, EOFError, ConnectionResetError, BrokenPipeError):
        async with asyncio.timeout(_ANSWERS_WITHIN):
            reader, writer = await asyncio.open_connection(*address, ssl=unverified)
            with contextlib.closing(writer):
                writer.write(_HEALTH_CHECK)
                if await reader.readexactly(len(b"HTTP/")) == b"HTTP/":
                    return (await reader.readexactly(len(b"1.1 200")))[-3:]
    return None


def _pid_space(pid: int) -> str:
    try:
        return os.readlink(f"/proc/{pid}/ns/pid")
    except OSError:
        return "unknown"
