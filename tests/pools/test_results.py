"""A cloud's host is not stopped while it may have results."""

from dataclasses import replace

import pytest

from nodeagent.cloud.records import CloudNodeType, CloudSpec, InstanceShape
from nodeagent.model.launch import Launch
from nodeagent.model.spec import Placement
from nodeagent.pools.cloud_commands import InstanceEnded, SetCloud
from nodeagent.pools.commands import Switch
from nodeagent.pools.records import Power
from nodeagent.ray.config import COMMAND
from nodeagent.state.moves import AddCustodian, Emptied, leaves_results
from tests.pools.harness import Elastic


def with_worker(keeps_disk):
    cluster = Elastic()
    cluster.state.level = cluster._level = 2
    cluster.add_host("w-1")
    types = (CloudNodeType("worker", "{}", ("w-1",)),)
    spec = CloudSpec("c", "aws", "{}", "{}", "ubuntu", types, 1, launch_secret="secret")
    shapes = {"worker": InstanceShape("g5", keeps_disk=keeps_disk)}
    assert cluster.do(SetCloud(spec, shapes, 10.0)).refusal is None
    return cluster


def machine(cluster):
    return cluster.fleet.pool_of("w-1").machines["w-1"]


def look(cluster):
    """What a look that begins now, and finds nothing, will say."""
    return Emptied("w-1", cluster.state.moves.unmoved["w-1"].mark)


@pytest.mark.parametrize("keeps_disk", [False, True])
def test_only_a_look_that_began_after_its_last_task_lets_a_host_stop(keeps_disk):
    cluster = with_worker(keeps_disk)
    cluster.end(cluster.submit(node="w-1"))
    early = look(cluster)
    cluster.end(cluster.submit(node="w-1"))
    cluster.do(early)
    cluster.step()
    assert (cluster.step(10), cluster.step(1000)) == ({"w-1": "draining"}, {})
    assert cluster.think().notes["w-1"] == "waits for its results to be moved"
    assert cluster.do(Switch("w-1", machine(cluster).turn, Power.STOPPING, "")).refusal
    cluster.do(look(cluster))
    assert cluster.step() == {"w-1": "stopping"}


def test_what_runs_on_every_host_keeps_none_on():
    cluster = with_worker(keeps_disk=False)
    cluster.submit(service=True, placement=Placement.EVERY_NODE)
    assert cluster.step(10) == {"w-1": "draining"}
    cluster.obey_stops()
    assert cluster.step() == {"w-1": "stopping"}


@pytest.mark.parametrize("keeps_disk", [False, True])
def test_a_silent_host_is_stopped_only_if_its_disk_stays_and_the_cloud_can_take_any(keeps_disk):
    cluster = with_worker(keeps_disk)
    cluster.end(job := cluster.submit(node="w-1"))
    cluster.silence("w-1")
    assert cluster.step(1000) == ({"w-1": "stopping"} if keeps_disk else {})
    assert cluster.do(InstanceEnded("w-1", machine(cluster).turn, "")).refusal is None
    cluster.add_host("w-1", id="the next machine")
    assert cluster.view(job).tasks[0].disk_lost is not keeps_disk


def test_the_head_of_a_ray_cluster_that_was_dropped_has_left_no_results():
    cluster = with_worker(keeps_disk=False)
    job = cluster.state.jobs[cluster.submit(service=True, node="w-1")]
    part = replace(job, spec=replace(job.spec, launch=Launch(command=(*COMMAND, "head"))))
    assert leaves_results(cluster.state, job) and not leaves_results(cluster.state, part)


def test_what_a_custodian_passes_on_is_looked_for_at_the_next():
    cluster = with_worker(keeps_disk=False)
    cluster.do(AddCustodian("gone", "w-1"))
    assert cluster.step(10) == {"w-1": "draining"} and cluster.step() == {}
    assert cluster.do(AddCustodian("other", "w-1")).refusal
    cluster.do(AddCustodian("w-1", "base"))
    assert cluster.state.moves.custodians == {"gone": ("w-1", "base"), "w-1": ("base",)}
