"""This host's TCP sockets, through the kernel's sock_diag, which `ss` uses too."""

import contextlib
import ipaddress
import os
import socket
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address

LISTENING = 1 << 10
CONNECTED_OR_CONNECTING = 1 << 1 | 1 << 2
_NETLINK_SOCK_DIAG, _LIST, _DESTROY = 4, 20, 21
_REQUEST, _ACKNOWLEDGE, _DUMP = 0x1, 0x4, 0x300
_HEADER = struct.Struct("=IHHII")
_QUESTION = struct.Struct("=BBxxI48s")
_ANSWER = struct.Struct("=Bxxx48s12xII")
_ENDS = struct.Struct("!HH16s16s")
_ANY_SOCKET = bytes(4) + b"\xff" * 8
"""The rest of a kernel id: no interface, and no cookie."""


@dataclass(frozen=True, slots=True)
class TcpSocket:
    ip: IpAddress
    port: int
    peer_ip: IpAddress
    inode: int
    uid: int
    family: int = field(repr=False)
    kernel_id: bytes = field(repr=False)

    def abort(self) -> None:
        """Its owner gets an error at once. It takes root, and a kernel that is built for it."""
        _ask(_DESTROY, _ACKNOWLEDGE, self.family, 0, self.kernel_id)


def tcp_sockets(states: int) -> Iterator[TcpSocket]:
    for asked in (socket.AF_INET, socket.AF_INET6):
        yield from _ask(_LIST, _DUMP, asked, states, b"")


def listener_at(ip: str, port: int) -> TcpSocket | None:
    """The socket that the kernel would hand a connection to this address of the host."""
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    kernel_id = _ENDS.pack(port, 0, socket.inet_pton(family, ip), b"") + _ANY_SOCKET
    return next(iter(_ask(_LIST, _ACKNOWLEDGE, family, LISTENING, kernel_id)), None)


def other_end(connection: socket.socket) -> TcpSocket | None:
    """Of a connection within this host."""
    family, ours, theirs = connection.family, connection.getsockname(), connection.getpeername()
    ips = (socket.inet_pton(family, end[0]) for end in (theirs, ours))
    found = _ask(_LIST, _ACKNOWLEDGE, family, 0, _ENDS.pack(theirs[1], ours[1], *ips) + _ANY_SOCKET)
    # If that end has gone, the kernel gives whatever listens on its port.
    return next((each for each in found if not each.peer_ip.is_unspecified), None)


def inodes_held_by(pids: Iterable[int]) -> set[int]:
    inodes = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            for name in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(FileNotFoundError):
                    if (link := os.readlink(f"/proc/{pid}/fd/{name}")).startswith("socket:["):
                        inodes.add(int(link[len("socket:[") : -1]))
    return inodes


def _ip(family: int, packed: bytes) -> IpAddress:
    if family == socket.AF_INET:
        return ipaddress.IPv4Address(packed[:4])
    address = ipaddress.IPv6Address(packed)
    return address.ipv4_mapped or address


def _socket_of(family: int, kernel_id: bytes, uid: int, inode: int) -> TcpSocket:
    port, _, ip, peer_ip = _ENDS.unpack_from(kernel_id)
    return TcpSocket(_ip(family, ip), port, _ip(family, peer_ip), inode, uid, family, kernel_id)


def _ask(kind: int, flags: int, family: int, states: int, kernel_id: bytes) -> list[TcpSocket]:
    """The sockets in the answer, which an acknowledgement or an error ends."""
    question = _QUESTION.pack(family, socket.IPPROTO_TCP, states, kernel_id)
    header = _HEADER.pack(_HEADER.size + len(question), kind, _REQUEST | flags, 0, 0)
    found: list[TcpSocket] = []
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(header + question)
        while True:
            data, at = kernel.recv(2**16), 0
            while at < len(data):
                size, answer_kind, *_ = _HEADER.unpack_from(data, at)
                if answer_kind != _LIST:
                    return found
                found.append(_socket_of(*_ANSWER.unpack_from(data, at + _HEADER.size)))
                at += (size + 3) & ~3
