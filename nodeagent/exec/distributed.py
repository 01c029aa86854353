"""The variables by which torchrun, Lightning, NCCL and Gloo find a job's other ranks.

torchrun takes each of its flags from a variable that starts with PET_.
"""

import ipaddress
import random
import socket
from collections.abc import Collection, Mapping

from nodeagent.model.launch import Assignment
from nodeagent.net.address import interface_of

OWN_PORTS = range(30_000, 32_768)
"""For tasks outside gangs: above the gangs' ports, and below those that Linux hands out."""


def rendezvous_variables(
    nodes: int, rank: int, address: str, port: int, gpus: int, own: Mapping[str, str]
) -> dict[str, str]:
    """The job's `own` value of a variable wins, and holds under its other name too."""
    twins = {"MASTER_ADDR": address, "MASTER_PORT": str(port), "NODE_RANK": str(rank)}
    env = {"PET_NNODES": str(nodes), "PET_NPROC_PER_NODE": str(gpus or 1)}
    for name, value in twins.items():
        env[name] = env[f"PET_{name}"] = own.get(name, own.get(f"PET_{name}", value))
    return {name: own.get(name, value) for name, value in env.items()}


def default_variables(
    assignment: Assignment, own_ip: str, taken: Collection[str]
) -> dict[str, str]:
    """What only the task's host knows. `taken` has its other tasks' values of MASTER_PORT."""
    launch, address = assignment.launch, ipaddress.ip_address(own_ip)
    env = {}
    if not assignment.gang:
        port, gpus = _free_port(taken), len(assignment.gpus)
        env = rendezvous_variables(1, 0, "127.0.0.1", port, gpus, launch.env)
    elif assignment.key.rank == 0 and not address.is_loopback:
        # With c10d, the store is served by whoever finds the endpoint under its own host name. The
        # other ranks are not told to refrain, since the job may name one of them as its endpoint.
        env["PET_RDZV_CONF"] = "is_host=1"
    if launch.ports or launch.network not in (None, "host"):
        return env
    # torchrun and Gloo would announce the address of the host's name, which on Debian is 127.0.1.1.
    # NCCL would take any InfiniBand interface, or else the first, even the BMC's USB link.
    env["PET_LOCAL_ADDR"] = own_ip
    if interface := interface_of(own_ip):
        env |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    if address.version == 6:
        env["NCCL_SOCKET_FAMILY"] = "AF_INET6"
    return env


def set_in_nccl_conf(content: bytes) -> set[str]:
    """NCCL takes a variable from its files only if the environment lacks it."""
    names = (line.partition(b"=")[0].decode(errors="replace") for line in content.splitlines())
    return {name for name in names if name.startswith("NCCL_")}


def port_is_free(port: int) -> bool:
    """In both families, since torch's store listens on both."""
    both = socket.has_dualstack_ipv6()
    with socket.socket(socket.AF_INET6 if both else socket.AF_INET) as probe:
        if both:
            probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        try:
            probe.bind(("", port))
        except OSError:
            return False
    return True


def _free_port(taken: Collection[str]) -> int:
    first = random.randrange(len(OWN_PORTS))
    ports = (OWN_PORTS[first - step] for step in range(len(OWN_PORTS)))
    free = (port for port in ports if str(port) not in taken and port_is_free(port))
    # Few tasks use their port, so a host with thousands of them still starts more.
    return next(free, OWN_PORTS[first])
