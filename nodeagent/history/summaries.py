"""What a list shows of a finished job, so that no list decodes a record."""

import zlib
from dataclasses import dataclass, replace

from nodeagent.codec import Codec, Malformed
from nodeagent.errors import Reason
from nodeagent.model.jobs import Job
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.job_filter import folded, searched_text
from nodeagent.state.views import JobView, State, TaskView, Viewer

NODES_NAMED = 4
_ON_A_HOST = (State.STARTING, State.RUNNING, State.STOPPING, State.UNKNOWN)


@dataclass(frozen=True, slots=True)
class _Tasks:
    tasks: tuple[TaskView, ...] = ()


_VIEW: Codec[JobView] = Codec(JobView)
_TASKS: Codec[_Tasks] = Codec(_Tasks)
_VIEWER = Viewer(ClusterState(), lambda job, task: Reason("", ""), lambda attempt: None)
"""How a job has ended depends on nothing but its record."""


@dataclass(frozen=True, slots=True)
class JobSummary:
    order: int
    name: str
    """Folded."""
    text: str
    """What a search looks at."""
    brief: bytes
    """Its view without the tasks, which most lists leave out."""
    tasks: bytes

    @classmethod
    def of(cls, job: Job) -> "JobSummary":
        view = _VIEWER.job(job)
        return cls(
            order=job.order,
            name=folded(view.name or ""),
            text=searched_text(view.id, view.owner, view.name, view.command, view.state.value),
            brief=zlib.compress(_VIEW.encode(without_tasks(view)), 1),
            tasks=zlib.compress(_TASKS.encode(_Tasks(view.tasks)), 1),
        )


def view_in(brief: bytes, tasks: bytes | None) -> JobView:
    try:
        view = _VIEW.decode(zlib.decompress(brief))
        return replace(view, tasks=_TASKS.decode(zlib.decompress(tasks)).tasks) if tasks else view
    except zlib.error as error:
        raise Malformed(str(error)) from None


def without_tasks(view: JobView) -> JobView:
    """It names the hosts that the job is on, or once it has ended, all that it was on."""
    if not view.tasks:
        return view
    tasks = tuple(task for task in view.tasks if task.state in _ON_A_HOST)
    if view.ended_at is not None and view.has_every_task:
        tasks = view.tasks
    nodes = tuple(dict.fromkeys(task.node for task in tasks if task.node))
    return replace(view, tasks=(), nodes=nodes[:NODES_NAMED], node_count=len(nodes))
