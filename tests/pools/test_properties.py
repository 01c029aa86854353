"""Random pools, hosts and demand. The judge is the real scheduler, or plain sums."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from nodeagent.pools.records import Power
from nodeagent.state.fit import Need
from nodeagent.state.host_commands import Drain
from tests.pools.harness import Elastic
from tests.schedule.harness import GIB

SHAPES = st.fixed_dictionaries(
    {
        "gpus": st.sampled_from([0, 2, 4, 8]),
        "cpus": st.sampled_from([8, 64]),
        "memory": st.sampled_from([32 * GIB, 512 * GIB]),
        "labels": st.fixed_dictionaries({"fabric": st.sampled_from("ab")}),
    }
)
POOLS = st.lists(st.tuples(st.integers(1, 7), st.integers(0, 7), SHAPES), min_size=1, max_size=3)
SIZES = st.one_of(
    st.fixed_dictionaries({"array": st.integers(1, 6)}),
    st.fixed_dictionaries({"nodes": st.integers(2, 4), "same": st.sampled_from([None, "fabric"])}),
)
NEEDS = st.fixed_dictionaries(
    {
        "gpus": st.sampled_from([0, 1, 2, 3, 4, 8]),
        "cpus": st.sampled_from([2, 6, 40]),
        "memory": st.sampled_from([None, 20 * GIB]),
        "labels": st.sampled_from([{}, {}, {"fabric": "a"}]),
        "priority": st.integers(0, 1),
    }
)
JOBS = st.lists(st.builds(dict.__or__, SIZES, NEEDS), max_size=6)
MISHAPS = st.lists(st.sampled_from(["none", "drained", "silent"]), max_size=4)


def inputs(pools, earlier, mishaps, jobs):
    cluster = Elastic()
    for number, (hosts, most, shape) in enumerate(pools):
        cluster.add_pool(hosts, "pqr"[number], most=min(most, hosts), shape=shape)
    for keys in earlier:
        cluster.submit(**keys)
    cluster.converge()
    for name, mishap in zip(cluster.having("on"), mishaps, strict=False):
        if mishap != "none":
            cluster.do(Drain(name)) if mishap == "drained" else cluster.silence(name)
    for keys in jobs:
        cluster.submit(**keys)
    return cluster


def in_service(cluster, pool):
    hosts = (cluster.state.hosts.get(name) for name in pool.machines)
    return sum(host is not None and not (host.silent or host.draining) for host in hosts)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(POOLS, JOBS, MISHAPS, JOBS)
def test_each_host_that_is_started_is_given_work_that_really_fits(pools, earlier, mishaps, jobs):
    cluster = inputs(pools, earlier, mishaps, jobs)
    rooms = {node.name: node.room for node in cluster.inventory.inputs(cluster.now).nodes}
    made, given_to = cluster.think(), {name: Counter() for name in rooms}
    for want, fit in made.jobs:
        need = want.need
        for hosts in fit.placed:
            labels = [rooms[name].host.facts.labels for name in hosts]
            assert len(set(hosts)) == need.nodes
            assert all(set(need.labels) <= each.items() for each in labels)
            assert not need.same or len({each["fabric"] for each in labels}) == 1
            for name in hosts:
                given_to[name].update(gpus=need.gpus, cpus=need.cpus, memory=need.memory)
    for name, total in given_to.items():
        room = rooms[name]
        assert total["gpus"] <= len(room.gpus) and total["cpus"] <= room.cpus
        assert total["memory"] <= room.memory
        assert not (total and room.host.draining)
    started = [switch.host for switch in made.switches if switch.to is Power.STARTING]
    assert all(given_to[name] for name in started)
    cluster.step()
    assert "starting" not in cluster.step().values()


@settings(max_examples=150, deadline=None, derandomize=True)
@given(POOLS, JOBS, MISHAPS, JOBS)
def test_nothing_is_left_waiting_that_more_hosts_could_run(pools, earlier, mishaps, jobs):
    cluster = inputs(pools, earlier, mishaps, jobs)
    cluster.converge()
    waiting = {line.need for line in cluster.scheduler.queue.lines()}
    for pool in cluster.fleet.pools.values():
        assert in_service(cluster, pool) <= pool.spec.most
    # A silent host is waited for, and takes a place under the maximum meanwhile.
    if any(host.silent for host in cluster.state.members()):
        return
    extra = []
    for pool in cluster.fleet.pools.values():
        off = [name for name, each in pool.machines.items() if each.power is Power.OFF]
        extra += off[: pool.spec.most - in_service(cluster, pool)]
    cluster.claims = False
    if extra:
        cluster.boot(*extra)
    needs = [
        Need.of(cluster.state.jobs[offer.allocations[0].key.job].spec) for offer in cluster.offers
    ]
    assert not waiting.intersection(needs)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.sampled_from([1, 2, 4, 8]), st.lists(st.integers(1, 20), min_size=1, max_size=3))
def test_the_scheduler_fills_exactly_the_hosts_that_were_started(gpus, arrays):
    cluster = Elastic()
    cluster.add_pool(60)
    for array in arrays:
        cluster.submit(gpus=gpus, array=array)
    cluster.converge()
    assert len(cluster.live()) == sum(arrays)
    hosts = {attempt.host for attempt in cluster.live()}
    assert hosts == set(cluster.having("on")) and len(hosts) == -(-gpus * sum(arrays) // 8)
