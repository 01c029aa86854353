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
from nodeagent.ctl.progress import ProgressDisplay, StepState
from nodeagent.ctl.screen import Json, remark
from nodeagent.errors import Refusal
from nodeagent.jobfile.archive import Packed
from nodeagent.ray.cli.advice import after_apply
from nodeagent.ray.cli.consent import require_consent
from nodeagent.ray.cli.hosts import match_nodes, nodes_in
from nodeagent.ray.cli.report import Failure, end_launch, failure_lines, state_of, step_of
from nodeagent.ray.config import ENDS_WORK
from nodeagent.ray.file.credentials import text_for_hosts
from nodeagent.ray.file.mounts import find_key, pack_survey, survey
from nodeagent.ray.file.reader import ClusterFile, read_cluster_file
from nodeagent.ray.plan import RayPlan
from nodeagent.ssh.config import SshTarget
from nodeagent.textfile import InvalidFile
from nodeagent.wording import count

LOOK_EVERY = 0.5
# Just after a change, a host may yet have to report that it has begun again.
SETTLED_LOOKS = 3
DETACHED = "\nDetached. The hosts go on; `nodeagentctl ray status` on any of them shows how far."
# `put` sends the upload again after any failure.
_MAY_PASS = (*PASSING, "host_silent", "outcome_unknown", "no_upload")
T = TypeVar("T")
Mounts = tuple[IO[bytes], Packed]


def hosts_of(plan: RayPlan) -> list[str]:
    """The head's comes first. A cloud file has none."""
    named = [plan.head_host, *plan.worker_hosts, *(plan.standbys or ())]
    return list(dict.fromkeys(filter(None, named)))


def targets_of(file: ClusterFile) -> list[SshTarget]:
    """The head's comes first."""
    plan, key = file.plan, find_key(file)
    return [
        SshTarget(host, plan.user, key=key, proxy_command=plan.proxy_command)
        for host in hosts_of(plan)
    ]


def warn_of(file: ClusterFile) -> None:
    """Which warnings are true of a cloud's file, only the cluster can say."""
    for warning in () if file.launched else file.warnings:
        remark(f"Warning: {warning}")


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
        yes: bool,
        cloud: str | None = None,
    ) -> None:
        """`cloud` is a packed CloudLaunch, with which the head launches the file's hosts."""
        self._client, self._file, self._mounts, self._display = client, file, mounts, display
        self._yes, self._cloud, self._nodes = yes, cloud, dict[str, str]()
        self._agreed: list[str] = []
        self._edit: str | None = None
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
            body = {"text": text_for_hosts(self._file), "upload": upload, "nodes": self._nodes}
            # An agent of the last release refuses a key that it does not know.
            body |= {"cloud": self._cloud} if self._cloud else {}
            consent = {"yes": self._yes, "agreed": self._agreed}
            answer = self._client.put(
                route("ray"), body | (consent if any(consent.values()) else {})
            )
            self._upload = upload
            return answer

        self._nodes = dict(nodes)
        try:
            answer = persist(send, self._display)
        except Refusal as refusal:
            if refusal.code != ENDS_WORK:
                raise
            return self._ask_and_put(refusal.message)
        self._settled_looks, self._edit = 0, answer.get("edit")
        read = self._file.for_launch() if answer.get("launched") else self._file
        for warning in read.warnings if self._file.launched else ():
            self._say_once(f"Warning: {warning}")
        for warning in answer["warnings"]:
            # The agent reads the file too, and knows it by another name.
            if not any(_placeless(warning) == _placeless(own) for own in read.warnings):
                self._say_once(f"Warning: {warning}")
        changes = [change for change in answer["changes"] if change["action"] != "unchanged"]
        told = ", ".join(f"{change['service']} {change['action']}" for change in changes)
        if self._edit:
            self._say_once("Trying the change beside the running cluster, before anything stops.")
        else:
            self._say_once(
                f"Services: {told}." if told else "No service changes; asking the hosts."
            )

    def _ask_and_put(self, what_ends: str) -> None:
        require_consent(self._display, what_ends, "End that work?", ENDS_WORK)
        self._agreed.append(what_ends.partition("\n")[0])
        self.put(self._nodes)

    def _follow_edit(self, ray: Json) -> None:
        edit = ray["edit"] or {"id": None}
        if edit["id"] != self._edit:
            raise Refusal(
                "edit_replaced", f"Another file for {ray['name']} has been applied since."
            )
        if edit["state"] == "applied":
            self._say_once("The trial has passed; applying the change.")
        elif edit["state"] == "failed" and not edit["steps"]:
            failures = [Failure(**it | {"output": tuple(it["output"])}) for it in edit["failures"]]
            if failures[0].code != ENDS_WORK:
                lines = failure_lines(failures) if failures[0].host else [failures[0].message]
                left = f"The change was not applied, and {ray['name']} runs on as it was."
                raise Refusal("edit_failed", "\n".join([*lines, left]))
            self._ask_and_put(failures[0].message)

    def look(self, names: Mapping[str, str], skipped: Collection[str] = ()) -> Json:
        """`names` has the display's name for a node. The rows of `skipped` are someone else's."""
        target = route("ray", name=self._file.plan.name)
        ray = persist(lambda: self._client.get(target), self._display)
        self._settled_looks = self._settled_looks + 1 if ray["settled"] else 0
        if self._edit:
            self._follow_edit(ray)
        steps = (ray.get("edit") or {}).get("steps", {})
        hosts = {names.get(host["host"], host["host"]): host for host in ray["hosts"]}
        self._display.keep_only({*hosts, *skipped})
        for name, host in hosts.items():
            if name in skipped:
                continue
            if step := steps.get(host["host"]):
                self._display.show(name, StepState.WORKING, step)
            else:
                self._display.show(name, state_of(host), step_of(host))
        return ray

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._display.remark(text)


def persist(action: Callable[[], T], display: ProgressDisplay) -> T:
    """Through an agent's restart or an election, but not for ever."""
    give_up_at, said = time.monotonic() + AGENT_RETURNS_WITHIN, None
    while True:
        try:
            return action()
        except Refusal as refusal:
            gone = isinstance(refusal, AgentGone)
            passing = gone or refusal.code in _MAY_PASS
            if not passing or time.monotonic() > give_up_at:
                raise
            if (text := "Waiting for an agent to answer." if gone else refusal.message) != said:
                display.remark(said := text)
        time.sleep(LOOK_EVERY)


def _placeless(warning: str) -> str:
    return re.sub(r"^.*?:\d+: ", "", warning)


def apply_to_joined(client: AgentConnection, path: Path, as_json: bool, yes: bool) -> None:
    warn_of(file := read_cluster_file(path))
    with packed_mounts(file) as mounts:
        status = client.get(route("status"))
        own_node = None if client.is_remote else status["node"]
        nodes = match_nodes(hosts_of(file.plan), nodes_in(status), own_node)
        farewell = "\nThe file may have been applied; see `nodeagentctl ray status`."
        try:
            with ProgressDisplay() as display:
                rollout = Rollout(client, file, mounts, display, yes)
                rollout.put(nodes)
                farewell = DETACHED
                ray = rollout.look({})
                while not rollout.settled:
                    time.sleep(LOOK_EVERY)
                    ray = rollout.look({})
        except KeyboardInterrupt:
            remark(farewell)
            raise
    end_launch(file.plan.name, ray, as_json, advice=after_apply(ray, client.is_remote))


def stop_ray(client: AgentConnection, name: str) -> Json | None:
    """None if this cluster has no such Ray cluster."""
    try:
        return client.call("DELETE", route("ray", name=name))
    except Refusal as refusal:
        if refusal.code != "no_ray_cluster":
            raise
        return None
