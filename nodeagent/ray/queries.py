"""What agents ask each other about Ray."""

from dataclasses import dataclass

from nodeagent.daemon.calls import Service
from nodeagent.daemon.queries import LedgerQuery
from nodeagent.model.hosts import Host
from nodeagent.model.launch import AttemptKey, Owner
from nodeagent.pools.records import RayTerms
from nodeagent.ray.config import Part, RayCluster
from nodeagent.ray.launched import LaunchedFile
from nodeagent.ray.load import Load
from nodeagent.ray.plan import FileMount, Ports
from nodeagent.ray.report import RayReport


@dataclass(frozen=True, slots=True)
class GetRay(LedgerQuery):
    """The answer has a `Ray` for each cluster, oldest first, or one that is empty."""

    with_report: bool = False
    name: str | None = None
    """The only one that needs a report."""


@dataclass(frozen=True, slots=True)
class RayService:
    job: str
    name: str
    owner: Owner
    part: Part
    hosts: tuple[str, ...]
    cancelled: bool = False
    nodes: tuple[str, ...] = ()
    """The ids of those that it runs on."""
    instance: str = ""
    attempts: tuple[AttemptKey, ...] = ()
    """One for each of `nodes`. A leader of the last release gives none."""


@dataclass(frozen=True, slots=True)
class Ray:
    cluster: RayCluster | None = None
    """None when there is none, or it is being taken down."""
    services: tuple[RayService, ...] = ()
    standby_ips: tuple[str, ...] = ()
    report: RayReport | None = None
    leaving: str | None = None
    """The name of a cluster that is being taken down."""
    pooled: tuple[Host, ...] = ()
    """The pools' hosts, as they will be once on. Only with a report."""
    terms: RayTerms | None = None
    users: tuple[str, ...] = ()
    follows_head: bool = False
    script_ports: Ports | None = None
    absent_ips: tuple[str, ...] = ()
    """Of the standbys that are silent or draining."""
    mounts: tuple[FileMount, ...] = ()
    launched: LaunchedFile | None = None
    """Of the hosts, so it comes with the first, as `pooled` does."""

    @property
    def name(self) -> str | None:
        return self.cluster.name if self.cluster else self.leaving

    def hosts_of(self, part: Part) -> tuple[str, ...]:
        wanted = (each for each in self.services if each.part is part and not each.cancelled)
        return tuple(host for service in wanted for host in service.hosts)


@dataclass(frozen=True, slots=True)
class GetLoad:
    instance: str


@dataclass(frozen=True, slots=True)
class Release:
    instance: str
    token: str


@dataclass(frozen=True, slots=True)
class Released:
    idle: bool


@dataclass(frozen=True, slots=True)
class Instances:
    instances: tuple[str, ...] = ()
    """An agent of the last release names none, and means all."""

    def covers(self, instance: str) -> bool:
        return not self.instances or instance in self.instances


@dataclass(frozen=True, slots=True)
class Empty:
    pass


RAY = Service("ray", GetRay, Ray)
LOAD = Service("ray.load", GetLoad, Load)
RELEASE = Service("ray.release", Release, Released)
"""Has Ray end this host's worker, which it does only if that is idle."""
RETRY = Service("ray.nudge", Instances, Empty)
"""Has this host's failed parts try again now."""
SWEEP = Service("ray.sweep", Instances, Empty)
"""Answers once nothing of a cluster that was taken down is left on this host."""
