"""Which joined node a cluster.yaml means by each of its hosts."""

import contextlib
import ipaddress
import socket
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from nodeagent.ctl.screen import Json

_LOOKUPS_AT_ONCE = 32


def addresses_of(host: str) -> list[str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [str(entry[4][0]) for entry in found]


def is_own(address: str) -> bool:
    """The route to one of this machine's addresses starts from that address."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # This sends nothing.
        return ipaddress.ip_address(address).is_loopback or probe.getsockname()[0] == address
    return False


def nodes_in(status: Json) -> list[Json]:
    """With the hosts that a pool has switched off."""
    nodes = {node["name"]: node for node in status["nodes"]}
    for host in (host for pool in status.get("pools", ()) for host in pool["hosts"]):
        nodes.setdefault(host["name"], host | {"address": f"{host['ip']}:0"})
    return list(nodes.values())


def match_nodes(
    hosts: Sequence[str],
    nodes: Iterable[Json],
    own_node: str | None = None,
    look_up: Callable[[str], list[str]] = addresses_of,
    may_be_elsewhere: bool = False,
) -> dict[str, str]:
    """The first rule that fits exactly one node decides. Hosts that none fits are left out.

    `own_node` is the node of the machine that this runs on, if it is one. If the hosts
    `may_be_elsewhere`, a short name does not count against what DNS says.
    """
    address_of = {
        node["name"]: _canonical(node["address"].rpartition(":")[0])
        for node in nodes
        if node["state"] != "left"
    }

    def at(addresses: Iterable[str]) -> list[str]:
        wanted = set(map(_canonical, addresses)) - {None}
        return [name for name, address in address_of.items() if address in wanted]

    def match(host: str) -> str | None:
        if host in address_of:
            return host
        literal = _canonical(host)
        addresses = [literal] if literal else look_up(host)
        # DNS goes first, since gpu1.east and gpu1.west have the same short name.
        fits = [at(addresses)]
        if not literal and not (may_be_elsewhere and addresses):
            fits += [[name for name in address_of if _is_short_for(name, host)]]
        if (
            own_node
            and own_node in address_of
            and (host == "localhost" or any(map(is_own, addresses)))
        ):
            fits += [[own_node]]
        return next((names[0] for names in fits if len(names) == 1), None)

    with ThreadPoolExecutor(_LOOKUPS_AT_ONCE) as threads:
        found = dict(zip(hosts, threads.map(match, hosts), strict=True))
    return {host: name for host, name in found.items() if name is not None}


def _canonical(text: str) -> str | None:
    try:
        return str(ipaddress.ip_address(text.strip("[]")))
    except ValueError:
        return None


def _is_short_for(name: str, host: str) -> bool:
    name, host = name.lower(), host.lower().rstrip(".")
    return name == host or name == host.partition(".")[0] or host == name.partition(".")[0]
