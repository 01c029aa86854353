"""`cancel`."""

import json
import sys

import click

from nodeagent.client.connection import AgentConnection, route
from nodeagent.client.records import CancelledInfo, JobInfo
from nodeagent.ctl.job_names import find_job
from nodeagent.ctl.screen import remark, say
from nodeagent.ctl.sweep import counts_text
from nodeagent.errors import Refusal
from nodeagent.wording import count, listed


@click.command()
@click.argument("named", metavar="JOB...", nargs=-1)
@click.option("--mine", is_flag=True, help="All your unfinished jobs, but no service.")
@click.option(
    "--task", "tasks", multiple=True, metavar="LIST", help="Only these tasks, such as 3,7,20-29."
)
@click.pass_obj
def cancel(
    client: AgentConnection, named: tuple[str, ...], mine: bool, tasks: tuple[str, ...]
) -> None:
    """Stop jobs: SIGTERM, and SIGKILL after their stop grace."""
    if mine and (named or tasks):
        raise click.UsageError("--mine means all your jobs, so it takes no JOB and no --task.")
    if not (mine or named):
        raise click.UsageError("Name a job, or give --mine.")
    if tasks and len(named) > 1:
        raise click.UsageError("--task is for one job. Write its list without spaces, as 3,7.")
    if mine:
        _cancel_mine(client)
    elif tasks:
        _cancel_tasks(client, named[0], ",".join(tasks))
    else:
        _cancel_each(client, named)


def _cancel_each(client: AgentConnection, named: tuple[str, ...]) -> None:
    failed = False
    for text in named:
        try:
            job = JobInfo.from_json(client.post(route("jobs", find_job(client, text).id, "cancel")))
        except Refusal as refusal:
            remark(refusal.message)
            failed = True
            continue
        already = "had already ended, and " if job.raw.get("action") == "unchanged" else ""
        why = f": {job.reason.message}" if job.reason and job.reason.code == "host_silent" else ""
        say(f"Job {job.id} {already}is {job.state}{why}.")
    sys.exit(int(failed))


def _cancel_tasks(client: AgentConnection, text: str, tasks: str) -> None:
    target = route("jobs", find_job(client, text).id, "tasks", "cancel")
    job = JobInfo.from_json(client.post(target, {"tasks": tasks}))
    already = "Those had already ended. " if job.raw["action"] == "unchanged" else ""
    say(already + counts_text(job))


def _cancel_mine(client: AgentConnection) -> None:
    with client.open("POST", route("cancel-mine"), b"", timeout=None) as response:
        done = CancelledInfo.from_json(json.load(response))
    say(f"Cancelled {count(done.jobs, 'job')}." if done.jobs else "You have no job to cancel.")
    if done.services:
        say(f"Your services go on until you cancel them by name: {listed(done.services, 10)}.")
    if done.wholes:
        wholes, verb = listed(done.wholes, 10), "stays" if len(done.wholes) == 1 else "stay"
        say(f"{wholes[:1].upper()}{wholes[1:]} {verb} up.")
