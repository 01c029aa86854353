"""The tags that make an instance ours."""

from collections.abc import Mapping

CLUSTER = "nodeagent-cluster"
HOST = "nodeagent-host"
LAUNCH = "nodeagent-launch"
NODE_TYPE = "nodeagent-node-type"
LEADS = "nodeagent-leads"
CONFIG = "nodeagent-config"


def name_for_ray(cluster: str) -> str:
    """Ray's launcher ends whatever is tagged with its cluster's name, so ours have another."""
    return f"nodeagent-{cluster}"


def are_ours(tags: Mapping[str, str] | None, cluster: str) -> bool:
    if not tags or tags.get(CLUSTER) != cluster:
        return False
    return HOST in tags and NODE_TYPE in tags


def is_reserved(key: str) -> bool:
    """A file's own tags cannot set it. Azure ignores the case of a tag's name."""
    ours = (CLUSTER, HOST, LAUNCH, NODE_TYPE, LEADS, CONFIG)
    return key.lower() in (*ours, "ray-cluster-name", "ray-node-type", "ray-node-name")
