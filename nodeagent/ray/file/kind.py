"""Tells a cluster.yaml from a job file. It imports little, since every `apply` asks."""

import re

from nodeagent.document.reader import parse_document
from nodeagent.textfile import BadText

_RAY_KEYS = (
    *("cluster_name", "provider", "available_node_types", "head_node_type", "file_mounts"),
    *("head_setup_commands", "head_start_ray_commands", "worker_start_ray_commands"),
)


def is_cluster_text(text: str) -> bool:
    if not any(key in text for key in _RAY_KEYS):
        return False
    try:
        value = parse_document(text, last_wins=True).value
        keys = set(value) if isinstance(value, dict) else set()
    except BadText:
        keys = set(re.findall(r'(?m)^[ \t{]*"?(\w+)"?[ \t]*:', text))
    found = keys.intersection(_RAY_KEYS)
    if keys & {"command", "image", "kind"}:
        # One such key beside a job's own is a mistake in a job file.
        return len(found) > 1
    return bool(found)
