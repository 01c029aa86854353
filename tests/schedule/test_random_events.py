"""Random events, checked against a reference that works everything out afresh from the ledger."""

import math
import random
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import pytest

from nodeagent.errors import Reason
from nodeagent.model.launch import ExposedPort
from nodeagent.model.reports import Phase
from nodeagent.model.spec import IndexRange, JobSpec, OnLost, Placement
from nodeagent.model.task import PREEMPTED, Stage
from nodeagent.schedule.backfill import TIME_TO_START
from nodeagent.schedule.lines import Line, Ticket
from nodeagent.schedule.places import Places
from nodeagent.state import job_commands
from nodeagent.state.cancellations import CancelTasks
from nodeagent.state.cluster_commands import SetGpuCap, SetPolicy
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.command import Outcome
from nodeagent.state.host_commands import Drain, Forget, Leave, Resume
from nodeagent.state.lifecycle import back_off
from nodeagent.state.queue_commands import HoldJob, ReleaseJob, SetPriority
from nodeagent.state.update_commands import StopFirst
from tests.schedule.harness import GIB, ROOT, Cluster, cards

OWNERS = ("alice", "bob", "carol")


def is_listed(spec, host):
    return not spec.hosts or bool({host.name, host.facts.ip} & set(spec.hosts))


def task_ports(spec):
    return {each.task_port for each in spec.launch.expose}


class Occupant(NamedTuple):
    spec: JobSpec
    node: str
    gpus: tuple[str, ...]
    owner: str | None
    """None if its task has gone on without it."""
    ends_at: float | None = None
    """None until it is in the ledger."""

    @property
    def gives_way(self):
        return self.spec.preemptible and self.owner is not None


def longest_run(job, version):
    launch = job.spec_of(version).launch
    return (launch.timeout or job.default_timeout or math.inf) + launch.stop_grace


class Reference:
    def __init__(self, cluster):
        self.cluster, self.state, self.scheduler = cluster, cluster.state, cluster.scheduler
        self.preempting = list(self.scheduler.preemptions.pending.values())
        self.present = [self.occupant(attempt) for attempt in cluster.live()]
        for offer in cluster.offers:
            job = self.state.jobs[offer.allocations[0].key.job]
            spec = cluster.offered_specs.setdefault(offer, job.spec_of(offer.version))
            self.present += [
                Occupant(spec, a.node, a.gpus, job.owner.name) for a in offer.allocations
            ]
        self.all = list(self.present)
        for each in self.preempting:
            job = self.state.jobs[each.ticket.job]
            spec = job.spec_of(each.version)
            self.all += [Occupant(spec, a.node, a.gpus, job.owner.name) for a in each.allocations]
        self.staying = [each for each in self.all if not each.gives_way]
        self.held = Counter(each.owner for each in self.staying for _ in each.gpus)

    def occupant(self, attempt):
        job = self.state.jobs[attempt.key.job]
        spec, owner = job.spec_of(attempt.version), None if attempt.abandoned else job.owner.name
        began = max(attempt.placed_at, attempt.report.started_at or 0)
        ends_at = began + longest_run(job, attempt.version) if owner else math.inf
        return Occupant(spec, attempt.node, attempt.report.gpus, owner, ends_at)

    def left_on(self, host, occupants):
        has, here = host.facts.resources, [each for each in occupants if each.node == host.id]
        taken = {gpu for each in here for gpu in each.gpus}
        taken |= set(self.cluster.presence[host.id].foreign)
        cpus = has.cpus - sum(each.spec.launch.cpus or 0 for each in here)
        memory = has.memory - sum(each.spec.launch.memory or 0 for each in here)
        return [gpu for gpu in has.gpus if gpu.healthy and gpu.uuid not in taken], cpus, memory

    def fits(self, spec, pinned, host, occupants, kept=None):
        gpus, cpus, memory = self.left_on(host, occupants)
        ports = {port for it in occupants if it.node == host.id for port in task_ports(it.spec)}
        if kept is not None:
            need = kept.line.need
            ports |= {port for port, _ in need.ports}
            wanted = [gpu for gpu in gpus if (need.gpu_model or "") in gpu.model][: need.gpus]
            gpus = [gpu for gpu in gpus if gpu not in wanted]
            cpus, memory = cpus - need.cpus, memory - need.memory
        presence = self.cluster.presence[host.id]
        return (
            presence.answers
            and not host.draining
            and is_listed(spec, host)
            and ports.isdisjoint(task_ports(spec))
            and not ((spec.gpus or spec.all_gpus) and host.facts.resources.gpu_fault)
            and (pinned or spec.node or host.name) == host.name
            and (spec.placement is not Placement.HEAD or presence.head_epoch is not None)
            and sum((spec.gpu_model or "") in gpu.model for gpu in gpus) >= spec.gpus
            and max(cpus, 0) >= (spec.launch.cpus or 0)
            and max(memory, 0) >= (spec.launch.memory or 0)
        )

    def rests(self, job):
        """Whether its like have failed so often that it keeps off some place."""
        return self.scheduler.rests.binding(job) is not None

    def spec_of(self, job, task):
        spec = job.spec_of(task.version)
        if not spec.all_gpus:
            return spec
        has = self.state.host_named(task.pinned).facts.resources
        return replace(spec, gpus=sum(gpu.healthy for gpu in has.gpus))

    def could_start(self, job, task):
        """A preemptible task on what is idle, and any other once those have given way."""
        scheduler, spec, line = self.scheduler, self.spec_of(job, task), Line.of(job, task)
        nodes, cap = spec.nodes or 1, self.state.gpu_cap(job.owner.name)
        if spec.gpus and cap is not None and not spec.preemptible:
            first = scheduler.caps.kept_for(line)
            wanted = spec.gpus * nodes + (first.need.total_gpus if first else 0)
            if self.held[job.owner.name] + wanted > cap:
                return False
        occupants = self.all if spec.preemptible else self.staying
        hosts = [
            host
            for host in self.state.members()
            if self.fits(spec, task.pinned, host, occupants, self.kept_from(job, task, host))
        ]
        fabrics = Counter(spec.same and host.facts.labels[spec.same] for host in hosts)
        return max(fabrics.values(), default=0) >= nodes

    def kept_from(self, job, task, host):
        reservations = self.scheduler.reservations
        kept = next((each for each in reservations if host.id in each.nodes), None)
        if kept is None or kept.line.preemptible != job.spec_of(task.version).preemptible:
            return None
        unlimited = replace(Line.of(job, task), longest_run=math.inf)
        access = self.scheduler.chooser.access(unlimited, Ticket(job.order, task.rank, job.id))
        if access[reservations.index(kept)]:
            return None
        victims = (each for each in self.all if each.node == host.id and each.gives_way)
        grace = max((each.spec.launch.stop_grace for each in victims), default=0)
        ends_at = self.cluster.now + grace + TIME_TO_START + longest_run(job, task.version)
        return None if ends_at <= kept.hosts.backfill_until else kept

    def check(self):
        self.check_nothing_is_overbooked()
        self.check_preemptions()
        for job in self.state.unfinished.values():
            # A held service's update waits.
            for attempt in (it for it in job.live_attempts() if not (it.stop or job.hold)):
                assert is_listed(job.spec, self.state.hosts[attempt.node])
                assert not job.spec.update_at_once or attempt.version == job.version
            assert not (job.spec.update_at_once and job.halted)
            assert job.tasks.count(Stage.PLACED) <= (job.spec.array_limit or math.inf)
        self.check_copies()
        queued = self.queued()
        for job, task in queued:
            assert not self.could_start(job, task) or self.rests(job), (job.id, task.rank)
        reserved = [node for kept in self.scheduler.reservations for node in kept.nodes]
        assert len(reserved) == len(set(reserved))
        for kept in self.scheduler.reservations:
            (holder,) = (it for it in queued if (it[0].order, it[1].rank) == kept.ticket[:2])
            assert len(kept.nodes) == kept.line.need.nodes
            self.check_due_time(kept, *holder)

    def check_copies(self):
        """A successor is the only copy too many, and waits only for a host that may answer soon."""
        services = (job for job in self.state.services.values() if job.cancelled is None)
        for job in (job for job in services if job.spec.placement is Placement.ANY):
            copies = [task for task in job.tasks if not task.retired]
            replaced = [task.replaces for task in copies if task.replaces is not None]
            assert len(copies) - len(replaced) == job.spec.task_count
            assert sorted(replaced) == [it.rank for it in copies if it.rank in replaced]
        assert all(task.replaces is None for _, task in self.queued())

    def check_nothing_is_overbooked(self):
        """Neither now, nor once the victims have left and those who wait for that have come."""
        for occupants in (self.present, self.staying):
            gpus = Counter((each.node, gpu) for each in occupants for gpu in each.gpus)
            ports = Counter((it.node, port) for it in occupants for port in task_ports(it.spec))
            assert max((gpus + ports).values(), default=1) == 1
            for host in self.state.members():
                assert min(self.left_on(host, occupants)[1:]) >= 0

    def check_preemptions(self):
        live = {attempt.key: attempt for attempt in self.cluster.live()}
        for key, attempt in live.items():
            if attempt.stop is not None and attempt.stop.code == PREEMPTED:
                assert self.state.jobs[key.job].spec_of(attempt.version).preemptible
        offered = {each.key for offer in self.cluster.offers for each in offer.allocations}
        for each in self.preempting:
            job = self.state.unfinished[each.ticket.job]
            assert not (job.hold or job.cancelled or job.spec_of(each.version).preemptible)
            victims = {victim.key for _, victim in each.victims}
            assert victims & {*live, *offered}, "it waits for no one"
            here = [live[key] for key in victims & live.keys() if live[key].node in each.nodes]
            assert all(attempt.stop is not None for attempt in here)

    def check_due_time(self, kept, job, task):
        here = [each for each in self.staying if each.node in kept.nodes]
        if kept.line.preemptible or self.rests(job) or any(each.ends_at is None for each in here):
            return
        spec, hosts = self.spec_of(job, task), [self.state.hosts[node] for node in kept.nodes]

        def fits_after(time):
            left = [each for each in here if each.ends_at > time]
            return all(self.fits(spec, task.pinned, host, left) for host in hosts)

        times = sorted({-math.inf, math.inf, *(each.ends_at for each in here)})
        assert kept.hosts.due == pytest.approx(next(filter(fits_after, times)))

    def promised(self):
        offers = (*self.cluster.offers, *self.preempting)
        return {(each.key.job, each.key.rank) for offer in offers for each in offer.allocations}

    def queued(self):
        """The tasks that lack nothing but room."""
        promised, found = self.promised(), []
        for job in self.state.unfinished.values():
            tasks = [job.tasks[0]] if job.spec.gang else job.tasks
            waiting = [task for task in tasks if task.stage is Stage.WAITING]
            waiting = [task for task in waiting if not task.suspended]
            left = [task for task in waiting if (job.id, task.rank) not in promised]
            at_once = job.tasks.count(Stage.PLACED) + len(waiting) - len(left)
            if job.hold or job.awaited or at_once >= (job.spec.array_limit or math.inf):
                continue
            # A back-off counts from when the queue took the task in.
            read_at = max(self.cluster.elected_at, self.cluster.requeued_at.get(job.id, 0))
            for task in left:
                if self.cluster.now >= max(task.since, read_at) + back_off(job, task):
                    found.append((job, task))
        return found

    def check_views(self):
        views = {job: self.cluster.view(job) for job in self.state.jobs}
        for job in self.state.unfinished:
            assert views[job].state == "running" or views[job].reason.code != "queued"
        places = {job: view.prospect.position for job, view in views.items()}
        in_order = list(Places(self.scheduler).in_order())
        assert [places[job] for job in in_order] == list(range(1, len(in_order) + 1))
        assert {job for job, place in places.items() if place} == set(in_order)
        queued = {job.id for job, _ in self.queued()}
        assert queued <= set(in_order) <= queued | {job for job, _ in self.promised()}
        ranks = [
            (not job.spec.preemptible, job.cluster_priority)
            for job in map(self.state.jobs.get, in_order)
        ]
        assert ranks == sorted(ranks, reverse=True)


class Storm(Cluster):
    def __init__(self, seed, level=1):
        self.rng, self.offered_specs, self.requeued_at = random.Random(seed), {}, {}
        super().__init__(seed=seed, level=level)
        for _ in range(4):
            self.join()

    def elect(self):
        super().elect()
        self.elected_at = self.now

    def commit(self, command):
        outcome = super().commit(command)
        if isinstance(command, ReleaseJob | SetPriority) and outcome == Outcome(
            "done", command.job
        ):
            self.requeued_at[command.job] = self.now
        elif isinstance(command, job_commands.Place):
            allocation = command.allocations[0]
            job = self.state.jobs[allocation.key.job]
            if job.spec_of(command.version).all_gpus and job.attempt(allocation.key):
                has = self.state.hosts[allocation.node].facts.resources
                assert not has.gpu_fault
                assert set(allocation.gpus) == {gpu.uuid for gpu in has.gpus if gpu.healthy}
        return outcome

    def withdraw(self, offer):
        super().withdraw(offer)
        self.offered_specs.pop(offer, None)

    def join(self):
        name, pick = f"n{len(self.presence)}", self.rng.choice
        gpus = cards(name, pick([0, 2, 4, 4]), pick(["A100", "H100"]))
        self.add_host(name, gpus, {"fabric": pick("ab")}, cpus=8, memory=8 * GIB)

    def shape(self):
        pick = self.rng.choice
        keys = {"gpus": pick([0, 1, 1, 2, 4]), "priority": pick([0, 0, 0, 1])}
        keys |= pick([{}, {}, {"cpus": pick([0.5, 1, 6])}, {"memory": pick([1, 6]) * GIB}])
        return keys | pick([{}] * 6 + [{"gpu_model": "H100"}, {"node": "n1"}, self.host_list()])

    def host_list(self):
        return {"hosts": tuple(self.rng.sample(["n0", "n1", "10.0.0.3", "10.0.0.4", "n5"], 3))}

    def submit_one(self):
        pick = self.rng.choice
        kinds = [{}, {}, {"array": 3}, {"nodes": 2}, {"nodes": 2, "same": "fabric"}]
        kinds += [{"placement": Placement.HEAD}, {"placement": Placement.EVERY_NODE}]
        fate = pick([{}, {"retries": 1}, {"on_lost": OnLost.REPLACE}])
        self.do(self.submission(pick(OWNERS), **self.shape(), **pick(kinds), **fate))

    def update_service(self):
        pick = self.rng.choice
        name, keys = pick(
            [
                ("copies", {"replicas": pick([1, 2, 3])}),
                ("gang", {"nodes": 2}),
                ("everywhere", {"placement": Placement.EVERY_NODE}),
            ]
        )
        keys |= pick([{}, self.host_list()]) | {"update_at_once": pick([False, True])}
        whole = [{"all_gpus": True}] * 3 if name == "everywhere" else []
        keys |= pick([{"gpus": 0}, {"gpus": 1}, *whole])
        self.apply_service(name=name, cpus=pick([None, 1]), **keys)

    def upset_gpus(self):
        host, pick = self.rng.choice(list(self.state.members())), self.rng.choice
        faults = [None, None, None, Reason("gpu_probe_failed", "it does not answer")]
        gpus = tuple(replace(gpu, fault=pick(faults)) for gpu in host.facts.resources.gpus)
        if not host.silent:
            self.change_host(host.id, gpus=gpus, gpu_fault=pick(faults))

    def cancel_one(self):
        if self.state.unfinished:
            self.cancel(self.rng.choice(list(self.state.unfinished)))

    def upset_an_attempt(self):
        if live := self.live():
            attempt, roll = self.rng.choice(live), self.rng.random()
            if self.state.hosts[attempt.node].silent:
                self.do(job_commands.GiveUp(attempt.key, Reason("host_lost", "it was silent")))
            elif roll < 0.3:
                self.report(attempt, phase=Phase.RUNNING, ready=True)
            else:
                self.end_attempt(attempt, code=int(roll > 0.8))

    def upset_a_host(self):
        pick = self.rng.choice
        host = pick(list(self.state.members()))
        node, roll = host.id, self.rng.randrange(8)
        if roll == 0:
            self.do(Drain(node, evict=pick([False, True])))
        elif roll == 1:
            self.silence(node)
        elif roll == 2:
            self.set_presence(node, foreign=pick([{}, {f"GPU-{node}-0": "python (pid 7)"}]))
        elif roll == 3:
            self.set_presence(node, head_epoch=pick([None, 1]))
        elif roll == 4 and len(list(self.state.members())) > 3:
            self.do(pick([Forget, Leave])(node))
        elif roll == 4:
            self.join()
        else:
            self.silence(node, False)
            self.do(Resume(node))

    def set_a_cap(self):
        self.do(SetGpuCap(self.rng.choice(OWNERS), self.rng.choice([None, None, 2, 6])))

    def answer_an_offer(self):
        if self.offers:
            self.rng.choice([self.claim, self.withdraw])(self.rng.choice(self.offers))
        self.claims = self.rng.random() < 0.5
        self.settle()

    def fail_over(self):
        self.state = ClusterState(self.state.freeze())
        self.offered_specs.clear()
        self.elect()
        self.settle()

    def events(self):
        return {
            self.submit_one: 16,
            self.upset_an_attempt: 30,
            self.answer_an_offer: 12,
            self.upset_a_host: 10,
            self.cancel_one: 8,
            self.obey_stops: 6,
            self.update_service: 6,
            self.upset_gpus: 3,
            self.set_a_cap: 3,
            self.fail_over: 1,
            lambda: self.wait(1): 6,
        }

    def step(self):
        weights = self.events()
        self.rng.choices(list(weights), list(weights.values()))[0]()


class SharingStorm(Storm):
    """At level 2, where jobs have time limits and conditions, give way, and may be held."""

    def __init__(self, seed):
        self.seen = Counter()
        super().__init__(seed, level=2)

    def commit(self, command):
        if isinstance(command, job_commands.Evict):
            self.seen[command.reason.code] += 1
        return super().commit(command)

    def shape(self):
        pick = self.rng.choice
        keys = {"timeout": pick([None, 5, 20, 100, 100]), "stop_grace": pick([0, 1, 10])}
        return super().shape() | keys

    def submit_one(self):
        pick = self.rng.choice
        kinds = [{}, {}, {}, {"array": 3}, {"array": 4, "array_limit": 2}, {"nodes": 2}]
        keys = self.shape() | pick(kinds) | {"preemptible": pick([False, False, True])}
        keys |= pick([{}, {}, {"retries": 1}, {"on_lost": OnLost.REPLACE}])
        if self.state.unfinished and self.rng.random() < 0.1:
            keys[pick(["after", "after_any"])] = (pick(list(self.state.unfinished)),)
        if self.rng.random() < 0.1:
            super().submit_one()
        else:
            self.do(self.submission(pick([*OWNERS * 3, ROOT.name]), **keys))

    def change_a_job(self):
        if jobs := list(self.state.unfinished.values()):
            pick = self.rng.choice
            job = pick([job for job in jobs if job.hold] * 4 + jobs)
            by, rank = pick([job.owner, ROOT]), pick(range(3))
            hold = (ReleaseJob if job.hold else HoldJob)(job.id, by)
            reorder = SetPriority(job.id, by, pick([-1, 0, 1]))
            self.do(pick([hold, hold, reorder, CancelTasks(job.id, by, (IndexRange(rank, rank),))]))

    def set_the_policy(self):
        self.do(SetPolicy({"default_timeout": self.rng.choice([None, 30])}))

    def start_some(self):
        for attempt in self.live():
            if attempt.report.phase is Phase.STARTING and self.rng.random() < 0.7:
                self.report(attempt, phase=Phase.RUNNING, started_at=self.now)

    def events(self):
        more = {self.change_a_job: 10, self.start_some: 6, self.set_the_policy: 1}
        return super().events() | more | {self.submit_one: 24, lambda: self.wait(7): 3}


class ServingStorm(SharingStorm):
    """With two services that start new copies first, and that share a task port now and then."""

    def commit(self, command):
        before = dict(self.state.exposing)
        if isinstance(command, StopFirst):
            job = before[command.key.job]
            assert not Reference(self).could_start(job, job.tasks[command.key.rank])
            self.seen["stopped first"] += 1
        outcome = super().commit(command)
        for job in () if isinstance(command, StopFirst) else before.values():
            self.check_no_gap(job, self.state.jobs[job.id])
        return outcome

    def check_no_gap(self, before, job):
        ready = [task.current for task in before.tasks if task.ready]
        stops = (job.attempt(attempt.key).stop for attempt in ready)
        if any(stop and stop.code in ("updated", "retired") for stop in stops):
            left = sum(task.ready for task in job.tasks)
            assert left >= min(len(ready), job.spec.replicas)
            self.seen["started first"] += left == len(ready)

    def update_service(self):
        pick = self.rng.choice
        name, port = pick([("web", 80), ("api", 81)])
        keys = {"expose": (ExposedPort(port, pick([8000, 8000 + port])),)}
        self.apply_service(name=name, replicas=pick([1, 1, 2]), gpus=pick([0, 1]), **keys)

    def become_ready(self):
        for attempt in self.live():
            if attempt.key.job in self.state.exposing and not attempt.report.ready:
                self.report(attempt, phase=Phase.RUNNING, ready=True)

    def events(self):
        more = {self.update_service: 12, self.become_ready: 24, self.obey_stops: 18}
        return super().events() | more


def weather(storm):
    for step in range(250):
        storm.step()
        reference = Reference(storm)
        reference.check()
        if step % 25 == 0:
            reference.check_views()
    assert storm.placed


@pytest.mark.parametrize("seed", range(6))
def test_nothing_that_could_start_is_left_waiting_and_nothing_is_overbooked(seed):
    weather(Storm(seed))


@pytest.mark.parametrize("seed", range(10))
def test_nor_is_a_task_that_could_backfill_preempt_or_use_what_is_idle(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr("nodeagent.schedule.reservation.STUCK_AFTER", 3.0)
    storm = SharingStorm(seed)
    for _ in range(4):
        weather(storm)
        if storm.seen[PREEMPTED]:
            return
    pytest.fail("the storm preempted nothing")


def test_an_update_costs_a_ready_copy_only_if_there_is_no_room_for_another():
    storm = ServingStorm(seed=0)
    for _ in range(4):
        weather(storm)
        if storm.seen["started first"] and storm.seen["stopped first"]:
            return
    pytest.fail(f"the storm had only {storm.seen}")


@pytest.mark.parametrize(
    ("kind", "seed"), [(Storm, 12), *((SharingStorm, it) for it in (13, 14, 15))]
)
def test_the_same_holds_when_every_pass_is_cut_short(kind, seed, monkeypatch):
    monkeypatch.setattr("nodeagent.schedule.scheduler.MAX_LOOKS_IN_A_PASS", 3)
    monkeypatch.setattr("nodeagent.schedule.scheduler.MAX_TASKS_READ_AT_ONCE", 2)
    monkeypatch.setattr("nodeagent.schedule.queue.MAX_ADMITTED_AT_ONCE", 1)
    monkeypatch.setattr("nodeagent.schedule.fits.MAX_REMEMBERED_NEEDS", 0)
    weather(kind(seed))


@pytest.mark.parametrize(("kind", "seed"), [(Storm, 16), (SharingStorm, 17)])
def test_the_same_holds_when_tasks_are_packed(kind, seed, monkeypatch):
    monkeypatch.setattr("nodeagent.model.task_table.MAX_TASKS", 2)
    monkeypatch.setattr("nodeagent.model.task_table.PAGE", 2)
    monkeypatch.setattr("nodeagent.state.cluster_state.MAX_TASKS", 2)
    weather(kind(seed))
