"""The hosts, their agents and their work, and what a fault can do with them."""

import contextlib
import shutil
from pathlib import Path

from nodeagent.client.connection import route
from nodeagent.errors import Refusal
from tests.agents.rig import Cluster
from tests.system.chaos import checker
from tests.system.chaos.load import REPLICAS, Load, uptime
from tests.system.testbed import Network, kernel
from tests.system.testbed.slow_disk import SlowDisk
from tests.waiting import wait_for

DISK_MIB = 128
SLOW_SYNC_SECONDS = 3.5
PATIENCE = 300


class Arena:
    def __init__(self, network: Network, seed: int, own_disks: bool) -> None:
        self.network, self.cluster = network, Cluster(network.folder)
        self.agents, self.story = [], checker.Story()
        self._own_disks, self.slow_disks = own_disks, {}
        self._runs = network.folder / "runs"
        self._runs.mkdir()
        self.load = Load(self.agents, self._runs, self.story, seed)

    def new_agent(self):
        host = self.network.add_host(gpus=3)
        agent = self.cluster.add(host=host, docker_socket="none")
        host.environment["NODEAGENT_FINGERPRINT"] = host.mac
        if self._own_disks:
            agent.state = _new_disk(host.folder) / "state"
            agent.socket = agent.client.path = str(agent.state / "agent.sock")
            self.slow_disks[agent] = disk = SlowDisk(host.folder, SLOW_SYNC_SECONDS)
            host.environment["LD_PRELOAD"] = str(disk.library)
        return agent

    def grow(self, count):
        """A few at a time, since they all share this machine's CPUs."""
        for start in range(0, count, 5):
            self.cluster.start(batch := [self.new_agent() for _ in range(min(5, count - start))])
            for agent in batch:
                self.join(agent)
                self.agents.append(agent)

    def join(self, agent):
        members = [member for member in self.agents if member is not agent]

        def join():
            return agent.client.post(route("join"), members[-1].client.get(route("token")))

        self.persist(join, "a join") if members else agent.client.post(route("init"))

    def persist(self, action, what):
        said = [None]

        def attempt():
            try:
                return action()
            except Refusal as refusal:
                said[0] = refusal.message

        try:
            return wait_for(attempt, what, PATIENCE, interval=0.2)
        except AssertionError as error:
            raise AssertionError(f"{error}; {said[0]}") from None

    def settle(self):
        """Waits until all is well and the head's job runs, and gives the head's agent."""
        seen = {}

        def well():
            status = seen["status"] = self.agents[-1].status()
            nodes = [node for node in status["nodes"] if node["state"] != "left"]
            alive = [node["state"] for node in nodes] == ["alive"] * len(self.agents)
            # A head job that keeps being killed is itself listed as a problem.
            problems = [each for each in status["problems"] if each["code"] != "service_failing"]
            bears = status["bearable_failures"] >= (1 if len(nodes) < 7 else 2)
            unsettled = status["jobs"].get("unknown") or status["jobs"].get("stopping")
            head = status["head"]
            calm = alive and bears and not problems and not unsettled
            return calm and head and self._acts(head) and head

        try:
            head = self.persist(well, "the cluster to be well")
        except AssertionError as error:
            shown = [seen.get("status", {}).get(key) for key in ("problems", "jobs")]
            raise AssertionError(f"{error}\n{shown}") from None
        for outage in self.story.outages:
            outage.end = min(outage.end, uptime())
        return self.cluster[head["name"]]

    def await_new_head(self, old, witness):
        def acting():
            head = witness.status()["head"]
            return head and head["name"] != old.name and self._acts(head)

        self.persist(acting, "another head to act")

    def _acts(self, head):
        start = f"{head['name']} {head['epoch']} "
        return any(_first_line(path).startswith(start) for path in self._runs.glob("head.*"))

    def with_work_at_stake(self):
        """The agents whose hosts run a job with retries, which a mistake would replace."""

        def busy():
            now, runs = uptime(), checker.read_runs(self._runs)
            going = (run for run in runs if not run.ended and now - run.last < 2)
            hosts = {run.host for run in going if checker.has_retries(run.tag)}
            return [agent for agent in self.agents if agent.name in hosts]

        return self.persist(busy, "a job with retries to run")

    def note_outage(self, lacks, *agents):
        """It lasts until the cluster is next seen to be well."""
        self.story.outages += [checker.Outage(agent.name, lacks, uptime()) for agent in agents]

    def power_cut(self, agent):
        agent.host.power_cut()
        self.note_outage(checker.Lacks.POWER, agent)

    def power_on(self, agent):
        agent.host.power_on()
        agent.start()

    def verdict(self):
        """Lets the work end, and gives every run and every violation."""
        self.load.stop()
        self.settle()
        self.persist(lambda: self.load.note_states(self.agents[-1]), "every job to end")
        self.story.closing_at = now = uptime()

        def all_beat():
            runs = checker.read_runs(self._runs)
            beating = [run for run in runs if run.last > now]
            hosts = {run.host for run in beating if run.tag == checker.STEADY}
            copies = {run.rank for run in beating if run.tag == checker.SERVICE}
            everywhere = hosts == {agent.name for agent in self.agents}
            return everywhere and len(copies) == REPLICAS and runs

        runs = wait_for(all_beat, "every copy of the services", PATIENCE, interval=1)
        return runs, checker.violations(runs, self.story)

    def close(self):
        self.load.stop()
        for host in self.network.hosts:
            host.power_cut()
        for agent in self.cluster:
            assert "Traceback" not in (log := agent.log.read_text()), f"{agent}:\n{log[-6000:]}"

    def keep_logs(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        for agent in self.cluster:
            shutil.copy(agent.log, folder / f"{agent.name}.log")


@contextlib.contextmanager
def opened(hosts, seed, own_disks):
    with Network() as network, contextlib.closing(Arena(network, seed, own_disks)) as arena:
        arena.grow(hosts)
        arena.load.start()
        yield arena


def _new_disk(folder: Path) -> Path:
    image, place = folder / "disk.img", folder / "disk"
    place.mkdir()
    kernel.run("mkfs.ext4", "-q", "-m0", image, f"{DISK_MIB}M")
    kernel.run("mount", "-o", "loop", image, place)
    return place


def _first_line(path):
    with open(path) as file:
        return file.readline()
