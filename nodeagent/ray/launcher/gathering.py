"""Bringing a group's hosts into one cluster, each at its own pace."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace

from nodeagent.client.connection import AgentConnection, route
from nodeagent.errors import Refusal
from nodeagent.provision.installer import Installer
from nodeagent.provision.relayed import FailoverConnection
from nodeagent.ray.launcher.formation import HostObservation, choose_seed
from nodeagent.ray.launcher.group import POLL_EVERY, HostGroup
from nodeagent.wording import listed

_MAX_CLUSTER_NAME = 64


class Gathering:
    def __init__(
        self, name: str, group: HostGroup, install: Callable[[str, Installer], None]
    ) -> None:
        """The hosts begin at once, and wait for `form` before they join."""
        self._name, self._group, self._install = name, group, install
        self.observations = {host: HostObservation(host) for host in group.hosts}
        self.joined: dict[str, str] = {}
        """Each host's node."""
        self._clients: dict[str, AgentConnection] = {}
        self._formed = threading.Event()
        self._token: str | None = None
        self._members: list[AgentConnection] = []
        self.cluster = FailoverConnection(self._members)
        """Usable once `form` has given a host."""
        group.start_on_each(self._install_and_join)

    def hosts(self) -> list[HostObservation]:
        self._group.busy()
        failed = self._group.failures()
        return [replace(it, failed=it.host in failed) for it in self.observations.values()]

    def form(self) -> HostObservation | None:
        """Founds a cluster if there is none. Gives the host whose cluster it is."""
        seed = self._find_seed()
        self._formed.set()
        return seed

    def _install_and_join(self, host: str, installer: Installer) -> None:
        """On the host's own thread."""
        self.observations[host] = HostObservation(host, is_fresh=not installer.has_nodeagent)
        self._install(host, installer)
        self._group.step(host, "asking the agent")
        self._clients[host] = client = installer.connect(start=True)
        if said := installer.join_group(self._group.targets[host]):
            self._group.display.remark(f"{host}: {said}.")
        observation = _observe(host, client)
        self._group.step(host, "waiting to join")
        self.observations[host] = observation
        self._formed.wait()
        if host in self.joined or host in self._group.failures():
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
        self.joined[host] = node

    def _find_seed(self) -> HostObservation | None:
        name, since = self._name, time.monotonic()
        while True:
            hosts = self.hosts()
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
