"""`ray/` in the state folder: what a host's Ray parts share with each other and with its agent."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from nodeagent.codec import Codec
from nodeagent.exec.progress import TaskProgress, read_json
from nodeagent.ray.config import Part
from nodeagent.ray.plan import Ports

LABEL = "nodeagent.ray"
"""On our containers. Its value is the cluster's instance."""


@dataclass(frozen=True, slots=True)
class PartProgress(TaskProgress):
    """With what the other parts read there, and what the part must know after a restart."""

    claim: str | None = None
    """Redis: `EPOCH/RANDOM` while it is the primary. It changes when Redis restarts."""
    failures: int = 0
    reached: tuple[str, ...] = ()
    """These two count from when it was last ready."""
    config: str = ""
    """The digest of the last one that it was sent."""
    lineage: str | None = None
    state_lost_at: float | None = None
    """A worker: the line of Ray's state that it joined, and when one last gave way to another."""
    started_with: Ports | None = None
    """The head: what its `ray start` asked for."""


@dataclass(frozen=True, slots=True)
class StandbyFacts:
    """What the agent of a standby tells its Redis and its head."""

    standby_ips: tuple[str, ...] = ()
    load_wanted: bool = False
    """Pools or idle workers follow Ray's load, so the head has to read it."""
    absent_ips: tuple[str, ...] = ()
    """Of the standbys that are silent or draining."""


PART_PROGRESS: Codec[PartProgress] = Codec(PartProgress)
STANDBY_FACTS: Codec[StandbyFacts] = Codec(StandbyFacts)


class ClusterFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.facts_file, self.load_file = path / "facts", path / "load.json"
        self.node_id_file = path / "node-id"
        self.driver_socket = path / "door"
        self.uses_docker = path / "uses-docker"
        """Made before the first container is."""
        self.uploads = path / "uploads"
        """The `file_mounts` of edits, by their digests. A task has only those of its start."""

    def update_file(self, task: str) -> Path:
        """The agent writes it, under the name of the task's folder.

        The part answers in one with `.progress` for its ending.
        """
        return self.path / "updates" / f"{task}.update"

    def facts(self) -> StandbyFacts:
        return read_json(self.facts_file, STANDBY_FACTS) or StandbyFacts()

    def progress_file(self, part: Part) -> Path:
        return self.path / f"{part}.progress"

    def progress(self, part: Part) -> PartProgress | None:
        return read_json(self.progress_file(part), PART_PROGRESS)

    def link_progress(self, part: Part, target: Path) -> None:
        link = self.progress_file(part)
        # After a restart it is there, and the disk may be full.
        if link.resolve() != target.resolve():
            link.unlink(missing_ok=True)
            link.symlink_to(target)

    def retry_request(self, part: Part) -> Path:
        """A file that tells a failed part to try again. The part removes it."""
        return self.path / f"{part}.nudge"


class RayFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.files = path / "files"
        """Copies of `file_mounts` for containers. People write there, so they are never removed."""
        self._clusters = path / "clusters"

    def cluster(self, instance: str) -> ClusterFolder:
        return ClusterFolder(self._clusters / instance)

    def instances(self) -> list[str]:
        return os.listdir(self._clusters) if self._clusters.is_dir() else []

    def make(self, instance: str) -> ClusterFolder:
        for folder in (self.path, self.files, self._clusters, self._clusters / instance):
            make_passable(folder)
        return self.cluster(instance)


def make_passable(folder: Path) -> None:
    with contextlib.suppress(FileExistsError):
        folder.mkdir()
        folder.chmod(0o711)
