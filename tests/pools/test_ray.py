from dataclasses import replace

import pytest

from nodeagent.errors import Reason
from nodeagent.pools.plan import plan
from nodeagent.pools.plan_input import Bundle, LabelRule, RayWant
from nodeagent.pools.records import RayTerms
from nodeagent.ray.config import Part
from nodeagent.ray.elastic import with_ray
from nodeagent.ray.layout import RayLayout
from nodeagent.ray.load import SAMPLES_KEPT, Load, LoadSmoother, Raylet
from nodeagent.ray.plan import NodeRole, RayPlan
from nodeagent.ray.record import running_services
from nodeagent.ray.report import PartStatus, RayReport
from nodeagent.ray.services import command_for
from tests.pools.harness import Elastic
from tests.schedule.harness import ROOT

WORKERS = ("p1", "p2", "p3", "p4")
WHOLE = {"CPU": 64.0, "GPU": 8.0}


class WithRay(Elastic):
    """p5 is in the pool, but beyond Ray's max_workers."""

    def __init__(self):
        super().__init__()
        self.add_pool(5, idle_timeout=1000)
        file = RayPlan("lab", NodeRole(()), NodeRole(()), head_cpus=0)
        command = command_for(file, RayLayout("base", WORKERS, ("base", "p1")), None, ROOT)
        self.do(command)
        self.terms, self.load = RayTerms(command.cluster.instance, WORKERS), Load()

    def think(self):
        self.settle()
        ready = [PartStatus(Part.WORKER, name, Reason("", ""), 0, ready=True) for name in self.up()]
        services = running_services(self.state)
        report, inputs = RayReport("lab", "", "", tuple(ready)), self.inventory.inputs(self.now)
        return plan(with_ray(inputs, services, report, self.terms, self.load))

    def up(self):
        return [name for name in WORKERS if name in self.state.hosts]

    def reports(self, *wants, busy=(), total=WHOLE, idle_for=1e6):
        def raylet(name):
            ip = self.state.hosts[name].facts.ip
            state = ({}, {}, None) if name in busy else (total, {}, idle_for)
            return Raylet(name, ip, total, *state)

        self.load = Load(tuple(map(raylet, self.up())), wants)


@pytest.fixture
def cluster():
    cluster = WithRay()
    cluster.converge()
    assert cluster.having("on") == ["p1"], "the standby"
    return cluster


@pytest.mark.parametrize(
    ("want", "started"),
    [
        (RayWant((Bundle({"GPU": 0.5}),), 17), 2),
        (RayWant((Bundle({"GPU": 8}),), 9), 3),
        (RayWant((Bundle({"GPU": 9}),)), 0),
        (RayWant((Bundle({"TPU": 1}),)), 0),
        (RayWant((Bundle({"CPU": 1}, (LabelRule("zone", ("a",)),)),)), 0),
        (RayWant((Bundle({"CPU": 1}),) * 3), 1),
        (RayWant((Bundle({"CPU": 1}),) * 3, apart=True), 3),
        (RayWant((Bundle({"CPU": 1}),) * 4, apart=True), 0),
        (RayWant((Bundle({"CPU": 1}),), 128, of_total=True), 1),
    ],
)
def test_what_ray_waits_for_starts_the_hosts_that_it_fits_on(cluster, want, started):
    cluster.reports(want, busy=["p1"])
    assert list(cluster.step()) == list(WORKERS[1 : 1 + started])
    cluster.boot()
    assert "starting" not in cluster.step().values(), "while their workers are being set up"


def test_a_resource_that_one_worker_has_is_expected_of_the_others(cluster):
    cluster.reports(RayWant((Bundle({"TPU": 1}),)), busy=["p1"], total={"TPU": 1.0})
    assert cluster.step() == {"p2": "starting"}


def test_the_gpus_of_rays_workers_are_no_capacity_for_jobs(cluster):
    cluster.submit(gpus=1)
    assert cluster.step() == {"p5": "starting"}


def test_the_files_minimum_and_idle_time_hold_and_nothing_stops_on_old_news(cluster):
    cluster.terms = replace(cluster.terms, least=4, idle_timeout=60)
    cluster.converge()
    assert cluster.having("on") == list(WORKERS)
    cluster.terms, cluster.load = replace(cluster.terms, least=0), Load(unknown="Ray has no head")
    assert cluster.step(600) == {}
    cluster.reports(busy=["p3"], idle_for=59)
    assert cluster.step() == {}
    cluster.reports(busy=["p3"], idle_for=60)
    assert cluster.step() == {"p2": "draining", "p4": "draining"}


def test_resources_that_were_just_taken_still_count_for_the_work_that_took_them():
    smoother = LoadSmoother()

    def free(cpus):
        raylet = Raylet("id", "ip", {"CPU": 4}, {"CPU": cpus})
        return smoother.smoothed(Load((raylet,))).workers[0].free["CPU"]

    assert [free(3) for _ in range(SAMPLES_KEPT + 1)] == [4] * SAMPLES_KEPT + [3]
    assert [free(0) for _ in range(SAMPLES_KEPT + 1)] == [3] * SAMPLES_KEPT + [0]


def test_a_host_whose_agent_is_silent_stays_on_while_its_worker_may_live(cluster):
    cluster.boot("p2")
    cluster.converge()
    cluster.reports(busy=["p2"])
    cluster.silence("p2")
    assert cluster.step(600) == {}
    assert cluster.pool().machines[1].note.endswith("since it still has a worker in Ray")
    cluster.load = Load(unknown="Ray has no head")
    assert cluster.step() == {}
    cluster.load = Load()
    assert cluster.step() == {"p2": "stopping"}


def test_a_host_says_that_it_waits_for_ray_to_give_up_its_worker(cluster):
    cluster.boot("p2")
    cluster.converge()
    cluster.reports()
    cluster.now += 1000
    assert cluster.pool().reason == Reason("surplus", "p2 stops once Ray agrees to end its worker")
