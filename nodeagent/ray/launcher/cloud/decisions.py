"""What `up` and `down` do, decided from what the cloud lists and what the hosts have said.

- Only the head launches, once there can be one. `up` starts just the leading hosts that it takes.
- With a running instance out of reach and no head known, nothing is started: it may be the head.
- Of two instances for one host, the lower id stays. Each `up` ends only what it has launched.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from nodeagent.cloud.records import (
    CloudNodeType,
    CloudSpec,
    Instance,
    InstanceShape,
    InstanceState,
)
from nodeagent.ctl.screen import Json

Shapes = Mapping[str, InstanceShape]


@dataclass(frozen=True, slots=True)
class TypeLaunch:
    """What a node type lacks of its minimum."""

    node_type: CloudNodeType
    on: int
    missing: int
    stopped: int
    """Of the missing, those that a stopped instance may serve."""


def hosts_in(instances: Iterable[Instance], *states: InstanceState) -> set[str]:
    return {each.host for each in instances if each.state in states}


def hosts_on(instances: Iterable[Instance]) -> set[str]:
    return {each.host for each in instances if each.is_on}


def least_of(node_type: CloudNodeType) -> int:
    return len(node_type.hosts) if node_type.leads else node_type.least


def launches(spec: CloudSpec, instances: Sequence[Instance]) -> list[TypeLaunch]:
    on = hosts_on(instances)
    stopped = hosts_in(instances, InstanceState.STOPPED) - on
    found = []
    for node_type in spec.node_types:
        running = len(on.intersection(node_type.hosts))
        missing = max(least_of(node_type) - running, 0)
        again = min(len(stopped.intersection(node_type.hosts)), missing)
        found.append(TypeLaunch(node_type, running, missing, again))
    return found


def raises(spec: CloudSpec, shapes: Shapes, running: Json | None) -> list[str]:
    """How the file lets the head spend more than it may now. `running` is of GET /v1/cloud."""
    workers = [each for each in spec.node_types if each.hosts and not each.leads]
    if running is None or not running["launching"]:
        return ["the head may launch instances"] if workers and spec.max_workers else []
    found = []
    if spec.max_workers > running["max_workers"]:
        found.append(f"max_workers rises from {running['max_workers']} to {spec.max_workers}")
    before = {each["name"]: each for each in running["node_types"]}
    for node_type in (each for each in spec.node_types if each.hosts):
        name, shape, most = node_type.name, shapes[node_type.name], len(node_type.hosts)
        if (old := before.get(name)) is None:
            found.append(f"{name} is new")
            continue
        for key, was, now in (("min", old["min"], least_of(node_type)), ("max", old["max"], most)):
            if now > was:
                found.append(f"{key}_workers of {name} rises from {was} to {now}")
        if shape.instance_type != old["instance_type"]:
            found.append(f"{name} changes from {old['instance_type']} to {shape.instance_type}")
        if old["spot"] and not shape.spot:
            found.append(f"{name} is no longer spot")
    return found


def leads_to_start(
    leads: Sequence[str], instances: Sequence[Instance], members: Collection[str], has_head: bool
) -> list[str]:
    """`members` are the hosts that have said that they are in a cluster."""
    if has_head:
        return []
    off = [host for host in leads if host not in hosts_on(instances)]
    if stopped := [host for host in off if host in hosts_in(instances, InstanceState.STOPPED)]:
        return stopped  # They bring a ledger, and with it a head, which launches the others.
    return [] if set(members).intersection(leads) else off


def serving(host: str, instances: Iterable[Instance]) -> Instance | None:
    on = (each for each in instances if each.host == host and each.is_on)
    return min(on, key=lambda each: each.id, default=None)


def own_twins(
    instances: Sequence[Instance], launch: str, earlier: Collection[str]
) -> list[Instance]:
    """`earlier` are the ids that were listed before this launch. Their disks may be of value."""
    return [
        each
        for each in instances
        if each.is_on and each.launch == launch and each.id not in earlier
        if each != serving(each.host, instances)
    ]


def voters_to_start(voters: Collection[str], instances: Sequence[Instance]) -> list[str] | None:
    """For a cluster with no quorum. None if too many have lost their disks for one ever to come."""
    on = hosts_on(instances).intersection(voters)
    if len(on) * 2 > len(voters):
        return []
    kept = hosts_in(instances, InstanceState.STOPPED, InstanceState.STOPPING)
    stopped = sorted(kept.intersection(voters) - on)
    return stopped or None
