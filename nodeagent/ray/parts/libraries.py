"""Settings for Ray and its libraries that suit a cluster whose head can move."""

from nodeagent.ray.config import RayCluster
from nodeagent.ray.serve_ports import proxy_port


def library_defaults(cluster: RayCluster) -> dict[str, str]:
    """Variables for every `ray start`. The user's own win."""
    # On a busy host, Ray's 30 s are too few for its dashboard's imports, and it never tries again.
    defaults = {"RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "600"}
    if cluster.slot:
        # Two clusters' proxies would share 127.0.0.1:8000. The newest Ray reads only the host.
        defaults["RAY_SERVE_DEFAULT_HTTP_HOST"] = f"127.0.8.{cluster.slot}"
        defaults["RAY_SERVE_DEFAULT_HTTP_PORT"] = str(proxy_port(cluster))
        # A head that cannot have the usual port would still name it, for Prometheus, as its own.
        defaults["AUTOSCALER_METRIC_PORT"] = str(cluster.slot_port(12))
        defaults["DASHBOARD_METRIC_PORT"] = str(cluster.slot_port(13))
    return defaults
