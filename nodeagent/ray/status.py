"""The Ray clusters' place in `status` and in the API: JSON, problems, warnings and gauges."""

from collections.abc import Sequence
from dataclasses import replace

from nodeagent.api.shapes import JsonObject, timed_reason
from nodeagent.cluster.overview import Problem
from nodeagent.daemon.feature import FeatureStatus, Gauge
from nodeagent.errors import Reason
from nodeagent.ray.config import DASHBOARD_MISSING, DASHBOARD_OFF, WAITING_FOR_HEAD, Part
from nodeagent.ray.queries import Ray
from nodeagent.ray.record import EditFailure
from nodeagent.ray.report import HOST_STARTING, EditReport, PartStatus, RayReport, TypeReport
from nodeagent.wording import count, listed

_WHAT = {
    Part.HEAD: "Ray's head",
    Part.WORKER: "The Ray worker",
    Part.STANDBY: "Ray's standby head",
    Part.REDIS: "The copy of Ray's state",
    Part.FORWARDER: "Ray's forwarder",
}
HEAD_GAUGE = ("cluster_ray_head_ready", "Whether Ray's head is ready. Absent with no Ray cluster.")
WORKERS_GAUGE = ("cluster_ray_workers", "Ray's workers, ready and wanted.")


def status_of(rays: Sequence[Ray]) -> FeatureStatus:
    """The oldest cluster comes first. What is wrong with a user's is no problem for the others."""
    running = [(ray, ray.report) for ray in rays if ray.report]
    problems, warnings, gauges = list[Problem](), list[Problem](), list[Gauge]()
    for ray, report in running:
        faults, notes = problems_of(report), notes_of(report)
        if len(running) > 1 or report.owner:
            faults, notes = (
                [replace(it, message=f"{report.name}: {it.message}") for it in some]
                for some in (faults, notes)
            )
        (warnings if report.owner else problems).extend(faults)
        warnings += notes
        gauges += _gauges(report, {} if ray is running[0][0] else {"ray_cluster": report.name})
    leading = next((report for ray, report in running if not ray.follows_head), None)
    heads = [each.host for each in leading.of(Part.STANDBY)] if leading else []

    def why_not_head(host: str) -> str | None:
        if not heads or host in heads:
            return None
        remedy = f"name {host} under `nodeagent: standbys:` in its file first"
        return f"Ray's head runs only on {listed(heads)}; {remedy}."

    clusters = [_ray(report) for _, report in running]
    return FeatureStatus(
        json={"ray": clusters[0], "ray_clusters": clusters},
        problems=problems,
        warnings=warnings,
        gauges=sorted(gauges, key=lambda gauge: gauge.name),
        standbys=leading.standbys if leading else running[0][1].standbys or None,
        why_not_head=why_not_head,
    )


def _gauges(report: RayReport, labels: dict[str, str]) -> list[Gauge]:
    workers = report.of(Part.WORKER)
    return [
        Gauge(*HEAD_GAUGE, report.head is not None, labels),
        Gauge(*WORKERS_GAUGE, sum(each.ready for each in workers), labels | {"state": "ready"}),
        Gauge(*WORKERS_GAUGE, len(workers), labels | {"state": "wanted"}),
    ]


def problems_of(report: RayReport) -> list[Problem]:
    """The head comes first. A cause that hits a host's every part is told once."""
    problems, told = [], set[tuple[str, Reason]]()
    for part, what in _WHAT.items():
        for each in report.of(part):
            echo = each.reason.code == WAITING_FOR_HEAD and part is not Part.WORKER
            echo = echo or each.reason.code == HOST_STARTING
            if each.ready and each.failed:
                message = f"{what} on {each.host} is up, but {_cause(each)}."
                problems.append(Problem(f"ray_{part}", message, each.since, each.host))
            elif not (each.ready or echo or (each.host, each.reason) in told):
                # What keeps one instance of a type from Ray usually keeps them all.
                alike = report.of(part) if report.node_types else [each]
                hosts = [it.host for it in alike if it.reason == each.reason and not it.ready]
                told.update((host, each.reason) for host in hosts)
                where = f"each of {listed(hosts, 3)}" if hosts[1:] else each.host
                message = f"{what} on {where} is not up: {_cause(each)}."
                problems.append(Problem(f"ray_{part}", message, each.since, each.host))
    for short in (it for it in report.node_types if it.unaccounted and not it.terms.leads):
        message = (
            f"Ray has {short.ready} of the {count(short.terms.least, 'worker')} of the type "
            f"{short.terms.name} that min_workers asks for, and no host is being started for "
            f"{short.unaccounted} of them."
        )
        problems.append(Problem("ray_min_workers", message))
    return problems


def _cause(status: PartStatus) -> str:
    return status.reason.message.rstrip(".") if status.joined else "that host has not joined"


def notes_of(report: RayReport) -> list[Problem]:
    notes = []
    if report.head is not None and not report.standbys:
        message = f"No host stands by as Ray's head, so Ray stops if {report.head} is lost."
        notes.append(Problem("ray_no_standby", message))
    if report.edit and report.edit.trying:
        notes.append(Problem("ray_edit", "A changed file is being tried, before it is applied."))
    for failure in report.edit.failures[:1] if report.edit else ():
        where = f" on {failure.host}" if failure.host else ""
        cause = _first_line(failure).rstrip(".")
        notes.append(Problem("ray_edit", f"The last change was not applied{where}: {cause}."))
    remarks = dict.fromkeys(each.remark for each in report.parts)
    for remark in (it for it in remarks if it and it.code != DASHBOARD_OFF):
        hosts = list(dict.fromkeys(each.host for each in report.parts if each.remark == remark))
        where = listed(hosts) if len(hosts) <= 3 else count(len(hosts), "host")
        notes.append(Problem(remark.code, f"On {where}: {remark.message}."))
    return notes


def _ray(report: RayReport) -> JsonObject:
    workers = report.of(Part.WORKER)
    return {
        "name": report.name,
        "owner": report.owner,
        "ready": all(each.ready and not each.failed for each in report.parts)
        and all(each.ready >= each.terms.least for each in report.node_types),
        "head": report.head,
        "standbys": report.standbys,
        "workers": {"ready": sum(each.ready for each in workers), "wanted": len(workers)},
        "node_types": [_node_type(each) for each in report.node_types] or None,
        "address": report.address,
        "dashboard": report.dashboard,
        "client": report.client,
        "serve": report.serve,
    }


def _node_type(report: TypeReport) -> JsonObject:
    return {
        "name": report.terms.name,
        "leads": report.terms.leads,
        "min_workers": report.terms.least,
        "max_workers": report.terms.most,
        "ready": report.ready,
        "starting": report.starting + report.queued,
        "failed": report.failed,
    }


def _edit(edit: EditReport, with_output: bool) -> JsonObject:
    failures = [
        {
            "host": each.host,
            "step": each.part,
            "code": each.reason.code,
            # The list of work has its commands.
            "message": each.reason.message if with_output else _first_line(each),
            "output": each.output if with_output else (),
        }
        for each in edit.failures
    ]
    state = "trying" if edit.trying else "failed" if failures else "applied"
    return {"id": edit.id, "state": state, "steps": edit.steps, "failures": failures}


def _first_line(failure: EditFailure) -> str:
    return failure.reason.message.partition("\n")[0].replace("end:", "end running work")


def _why_no_dashboard(report: RayReport) -> str | None:
    for head in report.of(Part.HEAD):
        if head.remark and head.remark.code in (DASHBOARD_MISSING, DASHBOARD_OFF):
            return f"On {head.host}: {head.remark.message}."
    return None


def ray_in_full(report: RayReport, with_output: bool) -> JsonObject:
    hosts: dict[str, list[PartStatus]] = {}
    for status in report.parts:
        hosts.setdefault(status.host, []).append(status)
    return _ray(report) | {
        "off": report.switched_off,
        "idle": report.idle,
        "settled": all(each.ready or each.failed or each.queued for each in report.parts)
        and not any(each.unaccounted for each in report.node_types)
        and not (report.edit and (report.edit.trying or report.edit.steps)),
        "edit": _edit(report.edit, with_output) if report.edit and report.edit.id else None,
        "no_dashboard": _why_no_dashboard(report),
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
                        "queued": each.queued,
                        **(timed_reason(each.reason, each.since) or {}),
                        "output": each.output if with_output else (),
                    }
                    for each in parts
                ],
            }
            for host, parts in hosts.items()
        ],
    }
