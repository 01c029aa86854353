"""Booted hosts, and what an operator does with them."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

from nodeagent.client.connection import SYSTEM_SOCKET, AgentConnection
from tests.system.testbed import Network
from tests.system.testbed.booted import BootedHost
from tests.system.testbed.guest import Guest, cached_image
from tests.system.testbed.trees import OLD_SUITES
from tests.waiting import wait_for

AGENT = "nodeagent.service"
CONFIG = "/etc/nodeagent/agent.toml"
SOURCES = "/etc/apt/sources.list.d/nodeagent.sources"
STANDALONE = "nodeagent-standalone"
PATIENCE = 90


def on_each(machines, action):
    with ThreadPoolExecutor() as threads:
        return list(threads.map(action, machines))


def until(condition, what):
    """A look may start a process, so it looks less often than `wait_for`."""
    return wait_for(condition, what, PATIENCE, interval=0.1)


class Machine(BootedHost):
    def __enter__(self):
        super().__enter__()
        # They all have this machine's hardware, and would pass for clones of each other.
        override = "[Service]\nEnvironment=NODEAGENT_FINGERPRINT=%H\n"
        self.write(f"/etc/systemd/system/{AGENT}.d/testbed.conf", override)
        return self

    def apt(self, *arguments, **options):
        """Gives all that it printed."""
        env = {
            "DEBIAN_FRONTEND": "noninteractive",
            "NEEDRESTART_SUSPEND": "1",
            "DOCKER_HOST": self.host.environment["DOCKER_HOST"],
        }
        done = self.run("apt", "--yes", *arguments, env=env, **options)
        return done.stdout + done.stderr

    def use_repository(self, dist):
        if "VERSION_CODENAME=bullseye" in self.output("cat", "/etc/os-release"):
            self.run("cp", dist / "apt/nodeagent.asc", "/usr/share/keyrings")
            self.run("cp", dist / "apt/nodeagent.list", "/etc/apt/sources.list.d")
        else:
            self.write(SOURCES, (dist / "apt/nodeagent.sources").read_text())
        self.apt("update", "--error-on=any")

    def add_user(self, name, *groups):
        self.run("useradd", "--create-home", f"--groups={','.join(groups)}", name)

    def configure(self, text):
        self.write(CONFIG, text)
        self.run("systemctl", "restart", AGENT)

    def ctl(self, *arguments, **options):
        return self.run("nodeagentctl", *arguments, **options)

    def get(self, route):
        """Asks the agent directly, since tests poll, and nodeagentctl takes 0.1 s to start."""
        return AgentConnection(self.socket_path(SYSTEM_SOCKET)).get(route)

    def status(self):
        return self.get("/v1/status")

    def head(self):
        """Its name and epoch."""
        head = self.status()["head"]
        return head and (head["name"], head["epoch"])

    def job(self, job_id):
        return self.get(f"/v1/jobs/{job_id}")

    def job_in_state(self, job_id, state):
        def reached():
            job = self.job(job_id)
            return job["state"] == state and job

        return until(reached, f"job {job_id} to be {state}")

    def start_job(self, *options, script="exec sleep 3600", user=None):
        """Runs it on this host. Gives its id, and the pid of its shell."""
        command = ("--", "sh", "-c", f"echo $$; {script}")
        started = self.ctl("run", "-d", "--node", self.name, *options, *command, user=user)
        job_id = started.stdout.strip()
        self.job_in_state(job_id, "running")
        return job_id, int(until(lambda: self.ctl("logs", job_id).stdout, "a pid").split()[0])

    def is_running(self, pid):
        return self.output("ps", "-o", "stat=", "-p", pid, check=False)[:1] not in ("", "Z")

    def unit_of(self, pid):
        return self.output("ps", "-ww", "-o", "unit=", "-p", pid)

    @property
    def agent_pid(self):
        return int(self.show(AGENT, "MainPID"))

    def events(self, event):
        """The agent's log entries of that kind, found by their structured field."""
        self.run("journalctl", "--sync")
        lines = self.journal("--output=json", "--all", f"NODEAGENT_EVENT={event}").splitlines()
        return [json.loads(line) for line in lines]


class GuestMachine(Guest, Machine):
    pass


class Site(contextlib.ExitStack):
    def __init__(self, release, trees):
        super().__init__()
        self.machines = []
        self._release, self._trees = release, trees
        self.network = None

    def __enter__(self):
        self.network = self.enter_context(Network())
        return self

    def boot(self, count, suite="bookworm", gpus=0, both=False):
        """Hosts that know the repository, and have yet to install from it.

        With `both`, or for an old suite, it has the self-contained package too.
        """
        machines = []
        dist = self._release.both if both or suite in OLD_SUITES else self._release.current
        for host in self.network.add_hosts(count, gpus):
            shared = [dist, self._release.later]
            machine = Machine(host, self._trees[suite].result(), shared, suite != "bookworm")
            machines.append(self.enter_context(machine))
            if gpus:
                (machine.root / "usr/local/bin/nvidia-smi").symlink_to(host.bin_dir / "nvidia-smi")
        self.machines += machines
        on_each(machines, Machine.boot)
        on_each(machines, lambda machine: machine.use_repository(dist))
        return machines

    def install(self, count, suite="bookworm", **options):
        machines = self.boot(count, suite, **options)
        package = STANDALONE if suite in OLD_SUITES else "nodeagent"
        on_each(machines, lambda machine: machine.apt("install", package))
        return machines

    def install_in_guest(self, suite):
        """One host with a kernel of its own."""
        image = cached_image(suite, self._release.dependencies())
        machine = GuestMachine(self.network.add_host(), image, [self._release.current])
        self.enter_context(machine).boot()
        self.machines.append(machine)
        machine.use_repository(self._release.current)
        machine.apt("install", "nodeagent")
        return machine

    def form(self, *init_options):
        first, *others = self.machines
        line = first.ctl("init", *init_options).stdout
        for machine in others:
            machine.run("sh", "-c", line)
        self.wait_until_whole()

    def wait_until_whole(self):
        def is_whole(machine):
            status = machine.status()
            nodes = status["nodes"]
            return (
                [node["state"] for node in nodes] == ["alive"] * len(self.machines)
                and (len(nodes) < 3 or all(node["voter"] for node in nodes))
                and status["head"]
                and not status["problems"]
            )

        until(lambda: all(map(is_whole, self.machines)), "a head, and no problems on any host")

    def head_and_others(self):
        name, _ = self.machines[0].head()
        return sorted(self.machines, key=lambda machine: machine.name != name)
