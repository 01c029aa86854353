"""A machine: its clock, disk and processes, and the agent that comes and goes on it."""

import math

from nodeagent.levels import LEVEL
from nodeagent.model.hosts import Facts
from nodeagent.model.reports import Gpu, Resources
from nodeagent.net.address import Address
from tests.sim.agent import Agent
from tests.sim.disk import Disk
from tests.sim.executor import Executor
from tests.sim.timeline import Clock

QUICK_DISK = 0.004


class Host:
    def __init__(self, number, gpus, head_priority, world):
        self.name, self.address = f"h{number}", Address(f"10.0.0.{number + 1}", 7846)
        self.gpus = tuple(Gpu(f"{self.name}-gpu{index}", "H100") for index in range(gpus))
        self.head_priority = head_priority
        self._world, self._timeline, self._rng = world, world.timeline, world.rng
        self.clock = Clock(self._timeline, self._rng)
        self.executor = Executor(self, world)
        self.agent = None
        self.powered = False
        self.disk_latency = QUICK_DISK
        self.ids = []
        self.leaving = self.retired = False
        self.lost_tasks_at = -math.inf
        """When it last lost its power or its disk."""
        self._new_disk()

    def __repr__(self):
        return self.name

    def _new_disk(self):
        self.ids.append(self.name + chr(ord("a") + len(self.ids)))
        self.disk = Disk(self.ids[-1], self._world.scenario.encoded)
        self._world.host_of[self.disk.node] = self
        self._world.disks[self.disk.node] = self.disk

    def facts(self):
        return Facts(
            self.disk.node,
            self.name,
            self.address.host,
            self.address.port,
            fingerprint=f"board-{self.name}",
            head_priority=self.head_priority,
            resources=Resources(8.0, 2**36, self.gpus),
            level=LEVEL,
        )

    def disk_delay(self):
        return self.disk_latency * (0.1 + self._rng.random())

    def deliver(self, receiver, sender, message):
        if (agent := self.agent) is not None and agent.id == receiver:
            agent.post(agent.receive, sender, message)

    def deliver_gossip(self, message):
        if self.agent is not None:
            self.agent.run(self.agent.hear_gossip, message)

    def see_link_close(self, peer):
        if self.agent is not None:
            self.agent.post(self.agent.link_closed, peer)

    def start_agent(self):
        if self.agent is None and not self.retired:
            self._timeline.note(self.disk.node, "starts")
            if not self.powered:
                self.powered = True
                self._world.network.disturb(self)
            self.agent = Agent(self, self._world)
            self.executor.resume()
            self.agent.start()

    def kill_agent(self, close_links=True):
        agent, self.agent = self.agent, None
        if agent is None:
            return
        self._timeline.note(agent.id, "is gone")
        agent.die()
        for other in self._world.hosts if close_links else ():
            if other is not self:
                self._world.network.carry(self, other, other.see_link_close, agent.id)

    def cut_power(self):
        self.kill_agent(close_links=False)
        self.powered = False
        self.executor.lose_power()
        self.clock = Clock(self._timeline, self._rng)
        self.lost_tasks_at = self._timeline.now

    def wipe(self):
        self.kill_agent()
        self.executor.wipe(slow_survey=self._rng.random() < 0.3)
        self.lost_tasks_at = self._timeline.now
        self._new_disk()
