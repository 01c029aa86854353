"""A Ray cluster's troubles as `status` lists them."""

from nodeagent.cluster.overview import Problem
from nodeagent.ray.orders import Part
from nodeagent.ray.report import HOST_STARTING, WAITING_FOR_HEAD, PartStatus, RayReport
from nodeagent.wording import count, listed

_WHAT = {
    Part.HEAD: "Ray's head",
    Part.WORKER: "The Ray worker",
    Part.STANDBY: "Ray's standby head",
    Part.REDIS: "The copy of Ray's state",
    Part.FORWARDER: "Ray's forwarder",
}


def problems_of(report: RayReport) -> list[Problem]:
    """The head comes first. A cause that hits a host's every part is told once."""
    problems, told = [], set()
    for part, what in _WHAT.items():
        for each in report.of(part):
            echo = each.reason.code == WAITING_FOR_HEAD and part is not Part.WORKER
            echo = echo or each.reason.code == HOST_STARTING
            if each.ready and each.failed:
                message = f"{what} on {each.host} is up, but {_cause(each)}."
                problems.append(Problem(f"ray_{part}", message, each.since, each.host))
            elif not (each.ready or echo or (each.host, each.reason) in told):
                told.add((each.host, each.reason))
                message = f"{what} on {each.host} is not up: {_cause(each)}."
                problems.append(Problem(f"ray_{part}", message, each.since, each.host))
    return problems


def _cause(standing: PartStatus) -> str:
    return standing.reason.message.rstrip(".") if standing.joined else "that host has not joined"


def notes_of(report: RayReport) -> list[Problem]:
    notes = []
    if report.head is not None and not report.standbys:
        message = f"No host stands by as Ray's head, so Ray stops if {report.head} is lost."
        notes.append(Problem("ray_no_standby", message))
    remarks = dict.fromkeys(each.remark for each in report.standings)
    for remark in filter(None, remarks):
        hosts = list(dict.fromkeys(each.host for each in report.standings if each.remark == remark))
        where = listed(hosts) if len(hosts) <= 3 else count(len(hosts), "host")
        notes.append(Problem(remark.code, f"On {where}: {remark.message}."))
    return notes
