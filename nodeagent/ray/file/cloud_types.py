"""The node types that `up` launches from an AWS or Azure file, with Ray's defaults."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from nodeagent.cloud.records import CloudNodeType, CloudSpec
from nodeagent.pools.records import MAX_HOSTS, MAX_POOLS
from nodeagent.ray.file import cloud_config, node_names
from nodeagent.ray.file.cloud_config import CloudConfig, as_json
from nodeagent.ray.file.hosts import CLOUD_MAX_WORKERS, user
from nodeagent.ray.file.roles import head_type_name
from nodeagent.ray.file.section import Section, headcount
from nodeagent.ray.following import COPIES
from nodeagent.textfile import shown

DEFAULT_USER = "ubuntu"
MAX_CONFIG_BYTES = 128 * 1024
"""Of `provider` and every `node_config` together. They are in the ledger."""
MAX_TYPE_NAME = 100
"""It becomes a tag."""
_HEAD, _WORKER = "ray.head.default", "ray.worker.default"


@dataclass(frozen=True, slots=True)
class TypeEntry:
    name: str
    stem: str
    entry: Section
    """Has its resources, labels and commands."""
    limits: Section
    """Has its `min_workers` and `max_workers`."""
    config: CloudConfig
    least: int = 0
    most: int = 0


@dataclass(frozen=True, slots=True)
class CloudTypes:
    spec: CloudSpec
    entries: list[TypeEntry]
    """One for each of `spec.node_types`."""


def read_cloud_types(
    top: Section, kind: str, typed_file: Any, cluster: str, takeover: bool
) -> CloudTypes:
    overall = top["max_workers"].read_or(headcount, CLOUD_MAX_WORKERS)
    read = _listed if top["available_node_types"].members() else _unlisted
    head, workers = read(top, kind, typed_file, overall)
    leading = COPIES if takeover else 1
    workers = _within_limits(top, workers, overall, MAX_HOSTS - leading)
    entries = [replace(head, least=leading, most=leading), *workers]
    _refuse_bad_names(entries)
    node_types = tuple(
        CloudNodeType(
            it.name, as_json(it.config), node_names.numbered(it.stem, it.most), it.least, n == 0
        )
        for n, it in enumerate(entries)
    )
    provider = as_json(cloud_config.read_provider(top["provider"], kind, typed_file))
    if len(provider) + sum(len(each.node_config) for each in node_types) > MAX_CONFIG_BYTES:
        limit = f"{MAX_CONFIG_BYTES // 1024} KiB"
        top["provider"].refuse(f"with each type's node_config, it is more than {limit}")
    ssh_user = top["auth"]["ssh_user"].read_or(user, DEFAULT_USER)
    auth = as_json(cloud_config.read_auth(top["auth"], ssh_user))
    most = min(overall, sum(each.most for each in workers))
    return CloudTypes(CloudSpec(cluster, kind, provider, auth, ssh_user, node_types, most), entries)


def _listed(
    top: Section, kind: str, typed_file: Any, overall: int
) -> tuple[TypeEntry, list[TypeEntry]]:
    def config_of(entry: Section) -> CloudConfig:
        return cloud_config.read_node_config(entry["node_config"], kind, typed_file)

    if top["min_workers"].given:
        top["min_workers"].warn("is ignored: each node type has its own")
    head_name, workers = head_type_name(top), []
    for name, entry in top["available_node_types"].members().items():
        is_head = name == head_name
        most = entry["max_workers"].read_or(headcount, 0 if is_head else overall)
        least = entry["min_workers"].read_or(headcount, 0)
        if least > most and (is_head or entry["max_workers"].given):
            why = "its max_workers" + ("" if entry["max_workers"].given else " as the head's type")
            entry["min_workers"].warn(f"is lowered from {least} to {most}, which is {why}")
            least = most
        if least or min(most, overall):
            stem = node_names.OF_THE_HEADS_TYPE if is_head else node_names.stem_of(name)
            # The head's own instances have the plain name, and may not be spot as these may.
            name = f"{name}+workers" if is_head else name
            workers.append(TypeEntry(name, stem, entry, entry, config_of(entry), least, most))
    entry = top["available_node_types"][head_name]
    config = cloud_config.on_demand(config_of(entry), entry["node_config"]) if entry.given else {}
    if head_name in top["available_node_types"].members() and not entry.given:
        entry.refuse("needs a node_config, indented below it")
    return TypeEntry(head_name, node_names.LEADING, entry, entry, config), workers


def _unlisted(
    top: Section, kind: str, typed_file: Any, overall: int
) -> tuple[TypeEntry, list[TypeEntry]]:
    """The old form, with Ray's default type for whichever of its two the file leaves out."""

    def config_of(entry: Section, default: CloudConfig, whose: str) -> CloudConfig:
        if not entry.members():
            machine = cloud_config.machine_of(default)
            top["provider"].warn(f"the file has no node type for {whose}; Ray's is {machine}")
            return default
        config = cloud_config.read_node_config(entry, kind, typed_file)
        return {key: it for key, it in config.items() if key != "resources"}

    entry = top["head_node"]
    config = config_of(entry, cloud_config.DEFAULT_HEAD[kind], "the head")
    head = TypeEntry(_HEAD, node_names.LEADING, entry, top, cloud_config.on_demand(config, entry))
    entry, least = top["worker_nodes"], top["min_workers"].read_or(headcount, 0)
    if not (least or overall):
        return head, []
    config = config_of(entry, cloud_config.DEFAULT_WORKER[kind], "workers")
    worker = TypeEntry(_WORKER, node_names.stem_of(_WORKER), entry, top, config, least, overall)
    return head, [worker]


def _within_limits(
    top: Section, workers: list[TypeEntry], overall: int, room: int
) -> list[TypeEntry]:
    least, limit = sum(each.least for each in workers), top["max_workers"]
    stated = f"is {overall}" if limit.given else f"is missing, so it is Ray's default of {overall}"
    if len(workers) >= MAX_POOLS:
        top["available_node_types"].refuse(f"has more than {MAX_POOLS - 1} types of worker")
        return []
    if least > room:
        largest = max(workers, key=lambda each: each.least).limits["min_workers"]
        largest.refuse(f"asks for {least} workers in all, and a cluster has at most {room}")
        return []
    if least > overall:
        limit.refuse(f"{stated}, but min_workers asks for {least} in all; raise it to that")
    elif not limit.given and any(each.most > overall for each in workers):
        limit.warn(f"{stated}, which holds for all node types together")
    asked = [(each.least, max(each.least, min(each.most, overall))) for each in workers]
    # Each type must be able to have one instance, whatever the others' minimums take.
    floors = [(max(low, 1), high) for low, high in asked]
    shares = node_names.shared_out(floors, room)
    if sum(shares) > room:
        top["available_node_types"].refuse(f"needs more than a cluster's {room} workers")
    for each, (_, most), share in zip(workers, asked, shares, strict=True):
        if share < most:
            entry = each.limits["max_workers"] if each.limits["max_workers"].given else limit
            why = f"a cluster's node types share {MAX_HOSTS} hosts"
            entry.warn(f"is lowered from {most} to {share} for {shown(each.name)}: {why}")
    return [replace(each, most=share) for each, share in zip(workers, shares, strict=True)]


def _refuse_bad_names(entries: list[TypeEntry]) -> None:
    names, stems = Counter(it.name for it in entries), Counter(it.stem for it in entries)
    for each in entries:
        if not (each.name.strip() and each.name.isprintable()) or len(each.name) > MAX_TYPE_NAME:
            each.entry.refuse(f"needs a name of up to {MAX_TYPE_NAME} printable characters")
        elif names[each.name] > 1 or stems[each.stem] > 1:
            each.entry.refuse("could not be told from another type's instances; rename it")
