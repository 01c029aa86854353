"""`cancel`."""

import sys

import click

from nodeagent.client.connection import AgentConnection, route
from nodeagent.client.records import JobInfo
from nodeagent.ctl.job_names import find_job
from nodeagent.ctl.screen import (
    remark,
    say,
)
from nodeagent.errors import Refusal


@click.command()
@click.argument("named", metavar="JOB...", nargs=-1, required=True)
@click.pass_obj
def cancel(client: AgentConnection, named: tuple[str, ...]) -> None:
    """Stop jobs: SIGTERM, and SIGKILL after their stop grace."""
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
