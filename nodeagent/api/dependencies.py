"""Submitting jobs that name others, which the ledger knows only by id, and only while recent."""

import re
from collections.abc import Collection
from dataclasses import replace

from nodeagent.cluster.messages import Answer
from nodeagent.daemon.cluster import Cluster
from nodeagent.daemon.queries import JOB, GetJob
from nodeagent.errors import Refusal
from nodeagent.model.dependency import UNKNOWN_DEPENDENCY, Dependency, JobEnd
from nodeagent.model.launch import Owner
from nodeagent.state.batch import SubmitMany
from nodeagent.state.job_commands import Submit

_WHOLE_ID = re.compile("[0-9a-f]{12}")
_TRIES = 3


async def submit_with_dependencies(
    cluster: Cluster, command: Submit | SubmitMany, words: Collection[str]
) -> tuple[Answer, list[str]]:
    """Also gives notes for the submitter.

    Whole ids are first tried as they are. A job may leave the ledger after it was looked up, and
    the next look-up then finds how it ended.
    """
    asked = [word for word in words if not _WHOLE_ID.fullmatch(word)]
    for _ in range(_TRIES):
        found, failure = await _look_up(cluster, asked, command.owner)
        try:
            # Even after a failure: a repeat needs no look-up, and its own job may share the name.
            answer = await cluster.submit(replace(command, looked_up=found))
        except Refusal as refusal:
            if refusal.code != UNKNOWN_DEPENDENCY:
                raise
            if failure is not None:
                raise failure from None
            asked = list(words)
        else:
            return answer, _notes(found) if answer.outcome.action == "created" else []
    raise Refusal("too_busy", "The jobs that it names changed while it was submitted; try again.")


async def _look_up(
    cluster: Cluster, words: list[str], caller: Owner
) -> tuple[dict[str, Dependency], Refusal | None]:
    found: dict[str, Dependency] = {}
    for word in words:
        try:
            (view,) = await cluster.query(JOB, GetJob(word, caller))
        except Refusal as refusal:
            if refusal.code not in ("no_such_job", "ambiguous_job"):
                raise
            return found, Refusal(refusal.code, f"It cannot wait for that job. {refusal.message}")
        end = None if view.ended_at is None else JobEnd(view.state.value)
        found[word] = Dependency(view.id, view.name, end)
    return found, None


def _notes(found: dict[str, Dependency]) -> list[str]:
    """A name may mean last week's job, when this week's has yet to be submitted."""
    ended = (each for word, each in found.items() if each.end and word == each.name)
    return [f"{each.name} is job {each.job}, which has already ended" for each in ended]
