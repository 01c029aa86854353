"""People at terminals: what they ask of the cluster, and what they were told."""

import itertools
import math
from dataclasses import dataclass, field, replace

from nodeagent.election.lease import Move
from nodeagent.model.indexes import indexes_in
from nodeagent.model.launch import ExposedPort, Owner
from nodeagent.model.spec import IndexRange, JobSpec, OnLost, Placement
from nodeagent.state.cancellations import CancelTasks
from nodeagent.state.cluster_commands import SetGpuCap, SetPolicy
from nodeagent.state.cluster_state import EVERY_OWNER
from nodeagent.state.host_commands import Drain, Resume
from nodeagent.state.job_commands import Cancel, Submit
from nodeagent.state.queue_commands import HoldJob, ReleaseJob, SetPriority
from nodeagent.state.views import State
from tests.sim.executor import program
from tests.sim.silences import SHORTEST_PATIENCE
from tests.sim.timeline import Violation

ROOT = Owner("root", 0, 0, admin=True)
OWNERS = (Owner("ann", 1000, 1000), Owner("bob", 1001, 1001))
TIME_POLICY = {"default_timeout": (2.0, 6.0), "max_timeout": (5.0, 9.0)}


@dataclass
class Submission:
    id: str
    owner: Owner
    spec: JobSpec
    submitted_at: float
    accepted: bool = False
    refused: str | None = None
    cancelled: bool = False
    """Someone has asked for that, whether or not the request got through. So too `updated`."""
    updated: bool = False
    cancelled_tasks: set[int] = field(default_factory=set)

    @property
    def indexes(self):
        return indexes_in(self.spec.indexes) if self.spec.indexes else list(range(self.spec.array))

    @property
    def endless(self):
        return self.spec.service or self.spec.launch.command[1] == "inf"


class Users:
    def __init__(self, world):
        self._world, self._timeline, self._rng = world, world.timeline, world.rng
        self.jobs = {}
        self.drains = {}
        """Each host that anyone asked to drain, and whether anyone asked to evict."""
        self.head_moves = 0
        self._ids = itertools.count(1)
        self._waiting = {}

    def keep_busy(self, until):
        if self._timeline.now < until:
            scenario = self._world.scenario
            self._rng.choice(self._deeds(scenario))()
            pause = self._rng.expovariate(scenario.requests_per_second)
            self._timeline.after(pause, self.keep_busy, until)

    def _deeds(self, scenario):
        deeds = [self._submit_any] * 12 + [self._cancel_any, self._update_any, self._look]
        if scenario.sharing:
            deeds += [self._hold_any, self._reorder_any, self._cancel_a_task] * 2
            deeds += [self._set_policy, self._cap_gpus, self._look]
        return deeds + [self._drain_any, self._move_head, self._cap_gpus] * scenario.operator

    # Requests.

    def ask(self, command, through=None, job=None):
        agents = [host.agent for host in self._world.hosts if host.agent is not None]
        if agent := through.agent if through else agents and self._rng.choice(agents):
            request = f"r{next(self._ids)}"
            self._timeline.note(agent.id, "is asked", request, command)
            self._waiting[request] = (agent, job)
            agent.post(agent.request, request, command)

    @property
    def waiting(self):
        return any(agent.alive for agent, _ in self._waiting.values())

    def answered(self, answer):
        _, job = self._waiting.pop(answer.id)
        outcome, ledger = answer.outcome, self._world.history.replica
        code = outcome.refusal.code if outcome.refusal else outcome.action
        self._timeline.note("user", answer.id, "is answered", code)
        if job is None:
            return
        self._world.tally[f"submissions {code}"] += 1
        if code == "created":
            job.accepted = True
            if job.id not in ledger.state.jobs:
                raise Violation("promise 2", f"{job.id} was accepted before it was committed")
        elif outcome.refusal is None:
            raise Violation("applied once", f"the new job {job.id} was answered {code}")
        elif code != "outcome_unknown":
            job.refused = code
            if job.id in ledger.state.jobs:
                raise Violation("refused", f"{job.id} was answered {code}, but is in the ledger")

    def submit(self, spec, through=None, owner=None):
        job = self._new_job(owner or self._rng.choice(OWNERS), spec)
        self.ask(Submit(job.id, job.owner, spec), through, job)
        return job

    def _new_job(self, owner, spec):
        job = Submission(f"j{len(self.jobs) + 1}", owner, spec, self._timeline.now)
        self.jobs[job.id] = job
        return job

    def cancel(self, job):
        job.cancelled = True
        self.ask(Cancel(job.id, ROOT))

    def move_head(self, heir):
        self.head_moves += 1
        self.ask(Move(heir.disk.node))

    def drain(self, host, evict):
        self.drains[host] = evict or self.drains.get(host, False)
        self.ask(Drain(host.disk.node, evict))

    # Whims.

    def _submit_any(self):
        rng = self._rng
        spec = JobSpec(
            program(rng.choice((0.02, 0.3, 1.0, 3.0, 8.0)), failing=rng.choice((0, 0, 0.4))),
            gpus=rng.choice((0, 0, 1, 1, 2)),
            retries=rng.choice((0, 0, 0, 2)),
            on_lost=rng.choice((None, OnLost.WAIT, OnLost.REPLACE)),
            lost_after=rng.choice((None, SHORTEST_PATIENCE, 3.0)),
            priority=rng.choice((0, 0, 0, 1)),
        )
        if self._world.scenario.long_faults and rng.random() < 0.6:
            launch = program(rng.choice((30.0, math.inf)))
            spec = replace(spec, launch=launch, gpus=0, retries=2, on_lost=None, lost_after=3.0)
        kind = rng.choice(("plain",) * 4 + ("endless", "array", "gang", "service", "head"))
        if kind == "endless":
            spec = replace(spec, launch=program(math.inf), gpus=0)
        elif kind == "array":
            spec = replace(spec, array=rng.randint(2, 5), launch=program(0.5, failing=0.1))
        elif kind == "gang":
            spec = replace(spec, nodes=rng.randint(1, min(3, self._world.scenario.size)))
            if rng.random() < 0.2:
                spec = replace(self._as_service(spec, Placement.ANY), replicas=1)
        elif kind == "service":
            spec = self._as_service(
                spec, rng.choice((Placement.ANY,) * 3 + (Placement.EVERY_NODE,))
            )
            if spec.placement is Placement.ANY and len(self.jobs) % 3:
                spec = self._exposed(spec)
        elif kind == "head":
            spec = replace(spec, placement=Placement.HEAD, gpus=0)
            spec = self._as_service(spec, Placement.HEAD) if rng.random() < 0.6 else spec
            if spec.service and len(self.jobs) % 3:
                spec = replace(spec, launch=replace(spec.launch, stop_gently=True))
        if self._world.scenario.sharing:
            self._submit_to_share(spec)
        else:
            self.submit(spec)

    def _submit_to_share(self, spec):
        rng = self._rng
        launch = replace(spec.launch, stop_grace=rng.choice((0.0, 0.3, 1.5)))
        if not spec.service:
            launch = replace(launch, timeout=rng.choice((None, None, 1.0, 4.0, 8.0)))
        spec = replace(spec, launch=launch)
        if spec.placement is Placement.ANY and rng.random() < 0.35:
            spec = replace(spec, preemptible=True, gpus=spec.gpus or 1)
        if spec.is_array:
            spec = replace(spec, array_limit=rng.choice((None, 1, 2)))
            if rng.random() < 0.5:
                spec = replace(spec, indexes=f"3,10-{10 * (spec.array - 1)}:10")
        earlier = [job.id for job in self.jobs.values() if not (job.refused or job.updated)][-5:]
        if earlier and not spec.service and rng.random() < 0.4:
            first, second = rng.choice(earlier), rng.choice(earlier)
            both = {"after": (first,), "after_any": (second,)}
            spec = replace(spec, **rng.choice(({"after": (first,)}, {"after_any": (first,)}, both)))
        job = self.submit(spec, owner=rng.choice((*OWNERS * 3, ROOT)))
        if rng.random() < 0.1:
            self._timeline.after(0.05, self._hold, job)

    def _as_service(self, spec, placement):
        free = placement is Placement.ANY
        return replace(
            spec,
            launch=program(math.inf),
            name=f"service{len(self.jobs)}",
            service=True,
            placement=placement,
            replicas=self._rng.randint(1, 3) if free else 1,
            gpus=int(free and self._rng.random() < 0.25),
        )

    def _exposed(self, spec):
        """For the next job, which is soon updated, and often again before that is done."""
        number = len(self.jobs) + 1
        for delay in (1.5, 2.0 + number % 4):
            self._timeline.after(delay, self._update, f"j{number}")
        ports = (ExposedPort(2000 + number, 4000 + number),)
        return replace(spec, launch=replace(spec.launch, expose=ports))

    def _cancel_any(self):
        if self.jobs:
            self.cancel(self._recent_job())

    def _recent_job(self):
        return self._rng.choice(list(self.jobs.values())[-6:])

    def _cancel_a_task(self):
        if arrays := [job for job in self.jobs.values() if job.spec.is_array]:
            job = self._rng.choice(arrays[-2:])
            job.cancelled_tasks.add(index := self._rng.choice(job.indexes))
            self.ask(CancelTasks(job.id, job.owner, (IndexRange(index, index),)))

    def _hold_any(self):
        if self.jobs:
            self._hold(self._recent_job())

    def _hold(self, job):
        self.ask(HoldJob(job.id, self._rng.choice((job.owner, ROOT))))
        release = ReleaseJob(job.id, self._rng.choice((job.owner, ROOT)))
        self._timeline.after(self._rng.uniform(0, 8), self.ask, release)

    def _reorder_any(self):
        if self.jobs:
            job, choice = self._recent_job(), self._rng.choice
            self.ask(SetPriority(job.id, choice((job.owner, ROOT)), choice((-1, 0, 1, 5))))

    def _set_policy(self):
        key = self._rng.choice(list(TIME_POLICY))
        self.ask(SetPolicy({key: self._rng.choice((None, *TIME_POLICY[key]))}))

    def _update_any(self):
        services = [job for job in self.jobs.values() if job.spec.service and job.accepted]
        if services:
            self._update(self._rng.choice(services).id)

    def _update(self, job_id):
        job = self.jobs[job_id]
        if job.cancelled or not job.accepted or self._timeline.now > self._world.scenario.seconds:
            return
        job.updated = True
        launch = replace(job.spec.launch, env={"RELEASE": str(next(self._ids))})
        scalable = job.spec.placement is Placement.ANY and not job.spec.gang
        replicas = self._rng.randint(1, 3) if scalable else 1
        # If a cancellation overtakes it, the update makes a job of its own.
        heir = self._new_job(job.owner, replace(job.spec, launch=launch, replicas=replicas))
        heir.updated = True
        self.ask(Submit(heir.id, job.owner, heir.spec, by_name=True))

    def _drain_any(self):
        host = self._rng.choice(self._world.hosts)
        self.drain(host, evict=self._rng.random() < 0.5)
        self._timeline.after(self._rng.uniform(0, 5), self.ask, Resume(host.disk.node))

    def _move_head(self):
        self.move_head(self._rng.choice(self._world.hosts))

    def _cap_gpus(self):
        owner = self._rng.choice((EVERY_OWNER, *(owner.name for owner in OWNERS)))
        self.ask(SetGpuCap(owner, self._rng.choice((None, 1, 2))))

    def _look(self):
        """`jobs` on the leader, where whatever waits must say why."""
        for host in self._world.hosts:
            agent = host.agent
            if agent is None or agent.frozen or (leader := agent.node.leader) is None:
                continue
            viewer = leader.viewer(host.clock.now())
            for job in leader.term.state.unfinished.values():
                view = viewer.job(job)
                if view.state is not State.RUNNING and view.reason is None:
                    raise Violation("promise 6", f"{job.id} is {view.state}, and says no reason")
