"""Random events, checked against a reference that works everything out afresh from the ledger."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from nodeagent.errors import Reason
from nodeagent.model.jobs import Stage
from nodeagent.model.reports import Phase
from nodeagent.model.spec import OnLost, Placement
from nodeagent.schedule.lines import Line, Ticket
from nodeagent.state import job_commands
from nodeagent.state.cluster_commands import SetGpuCap
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.host_commands import Drain, Forget, Leave, Resume
from nodeagent.state.lifecycle import back_off
from tests.schedule.harness import GIB, Cluster, cards

OWNERS = ("alice", "bob", "carol")


def is_listed(spec, host):
    return not spec.hosts or bool({host.name, host.facts.ip} & set(spec.hosts))


class Reference:
    def __init__(self, cluster):
        self.cluster, jobs = cluster, cluster.state.jobs
        self.tenants = [
            (job.spec_of(a.version), a.node, a.report.gpus, None if a.abandoned else job.owner.name)
            for job in jobs.values()
            for a in job.live_attempts()
        ]
        for offer in cluster.offers:
            job = jobs[offer.allocations[0].key.job]
            spec = cluster.offered_specs.setdefault(offer, job.spec_of(offer.version))
            self.tenants += [
                (spec, allocation.node, allocation.gpus, job.owner.name)
                for allocation in offer.allocations
            ]
        self.held = Counter(owner for _, _, gpus, owner in self.tenants for _ in gpus)

    def left_on(self, host):
        has, here = host.facts.resources, [each for each in self.tenants if each[1] == host.id]
        taken = {gpu for each in here for gpu in each[2]}
        taken |= set(self.cluster.presence[host.id].foreign)
        cpus = has.cpus - sum(each[0].launch.cpus or 0 for each in here)
        memory = has.memory - sum(each[0].launch.memory or 0 for each in here)
        return [gpu for gpu in has.gpus if gpu.healthy and gpu.uuid not in taken], cpus, memory

    def fits(self, spec, pinned, host, kept):
        gpus, cpus, memory = self.left_on(host)
        if kept is not None and host.id in kept.nodes:
            need = kept.line.need
            wanted = [gpu for gpu in gpus if (need.gpu_model or "") in gpu.model][: need.gpus]
            gpus = [gpu for gpu in gpus if gpu not in wanted]
            cpus, memory = max(cpus - need.cpus, 0), max(memory - need.memory, 0)
        presence = self.cluster.presence[host.id]
        return (
            presence.answers
            and not host.draining
            and is_listed(spec, host)
            and not ((spec.gpus or spec.all_gpus) and host.facts.resources.gpu_fault)
            and (pinned or spec.node or host.name) == host.name
            and (spec.placement is not Placement.HEAD or presence.head_epoch is not None)
            and sum((spec.gpu_model or "") in gpu.model for gpu in gpus) >= spec.gpus
            and cpus >= (spec.launch.cpus or 0)
            and memory >= (spec.launch.memory or 0)
        )

    def could_start(self, job, task):
        scheduler, state = self.cluster.scheduler, self.cluster.state
        spec, owner = job.spec_of(task.version), job.owner.name
        nodes, cap = spec.nodes or 1, state.gpu_cap(owner)
        line = Line.of(job, task)
        if spec.all_gpus:
            has = state.host_named(task.pinned).facts.resources
            spec = replace(spec, gpus=sum(gpu.healthy for gpu in has.gpus))
        first = scheduler.caps.kept_for(line)
        wanted = spec.gpus * nodes + (first.need.total_gpus if first else 0)
        if spec.gpus and cap is not None and self.held[owner] + wanted > cap:
            return False
        let_in = scheduler.may_use_reserved(line, Ticket(job.order, task.rank, job.id))
        kept = None if let_in else scheduler.reservation
        hosts = [host for host in state.members() if self.fits(spec, task.pinned, host, kept)]
        fabrics = Counter(spec.same and host.facts.labels[spec.same] for host in hosts)
        return max(fabrics.values(), default=0) >= nodes

    def check(self):
        cluster = self.cluster
        gpus = Counter((node, gpu) for _, node, held, _ in self.tenants for gpu in held)
        assert max(gpus.values(), default=1) == 1
        for host in cluster.state.members():
            assert min(self.left_on(host)[1:]) >= 0
        offered = {(s.key.job, s.key.rank) for offer in cluster.offers for s in offer.allocations}
        waiting = set()
        for job in cluster.state.unfinished.values():
            for attempt in (each for each in job.live_attempts() if each.stop is None):
                assert is_listed(job.spec, cluster.state.hosts[attempt.node])
                assert not job.spec.update_at_once or attempt.version == job.version
            assert not (job.spec.update_at_once and job.halted)
            for task in [job.tasks[0]] if job.spec.gang else job.tasks:
                if task.stage is Stage.WAITING and (job.id, task.rank) not in offered:
                    waiting.add(Ticket(job.order, task.rank, job.id))
                    rested = cluster.now >= max(task.since, cluster.elected_at) + back_off(
                        job, task
                    )
                    assert not (rested and self.could_start(job, task)), (job.id, task.rank)
        kept = cluster.scheduler.reservation
        assert kept is None or (kept.ticket in waiting and len(kept.nodes) == kept.line.need.nodes)


class Storm(Cluster):
    def __init__(self, seed):
        self.rng, self.offered_specs = random.Random(seed), {}
        super().__init__(seed=seed)
        for _ in range(4):
            self.join()

    def elect(self):
        super().elect()
        self.elected_at = self.now

    def commit(self, command):
        outcome = super().commit(command)
        if isinstance(command, job_commands.Place):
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

    def step(self):
        weights = {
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
        self.rng.choices(list(weights), list(weights.values()))[0]()


@pytest.mark.parametrize("seed", range(12))
def test_nothing_that_could_start_is_left_waiting_and_nothing_is_overbooked(seed):
    storm = Storm(seed)
    for step in range(250):
        storm.step()
        Reference(storm).check()
        for job in storm.state.unfinished if step % 25 == 0 else ():
            view = storm.view(job)
            assert view.state == "running" or view.reason.code != "queued"
    assert storm.placed


@pytest.mark.parametrize("seed", range(12, 16))
def test_the_same_holds_when_every_pass_is_cut_short(seed, monkeypatch):
    monkeypatch.setattr("nodeagent.schedule.scheduler.MAX_LOOKS_IN_A_PASS", 3)
    monkeypatch.setattr("nodeagent.schedule.scheduler.MAX_TASKS_READ_AT_ONCE", 2)
    monkeypatch.setattr("nodeagent.schedule.queue.MAX_ADMITTED_AT_ONCE", 1)
    monkeypatch.setattr("nodeagent.schedule.fits.MAX_REMEMBERED_NEEDS", 0)
    storm = Storm(seed)
    for _ in range(250):
        storm.step()
        Reference(storm).check()


@pytest.mark.parametrize("seed", range(16, 18))
def test_the_same_holds_when_tasks_are_packed(seed, monkeypatch):
    monkeypatch.setattr("nodeagent.model.task_table.MAX_TASKS", 2)
    monkeypatch.setattr("nodeagent.model.task_table.PAGE", 2)
    monkeypatch.setattr("nodeagent.state.cluster_state.MAX_TASKS", 2)
    storm = Storm(seed)
    for _ in range(250):
        storm.step()
        Reference(storm).check()
