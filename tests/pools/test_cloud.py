"""A cloud's pools: what is launched and ended, by the real plan and audit."""

import os
import random
from dataclasses import replace

import pytest

from nodeagent.cloud.records import CloudError, InstanceState
from nodeagent.ledger.records import Roster
from nodeagent.ledger.voters import VoterStatus, choose_voters
from nodeagent.notify.digests import topics_of
from nodeagent.pools.cloud_commands import SetCloud, StopLaunching
from nodeagent.pools.commands import DropPool, SetPool
from nodeagent.pools.hosts import expected_hosts
from nodeagent.pools.plan_input import Quota
from nodeagent.pools.records import PoolSpec
from nodeagent.pools.status import pool_json
from nodeagent.state.cluster_state import Recovery
from nodeagent.state.host_commands import Drain
from tests.pools.cloud_harness import DENIED, SHAPES, Clouded, cloud_spec
from tests.schedule.harness import GIB

SOLD_OUT = CloudError("cloud_no_capacity", "InsufficientInstanceCapacity: There is none.")


def busy(cluster, **keys):
    job = cluster.submit(**{"gpus": 1, "cpus": 1} | keys)
    cluster.run(until=lambda: len(cluster.where(job)) == keys.get("array", 1))
    cluster.start(job)
    cluster.run(until=lambda: not cluster.having("starting"))
    return job


def test_work_gets_the_smallest_type_that_fits_and_its_host_goes_when_idle():
    cluster = Clouded(large=2, small=9, idle_timeout=15)
    small, large = busy(cluster), busy(cluster, gpus=4)
    assert (cluster.where(small), cluster.where(large)) == (["small-1"], ["large-1"])
    shown = pool_json(cluster.view_of("small"))
    assert [(it["name"], it["instance"]) for it in shown["hosts"]] == [("small-1", "i-2")]
    assert shown["off"] == 8

    cluster.end(small), cluster.end(large)
    cluster.run(
        until=lambda: (
            cluster.having("on") == ["head-1"]
            and not cluster.having("stopping")
            and not cluster.having("draining")
        )
    )
    assert {it.host: it.state for it in cluster.cloud.instances.values()} == {
        "head-1": "running",
        "large-1": "stopped",
    }
    assert cluster.where(busy(cluster, gpus=4)) == ["large-1"] and len(cluster.cloud.instances) == 2


def test_of_a_types_many_unused_names_only_the_first_hundred_are_planned_for():
    cluster = Clouded(small=1, max_workers=900)
    cluster.set_cloud(small=900, max_workers=900)
    cluster.submit(gpus=1, array=500)
    assert len(cluster.step()) == 16
    assert cluster.think().wanted == {"head-1", *(f"small-{n}" for n in range(1, 117))}


def test_a_job_that_fits_a_type_only_on_paper_launches_one_instance_and_not_every_name():
    cluster = Clouded(small=5, idle_timeout=5)
    job = cluster.submit(gpus=1, memory=16 * GIB)
    cluster.run(60)
    assert cluster.cloud.starts == ["small-1"] and cluster.workers() == []
    assert cluster.why_waiting(job)[0] == "no_host_can_run"


def test_max_workers_caps_all_types_together_and_keeps_room_for_a_minimum():
    cluster = Clouded(head=3, small=4, large=4, max_workers=3)
    cluster.inputs = {
        "quotas": (Quota(frozenset(cluster.fleet.pools["large"].spec.hosts), 1, "min"),)
    }
    job = cluster.submit(gpus=1, array=20)
    cluster.run(30)
    assert cluster.cloud.running() == [
        "head-1",
        "head-2",
        "head-3",
        "large-1",
        "small-1",
        "small-2",
    ]
    assert "max_workers (3)" in cluster.why_waiting(job)[1]


def test_an_idle_worker_gives_its_place_to_a_type_that_waiting_work_needs():
    cluster = Clouded(small=1, large=1, max_workers=1, idle_timeout=3600)
    cluster.end(busy(cluster))
    job = cluster.submit(gpus=4)
    cluster.run(120, until=lambda: cluster.where(job) or len(cluster.workers()) > 1)
    assert cluster.workers() == ["large-1"]


def test_a_refusal_rests_the_whole_type_is_told_once_and_ends_by_itself():
    cluster = Clouded(small=18)
    cluster.cloud.refusals["small"] = DENIED
    job = cluster.submit(gpus=1, array=17)
    cluster.run(50)
    # One wave, and then one name after 10 s and after 20 more.
    assert len(cluster.cloud.starts) == 16 + 2
    told = [cluster.view_of("small").reason.message, cluster.why_waiting(job)[1]]
    events = " ".join(event.message for event in cluster.state.event_log.after(0))
    assert [text.count("You may not run") for text in (*told, events)] == [1, 1, 1]
    (news,) = topics_of(cluster.state.event_log.after(0))["launch_failed/"].events
    assert DENIED.message in news.message
    shown = pool_json(cluster.view_of("small"))
    assert (shown["reason"]["code"], shown["fault"]["code"]) == ("failing", "cloud_denied")
    assert {it["fault"]["code"] for it in shown["hosts"] if it["wanted"]} == {"cloud_denied"}

    cluster.cloud.refusals.clear()
    cluster.run(until=lambda: len(cluster.where(job)) == 17)
    assert len(cluster.workers()) == 17 and cluster.view_of("small").fault is None


def test_a_refusal_is_forgotten_at_the_next_up_or_when_nothing_has_been_tried_for_long():
    cluster = Clouded(small=1)
    cluster.cloud.refusals["small"] = DENIED
    job = cluster.submit(gpus=1)
    cluster.run(until=lambda: cluster.view_of("small").fault)
    assert cluster.set_cloud(small=1).action == "unchanged"
    assert cluster.view_of("small").fault is None
    cluster.run(until=lambda: cluster.view_of("small").fault)
    cluster.cancel(job)
    cluster.run(5)
    assert cluster.step(320) == {}
    cluster.run(1)
    assert cluster.view_of("small").fault is None


def test_another_type_that_fits_is_tried_when_one_has_no_capacity():
    cluster = Clouded(small=3, large=1, max_workers=1)
    cluster.cloud.refusals["small"] = SOLD_OUT
    job = cluster.submit(gpus=1)
    cluster.run(10)
    assert cluster.cloud.starts == ["small-1", "large-1"]
    cluster.run(until=lambda: cluster.where(job) == ["large-1"])


def test_an_instance_that_cannot_be_installed_is_ended_and_the_next_is_tried_alone():
    cluster = Clouded(small=9)
    cluster.install_failure = "installing the package: apt exited with code 100."
    job = cluster.submit(gpus=1, array=3)
    cluster.run(until=lambda: len(cluster.cloud.starts) > 3)
    assert "apt exited with code 100" in cluster.why_waiting(job)[1]
    cluster.run(8)
    assert len(cluster.workers()) == 1
    cluster.install_failure = None
    cluster.run(until=lambda: len(cluster.where(job)) == 3)
    assert len(cluster.workers()) == 3 and len(cluster.events("launch_failed")) == 1


@pytest.mark.parametrize("reaches_the_cloud", [True, False])
def test_a_new_head_takes_up_a_launch_whose_answer_was_lost(reaches_the_cloud):
    cluster = Clouded(small=2)
    cluster.call_time = lambda: 5 if reaches_the_cloud else 10**6
    job = cluster.submit(gpus=1)
    cluster.run(until=lambda: cluster.having("starting"))
    cluster.elect()
    cluster.call_time, cluster.lag = lambda: 0, lambda: 8
    cluster.run(60, until=lambda: cluster.where(job))
    assert cluster.cloud.starts == cluster.workers() == ["small-1"]


@pytest.mark.parametrize("terminated", [True, False])
def test_a_host_that_the_cloud_has_taken_back_is_forgotten_and_its_task_retried(terminated):
    cluster = Clouded(small=1)
    job = busy(cluster, retries=1)
    cluster.voters = ["base", "i-2"]
    cluster.take_back("small-1", terminated)
    cluster.run(10, until=lambda: not cluster.state.host_named("small-1"))
    cluster.run(until=lambda: cluster.where(job))
    assert len(cluster.state.jobs[job].tasks[0].attempts) == 2
    (event,) = cluster.events("instance_lost")
    assert f"has {'terminated' if terminated else 'stopped'} its instance i-2" in event


def test_a_lost_standby_is_launched_again_under_its_name():
    cluster = Clouded(head=3, small=1)
    cluster.take_back("head-2")
    cluster.run(40, until=lambda: "i-4" in cluster.state.hosts)
    assert cluster.cloud.running() == ["head-1", "head-2", "head-3"]
    hosts = expected_hosts(cluster.fleet, cluster.state)
    assert {host.name for host in hosts if not host.facts.head_priority} == {"small-1"}


@pytest.mark.parametrize("listing", ["has it", "fails", "is of another region"])
def test_a_silent_host_with_work_is_not_given_up_without_the_clouds_word(listing):
    cluster = Clouded(small=1)
    job = busy(cluster, retries=1)
    cluster.install_failure = "logging in: No route."
    cluster.silence("i-2")
    if listing == "fails":
        cluster.cloud.refusals["list"] = DENIED
    elif listing == "is of another region":
        cluster._listed = list
    cluster.run(250)
    assert cluster.cloud.stops == [] and cluster.workers() == ["small-1"]
    assert [attempt.node for attempt in cluster.attempts(job)] == ["i-2"]


def test_a_host_that_an_operator_has_drained_and_stopped_is_left_alone():
    cluster = Clouded(large=1)
    cluster.end(busy(cluster))
    cluster.do(Drain("i-2"))
    cluster.take_back("large-1", terminate=False)
    cluster.run(30)
    assert cluster.state.host_named("large-1").draining


def test_a_listing_from_before_a_launch_ends_nothing():
    cluster = Clouded(large=1)
    stray = cluster.cloud.add("large-1")
    cluster.audit.begin(set(), cluster.now)
    cluster.audit.judge(cluster.cloud.listing(), set())
    cluster.audit.begin(set(), cluster.now + 20)
    cluster.submit(gpus=1)
    assert cluster.step() == {"large-1": "starting"}
    found = cluster.audit.judge([stray], set())
    assert (found.commands, found.end) == ([], [])


def test_instances_that_serve_no_name_are_ended_and_never_the_one_that_has_joined():
    cluster = Clouded(large=2)
    job = busy(cluster)
    twin = cluster.cloud.add("large-1", cluster.cloud.instances["i-2"].launch)
    cluster.cloud.add("large-2"), cluster.cloud.add("other-1")
    # The ledger has the wrong one, as if a late answer had named it.
    pool = cluster.fleet.pools["large"]
    pool.machines["large-1"] = replace(pool.machines["large-1"], instance=twin.id)
    cluster.run(until=lambda: cluster.workers() == ["large-1"])
    assert cluster.machine("large-1").instance == "i-2" and cluster.where(job) == ["large-1"]
    assert twin.id not in cluster.cloud.instances
    assert sorted(cluster.events("instance_stray")) == [
        "The instance i-3 is ended, since i-2 already serves as large-1.",
        "The instance i-4 is ended, since large-2 is off.",
        "The instance i-5 is ended, since the cluster has no host named other-1.",
    ]


def test_a_stop_is_tried_until_the_cloud_says_that_it_is_done():
    cluster = Clouded(small=1, idle_timeout=0)
    cluster.cloud.refusals["stop"] = DENIED
    cluster.end(busy(cluster))
    cluster.run(until=lambda: len(cluster.cloud.stops) == 2)
    cluster.elect()
    cluster.silence("i-2")
    assert cluster.step(700) == {}
    (machine,) = cluster.view_of("small").machines
    assert (machine.phase, machine.fault.reason.code) == ("stopping", "stop_failed")
    assert machine.fault.reason.message == DENIED.message
    cluster.cloud.refusals.clear()
    cluster.run(30, until=lambda: cluster.having("off") == ["small-1"])
    assert cluster.workers() == []


def test_a_recovered_ledger_ends_no_instance_that_it_did_not_launch():
    cluster = Clouded(small=2, idle_timeout=0)
    unknown = cluster.cloud.add("small-1", "small-1-77")
    cluster.generation, cluster.state.recovery = 2**40, Recovery(0, ("base",), cluster.now)
    cluster.elect()
    cluster.run(30)
    cluster.state.recovery = None
    cluster.install_failure = "logging in: No route."
    job = cluster.submit(gpus=1, array=2)
    cluster.run(until=lambda: cluster.view_of("small").fault)
    cluster.cancel(job)
    cluster.run(100)
    assert cluster.workers() == ["small-1"] and cluster.cloud.stops == ["i-3"]
    assert cluster.spared == {unknown.id: "it may have work from before the recovery"}


def test_a_changed_node_config_ends_no_work_and_a_removed_type_goes_once_it_is_empty():
    cluster = Clouded(small=2, large=1, idle_timeout=3600)
    job, other = busy(cluster), busy(cluster, gpus=4)
    assert cluster.set_cloud(large=1, config='{"ImageId": "new"}').action == "updated"
    cluster.run(30)
    assert cluster.cloud.stops == [] and cluster.having("draining") == ["small-1"]
    assert (cluster.where(job), cluster.where(other)) == (["small-1"], ["large-1"])
    cluster.end(job)
    cluster.run(30, until=lambda: "small" not in cluster.fleet.pools)
    assert cluster.workers() == ["large-1"]


def test_nothing_is_launched_from_down_until_the_next_up():
    cluster = Clouded(head=2, small=2)
    cluster.call_time = lambda: 10**6
    job = cluster.submit(gpus=1)
    cluster.run(until=lambda: cluster.having("starting"))
    cluster.do(StopLaunching())
    cluster.elect()
    cluster.call_time = lambda: 0
    cluster.take_back("head-2", terminate=False)
    cluster.run(40)
    assert cluster.cloud.starts == [] and cluster.view_of("small").fault is None
    assert "`down`" in cluster.why_waiting(job)[1]

    # `up` starts the leading hosts itself, and may take long to join them.
    cluster.cloud.start("head-2", "up-1")
    cluster.run(90)
    cluster.set_cloud(head=2, small=2)
    cluster.run(until=lambda: cluster.where(job) and cluster.state.host_named("head-2"))
    assert cluster.cloud.stops == [] and len(cluster.cloud.instances) == 3


def test_a_cloud_is_not_replaced_and_its_pools_are_not_overwritten_or_removed():
    cluster = Clouded(small=1)
    cluster.add_pool(1, "large")
    before, shell = cluster.fleet, PoolSpec("small", ("gpu-01",), ("on",), ("off",), 0, 1)
    outcomes = [
        cluster.set_cloud(cluster="second"),
        cluster.set_cloud(large=1),
        cluster.do(SetCloud(replace(cloud_spec(), kind="gcp"), SHAPES, 60.0)),
        cluster.do(DropPool("small")),
        cluster.do(SetPool(shell)),
        cluster.do(SetPool(replace(shell, name="rack", hosts=("small-1",)))),
    ]
    codes = [
        "other_cloud",
        "pool_exists",
        "bad_request",
        "cloud_pool",
        "cloud_pool",
        "host_in_pool",
    ]
    assert [each.refusal.code for each in outcomes] == codes and cluster.fleet is before
    assert all("nodeagentctl up" in each.refusal.message for each in outcomes[3:5])

    keyless = replace(cloud_spec(small=2), launch_key="", launch_secret="")
    cluster.do(SetCloud(keyless, SHAPES, 60.0))
    assert cluster.fleet.cloud == cloud_spec(small=2)


@pytest.mark.parametrize(("leading", "votes"), [(1, 1), (3, 3)])
def test_workers_add_no_votes(leading, votes):
    cluster = Clouded(head=leading, small=8)
    busy(cluster, array=8)
    nodes = {
        host.name: VoterStatus(True, preference=(host.name.startswith("head"),))
        for host in cluster.state.members()
    }
    chosen = choose_voters(Roster(("head-1",)), nodes, "head-1", cluster.state.most_voters())
    assert sorted(chosen) == ["head-1", "head-2", "head-3"][:votes]


def test_the_count_ends_exact_whatever_is_lost_or_late():
    for seed in range(int(os.environ.get("CLOUD_SEEDS", "2"))):
        survive(seed)


def survive(seed):
    """The harness fails a stop that reaches a host which is not stopping."""
    rng, cluster = (
        random.Random(seed),
        Clouded(head=3, small=6, large=3, max_workers=7, idle_timeout=20),
    )
    cluster.lag = lambda: rng.choice([0, 0, 3, 10])
    cluster.list_time = lambda: rng.choice([0, 0, 2, 20])
    cluster.loses_answer = lambda: rng.random() < 0.15
    cluster.call_time = lambda: rng.choice([0, 1, 4])
    cloud, jobs = cluster.cloud, []
    for _ in range(25):
        deed, on = rng.randrange(8), [it for it in cloud.instances.values() if it.is_on]
        if deed < 2:
            jobs.append(cluster.submit(gpus=rng.choice([1, 4]), array=2, retries=99))
        elif deed == 2 and jobs:
            cluster.cancel(jobs.pop(0))
        elif deed < 5:
            cluster.elect()
        elif deed == 5 and len(on) > 1:
            cloud.end(rng.choice(on[1:]).id, terminate=rng.random() < 0.7)
        elif deed == 6:
            # A call of some earlier head takes effect, long after anyone would expect it.
            cloud.add(rng.choice(["small-1", "small-2", "large-1", "head-2"]), "late")
        else:
            cloud.refusals = {rng.choice(["small", "large", "list", "stop", "none"]): DENIED}
        cluster.run(rng.choice([1, 2, 5, 20]))

    cloud.refusals, cluster.loses_answer = {}, lambda: False
    for job in jobs:
        cluster.cancel(job)
    job = cluster.submit(gpus=4, array=2, retries=99)

    def is_exact():
        on = {cluster.machine(name).instance for name in cluster.having("on")}
        running = {it.id for it in cloud.instances.values() if it.state is InstanceState.RUNNING}
        hosts = cluster.state.hosts.keys() - {"base"}
        counts = (len(cluster.where(job)), len(on), len(cluster.having("off")))
        return counts == (2, 5, 7) and on == running == hosts

    try:
        cluster.run(900, until=is_exact)
        cluster.run(30)
        assert is_exact()
    except AssertionError as error:
        raise AssertionError(f"seed {seed}: {cloud.instances}") from error
