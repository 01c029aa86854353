import pytest

from nodeagent.errors import Reason
from nodeagent.pools.plan import plan
from nodeagent.pools.plan_input import Bundle, LabelRule, RayWant
from nodeagent.ray.elastic import with_ray
from nodeagent.ray.layout import RayLayout
from nodeagent.ray.load import SAMPLES_KEPT, Load, LoadSmoother, Raylet
from nodeagent.state.cluster_commands import SetGpuCap
from tests.ray.demand import RayClusters
from tests.schedule.harness import user

WORKERS = ("p1", "p2", "p3", "p4")
WHOLE = {"CPU": 64.0, "GPU": 8.0}


LAYOUT = RayLayout("base", WORKERS, ("base", "p1"))
ONE_HOST = RayWant((Bundle({"GPU": 8}),))


class WithRay(RayClusters):
    """p5 is in the pool, but beyond Ray's max_workers."""

    def __init__(self):
        super().__init__()
        self.add_pool(5, idle_timeout=1000)
        self.apply(LAYOUT)

    def think(self):
        self.settle()
        inputs = self.inventory.inputs(self.now)
        return plan(with_ray(inputs, self.state, self.demands(), self.now))

    def reports(self, *wants, busy=(), total=WHOLE, idle_for=1e6, name="lab"):
        super().reports(*wants, busy=busy, total=total, idle_for=idle_for, name=name)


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
    cluster.apply(LAYOUT, min_workers=4, idle_timeout=60)
    cluster.converge()
    assert cluster.having("on") == list(WORKERS)
    cluster.apply(LAYOUT, idle_timeout=60)
    cluster.loads["lab"] = Load(unknown="Ray has no head")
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
    cluster.loads["lab"] = Load(unknown="Ray has no head")
    assert cluster.step() == {}
    cluster.loads["lab"] = Load()
    assert cluster.step() == {"p2": "stopping"}


def test_a_host_says_that_it_waits_for_ray_to_give_up_its_worker(cluster):
    cluster.boot("p2")
    cluster.converge()
    cluster.reports()
    cluster.now += 1000
    assert cluster.pool().reason == Reason("surplus", "p2 stops once Ray agrees to end its worker")


def test_a_second_clusters_standby_demand_and_work_keep_hosts_on(cluster):
    cluster.add_pool(3, name="q", idle_timeout=1000)
    cluster.apply(RayLayout("base", ("q1", "q2", "q3"), ("base", "q1")), name="team")
    cluster.converge()
    assert cluster.having("on") == ["p1", "q1"]
    cluster.reports(ONE_HOST, busy=["q1"], name="team")
    assert cluster.step() == {"q2": "starting"}
    cluster.converge(), cluster.boot(), cluster.converge()
    cluster.reports(busy=["q2"], name="team")
    assert cluster.step(5000) == {}
    cluster.loads["team"] = Load(unknown="Ray has no head")
    assert cluster.step(5000) == {}
    assert cluster.think().ray_unknown == "Ray has no head (team)"
    cluster.reports(name="team")
    assert cluster.step() == {"q2": "draining"}


def test_a_host_with_two_workers_stays_on_for_either_and_for_the_longer_idle_time():
    cluster = WithRay()
    for name, wait in (("lab", 60), ("team", 600)):
        cluster.apply(LAYOUT, name=name, worker_gpus=4, idle_timeout=wait)
    cluster.boot("p2")
    cluster.converge()
    for busy, other in (("lab", "team"), ("team", "lab")):
        cluster.reports(busy=["p2"], name=busy), cluster.reports(name=other)
        assert cluster.step(5000) == {}
    cluster.reports(idle_for=599, name="team")
    assert cluster.step() == {}
    cluster.reports(idle_for=600, name="team")
    assert cluster.step() == {"p2": "draining"}


def test_no_host_is_started_for_a_worker_whose_gpus_another_cluster_would_take(cluster):
    cluster.apply(RayLayout("base", ("p4", "p5"), ("base",)), name="team")
    cluster.reports(RayWant(ONE_HOST.bundles, 2), name="team")
    assert cluster.step() == {"p5": "starting"}


def test_a_users_cluster_starts_no_more_hosts_than_their_cap_has_gpus_for(cluster):
    cluster.add_pool(3, name="q")
    cluster.do(SetGpuCap("ann", 16))
    cluster.apply(RayLayout("base", ("q1", "q2", "q3"), ("base",)), user("ann"), name="team")
    cluster.reports(RayWant(ONE_HOST.bundles, 3), name="team")
    assert cluster.step() == {"q1": "starting", "q2": "starting"}


def test_the_pools_idle_time_counts_from_the_last_work_of_a_worker_that_has_gone(cluster):
    cluster.apply(LAYOUT, gives_back=True)
    cluster.boot("p2")
    cluster.converge(), cluster.wake("p2"), cluster.reports(busy=["p2"])
    assert cluster.step(5000) == {}
    cluster.rest("p2")
    cluster.loads["lab"] = Load()
    assert cluster.step(999) == {}
    assert cluster.step(1) == {"p2": "draining"}
