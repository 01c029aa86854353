"""This host's Ray worker, as a driver's job sees it: waiting for it, and why it is not there.

- The wait has no limit while the worker is on its way, which may be a place in the queue for GPUs.
- It ends at once when the cluster is taken down, also if another has got its name since.
"""

import asyncio
import json
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nodeagent import clock
from nodeagent.client.connection import AgentConnection, default_socket, route
from nodeagent.errors import Refusal
from nodeagent.ray.config import FOLDER_VARIABLE, VARIABLE, Part, RayCluster
from nodeagent.ray.folder import RayFolder
from nodeagent.ray.parts.driver_socket import connect

NO_WORKER = 125
"""The exit code."""
MENDED_WITHIN = 300.0
ASK_EVERY = 3.0
_TRY_EVERY = 0.5


def job_variables() -> dict[str, str]:
    """What the job adds to the environment that `ray start` had."""
    prefix = f"{VARIABLE}_ENV_"
    env = {n.removeprefix(prefix): value for n, value in os.environ.items() if n.startswith(prefix)}
    return env | {name: os.environ[name] for name in ("NODEAGENT_JOB_ID", "NODEAGENT_NODE")}


class LocalWorker:
    def __init__(self, cluster: RayCluster, say: Callable[[str], object]) -> None:
        self._cluster, self._say, self.host = cluster, say, os.environ["NODEAGENT_NODE"]
        self._folder = RayFolder(Path(os.environ[FOLDER_VARIABLE])).cluster(cluster.instance)
        self._has_folder = False
        self._name = f"Ray's worker on {self.host}"
        self._remedy = f"`nodeagentctl ray status --cluster {cluster.name}` says why."

    async def connect(self, stdin: int, stdout: int) -> socket.socket:
        """The exit code will come on the socket."""
        said, coming = None, False
        ask_at = hoped_at = clock.now()
        while not (link := connect(self._folder, self._cluster.token, stdin, stdout)):
            if clock.now() >= ask_at:
                # While the agent is away, its last word stands.
                why, coming = self._look() or (None, coming)
                ask_at = clock.now() + ASK_EVERY
                if said is None or why not in (None, said):
                    said = why or ""
                    self._say(f"nodeagent: waiting for {self._name}" + (f": {why}" if why else ""))
                if coming:
                    hoped_at = clock.now()
                elif clock.now() - hoped_at > MENDED_WITHIN:
                    raise Refusal("no_ray_worker", f"{self._name} is not up; {self._remedy}")
            await asyncio.sleep(_TRY_EVERY)
        return link

    def stopped(self, what: str) -> Refusal:
        try:
            self._look()
        except Refusal as gone:
            return gone
        message = f"{self._name} stopped, and the {what} with it; {self._remedy}"
        return Refusal("ray_worker_stopped", message)

    def _look(self) -> tuple[str, bool] | None:
        """Why the worker is not up, and whether it is on its way. Raises if it never will be."""
        name = self._cluster.name
        taken_down = Refusal("no_ray_cluster", f"The Ray cluster {name} was taken down.")
        had_folder, self._has_folder = self._has_folder, os.path.exists(self._folder.path)
        try:
            ray = self._ask("ray")
            is_ours = self._ask("ray", "token")["token"] == self._cluster.token
        except Refusal as refusal:
            if refusal.code == "no_ray_cluster":
                raise taken_down from None
            # The job's owner need not have the use of this host's agent.
            if had_folder and not self._has_folder:
                message = f"The Ray cluster {name} was taken down, or no longer uses {self.host}."
                raise Refusal("no_ray_cluster", message) from None
            return None
        if not is_ours:
            raise taken_down
        if self.host in ray.get("idle", ()):
            return "it was idle, and has given its GPUs back", True
        for host in ray["hosts"]:
            for part in host["parts"]:
                if (host["host"], part["part"]) == (self.host, Part.WORKER):
                    message = "it takes no driver yet" if part["ready"] else part["message"]
                    return message, not (part["failed"] or part["ready"])
        message = f"The Ray cluster {name} no longer has a worker on {self.host}."
        raise Refusal("no_ray_worker", message)

    def _ask(self, *path: str) -> Any:
        agent = AgentConnection(os.environ.get("NODEAGENT_SOCKET") or default_socket())
        with agent.open("GET", route(*path, name=self._cluster.name), timeout=ASK_EVERY) as answer:
            return json.load(answer)
