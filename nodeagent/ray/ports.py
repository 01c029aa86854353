"""Giving each of several Ray clusters ports of its own.

Most files ask for Ray's usual ports. A cluster gets what it asks for unless another has it, and
otherwise a port of its slot. It keeps that for as long as its file asks for the same.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nodeagent.errors import Refusal
from nodeagent.ray.config import LOOPBACK, PORTS_IN_A_SLOT, SLOTS, RayCluster
from nodeagent.ray.plan import Ports

OWN_PORTS = 4
FIRST_UNPRIVILEGED_PORT = 1024
_HEAD_WORKER_PORTS = (30000, 30998)
_HEAD_AGENT_PORT = 30999
"""These three keep clear of the worker on the same host, and of the kernel's passing ports."""
_OF_AGENTS = ("metrics_export_port", "dashboard_agent_grpc_port", "runtime_env_agent_port")


@dataclass(frozen=True, slots=True)
class AskedPorts:
    ports: Ports
    own_ports_from: int

    @classmethod
    def of(cls, cluster: RayCluster) -> "AskedPorts":
        return cls(cluster.ports, cluster.own_ports_from)

    def with_script(self, script: Ports | None) -> "AskedPorts":
        """A script fills in what the file leaves as usual, and what only forwarders need know."""
        usual, names = Ports(), ("dashboard", "dashboard_host", "client")
        unset = (name for name in names if getattr(self.ports, name) == getattr(usual, name))
        theirs = {name: getattr(script or usual, name) for name in unset}
        return replace(self, ports=replace(self.ports, **theirs))

    @property
    def spans(self) -> tuple[range, ...]:
        single = (self.ports.gcs, self.ports.dashboard, self.ports.client)
        own = range(self.own_ports_from, self.own_ports_from + OWN_PORTS)
        return (*(range(port, port + 1) for port in single), own)


def free_slot(cluster: RayCluster, others: Sequence[RayCluster]) -> int:
    taken = _taken_by(others)
    for slot in range(SLOTS):
        if taken.isdisjoint(_block(replace(cluster, slot=slot))):
            return slot
    message = f"There is room for {SLOTS} Ray clusters, and none is left; take one down first."
    raise Refusal("too_many_ray_clusters", message)


def with_ports(
    cluster: RayCluster, asked: AskedPorts, before: AskedPorts | None, others: Sequence[RayCluster]
) -> RayCluster:
    """`before` is what was asked for when `cluster` got the ports that it has."""
    taken, has = _taken_by(others) | set(_block(cluster) if others else ()), AskedPorts.of(cluster)
    kept = [bool(before and span == before.spans[n]) for n, span in enumerate(asked.spans)]
    taken.update(port for n, span in enumerate(has.spans) if kept[n] for port in span)
    firsts = []
    for number, span in enumerate(asked.spans):
        if cluster.owner and span[0] < FIRST_UNPRIVILEGED_PORT:
            message = f"Only an admin's Ray cluster may have port {span[0]}; choose a higher one."
            raise Refusal("port_not_allowed", message)
        if kept[number]:
            firsts.append(has.spans[number][0])
        else:
            firsts.append(span[0] if taken.isdisjoint(span) else cluster.slot_port(number))
    gcs, dashboard, client, own = firsts
    ports = Ports(gcs, dashboard, asked.ports.dashboard_host, client)
    return replace(cluster, ports=ports, own_ports_from=own)


def differ(script: Ports, known: Ports) -> bool:
    """A script may name each head's own address, and any of those stands for all on its subnet."""

    def in_effect(ports: Ports) -> tuple[object, ...]:
        host = ports.dashboard_host
        return ports.dashboard, ports.client, host if host in (LOOPBACK, "0.0.0.0") else None

    return in_effect(script) != in_effect(known)


def raylet_flags(cluster: RayCluster, is_head: bool) -> dict[str, object]:
    """For `ray start`. Of the raylets on a host, only the first cluster's worker keeps its own."""
    if not (is_head or cluster.slot):
        return {}
    # Ray's workers take any free port when the range begins at 0.
    least, most = (0, 0) if cluster.slot else _HEAD_WORKER_PORTS
    agent = cluster.slot_port(7 if is_head else 8) if cluster.slot else _HEAD_AGENT_PORT
    return dict[str, object].fromkeys(("object_manager_port", "worker_port_list", *_OF_AGENTS)) | {
        "node_manager_port": 0,
        "min_worker_port": least,
        "max_worker_port": most,
        "dashboard_agent_listen_port": agent,
    }


def agent_ports(cluster: RayCluster, is_head: bool) -> dict[str, int]:
    """For the flags of `ray start` that have no value.

    A raylet that has to learn these from its agents aborts if they take 15 s to start, as they can
    on a busy host, with cold imports or with a slow `nvidia-smi` (ray-project/ray#65983).
    """
    first = 14 if is_head else 17
    return {flag: cluster.slot_port(number) for number, flag in enumerate(_OF_AGENTS, first)}


def _block(cluster: RayCluster) -> range:
    return range(cluster.slot_port(0), cluster.slot_port(PORTS_IN_A_SLOT))


def _taken_by(clusters: Sequence[RayCluster]) -> set[int]:
    spans = (span for each in clusters for span in (*AskedPorts.of(each).spans, _block(each)))
    return {port for span in spans for port in span}
