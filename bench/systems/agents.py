"""nodeagent, with its defaults."""

import functools
import socket
from typing import Any

from bench.results import ROOT
from bench.systems.base import Scheduler
from bench.systems.endpoint import PATIENCE, Endpoint
from bench.systems.views import Views
from tests.agents.rig import Cluster
from tests.system.testbed import Host, start_engines

PACKAGED = "/usr/bin/python3"
"""With the distribution's libraries, as the package runs."""
AT_A_TIME = 5
WAITING_JOB = {"command": ["/bin/sh", "-c", "true"], "labels": {"rack": "none"}}


class Nodeagent(Scheduler):
    def __init__(
        self, size: int, joined: bool = True, docker: bool = False, python: str = PACKAGED
    ) -> None:
        super().__init__(size)
        self.name, self._joined, self._docker, self._python = "nodeagent", joined, docker, python

    @functools.cached_property
    def views(self) -> Views:
        return Views(self, r"node (?:alive|(?P<dead>failed)) .* node=(?P<name>\S+)")

    def launch(self, host: Host) -> None:
        agent = self.cluster[host.name]
        agent.program = (self._python, "-m", "nodeagent")
        agent.launch()
        self.processes[host] = agent.process

    def form(self) -> None:
        self.cluster = Cluster(self.network.folder)
        if self._docker:
            start_engines(self.hosts)
        for start in range(0, self.size, AT_A_TIME):
            for host in (batch := self.hosts[start : start + AT_A_TIME]):
                host.environment |= {"NODEAGENT_FINGERPRINT": host.mac, "PYTHONPATH": str(ROOT)}
                self.cluster.add(host=host)
                self.launch(host)
            for host in batch:
                self.cluster[host.name].await_socket()
        self._token = self.endpoint(self.hosts[0]).call("/v1/init", {})["token"]
        if self._joined:
            for host in self.hosts[1:]:
                self.join(host)
            self.settle()

    def join(self, host: Host) -> object:
        return self.endpoint(host).call("/v1/join", {"token": self._token})

    def settle(self) -> None:
        def well(host: Host) -> bool:
            status = self.endpoint(host).call("/v1/status")
            return (
                [node["state"] for node in status["nodes"]] == ["alive"] * self.size
                and status["bearable_failures"] == (1 if self.size < 7 else 2)
                and status["leader"] == (status["head"] or {}).get("name", "")
                and {problem["code"] for problem in status["problems"]} <= {"no_host_can_run"}
            )

        for host in self.hosts:
            self.patiently(functools.partial(well, host), f"{host.name} to be well")

    def _socket(self, host: Host) -> str:
        return str(self.cluster[host.name].socket)

    def endpoint(self, host: Host) -> Endpoint:
        path = self._socket(host)

        def connect() -> socket.socket:
            link = socket.socket(socket.AF_UNIX)
            try:
                link.connect(path)
            except OSError:
                link.close()
                raise
            link.settimeout(PATIENCE)
            return link

        return Endpoint(connect)

    def status(self) -> Any:
        ended = {host for host, process in self.processes.items() if process.poll() is not None}
        host = next(host for host in self.hosts if host not in ended)
        return self.endpoint(host).call("/v1/status")

    def voters(self) -> list[Host]:
        return [self.cluster[node["name"]].host for node in self.status()["nodes"] if node["voter"]]

    def leader(self) -> Host:
        return self.cluster[self.patiently(lambda: self.status()["leader"], "a leader")].host

    def write(self, endpoint: Endpoint) -> Any:
        return endpoint.call("/v1/jobs", WAITING_JOB)

    def submit(self, endpoint: Endpoint, script: str, service: bool = False, **keys: Any) -> None:
        if service:
            others = set(self.hosts) - set(self.voters())
            keys |= {"service": True, "hosts": [host.name for host in others]}
        endpoint.call("/v1/jobs", {"command": ["/bin/sh", "-c", script], **keys})

    def succeeded(self) -> int:
        return int(self.status()["jobs"].get("succeeded", 0))

    def status_command(self) -> list[object]:
        words = ("-m", "nodeagent.nodeagentctl", "--socket", self.cluster[-1].socket, "status")
        return [self._python, *words, "--all"]
