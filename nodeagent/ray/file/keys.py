"""The keys of a cluster.yaml: those that are used, and why the others are not."""

from nodeagent import values
from nodeagent.ray.file.section import Section
from nodeagent.textfile import nearest

_OLD = "it belongs to an older Ray"
_CLOUD = "it describes cloud instances, which only `up` launches, on AWS or Azure"

TOP = (
    *("cluster_name", "provider", "auth", "auth_mode", "docker", "nodeagent"),
    *(
        "min_workers",
        "max_workers",
        "idle_timeout_minutes",
        "available_node_types",
        "head_node_type",
    ),
    *("file_mounts", "cluster_synced_files", "file_mounts_sync_continuously"),
    *("rsync_exclude", "rsync_filter", "initialization_commands", "setup_commands"),
    *("head_setup_commands", "worker_setup_commands"),
    *("head_start_ray_commands", "worker_start_ray_commands"),
)
TOP_IGNORED = {
    "upscaling_speed": "a pool starts all the hosts that are needed at once",
    **dict.fromkeys(("initial_workers", "autoscaling_mode", "target_utilization_fraction"), _OLD),
    **dict.fromkeys(("head_node", "worker_nodes", "worker_default_node_type"), _OLD),
    "metadata": "it is for other tools",
    "no_restart": "nodeagent restarts only what has changed",
}
PROVIDER = ("type", "head_ip", "worker_ips")
PROVIDER_IGNORED = {
    "external_head_ip": "to reach head_ip by another address, give it a HostName in ~/.ssh/config",
    "coordinator_address": "nodeagent uses the hosts that the file lists, or that have joined",
    "use_internal_ips": "hosts are reached at the addresses in the file",
    "cache_stopped_nodes": _CLOUD,
    "disable_node_updaters": "nodeagent sets up every host itself",
}
CLOUD_PROVIDER_SWITCHES = ("cache_stopped_nodes", "use_internal_ips", "use_external_head_ip")
CLOUD_PROVIDER = (
    *("type", "region", "availability_zone", "security_group", "key_pair", "aws_credentials"),
    *("location", "resource_group", "subscription_id", "tags", *CLOUD_PROVIDER_SWITCHES),
)
"""The usual ones. Any other is passed on too."""
CLOUD_PROVIDER_IGNORED = {
    **dict.fromkeys(PROVIDER[1:], "`up` launches the hosts; with `type: local` it uses these"),
    "disable_node_updaters": PROVIDER_IGNORED["disable_node_updaters"],
}
AUTH = ("ssh_user", "ssh_private_key", "ssh_proxy_command")
AUTH_IGNORED = dict.fromkeys(("ssh_public_key", "ssh_proxy_use_node_id"), _CLOUD)
DOCKER = (
    *("image", "head_image", "worker_image", "container_name", "pull_before_run"),
    *("run_options", "head_run_options", "worker_run_options"),
)
DOCKER_SWITCHES = {
    "use_podman": "containers are run with Docker",
    "disable_automatic_runtime_detection": "a worker gets the GPUs that nodeagent gave it",
    "disable_shm_size_detection": "put --shm-size in run_options to choose the size",
}
NODE_TYPE = (
    *("min_workers", "max_workers", "resources", "labels", "docker", "idle_timeout_s"),
    *("initialization_commands", "worker_setup_commands"),
)
NODE_TYPE_IGNORED = {"node_config": _CLOUD, "priority": "all workers are of one type"}
NODE_TYPE_DOCKER = ("worker_image", "worker_run_options", "pull_before_run")
OWN = ("takeover", "standbys", "drain_timeout", "ports_from", "users")

TOO_DEEP = dict.fromkeys(TOP, "it belongs at the top of the file, so remove its indent")
_NOT_LAUNCHED_BY = {"initial_workers": f"{_OLD}; `up` launches min_workers"}
_NO_NODE_ID = {"ssh_proxy_use_node_id": "instances are reached by their addresses"}
_SMALLEST_FIRST = {"priority": "the smallest type that fits the work is launched first"}
_HOMES = {"provider": PROVIDER[1:], "auth": AUTH, "docker": DOCKER, "nodeagent": OWN}


def check_keys(top: Section, launches: bool = False) -> None:
    """All but those of the provider, which depend on its type."""
    astray = {
        key: f"it belongs under {home}:, so indent it there"
        for home, keys in _HOMES.items()
        for key in keys
    }
    types = top["available_node_types"].members()
    launched = ["node_config", "ssh_public_key", *(() if types else ("head_node", "worker_nodes"))]

    def check(section: Section, used: tuple[str, ...], ignored: dict[str, str]) -> None:
        also = [key for key in launched if launches and key in ignored]
        unused = {key: why for key, why in ignored.items() if key not in also}
        section.check_keys((*used, *also), unused)

    check(top, TOP, TOP_IGNORED | astray | (_NOT_LAUNCHED_BY if launches else {}))
    check(top["auth"], AUTH, TOO_DEEP | AUTH_IGNORED | (_NO_NODE_ID if launches else {}))
    for each in types.values():
        check(each, NODE_TYPE, NODE_TYPE_IGNORED | (_SMALLEST_FIRST if launches else {}))
        each["docker"].check_keys(NODE_TYPE_DOCKER, {})
    top["docker"].check_keys((*DOCKER, *DOCKER_SWITCHES), TOO_DEEP)
    top["nodeagent"].check_keys(OWN, {}, strict=True)
    for key, reason in DOCKER_SWITCHES.items():
        if top["docker"][key].read(values.switch):
            top["docker"][key].warn(f"is ignored: {reason}")
    if top["file_mounts_sync_continuously"].read(values.switch):
        reason = "files are copied by `up` and `apply`; run either again after a change"
        top["file_mounts_sync_continuously"].warn(f"is ignored: {reason}")
    if top["auth_mode"].read(lambda mode: values.choice(mode, ("token", "disabled"))) == "disabled":
        top["auth_mode"].warn("is ignored: nodeagent makes a token, and Ray always asks for it")


def refuse_missing(section: Section, key: str, advice: str) -> None:
    """A refused file shows no warnings, so this names the key that may have been meant."""
    for typed, member in section.members().items():
        if typed != key and typed not in PROVIDER_IGNORED and nearest(typed, [key], 0.7):
            return member.refuse(f"unknown key; the nearest valid one is {key}")
    section[key].refuse(f"is missing; {advice}")
