"""`jobs`."""

import shlex

import click

from nodeagent.client.connection import AgentConnection, route
from nodeagent.client.records import JobInfo
from nodeagent.ctl.screen import (
    Json,
    json_option,
    show_json,
    span,
)
from nodeagent.ctl.table import Excerpt, table
from nodeagent.wording import count

FINISHED_SHOWN = 20


@click.command()
@click.option("-a", "--all", "everything", is_flag=True, help="Every finished job that is kept.")
@json_option
@click.pass_obj
def jobs(client: AgentConnection, everything: bool, as_json: bool) -> None:
    """List unfinished jobs, and the latest finished ones."""
    listed = client.get(route("jobs", finished=None if everything or as_json else FINISHED_SHOWN))
    show_json(listed) if as_json else job_table(listed)


def job_table(listed: list[Json]) -> None:
    def row(job: JobInfo) -> list[object]:
        nodes = list(dict.fromkeys(task.node for task in job.tasks if task.node))
        reason = job.reason if job.reason and job.reason.code != "exited" else None
        return [
            job.id,
            job.name,
            job.owner,
            job.state,
            job.exit_code,
            ",".join(nodes) if len(nodes) <= 2 else count(len(nodes), "host"),
            sum(len(task.gpus) for task in job.tasks) or None,
            span(job.started_at or job.submitted_at, job.ended_at),
            reason.message if reason else Excerpt(shlex.join(job.command) or job.image or ""),
        ]

    headings = ("ID", "NAME", "OWNER", "STATE", "EXIT", "NODE", "GPUS", "TIME", "COMMAND OR REASON")
    table(headings, [row(JobInfo.from_json(job)) for job in listed])
