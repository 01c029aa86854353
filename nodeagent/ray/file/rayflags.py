"""The flags of `ray start`: which Ray has, and what nodeagent does with each."""

RAY_VERSION = "2.61"
"""The one that these lists are of."""

SWITCHES = (
    *("--head", "--block", "--no-redirect-output", "--enable-object-reconstruction"),
    *("--no-monitor", "--ray-debugger-external", "--disable-usage-stats"),
    *("--enable-resource-isolation", "--verbose"),
)
SHARED_PORTS = (
    *("--object-manager-port", "--node-manager-port", "--metrics-export-port"),
    *("--dashboard-agent-listen-port", "--dashboard-agent-grpc-port", "--runtime-env-agent-port"),
    *("--min-worker-port", "--max-worker-port", "--worker-port-list"),
)
WITH_VALUES = (
    *SHARED_PORTS,
    *("--node-ip-address", "--address", "--port", "--node-name", "--ray-client-server-port"),
    *("--redis-username", "--redis-password", "--redis-shard-ports"),
    *("--memory", "--object-store-memory", "--num-cpus", "--num-gpus", "--resources"),
    *("--include-dashboard", "--dashboard-host", "--dashboard-port", "--proxy-server-url"),
    *("--plasma-directory", "--object-spilling-directory", "--temp-dir", "--system-config"),
    *("--autoscaling-config", "--tracing-startup-hook", "--labels", "--labels-file"),
    *("--system-reserved-cpu", "--system-reserved-memory", "--cgroup-path"),
    *("--include-log-monitor", "--log-style", "--log-color"),
)

_OUR_REDIS = "nodeagent runs Redis"
REMOVED = {
    **dict.fromkeys(("--redis-port", "--gcs-server-port"), "the head's port is --port"),
    "--redis-address": "nodeagent gives each worker the head's address",
    **dict.fromkeys(("--redis-max-memory", "--redis-max-clients"), _OUR_REDIS),
    "--num-redis-shards": _OUR_REDIS,
}
"""Ray exits on these before it calls our hook, so they are cut from the command's text."""

_FOR_BOTH = {
    "--autoscaling-config": "is dropped: nodeagent starts the workers itself",
    **dict.fromkeys(
        ("--redis-shard-ports", "--redis-username", "--redis-password"), f"is ignored: {_OUR_REDIS}"
    ),
}
CHANGED_FOR_HEAD = {
    **_FOR_BOTH,
    **dict.fromkeys(SHARED_PORTS, "is replaced for the head, which shares its host with a worker"),
    "--address": f"is ignored: for the head it names a Redis, and {_OUR_REDIS}",
    "--node-ip-address": "is replaced with the address of whichever host is head",
    "--resources": "stay on the head, which has no CPUs; ask for them with num_cpus=0",
}
CHANGED_FOR_WORKER = {
    **_FOR_BOTH,
    **dict.fromkeys(
        ("--head", "--port", "--include-dashboard", "--system-config"),
        "is ignored: it is only for the head",
    ),
    "--address": "is replaced with the host's own forwarder, which follows the head",
    "--node-ip-address": "is replaced with each host's own address",
}
