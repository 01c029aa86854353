"""A cluster at level 2, whose hosts read their GPUs and whose leader acts on that."""

import random
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

from nodeagent.cluster.contacts import Contact
from nodeagent.cluster.idle_gpus import IdleGpus
from nodeagent.cluster.messages import Condition, Report
from nodeagent.exec.idle_gpus import IdleWatch
from nodeagent.model.reports import GpuUse, Phase
from nodeagent.state.cluster_commands import RaiseLevel, SetPolicy
from nodeagent.state.host_commands import Register
from nodeagent.state.idle_commands import RecordReadings
from nodeagent.usage import figures
from tests.schedule.harness import Cluster

IDLE = GpuUse("", 0, 500, (), 70, 700)
BUSY = replace(IDLE, percent=90, watts=500)


class UsageCluster(Cluster):
    def __init__(self, hosts=2, upgraded=True, **policy):
        self.uses = defaultdict(lambda: IDLE)
        """By GPU."""
        self.blind, self.excused, self.records = set(), set(), []
        self.watches, self._probed_at = defaultdict(lambda: IdleWatch(random.Random(0))), {}
        super().__init__(hosts)
        if upgraded:
            self.upgrade()
            self.set(**policy)

    def upgrade(self):
        self.do(RaiseLevel(2))
        for host in list(self.state.members()):
            self.do(Register(replace(host.facts, level=2)))

    def set(self, **policy):
        self.do(SetPolicy(policy))

    def elect(self):
        super().elect()
        self.state.accounts.note_election()
        self.term = SimpleNamespace(
            state=self.state,
            contacts={},
            raft=SimpleNamespace(has_room=True),
            wall_clock=lambda: self.now,
            is_pending=lambda topic: False,
            propose=self._propose,
        )
        self.idle = IdleGpus(self.term)

    def _propose(self, topic, command):
        if isinstance(command, RecordReadings):
            self.records.append(command)
        self.do(command)

    def run(self, owner="alice", **keys):
        job = self.submit(owner, **{"gpus": 1, **keys})
        self.start(job)
        return job

    def gpus_of(self, job, rank=None):
        return [gpu for attempt in self.attempts(job, rank) for gpu in attempt.report.gpus]

    def use(self, gpus, use):
        self.uses.update(dict.fromkeys(gpus, use))

    def tick(self, seconds):
        """Each host probes each second, unless its nvidia-smi is `blind`."""
        for _ in range(seconds):
            self.now += 1
            for host in list(self.state.members()):
                self._hear(host)
            self.idle.review(self.now)

    def outage(self, seconds):
        """The cluster has no leader for so long."""
        self.now += seconds
        self.elect()

    def _hear(self, host):
        node, now = host.id, self.now
        if node not in self.blind:
            self._probed_at[node] = now
        reports = [each.report for each in self.state.live_on(node).values()]
        running = [each for each in reports if each.phase is Phase.RUNNING]
        uses = [replace(self.uses[gpu], uuid=gpu) for each in running for gpu in each.gpus]
        self.watches[node].look(running, self.excused, uses, self._probed_at.get(node), now, now)
        if not host.silent:
            condition = Condition(gpu_readings=self.watches[node].readings)
            report = Report(1, 1, 1, 1, host.facts, condition)
            self.term.contacts[node] = Contact(node, now, now, report=report)
            self.term.contacts[node].attempts = {each.key: each for each in reports}

    def usage(self, ago=None):
        """For each owner: the GPU-seconds held, idle and lost."""
        since, unrecorded = self.now - ago if ago else 0, self.idle.meter.unrecorded()
        found = figures.totals(self.state.accounts, unrecorded, since, self.now)
        return {each.owner: (each.held, each.idle, each.lost) for each in found}

    def events(self, *codes):
        return [each.message for each in self.state.event_log.after(0) if each.code in codes]
