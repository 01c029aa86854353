"""Sending many jobs, in as few requests as the agent takes."""

from collections.abc import Mapping, Sequence
from typing import Any

from nodeagent.client.connection import route
from nodeagent.client.submission import JobSender
from nodeagent.errors import Refusal
from nodeagent.jobfile import inherit
from nodeagent.model.spec import MAX_JOBS_IN_A_BATCH

Body = Mapping[str, Any]


def send_all(sender: JobSender, bodies: Sequence[Body], taken: list[str]) -> None:
    """In order. `taken` gets each job's id as soon as it is known, so also if a later one fails."""
    for start in range(0, len(bodies), MAX_JOBS_IN_A_BATCH):
        _send(sender, bodies[start : start + MAX_JOBS_IN_A_BATCH], taken)


def _send(sender: JobSender, bodies: Sequence[Body], taken: list[str]) -> None:
    if len(bodies) == 1:
        taken.append(sender.send(route("jobs"), bodies[0]).id)
        return
    try:
        taken += sender.post_once(route("batches"), _batch(bodies))["jobs"]
    except Refusal as refusal:
        if refusal.code not in ("too_large", "not_batchable"):
            raise
        half = len(bodies) // 2
        _send(sender, bodies[:half], taken)
        _send(sender, bodies[half:], taken)


def _batch(bodies: Sequence[Body]) -> Body:
    """The jobs come from one shell, so what they inherit is mostly the same."""
    jobs, env = [], None
    inherited: list[Body] = []
    for body in bodies:
        if inherit.KEY in body:
            own = dict(body[inherit.KEY])
            env = own.pop("env")
            if not inherited or own != inherited[-1]:
                inherited.append(own)
            body = {**body, inherit.KEY: len(inherited) - 1}
        jobs.append(body)
    return {"jobs": jobs, "inherited": inherited, "inherited_env": env}
