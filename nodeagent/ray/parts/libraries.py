"""Settings for Ray and its libraries that suit a cluster whose head can move."""

from nodeagent.ray.config import RayCluster


def library_defaults(cluster: RayCluster) -> dict[str, str]:
    """Variables for every `ray start`. The user's own win."""
    return {}
