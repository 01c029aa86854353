"""Prints a line of JSON each second, with what Ray tells its own autoscaler."""

from __future__ import annotations

import asyncio
import importlib
import json
import os
import re
import time
from collections import Counter
from typing import Any

_MAX_WANTS = 1000
_RUNNING, _IDLE = 1, 3
_NOT_IN = 2
_UNPLACED = ("DEPENDENCIES_UNREADY", "PENDING_CREATION", "RESTARTING")
# These stand for room inside a placement group, which no new host has.
_OF_A_GROUP = re.compile(r".*_group_([0-9]+_)?[0-9a-f]{16,}")


def _main() -> None:
    sdk = importlib.import_module("ray.autoscaler.v2.sdk")
    gcs = importlib.import_module("ray._raylet").GcsClient(os.environ["RAY_ADDRESS"])
    inherited = asyncio.run(_unplaced_actors(gcs))
    while True:
        state = sdk.get_cluster_resource_state(gcs)
        wants = _wants(state)[:_MAX_WANTS]
        if inherited:
            unplaced = asyncio.run(_unplaced_actors(gcs))
            inherited = {actor: needs for actor, needs in inherited.items() if actor in unplaced}
            wants = counted_once(wants, [*unplaced.values()], [*inherited.values()])
        workers = [
            _worker(node)
            for node in state.node_states
            if node.status in (_RUNNING, _IDLE)
            if "node:__internal_head__" not in node.total_resources
        ]
        print(json.dumps({"workers": workers, "wants": wants}), flush=True)
        time.sleep(1)


async def _unplaced_actors(gcs: Any) -> dict[object, dict[str, float]]:
    """What each needs to be placed. Empty for a Ray that is too old to say."""
    if not hasattr(gcs, "async_get_all_actor_info"):
        return {}
    actors = {}
    for state in _UNPLACED:
        actors.update(await gcs.async_get_all_actor_info(actor_state_name=state))
    return {actor: dict(it.required_resources) or {"CPU": 1.0} for actor, it in actors.items()}


def counted_once(
    wants: list[dict[str, Any]],
    unplaced: list[dict[str, float]],
    inherited: list[dict[str, float]],
) -> list[dict[str, Any]]:
    """A raylet keeps a former GCS's request for an actor, and the new GCS asks for it again.

    Only their resources tell which those are. So where an actor was not asked for twice, a task
    with the same needs waits for a host until that actor has one.
    """

    def once(want: dict[str, Any]) -> dict[str, Any]:
        if "count" not in want or want.get("of_total"):
            return want
        needs, count = want["bundles"][0]["resources"], want["count"]
        least = min(count, unplaced.count(needs))
        return {**want, "count": max(least, count - inherited.count(needs))}

    return list(map(once, wants))


def _own(resources: Any) -> dict[str, float]:
    return {name: n for name, n in resources.items() if not _OF_A_GROUP.fullmatch(name)}


def _worker(node: Any) -> dict[str, object]:
    return {
        "id": node.node_id.hex(),
        "ip": node.node_ip_address,
        "total": _own(node.total_resources),
        "free": _own(node.available_resources),
        "labels": dict(getattr(node, "labels", {})),
        "idle_for": node.idle_duration_ms / 1000 if node.status == _IDLE else None,
    }


def _bundle(request: Any) -> dict[str, Any]:
    selectors = list(getattr(request, "label_selectors", ()))
    rules = [
        {
            "key": rule.label_key,
            "values": list(rule.label_values),
            "wanted": rule.operator != _NOT_IN,
        }
        for selector in selectors[:1]
        for rule in selector.label_constraints
    ]
    return {"resources": dict(request.resources_bundle), "rules": rules}


def _wants(state: Any) -> list[dict[str, Any]]:
    wants = [
        {"bundles": [_bundle(each.request)], "count": each.count}
        for each in state.pending_resource_requests
    ]
    wants += [_group(gang) for gang in state.pending_gang_resource_requests]
    wants += [
        {"bundles": [_bundle(each.request)], "count": each.count, "of_total": True}
        for constraint in state.cluster_resource_constraints
        for each in constraint.resource_requests
    ]

    def needs_a_host(bundle: dict[str, Any]) -> bool:
        resources = bundle["resources"]
        return bool(resources or bundle["rules"]) and _own(resources) == resources

    return [want for want in wants if want["bundles"] and all(map(needs_a_host, want["bundles"]))]


def _group(gang: Any) -> dict[str, Any]:
    choices = list(getattr(gang, "bundle_selectors", ()))
    requests = list(choices[0].resource_requests if choices else gang.requests)
    constraints = [each for request in requests for each in request.placement_constraints]
    bundles = [_bundle(request) for request in requests]
    if any(each.HasField("affinity") for each in constraints):
        whole: Counter[str] = Counter()
        for bundle in bundles:
            whole.update(bundle["resources"])
        bundles = [{"resources": dict(whole), "rules": [r for b in bundles for r in b["rules"]]}]
    return {
        "bundles": bundles,
        "apart": any(each.HasField("anti_affinity") for each in constraints),
    }


if __name__ == "__main__":
    _main()
