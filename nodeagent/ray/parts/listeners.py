"""Where a host's forwarder listens: on no wider an address than Ray's own head would."""

import asyncio
import contextlib
import errno
import ipaddress
import socket
from dataclasses import dataclass

from nodeagent.forwarding.listening import BACKLOG, cause_of
from nodeagent.forwarding.streams import ConnectionHandler
from nodeagent.ray.config import FORWARDER_IP, LOOPBACK, RayCluster
from nodeagent.ray.parts.context import PartFailure

_EVERYWHERE = "0.0.0.0"


@dataclass(frozen=True, slots=True)
class Listener:
    host: str
    port: int
    target: int
    """The head's own port."""


async def listen(handler: ConnectionHandler, host: str, port: int) -> asyncio.Server:
    try:
        return await asyncio.start_server(handler, host, port, backlog=BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            remedy = "stop what listens there, such as a Ray that was started by hand"
            raise PartFailure("port_in_use", f"port {port} is in use; {remedy}") from None
        message = f"cannot listen on {host}:{port}: {cause_of(error)}"
        raise PartFailure("cannot_listen", message) from None


def listeners(cluster: RayCluster, own_ip: str) -> list[Listener]:
    """It may look a name up, so it blocks."""
    ports = cluster.ports
    routes = [
        # Ray's GCS listens on every address, and a recent Ray's client server on the node's alone.
        ([_EVERYWHERE], ports.gcs, cluster.gcs_port),
        ([LOOPBACK, FORWARDER_IP, own_ip], ports.client, cluster.client_port),
        (_dashboard_hosts(ports.dashboard_host), ports.dashboard, cluster.dashboard_port),
    ]
    return [
        Listener(host, port, target)
        for hosts, port, target in routes
        for host in dict.fromkeys(hosts)
    ]


def _dashboard_hosts(named: str) -> list[str]:
    """The file names an address of the first head. It stands for each host's on that subnet."""
    try:
        address = ipaddress.ip_address(named)
    except ValueError:
        try:
            address = ipaddress.ip_address(socket.gethostbyname(named))
        except (OSError, UnicodeError):
            return [LOOPBACK]
    if address.is_unspecified:
        return [_EVERYWHERE]
    if address.is_loopback:
        return [LOOPBACK, str(address)] if address.version == 4 else [LOOPBACK]
    own = _own_interfaces()
    exact = [each for each in own if each.ip == address]
    beside = [each for each in own if address in each.network]
    return [LOOPBACK, *(str(each.ip) for each in (exact or beside)[:1])]


def _own_interfaces() -> list[ipaddress.IPv4Interface | ipaddress.IPv6Interface]:
    from pyroute2 import IPRoute

    with contextlib.closing(IPRoute()) as netlink:
        return [
            ipaddress.ip_interface(f"{host}/{entry['prefixlen']}")
            for entry in netlink.get_addr()
            if (host := entry.get_attr("IFA_LOCAL") or entry.get_attr("IFA_ADDRESS"))
        ]
