"""The copies of Ray's state: real Redis under its part, which the test tells who is head."""

import asyncio
import os
import shutil
import signal
import time

import pytest

from nodeagent.exec.keeper import processes
from nodeagent.ray.config import RayCluster
from nodeagent.ray.parts.redis_client import NoAnswer, RedisClient
from nodeagent.ray.parts.redis_replication import PEER_ANSWERS_WITHIN
from tests.agents.rig import is_running
from tests.system.conftest import require
from tests.system.ray.redis_copies import CLUSTER, Copy, elect, replicating
from tests.waiting import wait_for


@pytest.fixture
def copies(hosts):
    require("redis-check-rdb")
    return replicating(hosts)


def test_a_stale_standby_takes_the_freshest_copy_before_it_claims(network, copies):
    first, stale, fresh = copies
    network.partition([first.host], [stale.host])
    first.call("HSET", "late", "field", "value")
    fresh.await_value("late", b"value")
    assert stale.call("EXISTS", "late") == 0
    first.host.cut()
    first.call("HSET", "after-the-cut", "field", "value")

    elect(2, stale, copies)
    assert stale.call("HGET", "late", "field") == b"value"

    stale.call("HSET", "new", "field", "value")
    network.heal()
    first.host.reconnect()
    for copy in copies:
        copy.await_value("new", b"value")
        assert [copy.call("EXISTS", key) for key in ("early", "late", "after-the-cut")] == [1, 1, 0]


def test_a_stale_standby_asks_a_slow_one_again(network, copies):
    first, stale, fresh = copies
    network.partition([first.host], [stale.host])
    first.call("HSET", "late", "field", "value")
    fresh.await_value("late", b"value")
    first.host.cut()

    fresh.signal_redis(signal.SIGSTOP)
    stale.tell(2, stale, copies)
    stale.await_step("looking for the freshest copy of Ray's state")
    time.sleep(2 * PEER_ANSWERS_WITHIN)
    fresh.signal_redis(signal.SIGCONT)
    stale.await_claim(2)
    assert stale.call("HGET", "late", "field") == b"value"


def test_the_last_copy_stays_on_a_drained_host_until_the_next_head_has_taken_it(hosts):
    require("redis-check-rdb")
    both = drained, heir = [Copy(host) for host in hosts[:2]]
    drained.start()
    elect(1, drained, [drained])
    drained.call("HSET", "early", "field", "value")

    drained.tell(2, heir, both, draining=True)
    part = drained.part()
    processes.signal_each([part], signal.SIGTERM)
    heir.start()
    heir.tell(2, heir, both)
    heir.await_claim(2)
    assert heir.call("HGET", "early", "field") == b"value"
    wait_for(lambda: not is_running(part.pid), "the drained part to end")


@pytest.mark.parametrize("harm", ["wiped", "damaged"])
def test_a_primary_that_has_lost_its_files_does_not_empty_its_replicas(copies, harm):
    first = copies[0]
    claim = first.await_claim(1)
    os.kill(first.part().pid, signal.SIGSTOP)
    first.signal_redis(signal.SIGKILL)
    if harm == "wiped":
        shutil.rmtree(first.data)
    else:
        for file in first.data.glob("*/*.aof"):
            file.write_bytes(b"*1\r\nrubbish" + file.read_bytes())
    os.kill(first.part().pid, signal.SIGCONT)

    first.await_claim(1, other_than=claim)
    assert first.call("HGET", "early", "field") == b"value"
    assert first.data.with_name("redis.damaged").exists() == (harm == "damaged")


def test_the_state_outlives_a_power_cut_of_every_host_and_needs_the_password(copies):
    for copy in copies:
        copy.host.power_cut()
    for copy in copies:
        copy.host.power_on()
        copy.start()
    elect(2, copies[2], copies)
    assert copies[2].call("HGET", "early", "field") == b"value"
    assert os.stat(copies[2].data).st_uid != 0
    with pytest.raises(NoAnswer, match="password"):
        copies[2].call("PING", cluster=RayCluster("lab", "one", "token", "wrong"))


def test_a_former_primary_that_missed_an_epoch_does_not_overwrite_what_came_after(copies):
    first, second, third = copies
    first.host.cut()
    elect(2, second, [second, third])
    second.call("HSET", "new", "field", "value")
    third.await_value("new", b"value")

    first.host.reconnect()
    for copy in (second, third):
        copy.tell(3, first, copies)
    for copy in (second, third):
        copy.await_step("waiting for the primary on host1")
    elect(3, first, copies)
    assert first.call("HGET", "new", "field") == b"value"


def test_a_call_heeds_a_stop_at_any_turn_and_no_deadline_but_its_own(host):
    require("redis-check-rdb")
    copy = Copy(host)
    copy.start()
    elect(1, copy, [copy])

    async def stop_at_each_turn():
        for turns in range(200):
            async with RedisClient(CLUSTER, host.address, 30) as link:
                calls = asyncio.ensure_future(link.call_all([("PING",)] * 50))
                for _ in range(turns):
                    await asyncio.sleep(0)
                was_running = calls.cancel()
                await asyncio.wait([calls])
                assert calls.cancelled() == was_running, f"it went on after a stop at turn {turns}"

    async def wait_for_a_slow_answer():
        async with RedisClient(CLUSTER, host.address, 30) as link:
            return await link.call("BLPOP", "nothing", 5.5)

    host.call(asyncio.run, stop_at_each_turn())
    # The library's own deadline is 5 s, and a large copy of Ray's state takes longer.
    assert host.call(asyncio.run, wait_for_a_slow_answer()) is None
