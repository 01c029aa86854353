"""All that is done for a Ray cluster of the last release, whose only record was its services.

- While the ledger is at level 1, such a cluster can be applied unchanged, and taken down.
- At level 2 the leader carries it over into a record. No spec changes, so nothing restarts.
- Its parts go on running that release's code, which has its own files for the head and for its
  progress. The agent writes the first for them, and reads the second.
"""

import contextlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TypeVar

from nodeagent.codec import Codec, Malformed
from nodeagent.daemon.cluster import Cluster
from nodeagent.errors import Refusal
from nodeagent.exec.progress import HeadNotice, replace_unsynced, write_json
from nodeagent.levels import at_level
from nodeagent.model.launch import Assignment
from nodeagent.model.reports import Progress
from nodeagent.ray.commands import BY_AN_AGENT, SetRayCluster
from nodeagent.ray.config import VARIABLE, Part, PartConfig
from nodeagent.ray.folder import PartProgress, RayFolder, StandbyFacts
from nodeagent.ray.load import LOAD_FILE
from nodeagent.ray.queries import Ray
from nodeagent.ray.reconcile import updated_cluster
from nodeagent.ray.record import RECORDS, RayRecord, RayRecords, record_of, services_by_cluster
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.command import Command
from nodeagent.state.job_commands import Submit

T = TypeVar("T")


async def is_unchanged(cluster: Cluster, command: SetRayCluster, ray: Ray) -> bool:
    """A Submit under the id of a job changes nothing, and is refused if its spec differs."""
    running = {service.name: service for service in ray.services if not service.cancelled}
    names = {wanted.spec.name for wanted in command.services}
    if ray.cluster is None or command.users or running.keys() != names:
        return False
    try:
        for wanted in command.services:
            config = wanted.role.config(
                updated_cluster(command.cluster, RayRecord(ray.cluster, {}))
            )
            launch = replace(wanted.spec.launch, env={VARIABLE: config.packed()})
            old = running[wanted.spec.name or ""]
            await cluster.submit(Submit(old.job, old.owner, replace(wanted.spec, launch=launch)))
    except Refusal as refusal:
        if refusal.code != "key_reused":
            raise
        return False
    return replace(at_level(command.terms, 1), instance=ray.cluster.instance) == ray.terms


@dataclass(frozen=True, slots=True)
class CarryOverRay(Command):
    """It also follows what a host with that release, or a `cancel`, has since done to a service."""

    PERMISSION = BY_AN_AGENT
    LEVEL = 2

    def apply(self, state: ClusterState, at: float) -> None:
        RECORDS.put(state, records_from_services(state))


def records_from_services(state: ClusterState) -> RayRecords:
    clusters = services_by_cluster(state)
    return RayRecords({name: record_of(state, services) for name, services in clusters.items()})


@dataclass(frozen=True, slots=True)
class OldHeadNotice(HeadNotice):
    standby_ips: tuple[str, ...] = ()
    has_pools: bool = False


@dataclass(frozen=True, slots=True)
class OldProgress:
    progress: Progress
    freshness: tuple[int, ...] = ()
    claim: str | None = None


_OLD_HEAD_NOTICE: Codec[OldHeadNotice] = Codec(OldHeadNotice)
_OLD_PROGRESS: Codec[OldProgress] = Codec(OldProgress)


def is_old(part: Assignment) -> bool:
    return "nodeagent.raycluster.parts" in part.launch.command


def lacks_its_files(progress: Progress) -> bool:
    """To start Ray again, an old part copies files from its package, which the upgrade removed."""
    return progress.reason.code == "host_error" and "/raycluster/parts/" in progress.reason.message


class OldParts:
    def __init__(self, folder: RayFolder) -> None:
        self._folder = folder
        self._copied: dict[Path, object] = {}

    def translate(
        self, parts: Iterable[tuple[PartConfig, Assignment]], notice: HeadNotice
    ) -> list[Progress]:
        """Blocks."""
        found = []
        for config, assignment in parts:
            folder = self._folder.cluster(config.cluster.instance)
            with contextlib.suppress(OSError):
                self._tell(notice, folder.facts())
            if config.part is Part.HEAD and (load := _read(folder.path / "load", LOAD_FILE)):
                self._copy(folder.load_file, load)
            old = _read(folder.path / f"{config.part}.board", _OLD_PROGRESS)
            if old and (said := old.progress).key == assignment.key:
                found.append(replace(said, freshness=old.freshness))
                new = PartProgress(said.reason.message, said.reason.code, claim=old.claim)
                new = replace(new, failed=said.failed, output=said.output)
                self._copy(folder.progress_file(config.part), new)
        return found

    def _tell(self, notice: HeadNotice, facts: StandbyFacts) -> None:
        path = self._folder.path / "outlook"
        told = _read(path, _OLD_HEAD_NOTICE) or OldHeadNotice()
        news = replace(told, **asdict(notice))
        if facts.standby_ips:
            news = replace(news, standby_ips=facts.standby_ips, has_pools=facts.load_wanted)
        # An agent that was just upgraded knows of no head, and must not cut off a good one.
        if notice.head_ip is not None and news != told:
            replace_unsynced(path, _OLD_HEAD_NOTICE.encode(news))

    def _copy(self, path: Path, record: object) -> None:
        if self._copied.get(path) != record:
            with contextlib.suppress(OSError):
                write_json(path, record)
                self._copied[path] = record


def _read(path: Path, codec: Codec[T]) -> T | None:
    try:
        return codec.decode(path.read_bytes())
    except (OSError, Malformed):
        return None
