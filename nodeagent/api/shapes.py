"""The JSON that the API answers with. Scripts depend on these names."""

from datetime import UTC, datetime

from nodeagent.cluster.overview import HostView, Problem
from nodeagent.daemon.queries import revision
from nodeagent.daemon.recovery import RecoveryPlan
from nodeagent.daemon.results import Located
from nodeagent.daemon.status import Status
from nodeagent.errors import Reason
from nodeagent.model.hosts import Host
from nodeagent.model.reports import GpuUse, Written
from nodeagent.net.address import Address
from nodeagent.pools import plan_input
from nodeagent.pools.views import MachineView, PoolView
from nodeagent.ray.orders import Part
from nodeagent.ray.problems import notes_of
from nodeagent.ray.report import PartStatus, RayReport
from nodeagent.state.events import Event
from nodeagent.state.views import JobView, State

JsonObject = dict[str, object]


def _time(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    moment = datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _reason(reason: Reason | None, since: float | None) -> JsonObject | None:
    if reason is None:
        return None
    return {"code": reason.code, "message": reason.message, "since": _time(since)}


def _problem(problem: Problem) -> JsonObject:
    return {
        "code": problem.code,
        "message": problem.message,
        "since": _time(problem.since),
        "node": problem.node,
    }


def event(event: Event) -> JsonObject:
    return {
        "id": event.id,
        "at": _time(event.at),
        "code": event.code,
        "message": event.message,
        "node": event.node,
        "job": event.job,
    }


def recovery(plan: RecoveryPlan, done: bool) -> JsonObject:
    return {
        "recovered": done,
        "plan": plan.id,
        "cluster": plan.copy.image.name,
        "source": plan.holder,
        "as_of": _time(plan.as_of),
        "lost_changes": plan.lost_changes,
        "running": plan.running,
        "waiting": plan.waiting,
        "survivors": sorted(each.facts.name for each in plan.survivors),
        "missing": [{"name": name, "tasks": tasks} for name, tasks in plan.missing.items()],
        "warnings": plan.warnings,
    }


def job(view: JobView, with_revision: bool = False) -> JsonObject:
    shape: JsonObject = {
        "id": view.id,
        "name": view.name,
        "owner": view.owner,
        "state": view.state.value,
        "exit_code": view.exit_code,
        "reason": _reason(view.reason, view.since),
        "submitted_at": _time(view.submitted_at),
        "started_at": _time(view.started_at),
        "ended_at": _time(view.ended_at),
        "command": view.command,
        "image": view.image,
        "service": view.service,
        "updating": view.updating,
        "priority": view.priority,
        "erased": view.erased,
        "tasks": [
            {
                "rank": task.rank,
                "node": task.node,
                "attempt": task.attempt,
                "state": task.state.value,
                "exit_code": task.exit_code,
                "gpus": task.gpus,
                "ready": task.ready,
                "reason": _reason(task.reason, task.since),
                "restarted": _reason(task.restarted, task.since),
                "results": task.results and _task_results(task.results),
            }
            for task in view.tasks
        ],
    }
    return shape | {"revision": revision(view)} if with_revision else shape


def _task_results(written: Written) -> JsonObject:
    return _written(written) | {"container": written.container}


def _written(written: Written | None) -> JsonObject:
    return {"files": written and written.files, "size": written and written.size}


def result(place: Located) -> JsonObject:
    folder = place.folder
    return {
        "job": folder.key.job,
        "task": folder.key.rank,
        "attempt": folder.key.number,
        "owner": folder.owner,
        "node": place.peer.host,
        **_written(folder.written),
        "in_use": folder.in_use,
        "ended_at": _time(folder.ended_at),
    }


def unjoined(node: str, problems: list[Problem]) -> JsonObject:
    return {
        "cluster": None,
        "node": node,
        "quorum": False,
        "leader": None,
        "head": None,
        "standbys": [],
        "bearable_failures": 0,
        "nodes": [],
        "jobs": dict.fromkeys(State, 0),
        "work_known": False,
        "gpu_caps": {},
        "pools": [],
        "ray": None,
        "problems": [_problem(problem) for problem in problems],
        "warnings": [],
    }


def status(node: str, status: Status) -> JsonObject:
    overview, assessment = status.overview, status.assessment
    leader = overview.host(overview.leader)
    head = overview.host(overview.lease.node) if leader else None
    named = head and {
        "name": head.name,
        "epoch": overview.lease.epoch,
        "since": _time(overview.head_since),
    }
    return unjoined(node, assessment.problems) | {
        "cluster": overview.name,
        "quorum": overview.leader is not None,
        "leader": leader.name if leader else None,
        "head": named,
        "standbys": assessment.standbys,
        "bearable_failures": assessment.bearable_failures,
        "nodes": [_node(view, status) for view in overview.hosts],
        "jobs": {state.value: overview.jobs.get(state, 0) for state in State},
        "work_known": status.work_known,
        "gpu_caps": overview.gpu_caps,
        "pools": [pool(view) for view in overview.pools],
        "ray": status.ray and _ray(status.ray),
        "warnings": [_problem(warning) for warning in assessment.warnings],
    }


def _node(view: HostView, status: Status) -> JsonObject:
    host, facts, resources = view.host, view.host.facts, view.host.facts.resources
    use = {use.uuid: use for use in view.use}
    return {
        "name": host.name,
        "address": str(Address(facts.ip, facts.port)),
        "state": status.states[host.id].value,
        "voter": host.id in status.overview.voters,
        "head_priority": facts.head_priority,
        "draining": host.draining,
        "labels": facts.labels,
        "version": facts.version,
        "cpus": resources.cpus,
        "memory_mib": resources.memory >> 20,
        "docker": resources.docker_fault is None,
        "tasks": view.tasks,
        "gpus": [
            {
                "uuid": gpu.uuid,
                "model": gpu.model,
                "memory_mib": gpu.memory_mib,
                "healthy": gpu.healthy and resources.gpu_fault is None,
                "fault": _reason(gpu.fault or resources.gpu_fault, host.changed_at),
                "job": view.holders.get(gpu.uuid),
                "foreign": view.foreign.get(gpu.uuid),
                "use_percent": use.get(gpu.uuid, GpuUse("")).percent,
                "memory_used_mib": use.get(gpu.uuid, GpuUse("")).memory_mib,
            }
            for gpu in resources.gpus
        ],
    }


def node_in_full(host: Host, status: Status, jobs: list[JobView]) -> JsonObject:
    view = next(view for view in status.overview.hosts if view.host is host)
    remarks = status.assessment.problems + status.assessment.warnings
    pools = status.overview.pools
    own = (_machine(m) | {"pool": p.name} for p in pools for m in p.machines if m.name == host.name)
    return _node(view, status) | {
        "pool": next(own, None),
        "head": status.overview.leader is not None and status.overview.lease.node == host.id,
        "problems": [_problem(remark) for remark in remarks if remark.node == host.name],
        "jobs": [job(each) for each in jobs],
    }


def pool(view: PoolView) -> JsonObject:
    numbers = {standing.value: len(view.having(standing)) for standing in plan_input.HostPhase}
    return {"name": view.name, "min": view.least, "max": view.most, "wanted": view.wanted} | {
        **numbers,
        "reason": _reason(view.reason, view.since),
        "hosts": [_machine(machine) for machine in view.machines],
    }


def _machine(machine: MachineView) -> JsonObject:
    fault = machine.fault
    return {
        "name": machine.name,
        "ip": machine.ip or None,
        "state": machine.standing.value,
        "since": _time(machine.since),
        "wanted": machine.wanted,
        "note": machine.note or None,
        "fault": fault
        and {"code": fault.reason.code, "message": fault.reason.message, "output": fault.output},
    }


def _ray(report: RayReport) -> JsonObject:
    workers = report.of(Part.WORKER)
    return {
        "name": report.name,
        "ready": all(each.ready and not each.failed for each in report.standings),
        "head": report.head,
        "standbys": report.standbys,
        "workers": {"ready": sum(each.ready for each in workers), "wanted": len(workers)},
        "address": report.address,
        "dashboard": report.dashboard,
    }


def ray_in_full(report: RayReport, with_output: bool) -> JsonObject:
    hosts: dict[str, list[PartStatus]] = {}
    for standing in report.standings:
        hosts.setdefault(standing.host, []).append(standing)
    return _ray(report) | {
        "off": report.resting,
        "settled": all(each.ready or each.failed for each in report.standings),
        "notes": [note.message for note in notes_of(report)],
        "hosts": [
            {
                "host": host,
                "joined": parts[0].joined,
                "ready": all(each.ready and not each.failed for each in parts),
                "failed": any(each.failed for each in parts),
                "parts": [
                    {
                        "part": each.part.value,
                        "ready": each.ready,
                        "failed": each.failed,
                        **(_reason(each.reason, each.since) or {}),
                        "output": each.output if with_output else (),
                    }
                    for each in parts
                ],
            }
            for host, parts in hosts.items()
        ],
    }
