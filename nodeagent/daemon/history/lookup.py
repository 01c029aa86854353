"""Finding and listing jobs, whether they are in the ledger or only in the history."""

import sys
from collections import ChainMap
from functools import partial

from nodeagent.cluster.lookup import find_job
from nodeagent.daemon.history.local import History
from nodeagent.errors import Refusal
from nodeagent.history.store import HistoryStore
from nodeagent.model.jobs import Job
from nodeagent.model.launch import Owner
from nodeagent.state import lifecycle
from nodeagent.state.cluster_state import ClusterState

SortKey = tuple[float, str]
"""In the order of submission."""


def place_of(job: Job) -> SortKey:
    return (job.submitted_at, job.id)


async def find(
    state: ClusterState,
    history: History,
    text: str,
    caller: Owner,
    with_logs: bool = False,
    newest: bool = False,
) -> Job:
    """With `with_logs`, a finished job comes from the history, which has more of its logs."""
    recent = state.jobs.get(text)
    if recent is not None and not (recent.ended and (recent.adopted or with_logs)):
        return recent
    unwritten = history.unwritten
    try:
        stored = await history.read(partial(HistoryStore.candidates, text=text, owner=caller.name))
    except Refusal as fault:
        try:
            return find_job(ChainMap(state.jobs, unwritten), text, caller, newest)
        except Refusal as refusal:
            raise (refusal if refusal.code == "ambiguous_job" else fault) from None
    by_id = {job.id: job for job in stored}
    job = find_job(ChainMap(state.jobs, unwritten, by_id), text, caller, newest)
    if job.erased or not job.ended:
        return job
    if (kept := by_id.get(job.id)) is not None:
        echo = job.adopted and not kept.adopted
        job = kept if echo or (with_logs and kept.ended_at == job.ended_at) else job
    return lifecycle.erase(job) if history.is_being_erased(job) else job


def ledger_has_last(state: ClusterState, history: History, count: int | None) -> bool:
    """Whether the last `count` finished jobs can be listed without the disk."""
    ended, stored = len(state.jobs) - len(state.unfinished), sum(history.counts.values())
    has_all = 0 < stored <= ended - len(history.unwritten)
    return has_all or (count is not None and count <= ended)


async def finished_since(state: ClusterState, history: History, count: int | None) -> float:
    """When the earliest of the last `count` finished jobs ended."""
    if not count:
        return 0.0 if count is None else sys.float_info.max
    if ledger_has_last(state, history, count):
        ends = sorted(job.ended_at for job in state.jobs.values() if job.ended_at is not None)
        return ends[-count:][0]
    return await history.read(partial(HistoryStore.end_of_newest, count=count))
