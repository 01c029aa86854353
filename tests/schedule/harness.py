"""A cluster without a network: state, apply and scheduler, driven as the leader drives them."""

import itertools
import random
from dataclasses import fields, replace

from nodeagent.model.hosts import Facts
from nodeagent.model.launch import Launch, Owner
from nodeagent.model.reports import Ending, Gpu, Phase, Resources
from nodeagent.model.spec import JobSpec
from nodeagent.schedule.fallback import Fallback
from nodeagent.schedule.forecast import StartForecast
from nodeagent.schedule.prospects import Prospects
from nodeagent.schedule.reasons import Explainer
from nodeagent.schedule.scheduler import Scheduler
from nodeagent.state import job_commands
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.command import apply
from nodeagent.state.fit import Presence
from nodeagent.state.host_commands import Register, SetSilent
from nodeagent.state.queue_commands import TellDependents
from nodeagent.state.rest_commands import SetRests
from nodeagent.state.views import Viewer

GIB = 2**30
H100 = "NVIDIA H100 80GB HBM3"
ROOT = Owner("root", 0, 0, admin=True)
MAX_PASSES = 5000
_LAUNCH_KEYS = {each.name for each in fields(Launch)}


def spec(**keys):
    launch = {key: keys.pop(key) for key in list(keys) if key in _LAUNCH_KEYS}
    return JobSpec(Launch(**{"command": ("train",), **launch}), **keys)


def user(name):
    return ROOT if name == ROOT.name else Owner(name, 1000, 1000)


def cards(host, number, model=H100, memory_mib=81_559):
    return tuple(Gpu(f"GPU-{host}-{index}", model, memory_mib) for index in range(number))


class Cluster:
    """A host's id is its name, unless a test gives another."""

    def __init__(self, hosts=0, seed=0, level=1, **shape):
        self.state, self.now, self.seed = ClusterState(), 1000.0, seed
        self.state.level = self._level = level
        self.presence, self.offers, self.placed = {}, [], []
        self.claims = True
        """Whether hosts claim offers at once. If not, they gather in `offers`."""
        self._ids = itertools.count(1)
        self.elect()
        for number in range(1, hosts + 1):
            self.add_host(f"gpu-{number:02}", **shape)

    # The leader's side.

    def elect(self):
        self.scheduler = Scheduler(self.state, random.Random(self.seed), self.now, lambda: self.now)
        self.forecast, self.fallback = StartForecast(self.scheduler), Fallback(self.scheduler)
        self.offers.clear()

    def commit(self, command):
        return apply(self.state, command, self.now)

    def do(self, command):
        outcome = self.commit(command)
        self.settle()
        return outcome

    def work(self):
        state = self.state
        while state.dependents.notices:
            self.commit(TellDependents())
        changed = state.changed_jobs, state.changed_hosts, state.changed_tenants
        state.changed_jobs, state.changed_hosts, state.changed_tenants = set(), set(), set()
        self.scheduler.absorb(*changed, self.now)
        for node, presence in self.presence.items():
            if node in state.hosts and presence is not self.scheduler.rooms.presence(node):
                self.scheduler.set_presence(node, presence)
        self.offers += self.scheduler.run(self.now)
        late = self.scheduler.late_backfills(self.now)
        for order in (*self.scheduler.preemptions.take_orders(), *late):
            self.commit(order)
        for order in self.fallback.due(self.now):
            self.commit(order)
        rests = self.scheduler.rests
        while state.level >= 2 and rests.unrecorded:
            node = rests.unrecorded.pop()
            self.commit(SetRests(node, rests.for_ledger(node)))

    def settle(self):
        """Works for as long as the scheduler asks to, and no longer."""
        for _ in range(MAX_PASSES):
            self.work()
            if self.claims and self.offers:
                for offer in list(self.offers):
                    self.claim(offer)
            elif self.scheduler.next_deadline(self.now) > self.now and not self.state.changed_jobs:
                return
        raise AssertionError("the scheduler never comes to rest")

    def claim(self, offer):
        self.commit(offer)
        self.placed.append(offer.allocations[0].key.job)
        self.withdraw(offer)

    def withdraw(self, offer):
        self.offers.remove(offer)
        self.scheduler.close_offer(offer, self.now)

    def wait(self, seconds):
        until = self.now + seconds
        while (deadline := self.scheduler.next_deadline(self.now)) <= until:
            self.now = deadline
            self.settle()
        self.now = until

    # Hosts.

    def add_host(
        self, name, gpus=8, labels=None, id=None, replaces=None, found=(), ip=None, **resources
    ):
        gpus = cards(name, gpus) if isinstance(gpus, int) else gpus
        has = Resources(**{"cpus": 64, "memory": 512 * GIB, "gpus": gpus, **resources})
        ip = ip or f"10.0.0.{len(self.presence) + 1}"
        facts = Facts(id or name, name, ip, 7846, labels=labels or {}, resources=has)
        facts = replace(facts, level=self._level)
        self.presence[facts.id] = Presence(answers=True)
        self.do(Register(facts, replaces, found))

    def change_host(self, node, **resources):
        facts = self.state.hosts[node].facts
        self.do(Register(replace(facts, resources=replace(facts.resources, **resources))))

    def set_presence(self, node, **changes):
        self.presence[node] = replace(self.presence[node], **changes)
        self.settle()

    def silence(self, node, silent=True):
        self.presence[node] = Presence(answers=not silent)
        self.do(SetSilent(node, self.now if silent else None))

    def report(self, attempt, **changes):
        self.do(job_commands.Observe(attempt.node, (replace(attempt.report, **changes),)))

    def start(self, job, rank=None, ready=True):
        for attempt in self.attempts(job, rank):
            self.report(attempt, phase=Phase.RUNNING, ready=ready, started_at=self.now)

    def end(self, job, rank=None, code=0, ending=Ending.EXITED, **more):
        attempts = self.attempts(job, rank)
        assert attempts, f"{job} is not running"
        for attempt in attempts:
            self.end_attempt(attempt, code, ending, **more)

    def end_attempt(self, attempt, code=0, ending=Ending.EXITED, **more):
        self.report(attempt, phase=Phase.ENDED, ending=ending, exit_code=code, **more)

    def obey_stops(self):
        for attempt in self.live():
            if attempt.stop is not None and not self.state.hosts[attempt.node].silent:
                self.end_attempt(attempt, 143)

    # People.

    def submission(self, owner="alice", by_name=False, **keys):
        return job_commands.Submit(f"j{next(self._ids)}", user(owner), spec(**keys), by_name)

    def submit(self, owner="alice", **keys):
        outcome = self.do(self.submission(owner, **keys))
        assert outcome.refusal is None
        return outcome.job

    def apply_service(self, **keys):
        return self.do(self.submission(by_name=True, **{"name": "llm", "service": True, **keys}))

    def running(self, owner="alice", **keys):
        job = self.submit(owner, **keys)
        assert self.where(job), self.why(job)
        self.start(job)
        return job

    def cancel(self, job):
        return self.do(job_commands.Cancel(job, ROOT))

    def view(self, job):
        waiting = Explainer(self.scheduler, self.now).waiting
        prospect = Prospects(self.scheduler, self.forecast).of
        viewer = Viewer(self.state, waiting, lambda attempt: None, prospect=prospect)
        return viewer.job(self.state.jobs[job])

    def why(self, job):
        reason = self.view(job).reason
        return reason and (reason.code, reason.message)

    def live(self):
        return [a for node in self.state.hosts for _, a in sorted(self.state.live_on(node).items())]

    def attempts(self, job, rank=None):
        current = (task.current for task in self.state.jobs[job].tasks if rank in (None, task.rank))
        return [attempt for attempt in current if attempt is not None and attempt.live]

    def where(self, job):
        return [attempt.host for attempt in self.attempts(job)]
