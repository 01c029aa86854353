"""What `up` and `down` say of instances, and of what they cost."""

import json
from collections.abc import Sequence

from nodeagent.cloud.records import CloudSpec, Instance, InstanceShape, InstanceState
from nodeagent.ctl.screen import Json
from nodeagent.ray.launcher.cloud.decisions import Shapes, TypeLaunch
from nodeagent.wording import count, listed

_NAMES = {"aws": "AWS", "azure": "Azure"}
_BESIDES = {
    "aws": "a security group, a key pair and an IAM role",
    "azure": "a resource group, a network and a managed identity",
}
_PASS_ROLE = (
    "It lets that role, ray-autoscaler-v1, pass itself on, so that the head can replace a standby."
)
_MOST_NAMED = 20


def place_of(spec: CloudSpec) -> str:
    provider = json.loads(spec.provider)
    region = provider.get("region") or provider.get("location")
    return _NAMES[spec.kind] + (f" {region}" if region else "")


def proposal(
    spec: CloudSpec,
    shapes: Shapes,
    wanted: Sequence[TypeLaunch],
    raised: Sequence[str],
    is_first: bool,
) -> list[str]:
    """`is_first` if no head launches instances now."""
    total = sum(each.missing for each in wanted)
    starts = f"For {spec.cluster}, this starts {count(total, 'instance')} in {place_of(spec)}"
    lines = [f"{starts}:", *_table(wanted, shapes)] if total else [f"{starts} now."]
    if raised and not is_first:
        lines.append(f"Against the running cluster, {listed(raised, _MOST_NAMED)}.")
    if len(wanted[0].node_type.hosts) > 1 and wanted[0].missing:
        lines += [
            "The standbys come on top of the file's numbers, to take over if the head is lost.",
            "`nodeagent: {takeover: false}` in the file leaves them out.",
        ]
    if any(each.stopped for each in wanted):
        lines.append("A stopped instance is started again, unless its node_config has changed.")
    workers = [each.node_type for each in wanted[1:]]
    most = min(spec.max_workers, sum(len(each.hosts) for each in workers))
    if most > sum(each.least for each in workers):
        lines.append(f"From then on the head launches more as work waits, up to {most} workers.")
    elif most:
        lines.append(f"From then on the head keeps {count(most, 'worker')}, replacing any lost.")
    if is_first:
        lines.append(f"Where the account lacks them, it also makes {_BESIDES[spec.kind]}.")
        head = wanted[0].node_type
        has_own_role = "IamInstanceProfile" in json.loads(head.node_config)
        if spec.kind == "aws" and len(head.hosts) > 1 and not has_own_role:
            lines.append(_PASS_ROLE)
    return lines + _ending([shapes[it.node_type.name] for it in wanted if it.node_type.hosts])


def _table(wanted: Sequence[TypeLaunch], shapes: Shapes) -> list[str]:
    rows = []
    for each in (it for it in wanted if it.node_type.hosts):
        node_type, shape = each.node_type, shapes[each.node_type.name]
        if node_type.leads:
            standbys = len(node_type.hosts) - 1
            what = f"the head and {count(standbys, 'standby')}" if standbys else "the head"
        else:
            what = f"{node_type.name}, at most {len(node_type.hosts)}"
        notes = [f"{each.on} on already"] if each.on else []
        notes += [f"{each.stopped} stopped now"] if each.stopped else []
        what += f" ({', '.join(notes)})" if notes else ""
        market = "spot" if shape.spot else "on-demand"
        rows.append((each.missing, shape.instance_type, market, what))
    width = max(len(row[1]) for row in rows)
    return [f"{n:>4}  {kind:<{width}}  {market:<9}  {what}" for n, kind, market, what in rows]


def _ending(shapes: Sequence[InstanceShape]) -> list[str]:
    deleted = dict.fromkeys(
        "spot" if it.spot else it.instance_type for it in shapes if not it.keeps_disk
    )
    until = "They cost money until `down`, which"
    if not any(shape.keeps_disk for shape in shapes):
        return [f"{until} terminates them and deletes their disks."]
    but = f"terminates the {listed(deleted)} ones and stops the others" if deleted else "stops them"
    return [f"{until} {but}.", "A stopped instance keeps its disk, which still costs."]


def named(instances: Sequence[Instance]) -> str:
    return listed((f"{each.host} ({each.id})" for each in instances), _MOST_NAMED)


def still_on(instances: Sequence[Instance]) -> str:
    on = [each for each in instances if each.is_on]
    if not on:
        return "No instance is running."
    verb = "is running and costs" if len(on) == 1 else "are running and cost"
    return f"{count(len(on), 'instance')} {verb} money: {named(on)}."


def what_is_left(spec: CloudSpec, kept: Sequence[Instance], down: str, up: str) -> list[str]:
    """`kept` are stopped, or soon will be."""
    lines = []
    if kept:
        state = "stopped" if all(it.state is InstanceState.STOPPED for it in kept) else "stopping"
        lines += [
            f"Left {state}, with disks that still cost: {named(kept)}.",
            f"`{up}` goes on from there, and `{down}` deletes them.",
        ]
    return [*lines, f"If `up` made {_BESIDES[spec.kind]}, those are left too."]


def instances_json(instances: Sequence[Instance]) -> Json:
    return [
        {"id": it.id, "host": it.host, "node_type": it.node_type, "state": it.state.value}
        | {"spot": it.spot, "address": it.address}
        for it in instances
    ]
