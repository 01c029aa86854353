"""A job's attempts, its stacks and the last lines of its failure, as `explain` shows them."""

from collections.abc import Sequence

import click

from nodeagent.client.records import AttemptInfo, JobInfo, LastLinesInfo, TaskStoryInfo
from nodeagent.ctl.screen import duration, paragraph, say
from nodeagent.ctl.table import table
from nodeagent.wording import count, listed

TASKS_SHOWN = 20
_NOT_KNOWN = "That leaves out work since the last checkpoint, and the program's own start-up."


def show_story(job: JobInfo, task: int | None) -> None:
    if job.story is None:
        return
    stories = job.story.tasks
    if task is None and job.task_count > 1 and not job.story.gang:
        _show_troubled(job, [it for it in stories if it.attempt_count > 1 or it.lost_seconds])
    elif stories and (task is not None or stories[0].attempt_count > 1 or stories[0].lost_seconds):
        _show_attempts(stories[0])
    if last := job.story.last_lines:
        click.echo()
        heading, *lines = last_lines_text(job, last)
        paragraph(heading, bold=True)
        for line in lines:
            say(line)


def show_stacks(job: JobInfo, task: int | None) -> None:
    alike: dict[str, list[str]] = {}
    is_gang = job.story is not None and job.story.gang
    for each in job.tasks:
        if each.stacks and (is_gang or task in (None, each.rank)):
            alike.setdefault(each.stacks, []).append(str(each.rank))
    for stacks, ranks in alike.items():
        whose = f" of task{'s' if len(ranks) > 1 else ''} {listed(ranks, 10)}"
        click.echo()
        paragraph(
            f"Python stacks{'' if is_gang or job.task_count == 1 else whose} at the last stall:",
            bold=True,
        )
        for line in stacks.rstrip().split("\n"):
            say(f"  {line.expandtabs()}".rstrip())


def last_lines_text(job: JobInfo, last: LastLinesInfo) -> list[str]:
    """A heading, and the lines under it."""
    whose = [f"rank {last.rank}"] if last.rank is not None else []
    if job.task_count > 1:
        whose.append(f"task {last.task}")
    if last.attempt > 1 or any(task.attempt > 1 for task in job.tasks):
        whose.append(f"attempt {last.attempt}")
    of = f" of {', '.join(whose)}," if len(whose) > 1 else "".join(f" of {it}" for it in whose)
    return [f"Last lines{of} on {last.node}:", *(f"  {it.expandtabs()}" for it in last.lines)]


def _show_attempts(story: TaskStoryInfo) -> None:
    click.echo()
    rows = [
        [
            attempt.number,
            _hosts(attempt),
            attempt.started_at and attempt.started_at.astimezone().strftime("%b %d %H:%M:%S"),
            duration(attempt.ran_seconds),
            None if attempt.lost_seconds is None else duration(attempt.lost_seconds),
            "used" if attempt.used_retry else None,
            _end(attempt),
        ]
        for attempt in story.attempts
    ]
    table(("ATTEMPT", "HOST", "STARTED", "RAN", "LOST", "RETRY", "END"), rows)
    totals = [f"In {count(story.attempt_count, 'attempt')} it ran for"]
    totals.append(f"{duration(story.ran_seconds)} and lost {duration(story.lost_seconds)}.")
    if story.lost_seconds:
        totals.append(_NOT_KNOWN)
    if unlisted := story.attempt_count - len(story.attempts):
        totals.append(f"The table lacks the first {count(unlisted, 'attempt')}.")
    if story.retries_left is not None and (story.retries_used or story.retries_left):
        totals.append(f"Retries: {story.retries_used} used, {story.retries_left} left.")
    paragraph(" ".join(totals))


def _show_troubled(job: JobInfo, stories: Sequence[TaskStoryInfo]) -> None:
    if not stories:
        return
    click.echo()
    worst = sorted(stories, key=lambda it: -it.lost_seconds)[:TASKS_SHOWN]
    rows = [
        [
            it.rank,
            it.attempt_count,
            duration(it.ran_seconds),
            duration(it.lost_seconds),
            it.retries_left,
            _end(it.attempts[-1]),
        ]
        for it in sorted(worst, key=lambda it: it.rank or 0)
    ]
    table(("TASK", "ATTEMPTS", "RAN", "LOST", "RETRIES LEFT", "LAST SETBACK"), rows)
    lost = duration(sum(it.lost_seconds for it in stories))
    cut = f" The table has the {len(worst)} that lost most." if len(worst) < len(stories) else ""
    some = f"{len(stories)} of {count(job.task_count, 'task')} lost {lost} in all"
    some += "" if job.has_every_task else ", and others may have lost more"
    paragraph(
        f"{some}. {_NOT_KNOWN}{cut} "
        f"`nodeagentctl explain {job.id} --task N` lists a task's attempts."
    )


def _hosts(attempt: AttemptInfo) -> str:
    if attempt.node_count <= 2:
        return ",".join(sorted(attempt.nodes))
    return count(attempt.node_count, "host")


def _end(attempt: AttemptInfo) -> str:
    if not attempt.over:
        return "not yet" if attempt.lost_seconds is None else "not yet, but it has stalled"
    if attempt.end is None:
        return "succeeded"
    return ("" if attempt.task is None else f"task {attempt.task}: ") + attempt.end.message
