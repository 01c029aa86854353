"""The JSON that the API answers with. Scripts depend on these names."""

from dataclasses import asdict
from datetime import UTC, datetime
from functools import lru_cache

from nodeagent.cluster.overview import HostView, Problem
from nodeagent.daemon.queries import revision
from nodeagent.daemon.recovery import RecoveryPlan
from nodeagent.daemon.results import Located
from nodeagent.daemon.status import Status
from nodeagent.errors import Reason
from nodeagent.model.hosts import Host
from nodeagent.model.reports import GpuUse, Written
from nodeagent.model.story import AttemptSummary
from nodeagent.net.address import Address
from nodeagent.state.events import Event
from nodeagent.state.exposed_ports import ExposedView
from nodeagent.state.story import Story
from nodeagent.state.views import JobView, State, TaskView

JsonObject = dict[str, object]
_STATES = [state.value for state in State]


@lru_cache(maxsize=8)
def timestamp(seconds: float | None) -> str | None:
    """A waiting job has the same time in several places."""
    if seconds is None:
        return None
    moment = datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def timed_reason(reason: Reason | None, since: float | None) -> JsonObject | None:
    if reason is None:
        return None
    return {"code": reason.code, "message": reason.message, "since": timestamp(since)}


def _problem(problem: Problem) -> JsonObject:
    return {
        "code": problem.code,
        "message": problem.message,
        "since": timestamp(problem.since),
        "node": problem.node,
    }


def event(event: Event) -> JsonObject:
    return {
        "id": event.id,
        "at": timestamp(event.at),
        "code": event.code,
        "message": event.message,
        "node": event.node,
        "job": event.job,
        "owner": event.owner,
        "cause": event.cause,
    }


def recovery(plan: RecoveryPlan, done: bool) -> JsonObject:
    return {
        "recovered": done,
        "plan": plan.id,
        "cluster": plan.copy.snapshot.name,
        "source": plan.holder,
        "as_of": timestamp(plan.as_of),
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
        "reason": timed_reason(view.reason, view.since),
        "submitted_at": timestamp(view.submitted_at),
        "started_at": timestamp(view.started_at),
        "ended_at": timestamp(view.ended_at),
        "command": view.command,
        "image": view.image,
        "service": view.service,
        "updating": view.updating,
        "update_note": view.update_note,
        "priority": view.priority,
        "erased": view.erased,
        "preemptible": view.preemptible,
        "held": view.held,
        "after": view.after,
        "after_any": view.after_any,
        "timeout": view.timeout,
        "queue_position": view.prospect.position,
        "expected_start": timestamp(view.prospect.expected_start),
        "behind": view.prospect.behind,
        "as_of": timestamp(view.as_of),
        "array": view.array,
        "task_count": view.task_count,
        "counts": dict.fromkeys(_STATES, 0) | view.counts,
        "gpus": view.gpus,
        "expose": list(map(_exposed, view.expose)),
        "tasks": list(map(task, view.tasks)),
    }
    if view.story is not None:
        shape["story"] = _story(view.story)
    return shape | {"revision": revision(view)} if with_revision else shape


def _exposed(view: ExposedView) -> JsonObject:
    faults = (Problem(it.code, it.message, node=host) for host, it in view.faults.items())
    return {
        "port": view.port,
        "task_port": view.task_port,
        "addresses": view.addresses,
        "faults": list(map(_problem, faults)),
    }


def task(view: TaskView) -> JsonObject:
    shape: JsonObject = {
        "rank": view.rank,
        "node": view.node,
        "attempt": view.attempt,
        "first_attempt": view.first_attempt,
        "state": view.state.value,
        "exit_code": view.exit_code,
        "gpus": view.gpus,
        "ready": view.ready,
        "replaces": view.replaces,
        "reason": timed_reason(view.reason, view.since),
        "restarted": timed_reason(view.restarted, view.since),
        "results": _task_results(view.results) if view.results else None,
        "results_move": view.results_move,
        "disk_lost": view.disk_lost,
    }
    return shape | {"stacks": view.stacks} if view.stacks else shape


def _story(story: Story) -> JsonObject:
    return {
        "gang": any(task.rank is None for task in story.tasks),
        "tasks": [
            {
                "rank": task.rank,
                "attempt_count": task.totals.attempts,
                "ran_seconds": round(task.totals.ran, 3),
                "lost_seconds": round(task.totals.lost, 3),
                "retries_used": task.retries_used,
                "retries_left": task.retries_left,
                "attempts": [_attempt(attempt) for attempt in task.attempts],
            }
            for task in story.tasks
        ],
        "last_lines": asdict(story.last_lines) if story.last_lines else None,
    }


def _attempt(attempt: AttemptSummary) -> JsonObject:
    ended_at = attempt.started_at + attempt.ran
    return {
        "number": attempt.number,
        "nodes": attempt.hosts,
        "node_count": attempt.host_count,
        "started_at": timestamp(attempt.started_at),
        "ran_seconds": round(attempt.ran, 3),
        "over": attempt.over,
        "end": timed_reason(attempt.end, ended_at),
        "task": attempt.culprit,
        "used_retry": attempt.used_retry,
        "lost_seconds": None if attempt.lost is None else round(attempt.lost, 3),
    }


def _task_results(written: Written) -> JsonObject:
    shape: JsonObject = {
        "files": written.files,
        "size": written.size,
        "container": written.container,
    }
    return shape | {"unsaved": written.unsaved.message} if written.unsaved else shape


def result(place: Located) -> JsonObject:
    folder, written = place.folder, place.folder.written
    return {
        "job": folder.key.job,
        "task": folder.key.rank,
        "attempt": folder.key.number,
        "owner": folder.owner,
        "node": place.peer.host,
        "files": written.files if written else None,
        "size": written.size if written else None,
        "in_use": folder.in_use,
        "ended_at": timestamp(folder.ended_at),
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
        "as_of": None,
        "gpu_caps": {},
        "problems": [_problem(problem) for problem in problems],
        "warnings": [],
    }


def status(node: str, status: Status) -> JsonObject:
    overview, assessment = status.overview, status.assessment
    leader = overview.host(overview.leader)
    head = overview.host(overview.lease.node) if leader else None
    epoch, since = overview.lease.epoch, timestamp(overview.head_since)
    return unjoined(node, assessment.problems) | {
        "cluster": overview.name,
        "quorum": overview.leader is not None,
        "leader": leader.name if leader else None,
        "head": {"name": head.name, "epoch": epoch, "since": since} if head else None,
        "standbys": assessment.standbys,
        "bearable_failures": assessment.bearable_failures,
        "nodes": [_node(view, status) for view in overview.hosts],
        "jobs": {state.value: overview.jobs.get(state, 0) for state in State},
        "work_known": status.work_known,
        "as_of": timestamp(overview.as_of),
        "gpu_caps": overview.gpu_caps,
        **{key: value for share in status.features for key, value in share.json.items()},
        "warnings": [_problem(warning) for warning in assessment.warnings],
    }


def _node(view: HostView, status: Status) -> JsonObject:
    host, facts, resources = view.host, view.host.facts, view.host.resources
    use = {use.uuid: use for use in view.use}
    return {
        "name": host.name,
        "address": str(Address(facts.ip, facts.port)),
        "state": status.states[host.id].value,
        "voter": host.id in status.overview.voters,
        "head_priority": facts.head_priority,
        "draining": host.draining,
        "silent_since": timestamp(host.silent_since),
        "labels": facts.labels,
        "version": facts.version,
        "cpus": resources.cpus,
        "memory_mib": resources.memory >> 20,
        "docker": resources.docker_fault is None,
        "tasks": view.tasks,
        "rests": [
            {
                "gpu": rest.gpu,
                "on_trial": not rest.closed,
                "reason": timed_reason(rest.reason, rest.since),
            }
            for rest in host.rests
        ],
        "gpus": [
            {
                "uuid": gpu.uuid,
                "index": host.index_of(gpu),
                "drained": timed_reason(it.reason, it.since)
                if (it := host.drain_of(gpu))
                else None,
                "model": gpu.model,
                "memory_mib": gpu.memory_mib,
                "healthy": gpu.healthy and resources.gpu_fault is None,
                "fault": timed_reason(gpu.fault or resources.gpu_fault, host.changed_at),
                "job": view.holders.get(gpu.uuid),
                "use_known": status.knows_use_of(view),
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
    return _node(view, status) | {
        **{k: v for share in status.features for k, v in share.node_json(host.name).items()},
        "head": status.overview.leader is not None and status.overview.lease.node == host.id,
        "problems": [_problem(remark) for remark in remarks if remark.node == host.name],
        "jobs": [job(each) for each in jobs],
    }
