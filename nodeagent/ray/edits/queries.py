"""What agents ask each other about an edit."""

from dataclasses import dataclass, field

from nodeagent.daemon.calls import Service
from nodeagent.daemon.queries import LedgerQuery
from nodeagent.model.launch import AttemptKey
from nodeagent.ray.record import Consent, WantedCluster
from nodeagent.ray.updates import PartUpdate, UpdateProgress


@dataclass(frozen=True, slots=True)
class PreviewEdit(LedgerQuery):
    wanted: WantedCluster | None = None
    consent: Consent = field(default_factory=Consent)


@dataclass(frozen=True, slots=True)
class EditPreview:
    actions: dict[str, str]
    """What would become of each service."""
    restarted: tuple[str, ...] = ()
    needs_trial: bool = False
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class TaskUpdate:
    key: AttemptKey
    update: PartUpdate


@dataclass(frozen=True, slots=True)
class HostUpdate:
    tasks: tuple[TaskUpdate, ...]
    """All of one cluster's on that host."""


@dataclass(frozen=True, slots=True)
class GetWork:
    instance: str
    token: str


@dataclass(frozen=True, slots=True)
class RayWork:
    """A job, an actor or a session, as Ray lists it."""

    what: str
    ip: str
    on_head: bool = False
    has_tasks: bool = False
    """They may be on any worker."""


PREVIEW = Service("ray.preview", PreviewEdit, EditPreview)
"""It refuses an edit that would end work, unless that is agreed."""
UPDATE = Service("ray.update", HostUpdate, UpdateProgress)
"""It has a reply for each task."""
WORK = Service("ray.work", GetWork, RayWork)
