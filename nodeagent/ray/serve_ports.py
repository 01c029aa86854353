"""Serve's share of a cluster's block of ports."""

from nodeagent.ray.config import RayCluster


def serve_port(cluster: RayCluster) -> int:
    """On every host, for Serve's clients."""
    return cluster.slot_port(9)


def router_port(cluster: RayCluster) -> int:
    """On every host, for the other hosts' routers."""
    return cluster.slot_port(10)


def proxy_port(cluster: RayCluster) -> int:
    """For Serve's own proxies in all but the first cluster, in place of 8000."""
    return cluster.slot_port(11)
