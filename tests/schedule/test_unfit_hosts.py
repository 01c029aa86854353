"""Work that a host, or every host, turns out to be unable to run."""

from nodeagent.errors import Reason
from nodeagent.model.reports import Ending, Gpu
from nodeagent.model.spec import Placement
from nodeagent.state.fit import Need
from tests.schedule.harness import Cluster

NO_RUNTIME = Reason("no_nvidia_runtime", "Docker cannot give a container GPUs.")


def run_out(cluster, broken):
    while attempts := cluster.live():
        attempt = min(attempts, key=lambda attempt: attempt.host not in broken)
        if attempt.host in broken:
            cluster.end_attempt(attempt, None, Ending.NOT_STARTED, reason=NO_RUNTIME)
        else:
            cluster.end_attempt(attempt)


def hosts(*names):
    cluster = Cluster()
    for name in names:
        cluster.add_host(name, gpus=2)
    return cluster


def test_one_broken_host_fails_no_task_of_a_sweep():
    cluster = hosts("a", "b")
    job = cluster.submit(array=10, gpus=1)
    run_out(cluster, broken={"a"})
    view = cluster.view(job)
    assert view.state == "succeeded"
    assert {task.node for task in view.tasks} == {"b"}


def test_a_gang_starts_again_without_the_broken_host():
    cluster = hosts("a", "b", "c")
    job = cluster.submit(nodes=2, gpus=1)
    run_out(cluster, broken={"a"})
    view = cluster.view(job)
    assert (view.state, {task.node for task in view.tasks}) == ("succeeded", {"b", "c"})


def test_a_job_fails_with_the_cause_once_every_host_has_failed_it():
    cluster = hosts("a", "b")
    job = cluster.submit(gpus=1)
    run_out(cluster, broken={"a", "b"})
    view = cluster.view(job)
    assert (view.state, view.reason, view.tasks[0].attempt) == ("failed", NO_RUNTIME, 2)


def test_an_update_that_no_host_could_run_stops_no_copy():
    cluster = hosts("a", "b")
    everywhere = {"placement": Placement.EVERY_NODE}
    cluster.start(cluster.apply_service(gpus=1, **everywhere).job)
    for change in ({"gpus": 16}, {"gpus": 1, "labels": {"rakc": "1"}}):
        assert cluster.apply_service(**change, **everywhere).refusal.code == "cannot_update"
    assert [attempt.stop for attempt in cluster.live()] == [None, None]


def test_mig_instances_make_up_a_job_of_several_gpus_only_when_asked_for():
    slices = [Gpu(f"MIG-{n}", "NVIDIA A100-SXM4-80GB MIG 1g.10gb") for n in range(2)]
    assert Need(gpus=1).accepted(slices) == slices
    assert Need(gpus=2).accepted(slices) == Need(gpus=1, nodes=2).accepted(slices) == []
    assert Need(gpus=2, gpu_model="mig").accepted(slices) == slices


def test_a_sweep_tries_a_host_that_lacks_its_venv_only_once():
    cluster = hosts("a", "b")
    cluster.state.level = 2
    job = cluster.submit(array=20, gpus=2)
    missing, tries = Reason("no_environment", "a has no /home/ann/env/bin/python."), 0
    while attempts := cluster.live():
        attempt = min(attempts, key=lambda attempt: attempt.host)
        if attempt.host == "a":
            tries += 1
            cluster.end_attempt(attempt, None, Ending.NOT_STARTED, reason=missing)
        else:
            cluster.end_attempt(attempt)
    assert (cluster.view(job).state, tries) == ("succeeded", 1)
