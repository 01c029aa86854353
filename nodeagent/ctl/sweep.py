"""How far an array has come, in words."""

import contextlib

from nodeagent.client.connection import AgentConnection
from nodeagent.client.records import JobInfo
from nodeagent.client.tasks import ranks_in
from nodeagent.errors import Refusal
from nodeagent.model.dependency import DEPENDENCY_FAILED
from nodeagent.model.indexes import ranges_of, ranges_text

RANGES_SHOWN = 30
_WORDS = {
    **{state: state for state in ("succeeded", "failed", "cancelled", "running", "starting")},
    "stopping": "stopping",
    "unknown": "on a silent host",
    "pending": "waiting",
}


def counts_text(job: JobInfo) -> str:
    parts = [f"{n} {word}" for state, word in _WORDS.items() if (n := job.counts.get(state))]
    return f"Tasks of job {job.id}: {', '.join(parts)}."


def sweep_summary(client: AgentConnection, job: JobInfo) -> list[str]:
    """Nothing for a job that is no array."""
    if job.array is None:
        return []
    lines = [counts_text(job)]
    if job.counts.get("failed"):
        # The counts must get through, whatever has become of the agent since.
        with contextlib.suppress(Refusal):
            lines.append(f"Failed: {_ranges_text(ranks_in(client, job, ['failed']))}.")
    return [*lines, *_how_to_rerun(job)]


def _how_to_rerun(job: JobInfo) -> list[str]:
    if job.reason and job.reason.code == DEPENDENCY_FAILED:
        return [f"Rerun the job that had to succeed first, and then `nodeagentctl rerun {job.id}`."]
    failed, cancelled = job.counts.get("failed"), job.counts.get("cancelled")
    if failed:
        them = "it" if failed == 1 else "them"
        hint = f"Run {them} again with `nodeagentctl rerun --failed {job.id}`"
        return [f"{hint}; add --cancelled for what was cancelled." if cancelled else f"{hint}."]
    if cancelled:
        return [f"Run what was cancelled with `nodeagentctl rerun --cancelled {job.id}`."]
    return []


def _ranges_text(ranks: list[int]) -> str:
    ranges = ranges_of(ranks)[:RANGES_SHOWN]
    more = len(ranks) - sum(len(each.indexes) for each in ranges)
    return ranges_text(ranges) + (f" and {more} more" if more else "")
