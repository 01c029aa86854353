"""What a submitter should know of a job that was taken, though nothing is wrong with it."""

from nodeagent.model.dependency import DEPENDENCY_FAILED
from nodeagent.model.launch import Owner
from nodeagent.model.spec import JobSpec
from nodeagent.state.views import JobView
from nodeagent.values import format_duration


def notes_about(view: JobView, spec: JobSpec, owner: Owner) -> list[str]:
    if view.reason is not None and view.reason.code == DEPENDENCY_FAILED:
        return [f"job {view.id} will never run: {view.reason.message}"]
    notes = []
    if view.timeout is not None and spec.launch.timeout is None:
        limit = format_duration(view.timeout)
        notes.append(f"with no timeout of its own, a job is stopped after the cluster's {limit}")
    if spec.priority > 0 and not owner.admin:
        notes.append("your priority orders only your own jobs")
    if spec.launch.upload and any(task.replaces is not None for task in view.tasks):
        notes.append(
            "a copy that starts before the old one stops gets a new working folder; "
            "write `update: stop-first` if it needs the files that the old one wrote"
        )
    return notes
