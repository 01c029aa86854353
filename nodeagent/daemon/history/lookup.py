"""Finding a job, whether it is in the ledger or only in the history."""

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
