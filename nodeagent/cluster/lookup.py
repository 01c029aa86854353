"""Finding the job or the attempt that a person means."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from nodeagent.cluster.earlier_attempts import host_and_report
from nodeagent.errors import Refusal
from nodeagent.model.jobs import Job
from nodeagent.model.launch import Owner
from nodeagent.model.reports import AttemptReport
from nodeagent.state.cluster_state import ClusterState
from nodeagent.wording import listed

MOST_CANDIDATES = 20


@dataclass(frozen=True, slots=True)
class AttemptLocation:
    node: str
    host: str
    report: AttemptReport
    abandoned: bool = False
    moves: bool = False
    """Its host's logs are moved to another."""
    custodians: dict[str, str] = field(default_factory=dict)
    """The nodes to which its log may have been moved, each with its name."""
    disk_lost: bool = False


def find_job(known: Mapping[str, Job], text: str, caller: Owner, newest: bool = False) -> Job:
    """An id, else the caller's job of that name (unfinished first, then newest), else a prefix.

    Of several unfinished jobs with that name it picks one only with `newest`.
    """
    if text in known:
        return known[text]
    jobs = list(known.values())
    if named := [job for job in jobs if job.spec.name == text and job.owner.name == caller.name]:
        unfinished = sorted((job for job in named if not job.ended), key=lambda job: job.order)
        if len(unfinished) > 1 and not newest:
            ids = listed((job.id for job in unfinished), MOST_CANDIDATES)
            message = f"{len(unfinished)} unfinished jobs are named {text!r}: {ids}; give an id."
            raise Refusal("ambiguous_job", message)
        return max(named, key=lambda job: (not job.ended, job.order))
    matches = [job for job in jobs if text and job.id.startswith(text)]
    if len(matches) > 1:
        ids = listed(job.id for job in matches)
        raise Refusal("ambiguous_job", f"{text!r} could be {ids}; give more of the id.")
    if not matches:
        raise Refusal(
            "no_such_job",
            f"No job has the id {text!r}, and none of yours has that name; "
            "`nodeagentctl jobs` lists them.",
        )
    return matches[0]


def as_hosts_are_now(state: ClusterState, place: AttemptLocation) -> AttemptLocation:
    hosts = filter(None, map(state.host_named, state.moves.custodians_of(place.host)))
    custodians = {host.id: host.name for host in hosts}
    place = replace(place, moves=state.moves.covers(place.node, place.host), custodians=custodians)
    if place.node in state.hosts:
        return place
    if state.has_lost_disk(place.node):
        return replace(place, node="", disk_lost=True)
    # A host that was reset has a new id, and still has its logs.
    if host := state.host_named(place.host):
        return replace(place, node=host.id)
    return replace(place, node="") if place.custodians else place


def find_attempt(job: Job, rank: int, number: int | None) -> AttemptLocation:
    if (task := job.tasks.get(rank)) is None:
        ranks = job.tasks.ranks
        have = f"its last is {ranks[-1]}" if ranks else "it has none"
        if ranks and rank < ranks[-1]:
            have = f"the next that it has is {ranks[bisect_left(ranks, rank)]}"
        raise Refusal("no_such_task", f"Job {job.id} has no task {rank}; {have}.")
    attempts = task.attempts
    if not attempts:
        subject = f"Task {rank} of job" if job.has_several_tasks else "Job"
        raise Refusal("not_started", f"{subject} {job.id} has not started.")
    attempt = next((a for a in reversed(attempts) if number in (None, a.key.number)), None)
    if attempt is None and (earlier := host_and_report(job, rank, number)):
        return AttemptLocation("", *earlier)  # The host is found by its name.
    if attempt is None:
        kept = listed(str(attempt.key.number) for attempt in attempts)
        raise Refusal("no_such_attempt", f"Job {job.id} has no attempt {number}; it has {kept}.")
    return AttemptLocation(attempt.node, attempt.host, attempt.report, attempt.abandoned)
