"""Real agent processes, on loopback or on the test bed's hosts."""

import contextlib
import itertools
import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import ClassVar

from nodeagent.client.connection import AgentConnection, route
from nodeagent.demo.cluster import end_jobs_under
from nodeagent.errors import Refusal
from nodeagent.ledger.store import Store
from nodeagent.net.address import Address
from nodeagent.net.port import Port
from nodeagent.socket_path import short_path
from tests.agents.forked import ForkedAgent
from tests.standins import install_nvidia_smi
from tests.waiting import wait_for

ROOT = Path(__file__).parents[2]
AGENT = (sys.executable, "-m", "nodeagent")
CTL = (sys.executable, "-m", "nodeagent.nodeagentctl")
FINAL = ("succeeded", "failed", "cancelled")
_PORT_BLOCK = 1000
_PORT_TURNS = itertools.count(os.getpid())


def environment(**more):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("NODEAGENT_")}
    return inherited | {"PYTHONPATH": str(ROOT)} | more


def free_port(host):
    """One that stays free until its user binds it, and while that user restarts.

    The kernel may give any port from 32768 up to someone else, so each worker has a block below.
    Every other ten is left out, since an agent's proxy takes the port ten below the agent's.
    """
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "0").removeprefix("gw"))
    for turn in itertools.islice(_PORT_TURNS, _PORT_BLOCK):
        tens, ones = divmod(turn, 10)
        port = 20000 + worker % 12 * _PORT_BLOCK + (20 * tens + 10 + ones) % _PORT_BLOCK
        with contextlib.suppress(Refusal):
            Port.open(Address(host, port)).close()
            return port
    raise AssertionError(f"no port is free on {host}")


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def lines_of(path):
    return path.read_text().splitlines() if path.exists() else []


def assert_refused(result, *words, code=1):
    """One clear sentence on standard error, and nothing else."""
    assert (result.returncode, result.stdout) == (code, ""), result
    assert len(result.stderr.strip().splitlines()) == 1, result.stderr
    for word in words:
        assert word in result.stderr, result.stderr


class Agent:
    def __init__(self, name, folder, bind=None, host=None, gpus=0, **settings):
        """`settings` go into its agent.toml. With `host`, it runs there with no `--bind`."""
        self.name, self.folder, self.bind, self.host = name, folder, bind, host
        self.settings = settings if host else {"docker_socket": "none"} | settings
        self.state = folder / "state"
        self.socket = str(self.state / "agent.sock")
        self.log = folder / "agent.log"
        self.client = AgentConnection(self.socket)
        self.program, self.forked, self.process = AGENT, False, None
        folder.mkdir(exist_ok=True)
        self.nvidia_smi = host.nvidia_smi if host else None
        if gpus:
            self.nvidia_smi = install_nvidia_smi(folder / "bin", gpus)

    def __repr__(self):
        return f"<agent {self.name}>"

    def command(self):
        def toml(value):
            if isinstance(value, dict):
                return "{" + ", ".join(f"{k} = {toml(v)}" for k, v in value.items()) + "}"
            return json.dumps(value)

        config = self.folder / "agent.toml"
        config.write_text("".join(f"{k} = {toml(v)}\n" for k, v in self.settings.items()))
        flags = [f"--config={config}", f"--state-dir={self.state}", f"--name={self.name}"]
        return [*self.program, "run", *flags, *([f"--bind={self.bind}"] if self.bind else [])]

    def launch(self):
        if self.host:
            own = {"NODEAGENT_BOOT_ID": self.host.boot_id, "PYTHONPATH": str(ROOT)}
            self.process = self.host.spawn(*self.command(), log="agent", env=own)
            return
        env = environment(PATH=f"{self.folder / 'bin'}:{os.environ['PATH']}")
        if "kernel_log" not in self.settings:
            env["NODEAGENT_KERNEL_LOG"] = "off"  # This machine's Xids are not the stand-ins'.
        if self.forked and self.program == AGENT:
            self.process = ForkedAgent(self.command()[len(AGENT) :], env, self.log)
            return
        with open(self.log, "ab") as log:
            self.process = subprocess.Popen(
                self.command(),
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def await_socket(self):
        def answers():
            assert self.process.poll() is None, self.log.read_text()
            with socket.socket(socket.AF_UNIX) as probe, short_path(self.socket) as name:
                return probe.connect_ex(name) == 0

        wait_for(lambda: self.state.exists() and answers(), f"{self.name} to listen", 60)

    def start(self):
        self.launch()
        self.await_socket()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()
        assert self.process.wait(30) == 0, self.log.read_text()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def copy_ledger(self, folder):
        """As it stood at one moment. A `Store` would take the agent's next write for damage."""
        original, copy = self.state / "ledger.db", Path(folder, f"{self.name}.db")
        with (
            contextlib.closing(sqlite3.connect(f"{original.as_uri()}?mode=ro", uri=True)) as source,
            contextlib.closing(sqlite3.connect(copy)) as target,
        ):
            source.backup(target)
        return copy

    def ledger(self):
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.closing(Store(self.copy_ledger(folder))) as store,
        ):
            return store.load()

    def await_commit_of(self, leader):
        """For a voter that is to answer without quorum: it hears of a commit a heartbeat late."""
        latest = leader.ledger().entries[-1].index
        wait_for(lambda: self.ledger().commit >= latest, f"{self.name} to catch up")

    # As a user

    def spawn_ctl(self, *words, env=None, **options):
        pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(
            [*CTL, "--socket", self.socket, *map(str, words)],
            env=environment(**(env or {})),
            **{"stdin": subprocess.DEVNULL, "text": True, **pipes, **options},
        )

    def try_ctl(self, *words, input=None, timeout=120, **options):
        with self.spawn_ctl(*words, stdin=subprocess.PIPE, **options) as process:
            try:
                out, err = process.communicate(input, timeout=timeout)
            finally:
                process.kill()
        assert "Traceback" not in err, err
        return subprocess.CompletedProcess(words, process.returncode, out, err)

    def ctl(self, *words, **options):
        result = self.try_ctl(*words, **options)
        assert result.returncode == 0, result
        return result.stdout.strip()

    # Through the API, which is quicker for setting a scene and for waiting

    def status(self):
        return self.client.get(route("status"))

    def node(self, name):
        return next((node for node in self.status()["nodes"] if node["name"] == name), None)

    def problems(self):
        return {problem["code"]: problem["message"] for problem in self.status()["problems"]}

    def jobs(self):
        return self.client.get(route("jobs"))

    def job(self, job):
        return self.client.get(route("jobs", job))

    def submit(self, script, **keys):
        return self.client.post(route("jobs"), {"command": ["sh", "-c", script], **keys})["id"]

    def output(self, job, **query):
        """Empty until the job is placed, so that a test can wait for it."""
        try:
            with self.client.open("GET", route("jobs", job, "logs", **query)) as response:
                return response.read().decode()
        except Refusal as refusal:
            if refusal.code != "not_started":
                raise
            return ""

    def await_job(self, job, condition, what="the job", timeout=60):
        seen = []

        def check():
            seen[:] = [self.job(job)]
            return condition(seen[0]) and seen[0]

        try:
            return wait_for(check, what, timeout)
        except AssertionError as error:
            raise AssertionError(f"{error}; the job is {json.dumps(seen[0], indent=1)}") from None

    def await_state(self, job, state, timeout=60):
        found = self.await_job(job, lambda it: it["state"] in (state, *FINAL), state, timeout)
        assert found["state"] == state, found
        return found

    def await_leader(self):
        """Its name. After the machine has stood still there may be none for a moment."""
        return wait_for(lambda: self.status()["leader"], "a leader", 60)

    def await_head(self, after_epoch=0):
        def named():
            head = self.status()["head"]
            return head and head["epoch"] > after_epoch and head

        return wait_for(named, f"a head after epoch {after_epoch}", 60)

    def start_sleeper(self, **keys):
        """A job that runs until it is stopped, and its pid."""
        job = self.submit("echo $$; exec sleep 600", **keys)
        self.await_state(job, "running")
        return job, int(wait_for(lambda: self.output(job), "the job's pid"))


class Cluster:
    unclosed: ClassVar = []
    """For showing their logs with a failure, wherever a fixture keeps them."""

    def __init__(self, folder, forked=False):
        """With `forked`, agents start sooner, but their memory and start-up are not a user's."""
        self.folder, self._forked = folder, forked
        self.agents = []
        self.unclosed.append(self)

    def __iter__(self):
        return iter(self.agents)

    def __getitem__(self, key):
        if isinstance(key, str):
            return next(agent for agent in self.agents if agent.name == key)
        return self.agents[key]

    def add(self, name=None, host=None, **settings):
        """An agent that is not started yet."""
        number = len(self.agents) + 1
        if host:
            agent = Agent(name or host.name, host.folder, host=host, **settings)
        else:
            address = f"127.0.0.{number}"
            bind = f"{address}:{free_port(address)}"
            agent = Agent(name or f"n{number}", self.folder / f"n{number}", bind, **settings)
        agent.forked = self._forked
        self.agents.append(agent)
        return agent

    def form(self, count=0, eligible=None, hosts=(), init=None, **settings):
        """Adds agents, of which the first `eligible` may be head, and joins all that there are."""
        for number, host in enumerate(hosts or [None] * count):
            priority = int(eligible is None or number < eligible)
            self.add(host=host, head_priority=priority, **settings)
        self.start(self.agents)
        token = self[0].client.post(route("init"), {"name": "test", **(init or {})})["token"]
        for agent in self[1:]:
            agent.client.post(route("join"), {"token": token})
        self.await_health()
        return self

    def start(self, agents):
        for agent in agents:
            agent.launch()
        for agent in agents:
            agent.await_socket()

    def await_health(self, agents=None):
        agents = agents or self.agents
        voters = 1 if len(agents) < 3 else 3 if len(agents) < 7 else 5

        def healthy(status):
            nodes = [node for node in status["nodes"] if node["state"] != "left"]
            voting = [node["head_priority"] for node in nodes if node["voter"]]
            others = [node["head_priority"] for node in nodes if not node["voter"]]
            return (
                [node["state"] for node in nodes] == ["alive"] * len(agents)
                and len(voting) == voters
                and min(voting) >= max(others, default=0)
                and status["head"] is not None
                and status["leader"] == status["head"]["name"]
                and not status["problems"]
            )

        for agent in agents:
            try:
                wait_for(lambda agent=agent: healthy(agent.status()), "a healthy cluster", 60)
            except AssertionError as error:
                raise AssertionError(f"{error}\n{agent.ctl('status')}") from None

    def logs(self):
        return {agent.name: agent.log.read_text() for agent in self if agent.log.exists()}

    def close(self):
        self.unclosed[:] = [cluster for cluster in self.unclosed if cluster is not self]
        for agent in self:
            if agent.process is not None:
                agent.kill()
        for agent in self:
            end_jobs_under(agent.state)
        for name, text in self.logs().items():
            assert "Traceback" not in text, f"{name}:\n{text[-6000:]}"
