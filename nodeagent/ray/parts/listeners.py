"""Where a host's forwarder listens: on no wider an address than Ray's own head would."""

import contextlib
import ipaddress
import socket
from dataclasses import dataclass

from nodeagent.ray.config import FORWARDER_IP, LOOPBACK, RayCluster

_EVERYWHERE = "0.0.0.0"


@dataclass(frozen=True, slots=True)
class Listener:
    host: str
    port: int
    target: int
    """The head's own port."""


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
