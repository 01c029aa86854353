"""Which kind of attempt runs an assignment."""

from collections.abc import Callable

from nodeagent.background import Background
from nodeagent.exec.attempt import LocalAttempt
from nodeagent.exec.context import ExecContext
from nodeagent.exec.docker.container import ContainerAttempt
from nodeagent.exec.docker.engine import Engine
from nodeagent.exec.docker.guarded_container import GuardedContainerAttempt
from nodeagent.exec.docker.head_container import HeadContainerAttempt
from nodeagent.exec.docker.images import Images
from nodeagent.exec.process import ProcessAttempt
from nodeagent.exec.store import Unsettled
from nodeagent.model.reports import AttemptReport


def attempt_for(
    stored: Unsettled,
    context: ExecContext,
    background: Background,
    on_report: Callable[[AttemptReport], None],
    engine: Engine,
    images: Images,
) -> LocalAttempt:
    assignment = stored.record.assignment
    if assignment.launch.image is None:
        return ProcessAttempt(stored, context, background, on_report)
    kind = ContainerAttempt
    if assignment.epoch is not None:
        kind = HeadContainerAttempt
    elif assignment.pause is not None:
        kind = GuardedContainerAttempt
    return kind(stored, context, background, on_report, engine, images)
