"""`up`: each host is brought into one cluster at its own pace, and then given the file.

Nothing is remembered between runs. Each asks the hosts what they have, and does what is missing.
"""

import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nodeagent.client.connection import AgentConnection, route
from nodeagent.ctl.screen import Json, remark
from nodeagent.errors import Refusal
from nodeagent.provision.installer import Installer
from nodeagent.provision.packages import Packages
from nodeagent.provision.relayed import FailoverConnection
from nodeagent.ray.cli.advice import after_up
from nodeagent.ray.cli.hosts import match_nodes, nodes_in
from nodeagent.ray.cli.report import end_launch, failure_lines
from nodeagent.ray.cli.rollout import (
    LOOK_EVERY,
    Mounts,
    Rollout,
    packed_mounts,
    read_aloud,
)
from nodeagent.ray.file.reader import ClusterFile
from nodeagent.ray.launcher.formation import (
    WAIT_FOR_HEAD,
    WAIT_FOR_HOSTS,
    HostObservation,
    choose_seed,
)
from nodeagent.ray.launcher.group import POLL_EVERY, HostGroup, open_group, require_hosts
from nodeagent.wording import listed

_MAX_CLUSTER_NAME = 64


def bring_up(path: Path, debs: Sequence[Path], accept_new: bool, yes: bool, as_json: bool) -> None:
    file = read_aloud(path)
    require_hosts(file, "apply")
    packages, launch = Packages.find(debs), None
    try:
        with packed_mounts(file) as mounts, open_group(file, accept_new) as group:
            launch = _Launch(file, group, packages)
            ray = launch.run(mounts, yes)
    except KeyboardInterrupt:
        remark("\nDetached. The hosts go on with what they have begun; run this again to finish.")
        raise
    except Refusal:
        for line in failure_lines(list(group.failures().values())) if launch else ():
            remark(line)
        raise
    failures = group.failures()
    good = [target for target in group.targets.values() if target.host not in failures]
    advice = after_up(path, good[0]) if good else []
    end_launch(file.plan.name, ray, as_json, list(failures.values()), launch.names(), advice)


class _Launch:
    def __init__(self, file: ClusterFile, group: HostGroup, packages: Packages) -> None:
        self._file, self._group, self._packages = file, group, packages
        self._observations = {host: HostObservation(host) for host in group.hosts}
        self._clients: dict[str, AgentConnection] = {}
        self._formed = threading.Event()
        self._token: str | None = None
        self._joined: dict[str, str] = {}
        self._members: list[AgentConnection] = []
        self._nodes: dict[str, str] = {}

    def names(self) -> dict[str, str]:
        """The file's name for each node."""
        return {node: host for host, node in reversed(self._nodes.items())}

    def run(self, mounts: Mounts | None, yes: bool) -> Json | None:
        """Gives the Ray cluster once it has settled, or None if no host got as far as a cluster."""
        self._group.start_on_each(self._install_and_join)
        seed = self._form()
        self._formed.set()
        if seed is None:
            while self._group.busy():
                time.sleep(POLL_EVERY)
            return None
        cluster = FailoverConnection(self._members)
        rollout = Rollout(cluster, self._file, mounts, self._group.display, yes)
        known = nodes_in(rollout.persist(lambda: cluster.get(route("status"))))
        self._await_first_hosts(known, running=self._file.plan.name in seed.rays)
        rollout.put(self._nodes)
        put_at = time.monotonic()
        while True:
            busy, nodes = self._group.busy(), self._match(known)
            if nodes != self._nodes and (not busy or time.monotonic() > put_at + WAIT_FOR_HOSTS):
                rollout.put(nodes)
                self._nodes, put_at = nodes, time.monotonic()
            late = {host for host in self._group.hosts if nodes.get(host) != self._nodes.get(host)}
            ray = rollout.look(self.names(), busy | late | set(self._group.failures()))
            if rollout.settled and not busy:
                return ray
            time.sleep(LOOK_EVERY)

    def _install_and_join(self, host: str, installer: Installer) -> None:
        """On the host's own thread."""
        self._observations[host] = HostObservation(host, is_fresh=not installer.has_nodeagent)
        installer.install(self._packages)
        self._group.step(host, "asking the agent")
        self._clients[host] = client = installer.connect(start=True)
        if said := installer.join_group(self._group.targets[host]):
            self._group.display.remark(f"{host}: {said}.")
        observation = _observe(host, client)
        self._group.step(host, "waiting to join")
        self._observations[host] = observation
        self._formed.wait()
        if host in self._joined or host in self._group.failures():
            return
        if self._token is None:
            remedy = "take it out with `nodeagentctl leave` there, or out of this file"
            raise Refusal(
                "other_cluster",
                f"It is in a cluster that runs {listed(observation.rays)}; {remedy}.",
            )
        self._group.step(host, "joining")
        # The token travels in the relay's input, never on a command line.
        self._record_join(host, client.post(route("join"), {"token": self._token})["node"])

    def _record_join(self, host: str, node: str) -> None:
        self._group.step(host, f"joined as {node}")
        self._members.append(self._clients[host])
        self._joined[host] = node

    def _form(self) -> HostObservation | None:
        """Founds a cluster if there is none. Gives the host whose cluster it is."""
        name, since = self._file.plan.name, time.monotonic()
        while True:
            self._group.busy()
            failed = self._group.failures()
            hosts = [replace(it, failed=it.host in failed) for it in self._observations.values()]
            if self._group.prompter.is_asking or not any(host.node for host in hosts):
                since = time.monotonic()
            seed = choose_seed(name, hosts, time.monotonic() - since)
            if seed is not None and seed.node is not None:
                client = self._clients[seed.host]
                try:
                    if seed.peers:
                        answer = client.get(route("token"))
                    else:
                        self._group.step(seed.host, "founding the cluster")
                        answer = client.post(route("init"), {"name": name[:_MAX_CLUSTER_NAME]})
                except Refusal as refusal:
                    self._group.fail(seed.host, refusal)
                    continue
                self._token = answer["token"]
                self._record_join(seed.host, seed.node)
                return seed
            if all(host.failed or host.node for host in hosts):
                return None
            time.sleep(POLL_EVERY)

    def _await_first_hosts(self, known: list[Json], running: bool) -> None:
        """Most hosts join within a moment, and one file for all spares Ray a change for each."""
        since = time.monotonic()
        while True:
            busy, waited = self._group.busy(), time.monotonic() - since
            self._nodes = self._match(known)
            # A node that works for Ray must not be let go because its host has yet to say its name.
            nameless = [
                host for host in busy - set(self._nodes) if not self._observations[host].is_fresh
            ]
            present = {node["name"] for node in known if node["state"] not in ("left", "off")}
            unmatched = present - set(self._nodes.values())
            in_doubt = running and bool(nameless) and bool(unmatched)
            head_is_late = self._group.hosts[0] in busy - set(self._nodes)
            patience = WAIT_FOR_HEAD if head_is_late and not running else WAIT_FOR_HOSTS
            if not busy or (waited > patience and not in_doubt):
                return
            time.sleep(POLL_EVERY)

    def _match(self, known: list[Json]) -> dict[str, str]:
        """A host that SSH does not reach may be in the cluster all the same."""
        joined, failures = dict(self._joined), self._group.failures()
        others = [
            host
            for host in self._group.hosts
            if host not in joined
            if host not in failures or failures[host].code != "other_cluster"
        ]
        free = [node for node in known if node["name"] not in joined.values()]
        nodes = joined | match_nodes(others if free else [], free, None, self._group.addresses_of)
        return {host: nodes[host] for host in self._group.hosts if host in nodes}


def _observe(host: str, client: AgentConnection) -> HostObservation:
    status = client.get(route("status"))
    if status["cluster"] is None:
        return HostObservation(host, node=status["node"])
    peers = frozenset([status["node"], *(node["name"] for node in status["nodes"])])
    # An agent of the last release has one at most.
    rays = status.get("ray_clusters") or filter(None, [status["ray"]])
    return HostObservation(
        host, node=status["node"], peers=peers, rays=tuple(it["name"] for it in rays)
    )
