"""Giving a cluster.yaml to the agents, and watching the hosts carry it out."""

import contextlib
import re
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import IO, TypeVar

from nodeagent.client.connection import (
    AGENT_RETURNS_WITHIN,
    PASSING,
    AgentConnection,
    AgentGone,
    route,
)
from nodeagent.client.submission import send_upload
from nodeagent.ctl.progress import ProgressDisplay
from nodeagent.ctl.screen import Json, remark
from nodeagent.errors import Refusal
from nodeagent.jobfile.archive import Packed
from nodeagent.ray.cli.hosts import match_nodes, nodes_in
from nodeagent.ray.cli.report import end_launch, state_of, step_of
from nodeagent.ray.file.mounts import pack_survey, survey
from nodeagent.ray.file.reader import ClusterFile, read_cluster_file
from nodeagent.ray.plan import RayPlan
from nodeagent.textfile import InvalidFile
from nodeagent.wording import count

LOOK_EVERY = 0.5
# Just after a change, a host may yet have to report that it has begun again.
SETTLED_LOOKS = 3
DETACHED = "\nDetached. The hosts go on; `nodeagentctl ray status` on any of them shows how far."
T = TypeVar("T")
Mounts = tuple[IO[bytes], Packed]


def hosts_of(plan: RayPlan) -> list[str]:
    """The head's comes first. A cloud file has none."""
    named = [plan.head_host, *plan.worker_hosts, *(plan.standbys or ())]
    return list(dict.fromkeys(filter(None, named)))


def read_aloud(path: Path) -> ClusterFile:
    file = read_cluster_file(path)
    for warning in file.warnings:
        remark(f"Warning: {warning}")
    return file


@contextlib.contextmanager
def packed_mounts(file: ClusterFile) -> Iterator[Mounts | None]:
    found = survey(file)
    if found.missing:
        raise InvalidFile(found.missing)
    for warning in found.warnings:
        remark(f"Warning: {warning}")
    with tempfile.TemporaryFile() as archive:
        yield (archive, pack_survey(found, archive)) if file.plan.mounts else None


class Rollout:
    def __init__(
        self,
        client: AgentConnection,
        file: ClusterFile,
        mounts: Mounts | None,
        display: ProgressDisplay,
    ) -> None:
        self._client, self._file, self._mounts, self._display = client, file, mounts, display
        self._upload: str | None = None
        self._said: set[str] = set()
        self._settled_looks = 0

    @property
    def settled(self) -> bool:
        return self._settled_looks >= SETTLED_LOOKS

    def put(self, nodes: Mapping[str, str]) -> None:
        def send() -> Json:
            # An agent that goes away may take the only copy of the upload with it.
            upload, self._upload = self._upload, None
            if self._mounts is not None and upload is None:
                archive, packed = self._mounts
                size = f"{count(packed.files, 'file')} ({packed.size / 2**20:.1f} MiB)"
                self._say_once(f"Uploading {size}.")
                upload = send_upload(self._client, archive, packed.size)
            body = {"text": self._file.text, "upload": upload, "nodes": dict(nodes)}
            answer = self._client.put(route("ray"), body)
            self._upload = upload
            return answer

        answer = self.persist(send)
        self._settled_looks = 0
        for warning in answer["warnings"]:
            # The agent reads the file too, and knows it by another name.
            if not any(_placeless(warning) == _placeless(own) for own in self._file.warnings):
                self._say_once(f"Warning: {warning}")
        changes = [change for change in answer["changes"] if change["action"] != "unchanged"]
        told = ", ".join(f"{change['service']} {change['action']}" for change in changes)
        self._say_once(f"Services: {told}." if told else "No service changes; asking the hosts.")

    def look(self, names: Mapping[str, str], skipped: Collection[str] = ()) -> Json:
        """`names` has the display's name for a node. The rows of `skipped` are someone else's."""
        ray = self.persist(lambda: self._client.get(route("ray", name=self._file.plan.name)))
        self._settled_looks = self._settled_looks + 1 if ray["settled"] else 0
        hosts = {names.get(host["host"], host["host"]): host for host in ray["hosts"]}
        self._display.keep_only({*hosts, *skipped})
        for name, host in hosts.items():
            if name not in skipped:
                self._display.show(name, state_of(host), step_of(host))
        return ray

    def persist(self, action: Callable[[], T]) -> T:
        """Through an agent's restart or an election, but not for ever."""
        give_up_at, said = time.monotonic() + AGENT_RETURNS_WITHIN, None
        while True:
            try:
                return action()
            except Refusal as refusal:
                gone = isinstance(refusal, AgentGone)
                passing = gone or refusal.code in (*PASSING, "host_silent", "outcome_unknown")
                if not passing or time.monotonic() > give_up_at:
                    raise
                if (text := "Waiting for an agent to answer." if gone else refusal.message) != said:
                    self._display.remark(said := text)
            time.sleep(LOOK_EVERY)

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._display.remark(text)


def _placeless(warning: str) -> str:
    return re.sub(r"^.*?:\d+: ", "", warning)


def apply_to_joined(client: AgentConnection, path: Path, as_json: bool) -> None:
    file = read_aloud(path)
    with packed_mounts(file) as mounts:
        status = client.get(route("status"))
        nodes = match_nodes(hosts_of(file.plan), nodes_in(status), status["node"])
        farewell = "\nThe file may have been applied; see `nodeagentctl ray status`."
        try:
            with ProgressDisplay() as display:
                rollout = Rollout(client, file, mounts, display)
                rollout.put(nodes)
                farewell = DETACHED
                ray = rollout.look({})
                while not rollout.settled:
                    time.sleep(LOOK_EVERY)
                    ray = rollout.look({})
        except KeyboardInterrupt:
            remark(farewell)
            raise
    end_launch(file.plan.name, ray, as_json)
