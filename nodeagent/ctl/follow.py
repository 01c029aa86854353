"""Following a job to its end: its output, across attempts and restarts, and why it waits."""

import queue
import sys
import threading
from collections.abc import Callable, Collection
from functools import partial
from typing import NoReturn

from nodeagent.client.connection import AgentConnection, route
from nodeagent.ctl.log_copy import LogCopy
from nodeagent.ctl.screen import Json, remark, say, show_json
from nodeagent.errors import Refusal
from nodeagent.sizes import rounded
from nodeagent.wording import count, listed

FINAL = ("succeeded", "failed", "cancelled")
OWN_FAILURE = 125
MAX_LOGS_AT_ONCE = 100
_TOO_BRIEF_TO_TELL = ("starting", "being_placed", "queued", "exited")


def follow(
    client: AgentConnection,
    job: Json,
    ranks: Collection[int] | None,
    first_attempt: int | None = None,
    lines: int | None = None,
    timestamps: bool = False,
) -> Json:
    """Returns the job once it, or each of `ranks`, has ended. With no ranks it copies no output.

    Output starts at `first_attempt`, or else at each task's latest. `lines` leaves out all but so
    many of those that each task has written by now.
    """
    events: queue.SimpleQueue[Json | BaseException] = queue.SimpleQueue()
    copiers: dict[int, threading.Thread] = {}
    upcoming: dict[int, int] = {}
    slots = threading.Semaphore(MAX_LOGS_AT_ONCE)

    def in_background(work: Callable[..., None], *arguments: object) -> threading.Thread:
        def guarded() -> None:
            try:
                work(*arguments)
            except Exception as error:  # noqa: BLE001 - it is raised again in the main thread
                events.put(error)

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        return thread

    def copy(log: LogCopy, earlier: threading.Thread | None) -> None:
        if earlier is not None:
            earlier.join()
        with slots:
            try:
                client.patiently(lambda: log.run(follow=True), lambda text: None)
            except Refusal as refusal:
                # An attempt that is too old to be kept is no reason to miss the later ones.
                if refusal.code != "no_such_attempt":
                    raise
                remark(refusal.message)

    def watch(job: Json) -> None:
        told, tail = None, lines
        while True:
            tasks = [task for task in job["tasks"] if ranks is None or task["rank"] in ranks]
            for task in tasks:
                rank, begun = task["rank"], task["attempt"] - (task["state"] == "starting")
                first = upcoming.setdefault(rank, first_attempt or max(task["attempt"], 1))
                for number in range(first, begun + 1):
                    tag = ranks is None and len(tasks) > 1
                    log = LogCopy(client, job["id"], rank, number, tag, tail, timestamps)
                    copiers[rank] = in_background(copy, log, copiers.get(rank))
                    upcoming[rank] = number + 1
            if job["state"] in FINAL or (ranks and all(task["state"] in FINAL for task in tasks)):
                break
            told, tail = _tell(job, told), None
            ask = partial(client.get, route("jobs", job["id"], after=job["revision"]))
            job = client.patiently(ask, lambda text: remark(f"nodeagent: {text}"))
        for copier in copiers.values():
            copier.join()
        events.put(job)

    in_background(watch, job)
    if isinstance(outcome := events.get(), BaseException):
        raise outcome
    return outcome


def attend(client: AgentConnection, job: Json, detach: bool, as_json: bool) -> None:
    """Follows a job that was just submitted, and exits with its code."""
    if detach:
        return show_json(job) if as_json else say(job["id"])
    try:
        job = follow(client, job, ranks=() if as_json else None, first_attempt=1)
    except (KeyboardInterrupt, OSError):
        remark(f"\nDetached. Job {job['id']} goes on; `nodeagentctl cancel {job['id']}` stops it.")
        raise
    if as_json:
        show_json(job)
    leave_with(job)


def leave_with(job: Json) -> NoReturn:
    """Says what became of a job that has ended, and exits with its code."""
    code = exit_code_of(job)
    if results := results_of(job):
        remark(results)
    sys.exit(code)


def results_of(job: Json) -> str | None:
    """What the job has left, and how to get it."""
    tasks = [task for task in job["tasks"] if task.get("results")]
    kept = [task for task in tasks if task["results"]["container"]]
    copied = [it for it in tasks if it["results"]["files"] or not it["results"]["container"]]
    sentences = [_how_to_get(job, copied)] if copied else []
    if kept:
        sentences.append(
            f"Job {job['id']}'s files could not all be copied out. The rest stay in the container "
            f"{kept[0]['results']['container']} on {kept[0]['node']}, for `docker cp`."
        )
    if others := [str(task["rank"]) for task in kept[1:]]:
        sentences.append(f"These tasks have such a container too: {listed(others)}.")
    return " ".join(sentences) or None


def _how_to_get(job: Json, tasks: list[Json]) -> str:
    files, size = (sum(task["results"][key] for task in tasks) for key in ("files", "size"))
    hosts = listed(dict.fromkeys(task["node"] for task in tasks))
    which = "" if len(job["tasks"]) == 1 else f"--task {tasks[0]['rank']} "
    which = "--all-tasks " if len(tasks) > 1 else which
    return (
        f"Job {job['id']} has results on {hosts}: {count(files, 'file')}, {rounded(size)}. "
        f"Get them with `nodeagentctl cp {which}{job['id']}: DEST`."
    )


def _tell(job: Json, told: str | None) -> str | None:
    """Says why the job waits: once for each cause, but a pull's progress at each step."""
    reason = job["reason"]
    if reason is None or reason["code"] in _TOO_BRIEF_TO_TELL:
        return told if reason else None
    topic = reason["message"] if job["state"] == "starting" else reason["code"]
    if topic != told and not job.get("warnings"):
        remark(f"nodeagent: job {job['id']} is {job['state']}: {reason['message']}")
    return str(topic)


def exit_code_of(job: Json) -> int:
    """Also says why the job failed, unless its own output and code have said it all."""
    if job["state"] == "succeeded":
        return 0
    reason = job["reason"]
    if reason and (reason["code"] != "exited" or len(job["tasks"]) > 1):
        verb = "was cancelled" if job["state"] == "cancelled" else "failed"
        remark(f"Job {job['id']} {verb}: {reason['message'].rstrip('.')}.")
    return int(job["exit_code"] or OWN_FAILURE)
