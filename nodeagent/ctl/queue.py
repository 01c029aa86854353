"""`hold`, `release` and `priority`."""

import sys
from collections.abc import Callable

import click

from nodeagent.client.connection import AgentConnection, route
from nodeagent.client.records import JobInfo
from nodeagent.ctl.screen import remark, say
from nodeagent.errors import Refusal

_jobs_argument = click.argument("named", metavar="JOB...", nargs=-1, required=True)


@click.command()
@_jobs_argument
@click.pass_obj
def hold(client: AgentConnection, named: tuple[str, ...]) -> None:
    """Keep jobs from starting any task until they are released. Nothing that runs is stopped."""

    def outcome(job: JobInfo) -> str:
        held = "was already held" if job.raw["action"] == "unchanged" else "is held"
        rest = "" if job.state == "pending" else " What it runs now goes on, and no more starts."
        return f"Job {job.id} {held}.{rest}"

    _for_each(client, named, "hold", outcome)


@click.command()
@_jobs_argument
@click.pass_obj
def release(client: AgentConnection, named: tuple[str, ...]) -> None:
    """Let held jobs start. Each has its old place in the queue."""

    def outcome(job: JobInfo) -> str:
        if job.raw["action"] == "unchanged":
            return f"Job {job.id} was not held, and is {job.state}."
        reason = job.reason
        waits = f" It {reason.message}." if reason and reason.code == "dependency" else ""
        return f"Job {job.id} is released.{waits}"

    _for_each(client, named, "release", outcome)


def _for_each(
    client: AgentConnection, named: tuple[str, ...], verb: str, outcome: Callable[[JobInfo], str]
) -> None:
    failed = False
    for text in named:
        try:
            say(outcome(JobInfo.from_json(client.post(route("jobs", text.strip(), verb)))))
        except Refusal as refusal:
            remark(refusal.message)
            failed = True
    sys.exit(int(failed))


# So that -5 is a number, and no option.
@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("named", metavar="JOB")
@click.argument("number", metavar="N")
@click.pass_obj
def priority(client: AgentConnection, named: str, number: str) -> None:
    """Give a job another priority. Higher goes first, and the default is 0.

    Yours orders only your own jobs. An admin's counts among everyone's.
    """
    answer = client.post(route("jobs", named.strip(), "priority"), {"priority": number})
    if answer["among"] == "owner":
        scope = "among your own jobs. Only an admin can put it ahead of other people's"
    else:
        scope = "among everyone's jobs"
    say(f"Job {answer['id']} has priority {answer['priority']} {scope}.")
