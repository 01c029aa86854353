"""The one port, bound for UDP and TCP when the agent starts, before it has a cluster."""

import contextlib
import errno
import socket
from typing import Any

from nodeagent.errors import Refusal
from nodeagent.net.address import Address

BACKLOG = 512

_MAPPED = "::ffff:"
_FREE_PORT_TRIES = 20
_IP_BIND_ADDRESS_NO_PORT = 24


class Port:
    def __init__(self, address: Address, udp: socket.socket, tcp: socket.socket) -> None:
        self.address = address
        self.udp = udp
        self.tcp = tcp

    @classmethod
    def open(cls, bind: Address) -> "Port":
        """Port 0 picks one that is free for both protocols."""
        bind = Address(bind.host or "0.0.0.0", bind.port)
        if bind.family is None:
            raise Refusal("bad_address", f"Cannot listen on {bind}; give an IP address and port.")
        tries_left = _FREE_PORT_TRIES if bind.port == 0 else 1
        while True:
            try:
                return cls._bind(bind, bind.family)
            except OSError as error:
                tries_left -= 1
                if error.errno != errno.EADDRINUSE or not tries_left:
                    raise _explain(bind, error) from error

    @classmethod
    def _bind(cls, bind: Address, family: socket.AddressFamily) -> "Port":
        with contextlib.ExitStack() as undo:
            tcp = undo.enter_context(socket.socket(family, socket.SOCK_STREAM))
            udp = undo.enter_context(socket.socket(family, socket.SOCK_DGRAM))
            for each in (tcp, udp):
                each.setblocking(False)
                if family == socket.AF_INET6:
                    each.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            # Not on UDP, where it would let two agents share the port.
            tcp.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            tcp.bind((bind.host, bind.port))
            address = Address(bind.host, tcp.getsockname()[1])
            udp.bind((address.host, address.port))
            tcp.listen(BACKLOG)
            undo.pop_all()
        return cls(address, udp, tcp)

    def close(self) -> None:
        self.udp.close()
        self.tcp.close()

    def send_datagram(self, address: Address, datagram: bytes) -> None:
        """Raises OSError, and never blocks."""
        needs_mapping = _family(address) == socket.AF_INET and self.udp.family != socket.AF_INET
        host = _MAPPED + address.host if needs_mapping else address.host
        self.udp.sendto(datagram, (host, address.port))

    def socket_towards(self, address: Address) -> socket.socket:
        """An unconnected TCP socket that leaves from the bound address. Raises OSError."""
        with contextlib.ExitStack() as undo:
            tcp = undo.enter_context(socket.socket(_family(address), socket.SOCK_STREAM))
            tcp.setblocking(False)
            # Its remains in TIME_WAIT must not keep an agent from listening on that number.
            tcp.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if not self.address.is_wildcard and tcp.family == self.tcp.family:
                with contextlib.suppress(OSError):  # Only saves port numbers.
                    tcp.setsockopt(socket.IPPROTO_IP, _IP_BIND_ADDRESS_NO_PORT, 1)
                tcp.bind((self.address.host, 0))
            undo.pop_all()
        return tcp


def source_address(name: Any) -> Address:
    """The address in what `accept` or `recvfrom` returned."""
    return Address(name[0].removeprefix(_MAPPED), name[1])


def _family(address: Address) -> socket.AddressFamily:
    if (family := address.family) is None:
        raise OSError("not an IP address and port")
    return family


def _explain(bind: Address, error: OSError) -> Refusal:
    if error.errno == errno.EADDRINUSE:
        return Refusal(
            "port_in_use",
            f"Cannot listen on {bind} because another program, perhaps another nodeagent, is "
            f"using it; stop that one (`ss -tulpn sport = :{bind.port}` names it) "
            "or choose another port.",
        )
    if error.errno == errno.EADDRNOTAVAIL:
        problem = "this host has no such address; choose one that `ip address` lists"
    elif error.errno == errno.EACCES:
        problem = "this user may not use that port; choose one above 1023"
    else:
        problem = f"the kernel refused ({error.strerror}); choose another address"
    return Refusal("bad_address", f"Cannot listen on {bind} because {problem}.")
