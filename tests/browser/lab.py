"""The cluster that the browser tests share, on hosts with no route out."""

import itertools
import os
import subprocess
import sys

from nodeagent.client.connection import route
from tests.agents.rig import CTL, ROOT
from tests.agents.test_permissions import call_as_nobody
from tests.browser.chromium import Chromium, Tab
from tests.standins import StandInProcess
from tests.waiting import wait_for

MARKUP = "<img src=x onerror=document.title=1></script>\"'&amp;"
LABEL = MARKUP.replace("=", ":")
# That user can reach neither the project nor the agent's folder.
_AS_NOBODY = """
import encodings.idna, os, pwd, sys
from nodeagent.client.connection import AgentConnection
from nodeagent.ctl.dashboard import dashboard
agent = AgentConnection(f"/proc/self/fd/{os.open(sys.argv[1], os.O_PATH)}")
os.chmod(sys.argv[1], 0o666)
os.setuid(pwd.getpwnam("nobody").pw_uid)
dashboard(["--port", "0"], obj=agent)
"""


class Lab:
    """Three voters with 8 GPUs each, and `desk`, which has the browser and a GPU in outside use."""

    def __init__(self, network, cluster):
        hosts = [network.add_host(f"gpu-0{number}", gpus=8) for number in (1, 2, 3)]
        desk = network.add_host("desk", gpus=1)
        desk.nvidia_smi.gpus[0].processes = [StandInProcess(os.getpid(), "blender")]
        desk.nvidia_smi.publish()
        self.kernel_log = network.folder / "kern.log"
        self.kernel_log.touch()
        self.cluster, self._folder, self._numbers = cluster, network.folder, itertools.count()
        self.browser = Chromium(desk)
        for host in hosts:
            log = str(self.kernel_log) if host is hosts[-1] else "off"
            cluster.add(host=host, head_priority=1, kernel_log=log)
        cluster.add(host=desk, head_priority=0, kernel_log="off", labels={"note": LABEL})
        *self.voters, self.desk = cluster.form(init={"name": "lab"})
        self.url = self.serve(port=0)[1]
        self.tabs = []

    def serve(self, port=0, as_nobody=False):
        """Starts `nodeagentctl dashboard`, and gives its process and its address."""
        words = (*CTL, "--socket", self.desk.socket, "dashboard", "--port", port)
        if as_nobody:
            words = (sys.executable, "-c", _AS_NOBODY, self.desk.socket)
        process = self.desk.host.spawn(
            *words, log="dashboard", stdout=subprocess.PIPE, env={"PYTHONPATH": str(ROOT)}
        )
        return process, process.stdout.readline().decode().strip()

    def open(self, place="", url=None):
        self.tabs.append(tab := Tab(self.browser))
        tab.open(f"{url or self.url}#{place}")
        return tab

    def gate(self):
        """A file, and a line of shell that waits until it exists."""
        path = self._folder / f"gate-{next(self._numbers)}"
        return path, f"until [ -e {path} ]; do sleep 0.05; done"

    def submit_as_nobody(self, **keys):
        return call_as_nobody(self.desk, "POST", "/v1/jobs", {"command": ["true"], **keys})[1]["id"]

    def follower(self):
        leader = self.desk.await_leader()
        return next(agent for agent in self.voters if agent.name != leader)

    def restore(self):
        """Every agent is up, and no job is left unfinished."""
        away = [agent for agent in self.cluster if agent.process.poll() is not None]
        for agent in away:
            if not agent.host.powered:
                agent.host.power_on()
        self.cluster.start(away)
        if away:
            self.cluster.await_health()
        # Others' go first, or they would start on the hosts that root's leave.
        for job in self._unfinished():
            if job["owner"] != "root":
                self.desk.client.post(route("jobs", job["id"], "cancel"))
        self.desk.client.post(route("cancel-mine"))
        wait_for(lambda: not self._unfinished(), "every job to end", 60)

    def _unfinished(self):
        states = "pending,starting,running,stopping,unknown"
        return self.desk.client.get(route("jobs", state=states, tasks=0))
