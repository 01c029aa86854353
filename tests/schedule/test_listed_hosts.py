from dataclasses import replace

import pytest

from nodeagent.model.spec import Placement
from nodeagent.state.host_commands import Register
from tests.schedule.harness import Cluster
from tests.schedule.test_services import images, serve

EVERY_NODE, HEAD = Placement.EVERY_NODE, Placement.HEAD


def change_facts(cluster, node, **changes):
    cluster.do(Register(replace(cluster.state.hosts[node].facts, **changes)))


def test_a_job_runs_only_on_hosts_listed_by_name_or_address():
    cluster = Cluster(3)
    job = cluster.submit(gpus=8, array=3, hosts=("gpu-02", "10.0.0.3"))
    assert cluster.where(job) == ["gpu-02", "gpu-03"]
    assert cluster.why(job)[1] == (
        "task 2: needs 8 GPUs on one host out of 10.0.0.3 and gpu-02: "
        "gpu-02 and gpu-03 have too few free"
    )


def test_a_job_waits_for_a_listed_host_to_join():
    cluster = Cluster(1)
    job = cluster.submit(hosts=("late",))
    message = "needs room on one host out of late: none of its hosts is in the cluster"
    assert cluster.why(job) == ("no_host_can_run", message)
    cluster.add_host("late")
    assert cluster.where(job) == ["late"]


def test_an_every_node_service_follows_its_list_and_restarts_nothing_that_stays():
    cluster = Cluster(3)
    job = serve(cluster, placement=EVERY_NODE, hosts=("gpu-01", "gpu-02", "10.0.0.4"))
    kept = cluster.attempts(job, 1)
    cluster.add_host("late")
    assert cluster.where(job) == ["gpu-01", "gpu-02", "late"]
    cluster.apply_service(image="v1", placement=EVERY_NODE, hosts=("gpu-02", "gpu-03"))
    assert images(cluster, job) == ["v1!", "v1", "v1!", "v1"]
    cluster.obey_stops()
    assert cluster.where(job) == ["gpu-02", "gpu-03"]
    assert (cluster.attempts(job, 1), cluster.view(job).updating) == (kept, False)


def test_only_the_copy_on_a_host_taken_off_the_list_moves():
    cluster = Cluster(3)
    job = serve(cluster, replicas=2, hosts=("gpu-01", "gpu-02"))
    cluster.apply_service(image="v1", replicas=2, hosts=("gpu-02", "gpu-03"))
    assert images(cluster, job) == ["v1!", "v1"]
    assert cluster.why(job)[1] == "task 0: stopped because gpu-01 is no longer among its hosts"
    cluster.obey_stops()
    assert cluster.where(job) == ["gpu-03", "gpu-02"]


def test_a_waiting_copy_takes_up_a_new_list():
    cluster = Cluster(2)
    job = serve(cluster, hosts=("gpu-01",))
    assert cluster.apply_service(image="v1", hosts=("late",)).action == "updated"
    cluster.obey_stops()
    assert cluster.where(job) == []
    cluster.apply_service(image="v1", hosts=("gpu-02",))
    assert cluster.where(job) == ["gpu-02"]


def test_an_offer_made_under_the_old_list_is_not_taken():
    cluster = Cluster(2)
    cluster.claims = False
    job = serve(cluster, hosts=("gpu-01",))
    cluster.claims = True
    cluster.apply_service(image="v1", hosts=("gpu-02",))
    assert cluster.where(job) == ["gpu-02"]


@pytest.mark.parametrize("placement", [Placement.ANY, EVERY_NODE])
def test_a_service_leaves_a_host_that_loses_its_listed_address(placement):
    cluster = Cluster(1)
    job = serve(cluster, placement=placement, hosts=("10.0.0.1",))
    change_facts(cluster, "gpu-01", ip="10.0.0.9")
    assert images(cluster, job) == ["v1!"]


def test_a_head_job_says_why_its_list_keeps_it_waiting():
    cluster = Cluster(2)
    job = cluster.submit(placement=HEAD, hosts=("gpu-02",))
    assert cluster.why(job)[1] == "needs room on the head: there is no head"
    change_facts(cluster, "gpu-02", head_priority=0)
    assert cluster.why(job)[1] == "needs room on the head: none of its hosts (gpu-02) can be head"
    change_facts(cluster, "gpu-02", head_priority=1)
    cluster.set_presence("gpu-01", head_epoch=1)
    message = "needs room on the head: the head, gpu-01, is not among its hosts (gpu-02)"
    assert cluster.why(job) == ("no_room", message)
    cluster.set_presence("gpu-01", head_epoch=None)
    cluster.set_presence("gpu-02", head_epoch=2)
    assert cluster.where(job) == ["gpu-02"]
