"""A cloud's pools when something stays wrong: what that may cost, and what is never given up."""

from nodeagent.errors import Reason
from nodeagent.pools.packing import PlannedFit
from nodeagent.pools.plan import ScalePlan
from nodeagent.pools.plan_input import Bundle, RayWant
from nodeagent.pools.views import remarks_on_ray
from nodeagent.state.moves import Emptied
from tests.pools.cloud_harness import DENIED, Clouded

NO_DRIVER = Reason("driver_mismatch", "the driver is newer than its module")
HOUR = 3600


def test_an_install_that_always_fails_is_paid_for_ever_more_seldom():
    cluster = Clouded(small=2)
    cluster.install_failure, cluster.pace = "installing: apt exited with code 100.", 5 * 60
    job = cluster.submit(gpus=1)
    cluster.run(6 * HOUR)
    assert 5 < len(cluster.cloud.starts) <= 11
    assert "or at the next `up`" in cluster.why_waiting(job)[1]
    cluster.install_failure = None
    cluster.set_cloud(small=2)
    cluster.run(HOUR, until=lambda: cluster.where(job))


def test_a_refusal_between_failed_installs_does_not_bring_back_the_whole_wave():
    cluster = Clouded(small=3)
    cluster.install_failure, cluster.pace = "installing: apt exited with code 100.", 5
    cluster.submit(gpus=1, array=3)
    cluster.run(until=lambda: cluster.view_of("small").fault)
    cluster.cloud.refusals["small"] = DENIED
    cluster.run(until=lambda: cluster.view_of("small").fault.reason.code == DENIED.code)
    cluster.cloud.refusals.clear()
    cluster.run(until=cluster.workers)
    cluster.run(10)
    assert len(cluster.workers()) == 1


def test_hosts_that_always_come_up_at_fault_are_tried_one_by_one_and_do_not_pile_up():
    cluster = Clouded(small=8, idle_timeout=10**9)
    cluster.faults, cluster.pace = {"gpu_fault": NO_DRIVER}, 60
    job = cluster.submit(gpus=1, array=2)
    cluster.run(until=lambda: cluster.view_of("small").fault)
    at_once = set()
    for _ in range(20):
        cluster.run(60)
        at_once.add(len(cluster.having("starting")))
    assert at_once == {0, 1} and len(cluster.workers()) <= 2
    assert NO_DRIVER.message in cluster.why_waiting(job)[1]

    cluster.run(until=lambda: not cluster.having("starting"))
    cluster.change_host(cluster.machine(cluster.having("on")[-1]).instance, gpu_fault=None)
    assert cluster.think().cleared


def test_a_failure_is_not_forgotten_while_work_waits_for_the_slow_end_of_its_instance():
    cluster = Clouded(small=1)
    cluster.install_failure, cluster.pace = "installing: apt exited with code 100.", 60
    cluster.cloud.refusals["stop"] = DENIED
    cluster.submit(gpus=1)
    cluster.run(12 * 60)
    assert cluster.view_of("small").fault.reason.code == "install_failed"


def test_a_host_whose_end_may_be_ordered_at_any_moment_gets_no_more_work():
    cluster = Clouded(small=1, idle_timeout=0)
    cluster.pace, job = 60, cluster.submit(gpus=1)
    cluster.run(until=lambda: cluster.where(job) and not cluster.having("starting"))
    cluster.cloud.refusals["list"] = DENIED
    cluster.end(job)
    cluster.run(until=lambda: cluster.having("stopping"))
    job = cluster.submit(gpus=1)
    assert cluster.step(700) == {} and not cluster.where(job)


def with_a_namesake(**job):
    """A machine of the user's own has joined under a name that the file then gives to a type."""
    cluster = Clouded(idle_timeout=0)
    cluster.add_host("small-1", gpus=1)
    cluster.pace, job = 60, cluster.submit(gpus=1, **job)
    cluster.start(job)
    return cluster, job


def test_a_silent_host_that_was_never_an_instance_keeps_its_work():
    cluster, job = with_a_namesake(retries=1)
    cluster.set_cloud(small=1)
    cluster.silence("small-1")
    cluster.run(5 * 60)
    assert [each.node for each in cluster.attempts(job)] == ["small-1"]


def test_a_host_that_is_taken_on_gives_up_its_results_and_stays_if_it_has_no_instance():
    cluster, job = with_a_namesake()
    cluster.end(job)
    cluster.set_cloud(small=1)
    assert cluster.state.awaits_move(cluster.state.host_named("small-1"))
    cluster.do(Emptied("small-1", cluster.state.moves.marks))
    cluster.run(20 * 60, until=lambda: cluster.machine("small-1").fault)
    assert cluster.machine("small-1").fault.reason.code == "stop_failed"
    assert "small-1" in cluster.having("on")


def test_work_that_only_the_limit_on_unused_names_holds_back_says_so():
    cluster = Clouded()
    cluster.set_cloud(small=103, max_workers=103)
    jobs = [{"nodes": 101}, {"node": "small-103"}, {"nodes": 104}, {"node": "small-103", "gpus": 2}]
    jobs = [cluster.submit(**{"gpus": 1} | keys) for keys in jobs]
    told = [cluster.why_waiting(job) for job in jobs]
    assert [code for code, _ in told] == ["pool_at_max"] * 2 + ["no_host_can_run"] * 2
    assert all("first 100 unused names" in message for _, message in told[:2])
    group = RayWant((Bundle({"GPU": 1}),) * 101, apart=True)
    (remark,) = remarks_on_ray(ScalePlan(ray=[(group, PlannedFit((), 1))]), more_names=True)
    assert "first 100 unused names" in remark.message
