"""`explain`."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import click
from click.decorators import pass_meta_key

from nodeagent.client.connection import AgentConnection, route
from nodeagent.client.records import JobInfo, TaskInfo
from nodeagent.ctl.exposed import exposed_ports, port_faults
from nodeagent.ctl.follow import results_of
from nodeagent.ctl.jobs import job_table
from nodeagent.ctl.prospect import prospect_text
from nodeagent.ctl.screen import (
    Json,
    age_of,
    json_option,
    paragraph,
    say,
    show_json,
    with_age,
)
from nodeagent.ctl.status import gpu_table
from nodeagent.ctl.story import show_stacks, show_story
from nodeagent.ctl.sweep import sweep_summary
from nodeagent.ctl.table import table
from nodeagent.errors import Refusal
from nodeagent.values import format_duration
from nodeagent.wording import count, listed


@click.command()
@click.argument("subject", metavar="JOB|NODE|POOL")
@click.option(
    "--task", type=click.IntRange(0), metavar="N", help="A job's task, with each attempt."
)
@json_option
@click.pass_obj
@pass_meta_key("explainers")
def explain(
    explainers: Callable[[], Mapping[str, Callable[[Json], None]]],
    client: AgentConnection,
    subject: str,
    task: int | None,
    as_json: bool,
) -> None:
    """Say where a job, a node or a pool stands, and why. A job's attempts are listed too."""
    of_jobs: dict[str, Callable[[Json], None]] = {"jobs": partial(_explain_job, client, task)}
    kinds = {"nodes": _explain_node, **of_jobs, **explainers()} if task is None else of_jobs
    for kind, show in kinds.items():
        query = {"story": 1, "task": task} if kind == "jobs" else {}
        try:
            answer = client.get(route(kind, subject.strip(), **query))
        except Refusal as refusal:
            if refusal.code != f"no_such_{kind.removesuffix('s')}" or task is not None:
                raise
        else:
            return show_json(answer) if as_json else show(answer)
    raise Refusal("no_such_job", f"There is no node or pool named {subject!r}, and no such job.")


def _explain_job(client: AgentConnection, task: int | None, answer: Json) -> None:
    job = JobInfo.from_json(answer)
    title = " ".join(filter(None, ["Service" if job.service else "Job", job.id, job.name]))
    state = job.state + (", and being updated" if job.updating else "")
    as_of = None if job.ended else job.as_of
    state = (
        f"was {state} {age_of(as_of)}, and the cluster has no quorum" if as_of else f"is {state}"
    )
    paragraph(f"{title}, of {job.owner}, {state}.", bold=True)
    if reason := job.reason:
        paragraph(reason.message if job.ended_at else with_age(reason.raw, as_of))
    if prospect := prospect_text(job, with_behind=True):
        unknown = "" if job.expected_start else " Time limits allow no estimate of its start."
        paragraph(f"{'It' if job.state == 'pending' else 'Its next task'} {prospect}.{unknown}")
    if terms := " ".join(_terms(job)):
        paragraph(terms)
    for line in exposed_ports(job):
        paragraph(line)
    for line in port_faults(job):
        paragraph(f"! {line}", 2, fg="red")
    if job.erased:
        paragraph("Its results and logs were deleted with `rm`.")
    elif results := results_of(job):
        say(results)
    click.echo()

    def shown(task: TaskInfo) -> str:
        return f"{task.state}?" if as_of and not task.ended else task.state

    rows = [
        [it.rank, shown(it), it.node, it.attempt, it.exit_code, len(it.gpus) or None, _reason(it)]
        for it in job.tasks
        if task in (None, it.rank)
    ]
    table(("TASK", "STATE", "NODE", "ATTEMPT", "EXIT", "GPUS", "REASON"), rows)
    if task is None and not job.has_every_task:
        paragraph(
            f"The table has {len(rows)} of {job.task_count} tasks: those on hosts, and the first "
            "in each other state. --task N shows any."
        )
    show_story(job, task)
    show_stacks(job, task)
    if task is None and (summary := sweep_summary(client, job)):
        click.echo()
        for line in summary:
            paragraph(line)


def _terms(job: JobInfo) -> Iterator[str]:
    if job.update_note:
        yield f"{'This' if job.updating else 'The last'} update: {job.update_note}"
    if job.held:
        yield f"It is held until `nodeagentctl release {job.id}`."
    if job.after:
        yield f"It runs after the success of {listed(job.after, 10)}."
    if job.after_any:
        yield f"It runs after the end of {listed(job.after_any, 10)}."
    if job.preemptible:
        yield "It is preemptible."
    if job.timeout:
        yield f"Its time limit is {format_duration(job.timeout)} for each attempt."


def _reason(task: TaskInfo) -> str | None:
    if task.reason and task.reason.message:
        return task.reason.message
    return f"restarted after: {task.restarted.message}" if task.restarted else None


def _explain_node(node: Json) -> None:
    roles = [role for role in ("head", "voter", "draining") if node[role]]
    verb = "has" if node["state"] in ("failed", "left") else "is"
    state = f"{verb} {node['state']}" + (f" ({', '.join(roles)})" if roles else "")
    paragraph(f"{node['name']} at {node['address']} {state}.", bold=True)
    has = [count(node["cpus"], "CPU"), f"{node['memory_mib'] / 1024:.0f} GiB of memory"]
    has += [count(len(node["gpus"]), "GPU"), "Docker" if node["docker"] else "no working Docker"]
    paragraph(f"It has {', '.join(has)}, and head_priority {node['head_priority']}.")
    if labels := [f"{key}={value}" for key, value in node["labels"].items()]:
        paragraph(f"Its labels are {', '.join(labels)}.")
    if pool := node.get("pool"):
        clauses = [f"It is {pool['state']} in the pool {pool['pool']}"]
        if pool["note"]:
            clauses.append(f"it {pool['note']}")
        if pool["fault"]:
            clauses.append(pool["fault"]["message"])
        paragraph("; ".join(clauses) + ".")
    for problem in node["problems"]:
        paragraph(f"! {with_age(problem)}", 2, fg="red")
    if node["gpus"]:
        click.echo()
        gpu_table([node])
    if node["jobs"]:
        click.echo()
        job_table(node["jobs"])
