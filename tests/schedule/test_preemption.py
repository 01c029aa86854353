import itertools
import random
from dataclasses import replace

import pytest

from nodeagent.model.reports import Ending, Phase
from nodeagent.model.task import Stage
from nodeagent.state.cluster_commands import SetGpuCap
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.host_commands import Drain
from nodeagent.state.job_commands import Observe
from tests.schedule.harness import GIB, Cluster, cards
from tests.schedule.test_order import turns_until_placed


def soak(cluster, **keys):
    return cluster.running("carol", preemptible=True, **keys)


def stopping(cluster):
    return sorted((it.key.job, it.key.rank) for it in cluster.live() if it.stop)


def test_it_takes_idle_gpus_beyond_its_owners_cap_and_leaves_that_cap_whole():
    cluster = Cluster(1, level=2)
    cluster.do(SetGpuCap("carol", 2))
    assert len(cluster.where(soak(cluster, gpus=1, array=6))) == 6
    assert len(cluster.where(cluster.submit("carol", gpus=1, array=3))) == 2
    assert not stopping(cluster)


def test_it_gives_way_and_goes_back_to_the_queue_using_no_retry():
    cluster = Cluster(1, level=2)
    victim = soak(cluster, gpus=8)
    job = cluster.submit(gpus=1)
    assert cluster.why(victim) == ("preempted", f"preempted for job {job} of alice")
    assert cluster.why(job) == (
        "preempting",
        f"waits for the preemptible job {victim} to leave gpu-01",
    )
    prospect = cluster.view(job).prospect
    assert (prospect.position, prospect.behind) == (1, (victim,))
    assert prospect.expected_start == cluster.now + 10
    cluster.obey_stops()
    task = cluster.state.jobs[victim].tasks[0]
    assert (task.stage, task.failures, task.losses) == (Stage.WAITING, 0, 0)
    assert cluster.why(victim)[1].endswith(f"back in the queue: preempted for job {job} of alice")
    cluster.end(job)
    assert cluster.where(victim) == ["gpu-01"]


@pytest.mark.parametrize("code", [0, 1, 143])
def test_a_gang_comes_back_whole_however_its_ranks_leave(code):
    cluster = Cluster(2, level=2)
    gang = soak(cluster, gpus=8, nodes=2)
    job = cluster.submit(gpus=8, node="gpu-02")
    assert stopping(cluster) == [(gang, 0), (gang, 1)]
    cluster.end(gang, code=code)
    cluster.end(job)
    assert len(cluster.where(gang)) == 2
    assert cluster.state.jobs[gang].tasks[0].failures == 0


def test_no_other_job_is_preempted_even_for_an_admin():
    cluster = Cluster(1, level=2)
    cluster.running(gpus=4, priority=-5)
    soak(cluster, gpus=4)
    cluster.submit("root", gpus=8, priority=1_000_000)
    assert not stopping(cluster)


def test_a_preemptible_job_stops_none_of_its_like():
    cluster = Cluster(1, level=2)
    soak(cluster, gpus=8)
    cluster.submit("root", gpus=1, priority=9, preemptible=True)
    assert not stopping(cluster)


def test_nothing_is_stopped_while_there_is_idle_room_or_for_a_job_over_its_cap():
    cluster = Cluster(2, level=2)
    cluster.do(SetGpuCap("alice", 8))
    cluster.running("bob", gpus=1, node="gpu-01")
    soak(cluster, gpus=7, node="gpu-01")
    assert cluster.where(cluster.submit(gpus=6)) == ["gpu-02"]
    cluster.submit(gpus=4)
    assert not stopping(cluster)


@pytest.mark.parametrize("seed", range(40))
def test_as_few_are_stopped_as_will_do(seed):
    rng, cluster = random.Random(seed), Cluster(3, level=2)
    sizes = {node: [] for node in cluster.state.hosts}
    for node, here in sizes.items():
        while sum(here) < rng.choice([7, 8]):
            here.append(rng.randint(1, min(4, 8 - sum(here))))
            soak(cluster, gpus=here[-1], node=node)
    wanted = rng.randint(1, 8)
    cluster.submit(gpus=wanted)
    enough = (
        len(some)
        for here in sizes.values()
        for number in range(len(here) + 1)
        for some in itertools.combinations(here, number)
        if 8 - sum(here) + sum(some) >= wanted
    )
    assert len(stopping(cluster)) == min(enough)


def test_the_smallest_and_then_the_youngest_that_will_do_is_stopped():
    cluster = Cluster(1, level=2)
    jobs = []
    for gpus in (2, 2, 4):
        jobs.append(soak(cluster, gpus=gpus))
        cluster.wait(100)
    cluster.submit(gpus=2)
    assert stopping(cluster) == [(jobs[1], 0)]


def test_two_single_tasks_are_stopped_rather_than_a_larger_gang():
    cluster = Cluster(3, level=2)
    soak(cluster, gpus=4, nodes=3)
    singles = soak(cluster, gpus=2, array=6)
    cluster.submit(gpus=4)
    assert [job for job, _ in stopping(cluster)] == [singles] * 2


def test_a_gang_takes_the_hosts_of_one_gang_and_not_half_of_two():
    cluster = Cluster(4, level=2)
    for hosts in (("gpu-01", "gpu-03"), ("gpu-02", "gpu-04")):
        soak(cluster, gpus=8, nodes=2, hosts=hosts)
    cluster.submit(gpus=8, nodes=2)
    assert len({job for job, _ in stopping(cluster)}) == 1


def test_one_victims_room_serves_all_the_tasks_that_fit_in_it():
    cluster = Cluster(2, level=2)
    soak(cluster, gpus=8, array=2)
    sweep = cluster.submit(gpus=1, array=8)
    assert len(stopping(cluster)) == 1
    cluster.obey_stops()
    assert len(cluster.where(sweep)) == 8


@pytest.mark.parametrize("scarce", [{"cpus": 40}, {"memory": 300 * GIB}])
def test_cpus_and_memory_are_taken_back_too(scarce):
    cluster = Cluster(1, level=2)
    soak(cluster, gpus=1)
    hog = soak(cluster, **scarce)
    job = cluster.submit(gpus=1, **scarce)
    assert stopping(cluster) == [(hog, 0)]
    cluster.obey_stops()
    assert cluster.where(job)


def test_only_a_task_on_the_kind_of_gpu_that_is_wanted_is_stopped():
    cluster = Cluster(level=2)
    cluster.add_host("mixed", (*cards("a", 1, "A100"), *cards("h", 1, "H100")))
    on_a100 = soak(cluster, gpus=1, gpu_model="A100")
    cluster.wait(100)
    soak(cluster, gpus=1)
    cluster.submit(gpus=1, gpu_model="A100")
    assert stopping(cluster) == [(on_a100, 0)]


def test_room_that_comes_free_victim_by_victim_goes_to_no_one_else():
    cluster = Cluster(1, level=2)
    sweep = soak(cluster, gpus=1, array=20)
    large = cluster.submit(gpus=8)
    small = cluster.submit("bob", gpus=1)
    cluster.obey_stops()
    assert [bool(cluster.where(job)) for job in (large, small, sweep)] == [True, False, False]


def test_it_uses_reserved_gpus_and_leaves_when_they_are_wanted():
    cluster = Cluster(1, level=2)
    blocker = cluster.running(gpus=1)
    large = cluster.submit("bob", gpus=8)
    assert len(cluster.where(soak(cluster, gpus=1, array=20))) == 7
    assert not cluster.where(cluster.submit("dave", gpus=1)) and not stopping(cluster)
    cluster.end(blocker)
    cluster.obey_stops()
    assert cluster.where(large)


def test_a_job_takes_other_room_that_comes_free_while_its_victim_lingers():
    cluster = Cluster(2, level=2)
    other = cluster.running("bob", gpus=8)
    soak(cluster, gpus=8, stop_grace=300)
    job = cluster.submit(gpus=8)
    (where,) = cluster.where(other)
    cluster.end(other)
    assert cluster.where(job) == [where]


@pytest.mark.parametrize("trouble", ["silence", "drain"])
def test_a_job_looks_elsewhere_when_its_victims_host_is_out_of_service(trouble):
    cluster = Cluster(2, level=2)
    soak(cluster, gpus=8, array=2)
    job = cluster.submit(gpus=8)
    (first,) = (it.node for it in cluster.live() if it.stop)
    cluster.silence(first) if trouble == "silence" else cluster.do(Drain(first))
    cluster.obey_stops()
    assert cluster.where(job) not in ([], [first])


def test_the_room_of_a_job_that_is_cancelled_meanwhile_is_let_go():
    cluster = Cluster(1, level=2)
    victim = soak(cluster, gpus=8)
    cluster.cancel(cluster.submit(gpus=8))
    cluster.obey_stops()
    assert cluster.where(victim)


def test_a_new_leader_stops_no_second_victim():
    cluster = Cluster(1, level=2)
    soak(cluster, gpus=1, array=8)
    job = cluster.submit(gpus=2)
    before = stopping(cluster)
    cluster.state = ClusterState(cluster.state.freeze())
    cluster.elect()
    cluster.settle()
    assert stopping(cluster) == before
    cluster.obey_stops()
    assert cluster.where(job)


@pytest.mark.parametrize("claimed", [True, False])
def test_a_victim_that_is_only_on_offer_gives_way_too(claimed):
    cluster = Cluster(1, level=2)
    cluster.claims = False
    cluster.submit("carol", gpus=8, preemptible=True)
    job = cluster.submit(gpus=8)
    (offer,) = cluster.offers
    cluster.claim(offer) if claimed else cluster.withdraw(offer)
    cluster.claims = True
    cluster.settle()
    cluster.obey_stops()
    assert cluster.where(job)


def test_a_victim_that_finishes_before_the_stop_reaches_it_does_not_run_again():
    cluster = Cluster(1, level=2)
    victim = soak(cluster, gpus=8)
    cluster.submit(gpus=8)
    cluster.end(victim)
    assert cluster.view(victim).state == "succeeded"


def test_it_comes_back_to_the_host_that_has_its_folder():
    cluster = Cluster(2, level=2)
    other = cluster.running("bob", gpus=8)
    victim = soak(cluster, gpus=8)
    job = cluster.submit(gpus=8)
    cluster.obey_stops()
    for each in (other, job):
        (attempt,) = cluster.attempts(each)
        report = replace(attempt.report, phase=Phase.ENDED, ending=Ending.EXITED, exit_code=0)
        cluster.commit(Observe(attempt.node, (report,)))
    cluster.settle()
    assert cluster.where(victim) == ["gpu-02"]


def test_owners_share_what_is_idle_evenly():
    cluster = Cluster(1, level=2)
    full = cluster.running(gpus=8)
    jobs = [cluster.submit(it, gpus=1, array=20, preemptible=True) for it in ("bob", "carol")]
    cluster.end(full)
    assert [len(cluster.where(job)) for job in jobs] == [4, 4]


def test_a_stream_of_small_preemptible_jobs_never_starves_a_large_one():
    cluster = Cluster(1, gpus=4, level=2)

    def feed():
        cluster.submit("bob", gpus=1, preemptible=True)

    for _ in range(4):
        feed()
    assert turns_until_placed(cluster, cluster.submit(gpus=4, preemptible=True), feed) <= 4


def test_no_gpu_stands_idle_for_a_preemptible_job_that_other_work_keeps_out():
    cluster = Cluster(1, level=2)
    cluster.running(gpus=1)
    cluster.submit("bob", gpus=8, preemptible=True)
    assert len(cluster.where(soak(cluster, gpus=1, array=9))) == 7


def test_a_backfilled_job_stops_no_victim_whose_grace_would_make_it_late():
    cluster = Cluster(1, level=2)
    cluster.running(gpus=4, timeout=400)
    cluster.submit("bob", gpus=8)
    soak(cluster, gpus=4, stop_grace=300)
    cluster.submit("dave", gpus=1, timeout=200)
    assert not stopping(cluster)
    cluster.submit("dave", gpus=1, timeout=60)
    assert stopping(cluster)


@pytest.mark.parametrize(("hosts", "gpus"), [(1, 8), (4, 1)])
def test_it_does_not_drive_a_retry_back_to_the_gpu_where_that_failed(hosts, gpus):
    cluster = Cluster(hosts, level=2, gpus=gpus)
    soak(cluster, gpus=1, array=50)
    job, used = cluster.submit(gpus=1, retries=3), set()
    for _ in range(4):
        cluster.wait(60)
        cluster.obey_stops()
        used.update(cluster.attempts(job)[0].report.gpus)
        cluster.start(job)
        cluster.wait(60)
        cluster.end(job, code=1)
    assert len(used) == 4


def test_it_does_not_crowd_a_services_copies_onto_one_host():
    cluster = Cluster(2, level=2)
    soak(cluster, gpus=8)
    service = cluster.submit(gpus=1, service=True, replicas=2)
    cluster.obey_stops()
    assert sorted(cluster.where(service)) == ["gpu-01", "gpu-02"]


def test_jobs_are_packed_as_if_it_were_not_there():
    cluster = Cluster(4, level=2, gpus=4)
    for turn in range(16):
        soak(cluster, gpus=1, node=f"gpu-0{turn % 4 + 1}")
        cluster.wait(60)
    jobs = [cluster.submit(gpus=1) for _ in range(4)]
    cluster.obey_stops()
    assert {host for job in jobs for host in cluster.where(job)} == {"gpu-04"}


def test_a_host_that_misses_a_beat_costs_a_gang_none_of_the_room_that_it_is_clearing():
    cluster = Cluster(2, level=2)
    first, last = (cluster.running("dave", gpus=8) for _ in range(2))
    gang, sweep = cluster.submit(gpus=8, nodes=2), cluster.submit("bob", gpus=4, array=4)
    cluster.submit("carol", gpus=8, preemptible=True)
    cluster.end(first)
    cluster.end(last)
    cluster.set_presence("gpu-02", answers=False)
    cluster.obey_stops()
    assert not cluster.where(gang) and not cluster.where(sweep)
    cluster.set_presence("gpu-02", answers=True)
    assert cluster.where(gang) and not cluster.where(sweep)
