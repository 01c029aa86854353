"""Sending many jobs, in as few requests as the agent takes."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from nodeagent.client.connection import route
from nodeagent.client.preparation import JobPreparer
from nodeagent.client.submission import JobSender
from nodeagent.errors import Refusal
from nodeagent.jobfile import inherit
from nodeagent.jobfile.earlier_jobs import places_in_list
from nodeagent.jobfile.options import OPTIONS
from nodeagent.jobfile.problems import InvalidJob
from nodeagent.model.spec import MAX_JOBS_IN_A_BATCH

JobBody = Mapping[str, Any]
_FOR_FEWER = ("too_large", "not_batchable", "agent_too_old", "not_found")
"""Refusals of a batch that its jobs would not meet alone."""


def prepare_all(
    jobs: Iterable[Mapping[str, object]], preparer: JobPreparer, sender: JobSender
) -> list[JobBody]:
    """The shell and each folder are read once, so a generator must not change them as it goes."""
    shell = (dict(os.environ), os.getcwd())
    bodies, folders = [], Counter[Path | None]()
    for index, keys in enumerate(jobs):
        if not isinstance(keys, Mapping):
            raise Refusal("invalid_job", f"jobs[{index}]: must be a map of a job's keys")
        try:
            body, upload = preparer.prepare(keys)
        except InvalidJob as error:
            raise Refusal(error.code, f"jobs[{index}]: {error.message}") from None
        bodies.append(sender.attach(body, upload))
        folders[upload] += 1
    if isinstance(jobs, Sequence):
        return bodies
    changed = [str(it) for it, uses in folders.items() if it and uses > 1 and sender.is_stale(it)]
    if shell != (dict(os.environ), os.getcwd()):
        changed.append("this program's variables or current folder")
    if changed:
        remedy = "give each job its own `upload`, `env` or `workdir`, or use `submit`"
        raise Refusal("invalid_job", f"{changed[0]} changed while the jobs were listed; {remedy}.")
    return bodies


def send_all(sender: JobSender, bodies: Sequence[JobBody]) -> Iterator[str]:
    """Each job's id, once it is taken."""
    places = places_in_list([(_name(body), chain(*_words(body).values())) for body in bodies])
    ids: list[str] = []

    def linked(index: int) -> JobBody:
        """A job of an earlier request goes by its id, since an older job may share its name."""
        known = {word: ids[place] for word, place in places[index].items() if place < len(ids)}
        if not known:
            return bodies[index]
        words = _words(bodies[index]).items()
        return {**bodies[index], **{key: [known.get(w, w) for w in each] for key, each in words}}

    for start in range(0, len(bodies), MAX_JOBS_IN_A_BATCH):
        for job_id in _send(sender, range(len(bodies))[start:][:MAX_JOBS_IN_A_BATCH], linked):
            ids.append(job_id)
            yield job_id


def _name(body: JobBody) -> str | None:
    return OPTIONS["name"].read(body["name"]) if "name" in body else None


def _words(body: JobBody) -> dict[str, tuple[str, ...]]:
    return {key: OPTIONS[key].read(body[key]) for key in ("after", "after_any") if key in body}


def _send(sender: JobSender, indexes: range, body: Callable[[int], JobBody]) -> Iterator[str]:
    if len(indexes) == 1:
        yield sender.send(route("jobs"), body(indexes[0])).id
        return
    try:
        yield from sender.post_once(route("batches"), _batch(list(map(body, indexes))))["jobs"]
    except Refusal as refusal:
        if refusal.code not in _FOR_FEWER:
            raise
        yield from _send(sender, indexes[: len(indexes) // 2], body)
        yield from _send(sender, indexes[len(indexes) // 2 :], body)


def _batch(bodies: Sequence[JobBody]) -> JobBody:
    """The jobs come from one shell, so what they inherit is mostly the same."""
    jobs, env = [], None
    inherited: list[JobBody] = []
    for body in bodies:
        if inherit.KEY in body:
            own = dict(body[inherit.KEY])
            env = own.pop("env")
            if not inherited or own != inherited[-1]:
                inherited.append(own)
            body = {**body, inherit.KEY: len(inherited) - 1}
        jobs.append(body)
    return {"jobs": jobs, "inherited": inherited, "inherited_env": env}
