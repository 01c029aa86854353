"""Real Redis under its part, which the test tells who is head."""

import asyncio
import os
import sys
import tempfile
from pathlib import Path

from nodeagent.exec import progress
from nodeagent.exec.detached import bare_python
from nodeagent.exec.keeper import processes, records
from nodeagent.ray import config
from nodeagent.ray.config import Part, PartConfig, RayCluster
from nodeagent.ray.folder import RayFolder, StandbyFacts
from nodeagent.ray.parts.redis_client import NoAnswer, RedisClient
from tests.system.testbed.interior import ROOT
from tests.waiting import wait_for

CLUSTER = RayCluster("lab", "one", "token", "password")


class Copy:
    def __init__(self, host):
        self.host, self.folder = host, RayFolder(host.folder / "ray").make(CLUSTER.instance)
        self.data = self.folder.path / "redis"

    def start(self):
        attempt = Path(tempfile.mkdtemp(dir=self.host.folder))
        env = {
            config.VARIABLE: PartConfig(Part.REDIS, CLUSTER).packed(),
            config.FOLDER_VARIABLE: self.host.folder / "ray",
            config.BOOT_VARIABLE: "boot",
            progress.HEAD_VARIABLE: self.host.folder / "head",
            progress.PROGRESS_VARIABLE: attempt / "progress",
            **{"NODEAGENT_NODE": self.host.name, "PYTHONPATH": ROOT},
            "PATH": f"{self.host.bin_dir}:{os.environ['PATH']}",
        }
        plan = records.KeeperPlan()
        plan.arguments = (os.fsencode(sys.executable), b"-m", b"nodeagent.ray.parts")
        plan.env = tuple(tuple(map(os.fsencode, pair)) for pair in env.items())
        plan.may_restart, plan.log_segment_bytes, plan.log_segments = True, 2**20, 1
        (attempt / "plan").write_bytes(plan.encode())
        (attempt / "assignment").touch()
        script = Path(records.__file__).with_name("__main__.py")
        self.keeper = self.host.spawn(*bare_python(script), attempt)

    def part(self):
        (found,) = (each for each in processes.living() if each.parent == self.keeper.pid)
        return found

    def tell(self, epoch, head, everyone, draining=False):
        ips = tuple(copy.host.address for copy in everyone)
        own, theirs = (self.host.name, self.host.address), (head.host.name, head.host.address)
        progress.write_json(self.folder.facts_file, StandbyFacts(ips))
        notice = progress.HeadNotice(*own, "boot", draining, epoch, *theirs, head is self)
        progress.write_json(self.host.folder / "head", notice)

    def call(self, *words, cluster=CLUSTER):
        async def ask():
            async with RedisClient(cluster, self.host.address) as link:
                return await link.call(*words)

        return self.host.call(asyncio.run, ask())

    def await_value(self, key, value):
        def has_it():
            try:
                return self.call("HGET", key, "field") == value
            except NoAnswer:
                return False

        wait_for(has_it, f"{key} on {self.host}", 60)

    def await_claim(self, epoch, other_than=None):
        def claim():
            said = self.folder.progress(Part.REDIS)
            found = said and said.claim
            return found and found != other_than and found.startswith(f"{epoch}/") and found

        return wait_for(claim, f"a claim on {self.host}", 60)

    def await_step(self, message):
        def step():
            return self.folder.progress(Part.REDIS).message

        wait_for(lambda: step() == message, message, 60)

    def signal_redis(self, number):
        processes.signal_each(processes.descendants({self.part().pid}, processes.living()), number)


def elect(epoch, head, copies):
    for copy in copies:
        copy.tell(epoch, head, copies)
    return head.await_claim(epoch)


def replicating(hosts):
    """The first leads, and each has the key `early`."""
    copies = [Copy(host) for host in hosts]
    for copy in copies:
        copy.start()
    elect(1, copies[0], copies)
    copies[0].call("HSET", "early", "field", "value")
    for copy in copies:
        copy.await_value("early", b"value")
    return copies
