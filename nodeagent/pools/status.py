"""Pools in `status` and in the API: their JSON, problems, warnings and gauges."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from nodeagent.api.shapes import JsonObject, timed_reason, timestamp
from nodeagent.cluster.overview import Overview, Problem
from nodeagent.codec import Extension
from nodeagent.daemon.feature import FeatureStatus, Gauge
from nodeagent.errors import Reason
from nodeagent.pools.plan_input import HostPhase
from nodeagent.pools.records import Fault
from nodeagent.pools.views import MachineView, PoolView, faults_among
from nodeagent.wording import count, listed

POOLS = Extension[tuple[PoolView, ...]](Overview, "pools", tuple[PoolView, ...], ())
REMARKS = Extension[tuple[Reason, ...]](Overview, "pool_remarks", tuple[Reason, ...], ())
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

    def node_json(host: str) -> JsonObject:
        if host not in machines:
            return {"pool": None}
        pool, machine = machines[host]
        return {"pool": _machine(machine) | {"pool": pool.name}}

    return FeatureStatus(
        json={"pools": [pool_json(pool) for pool in pools]},
        node_json=node_json,
        problems=[problem for pool in pools for problem in _pool_problems(pool)],
        warnings=[warning for pool in pools for warning in _pool_warnings(pool)] + remarks,
        gauges=[gauge for pool in pools for gauge in _gauges(pool)],
        retiring=frozenset(stopping & draining),
        switchable={
            name: f"{name} is not in the cluster while the pool {pool.name} has it off; "
            "to keep it off, take it out of the pool's file."
            for name, (pool, _) in machines.items()
        },
    )


def _without_output(pool: PoolView) -> PoolView:
    machines = (
        replace(machine, fault=replace(machine.fault, output=())) if machine.fault else machine
        for machine in pool.machines
    )
    return replace(pool, machines=tuple(machines))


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
        for fault in faults_among(failed):
            message = f"The pool {pool.name} does without {fault}.{_last_words(failed)}"
            yield Problem("pool_host_failed", message)
    for lacks in dict.fromkeys(machine.lacks for machine in pool.machines if machine.lacks):
        who = listed(machine.name for machine in pool.machines if machine.lacks == lacks)
        message = f"The pool {pool.name} finds less than its shape on {who}: {listed(lacks)}."
        yield Problem("pool_shape", message)


def pool_json(view: PoolView) -> JsonObject:
    numbers = {phase.value: len(view.having(phase)) for phase in HostPhase}
    return {"name": view.name, "min": view.least, "max": view.most, "wanted": view.wanted} | {
        **numbers,
        "reason": timed_reason(view.reason, view.since),
        "hosts": [_machine(machine) for machine in view.machines],
    }


def _machine(machine: MachineView) -> JsonObject:
    return {
        "name": machine.name,
        "ip": machine.ip or None,
        "state": machine.phase.value,
        "since": timestamp(machine.since),
        "wanted": machine.wanted,
        "note": machine.note or None,
        "fault": _fault(machine.fault) if machine.fault else None,
    }


def _fault(fault: Fault) -> JsonObject:
    return {"code": fault.reason.code, "message": fault.reason.message, "output": fault.output}
