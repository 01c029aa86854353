"""Pools in `status` and in the API: their JSON, problems, warnings and gauges."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

from nodeagent.api.shapes import JsonObject, timed_reason, timestamp
from nodeagent.cluster.overview import Overview, Problem
from nodeagent.codec import Extension
from nodeagent.daemon.feature import FeatureStatus, Gauge
from nodeagent.errors import Reason
from nodeagent.pools.cloud_view import CloudView
from nodeagent.pools.plan_input import HostPhase
from nodeagent.pools.records import Fault
from nodeagent.pools.views import MachineView, PoolView, faults_among, grouped
from nodeagent.values import format_duration
from nodeagent.wording import count, listed

POOLS = Extension[tuple[PoolView, ...]](Overview, "pools", tuple[PoolView, ...], ())
REMARKS = Extension[tuple[Reason, ...]](Overview, "pool_remarks", tuple[Reason, ...], ())
CLOUD = Extension[CloudView | None](Overview, "cloud", CloudView | None, None)
HOSTS_GAUGE = ("cluster_pool_hosts", "A pool's hosts by state, and how many it wants.")
_QUOTED_LINES, _QUOTED_CHARACTERS = 3, 300


def pools_in(overview: Overview, for_admin: bool) -> tuple[PoolView, ...]:
    """Only admins get the output of pools' commands, which may hold a login."""
    return POOLS.of(overview) if for_admin else tuple(map(_without_output, POOLS.of(overview)))


def status_of(overview: Overview, for_admin: bool) -> FeatureStatus:
    pools = pools_in(overview, for_admin)
    machines = {machine.name: (pool, machine) for pool in pools for machine in pool.machines}
    stopping = {machine.name for pool in pools for machine in pool.having(HostPhase.STOPPING)}
    draining = {view.host.name for view in overview.hosts if view.host.draining}
    remarks = [Problem(remark.code, remark.message) for remark in REMARKS.of(overview)]
    cloud = CLOUD.of(overview)

    def node_json(host: str) -> JsonObject:
        if host not in machines:
            return {"pool": None}
        pool, machine = machines[host]
        return {"pool": _machine(machine) | {"pool": pool.name}}

    return FeatureStatus(
        json={
            "pools": [pool_json(pool) for pool in pools],
            "cloud": cloud_json(cloud) if cloud else None,
        },
        node_json=node_json,
        problems=[problem for pool in pools for problem in _pool_problems(pool)]
        + [*_cloud_problems(cloud)],
        warnings=[warning for pool in pools for warning in _pool_warnings(pool)]
        + remarks
        + [*_cloud_warnings(cloud)],
        gauges=[gauge for pool in pools for gauge in _gauges(pool)],
        retiring=frozenset(stopping & draining),
        switchable={
            name: f"{name} is not in the cluster while the pool {pool.name} has it off; "
            "to keep it off, "
            + ("lower max_workers." if pool.node_type else "take it out of the pool's file.")
            for name, (pool, _) in machines.items()
        },
    )


def _without_output(pool: PoolView) -> PoolView:
    machines = (
        replace(machine, fault=replace(machine.fault, output=())) if machine.fault else machine
        for machine in pool.machines
    )
    fault = replace(pool.fault, output=()) if pool.fault else None
    return replace(pool, machines=tuple(machines), fault=fault)


def _cloud_problems(cloud: CloudView | None) -> Iterator[Problem]:
    if cloud is None:
        return
    if cloud.error is not None:
        age = format_duration(max(round(time.time() - (cloud.listed_at or 0)), 1))
        last = f"Its last list is {age} old" if cloud.listed_at else "It has had no list"
        message = f"The head cannot list its instances: {cloud.error.message.rstrip('.')}. "
        message += f"{last}, and until the next none is joined, ended or known to be lost."
        yield Problem("cloud_unlisted", message, cloud.failing_since)
    for why, instances in grouped(cloud.unended.items()):
        message = f"The head cannot end {listed(instances)}, which the cluster does not use: {why}"
        yield Problem("stray_instance", message)


def _cloud_warnings(cloud: CloudView | None) -> Iterator[Problem]:
    for why, instances in grouped(cloud.spared.items() if cloud else ()):
        who = f"{'Each of ' if len(instances) > 1 else ''}{listed(instances)}"
        remedy = "end it in the cloud's console, or with `nodeagentctl down`"
        yield Problem(
            "instance_left_on", f"{who} serves no pool, but is left on, since {why}; {remedy}."
        )


def cloud_json(cloud: CloudView) -> JsonObject:
    return {
        "cluster": cloud.cluster,
        "kind": cloud.kind,
        "launching": cloud.launching,
        "listed_at": timestamp(cloud.listed_at),
        "error": timed_reason(cloud.error, cloud.failing_since),
    }


def _gauges(pool: PoolView) -> Iterator[Gauge]:
    yield Gauge(*HOSTS_GAUGE, pool.wanted, {"pool": pool.name, "state": "wanted"})
    for phase in HostPhase:
        yield Gauge(
            *HOSTS_GAUGE, len(pool.having(phase)), {"pool": pool.name, "state": phase.value}
        )


def _pool_problems(pool: PoolView) -> Iterator[Problem]:
    if pool.reason is not None and pool.reason.code in ("failing", "short"):
        ready = f"{len(pool.having(HostPhase.READY))} of {count(pool.wanted, 'host')}"
        message = f"The pool {pool.name} has {ready}: {pool.reason.message}."
        message += _last_words(pool.machines)
        yield Problem(f"pool_{pool.reason.code}", message, pool.since)
    stuck = [m for m in pool.machines if m.fault and m.fault.reason.code == "stop_failed"]
    for fault in faults_among(stuck):
        message = f"The pool {pool.name} cannot stop {fault}.{_last_words(stuck)}"
        yield Problem("pool_stop_failed", message, pool.since)


def _last_words(machines: Iterable[MachineView]) -> str:
    """Only an admin's overview has any."""
    for machine in machines:
        if machine.fault and (words := " / ".join(machine.fault.output[-_QUOTED_LINES:])):
            return f" Last output for {machine.name}: {words[-_QUOTED_CHARACTERS:]}"
    return ""


def _pool_warnings(pool: PoolView) -> Iterator[Problem]:
    if pool.reason is None or pool.reason.code != "failing":
        failed = [m for m in pool.machines if m.fault and m.fault.reason.code != "stop_failed"]
        if pool.fault and all(machine.fault != pool.fault for machine in failed):
            message = f"The pool {pool.name} could not add a host: {pool.fault.reason.message}"
            yield Problem("pool_host_failed", message)
        for fault in faults_among(failed):
            message = f"The pool {pool.name} does without {fault}.{_last_words(failed)}"
            yield Problem("pool_host_failed", message)
    for lacks in dict.fromkeys(machine.lacks for machine in pool.machines if machine.lacks):
        who = listed(machine.name for machine in pool.machines if machine.lacks == lacks)
        message = f"The pool {pool.name} finds less than its shape on {who}: {listed(lacks)}."
        yield Problem("pool_shape", message)


def pool_json(view: PoolView) -> JsonObject:
    """A node type may have hundreds of names, so those that are not in use are only counted."""
    shown = [m for m in view.machines if m.wanted or m.phase is not HostPhase.OFF]
    numbers = {phase.value: len(view.having(phase)) for phase in HostPhase}
    return {"name": view.name, "min": view.least, "max": view.most, "wanted": view.wanted} | {
        **numbers,
        "reason": timed_reason(view.reason, view.since),
        "node_type": view.node_type,
        "fault": _fault(view.fault) if view.fault else None,
        "hosts": [_machine(machine) for machine in (shown if view.node_type else view.machines)],
    }


def _machine(machine: MachineView) -> JsonObject:
    return {
        "name": machine.name,
        "ip": machine.ip or None,
        "state": machine.phase.value,
        "since": timestamp(machine.since),
        "wanted": machine.wanted,
        "instance": machine.instance or None,
        "step": machine.step or None,
        "note": machine.note or None,
        "fault": _fault(machine.fault) if machine.fault else None,
    }


def _fault(fault: Fault) -> JsonObject:
    return {"code": fault.reason.code, "message": fault.reason.message, "output": fault.output}
