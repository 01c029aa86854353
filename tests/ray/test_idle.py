"""Which workers give their GPUs back, and which return."""

from dataclasses import replace

import pytest

from nodeagent.pools.plan_input import Bundle, RayWant
from nodeagent.ray.config import COMMAND, VARIABLE, Part, PartConfig
from nodeagent.ray.demand import MAX_BUNDLES
from nodeagent.ray.holding import DEFAULT_IDLE_TIMEOUT, IDLE
from nodeagent.ray.idle_plan import (
    ASK_AGAIN_AFTER,
    WITHDRAW_AFTER,
    IdlePlanner,
    needed_for_demand,
    survey,
)
from nodeagent.ray.layout import RayLayout
from nodeagent.ray.load import Load
from nodeagent.ray.plan import NodeRole, ShellCommand
from nodeagent.state.cluster_commands import SetGpuCap
from nodeagent.state.host_commands import Drain
from nodeagent.state.suspension import Suspend
from tests.ray.demand import RayClusters
from tests.schedule.harness import ROOT, user

SPARE = ("a", "b", "c")
LAYOUT = RayLayout("first", SPARE, ("base",))
WAIT = 60
OTHER_SETUP = NodeRole((), (ShellCommand("setup", "true"),))


def gpus(number, count=1):
    return RayWant((Bundle({"GPU": number}),), count)


class Lab(RayClusters):
    def __init__(self, by=ROOT, **keys):
        super().__init__()
        for name in ("first", *SPARE):
            self.add_host(name)
        self.by, self.planner, self.refusing = by, IdlePlanner(), set()
        self.edit(**keys)

    def edit(self, **keys):
        keys = {"gives_back": True, "idle_timeout": WAIT, "head_cpus": None} | keys
        return self.apply(LAYOUT, self.by, **keys)

    def review(self):
        [demand] = self.demands()
        workers = survey(self.scheduler, demand)
        plan = self.planner.plan(demand, workers, needed_for_demand(demand, workers), self.now)
        for command in plan.commands:
            self.do(command)
        for worker in plan.releases:
            if worker.host.name in self.refusing:
                self.planner.refused(worker, self.now)
            else:
                self.do(worker.suspension())
        self.obey_stops()

    def after(self, seconds, *wants, **load):
        """The hosts beside head_ip's whose workers run, after Ray has said this for that long."""
        for step in (0, seconds):
            self.now += step
            self.reports(*wants, **load)
            self.review()
        return "".join(host for host in self.running() if host != "first")

    def waiting(self):
        tasks = (task for _, task in self.workers().values())
        return "".join(t.pinned for t in tasks if not (t.current or t.suspended))

    def submit_driver(self, token=None, **keys):
        cluster = self.demands()[0].cluster
        config = PartConfig(Part.DRIVER, replace(cluster, token=token or cluster.token))
        return self.submit(command=(*COMMAND, "driver"), env={VARIABLE: config.packed()}, **keys)


@pytest.fixture
def lab():
    """Its three spare workers have run, and have given their GPUs back."""
    lab = Lab()
    assert lab.after(WAIT) == ""
    return lab


def test_a_job_gets_the_gpus_of_an_idle_worker_above_the_minimum_and_head_ips_stays():
    lab = Lab(min_workers=1)
    job = lab.submit(gpus=1)
    assert lab.after(WAIT - 1, busy="b") == "abc"
    assert "the Ray cluster lab holds GPUs on" in lab.why(job)[1]
    assert lab.after(1, busy="b") == "b"
    assert lab.where(job) in (["a"], ["c"])
    assert lab.after(10 * WAIT) == "b"
    assert "first" in lab.running()


def test_the_idle_time_is_rays_own_count_and_by_default_five_minutes():
    lab = Lab(idle_timeout=None)
    assert lab.after(5000, idle_for=DEFAULT_IDLE_TIMEOUT - 1) == "abc"
    assert lab.after(0, idle_for=DEFAULT_IDLE_TIMEOUT) == ""


def test_a_file_without_min_workers_keeps_every_worker_and_calls_back_those_that_left(lab):
    lab.edit(gives_back=False)
    assert lab.after(5000) == "abc"


def test_the_idle_time_starts_afresh_after_an_unknown_load():
    lab = Lab(idle_timeout=0)
    lab.loads["lab"] = Load(unknown="Ray has no head")
    for _ in range(2):
        lab.review()
        lab.now += 5000
    assert lab.running() == [*SPARE, "first"]
    lab.edit()
    assert lab.after(WAIT - 1) == "abc"
    assert lab.after(1) == ""


def test_a_worker_that_its_host_does_not_release_counts_towards_the_minimum():
    lab = Lab(min_workers=1)
    lab.refusing = {"b", "c"}
    assert lab.after(WAIT) == "abc"
    assert lab.after(0) == "bc"
    lab.refusing = set()
    assert lab.after(WAIT) == "bc"
    assert lab.after(ASK_AGAIN_AFTER) == "b"


def test_a_driver_keeps_its_worker_also_while_it_waits_and_an_imitation_does_not():
    lab = Lab()
    lab.submit_driver(hosts=("a",))
    lab.submit(cpus=64, node="b")
    assert not lab.where(lab.submit_driver(hosts=("b",), cpus=1))
    lab.submit_driver(hosts=("c",), token="guessed")
    assert lab.after(5000) == "ab"


def test_a_driver_that_lands_beside_a_suspended_worker_wakes_it(lab):
    lab.submit_driver(hosts=("b",))
    assert lab.after(0) == "b"


@pytest.mark.parametrize(
    ("want", "woken"),
    [
        (gpus(1, 8), 0),
        (gpus(1, 9), 1),
        (gpus(0.5, 33), 2),
        (gpus(8, 10**9), 3),
        (gpus(9), 0),
        (RayWant((Bundle({"CPU": 1}),) * 3, apart=True), 2),
        (RayWant((Bundle({"CPU": 1}),) * 5, apart=True), 0),
        (RayWant((Bundle({"GPU": 1}),), 16, of_total=True), 1),
    ],
)
def test_as_many_workers_return_as_the_waiting_work_needs_and_they_stay(lab, want, woken):
    assert len(lab.after(0, want)) == woken
    assert len(lab.after(5000, want)) == woken
    assert lab.after(WAIT) == ""


def test_endless_demand_is_planned_for_in_part_and_crowds_out_no_other(lab):
    lab.reports(RayWant((Bundle({"CPU": 1e-9}),), 10**12), gpus(1, 9))
    endless, other = lab.demands()[0].wants("")
    assert endless.count < MAX_BUNDLES
    assert other.count == 9


def test_work_for_one_host_wakes_that_hosts_worker(lab):
    address = f"node:{lab.state.hosts['c'].facts.ip}"
    assert lab.after(0, RayWant((Bundle({"b": 1}),)), RayWant((Bundle({address: 0.1}),))) == "bc"


def test_workers_whose_resources_are_not_known_are_tried_once_for_work_that_fits_no_other(lab):
    lab.edit(worker=OTHER_SETUP)
    assert lab.after(0) == ""
    hopeless = RayWant((Bundle({"TPU": 1}),))
    assert lab.after(0, hopeless) == "abc"
    assert lab.after(WAIT, hopeless) == ""
    assert lab.after(WAIT, hopeless) == ""


def test_a_woken_worker_queues_moves_to_a_host_that_comes_free_and_is_withdrawn(lab):
    lab.apply_service(gpus=1, node="a")
    jobs = {host: lab.submit(gpus=1, node=host) for host in "bc"}
    assert (lab.after(5000, gpus(8), busy=["first"]), lab.waiting()) == ("", "b")
    lab.end(jobs["c"])
    assert (lab.after(WITHDRAW_AFTER, gpus(8), busy=["first"]), lab.waiting()) == ("c", "")
    lab.after(0, gpus(8), busy=["first", "c"])
    lab.after(WITHDRAW_AFTER - 1)
    assert lab.waiting() == "b"
    lab.after(1)
    assert lab.waiting() == ""


def test_small_work_does_not_wait_behind_a_job_with_the_large_work_that_must(lab):
    lab.submit(gpus=1, node="a")
    only_a = RayWant((Bundle({"a": 1, "GPU": 2}),))
    assert len(lab.after(0, only_a, gpus(1), busy=["first"])) == 1
    assert lab.waiting() == "a"


def test_a_woken_worker_counts_against_its_owners_cap():
    lab = Lab(user("ann"))
    lab.after(WAIT)
    lab.do(SetGpuCap("ann", 16))
    assert len(lab.after(5000, gpus(8, 3))) == 1
    job, _ = lab.workers()[lab.waiting()]
    assert lab.why(job.id)[0] == "gpu_cap"
    assert "the Ray cluster lab holds GPUs" in lab.why(lab.submit("ann", gpus=1))[1]


def test_the_minimum_is_kept_when_it_is_raised_and_when_hosts_go(lab):
    lab.edit(min_workers=1)
    assert lab.after(0) == "a"
    lab.do(Drain("a"))
    assert lab.after(0) == "b"
    lab.silence("b")
    assert lab.after(0) == "b", "Ray still hears from it"
    lab.loads["lab"] = Load(unknown="Ray has no head")
    lab.review()
    assert "c" in lab.running()


def test_a_failing_worker_is_replaced_unless_none_works(lab):
    lab.edit(min_workers=1)
    lab.failing = {"first", *SPARE}
    assert lab.after(0) == "a"
    lab.failing = {"a"}
    assert lab.after(0) == "ab"


def test_a_suspended_worker_is_calm_and_no_apply_wakes_it(lab):
    job, _ = lab.workers()["a"]
    lab.start(job.id)
    assert set(lab.edit().action.split()) == {"unchanged"}
    assert (lab.view(job.id).state, lab.why(job.id)) == ("running", None)
    assert [task.reason for task in lab.view(job.id).tasks] == [None, IDLE, IDLE, IDLE]
    lab.edit(worker=OTHER_SETUP)
    lab.start(job.id)
    assert (lab.running(), lab.view(job.id).updating) == (["first"], False)
    report = lab.demands()[0].report
    assert (report.idle, [each.host for each in report.of(Part.WORKER)]) == (SPARE, ["first"])


def test_a_late_suspension_leaves_a_newer_attempt_alone():
    lab = Lab()
    job, task = lab.workers()["a"]
    lab.end(job.id, task.rank)
    lab.wait(1)
    lab.do(Suspend(job.id, task.rank, task.next_number, IDLE))
    assert "a" in lab.running()


def test_an_offer_that_was_on_its_way_ends_the_suspension(lab):
    lab.claims = False
    lab.wake("a"), lab.rest("a")
    lab.claim(*lab.offers)
    assert "a" in lab.running()
    assert lab.workers()["a"][1].suspended is None


def test_a_worker_that_was_suspended_in_an_update_does_not_return_ahead_of_the_queue():
    lab = Lab()
    lab.claims = False
    lab.edit(worker=OTHER_SETUP)
    lab.rest("a")
    for offer in list(lab.offers):
        lab.withdraw(offer)
    lab.claims = True
    first, urgent = lab.submit(gpus=8, node="a"), lab.submit(gpus=8, node="a", priority=1)
    lab.wake("a"), lab.end(first)
    assert lab.where(urgent) == ["a"]
