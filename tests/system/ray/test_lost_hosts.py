"""Ray hears from nodeagent that a host is lost, and only when it is."""

import json
import re
import time

import pytest

from nodeagent.ray.lost_hosts import PATIENCE
from tests.system.ray import rig
from tests.system.ray.rig import start_commands
from tests.waiting import wait_for

OUR_REASON = "nodeagent has found its host lost"
WORKERS = """
import json, time, ray
ray.init()
def workers():
    nodes = (it for it in ray.nodes() if "head" not in it["ObjectStoreSocketName"])
    keys = ("NodeManagerHostname", "Alive", "DeathReasonMessage")
    return sorted([it[key] for key in keys] for it in nodes)
while all(alive for _, alive, _ in workers()):
    time.sleep(0.5)
print(f"workers: {json.dumps(workers())}\\n", end="", flush=True)
"""


def start(lab, docker=False):
    """Ray's own health checks are off, so that no test is a race with them."""
    lab.add_servers(2, docker)
    lab.add_servers(1, docker, head_priority=0)
    lab.join()
    commands = start_commands()
    commands["head_start_ray_commands"][-1] = (
        f"RAY_health_check_failure_threshold=9999 {commands['head_start_ray_commands'][-1]}"
    )
    lab.apply(**commands)
    assert lab.await_ready()["head"] == lab.servers[0].name
    return lab.servers


def assert_only_death(lab, driver, lost):
    words = ("ray", "submit", "--node", driver.name, "--", "python", "-c", WORKERS)
    # Ray prints its own news of the death, before or after that line.
    said = re.search(r"workers: (.*)", driver.agent.ctl(*words, timeout=rig.PATIENCE))
    workers = json.loads(said[1])
    assert [each[:2] for each in workers] == [[it.name, it is not lost] for it in lab.servers]
    assert next(reason for _, alive, reason in workers if not alive) == OUR_REASON


@pytest.mark.variant
def test_ray_is_told_of_the_heads_lost_host_but_not_of_one_whose_agent_is_away(lab):
    head, _, last = start(lab)
    job = lab.submit(last, "retried.py", head.name)
    wait_for(lambda: "task has begun" in last.agent.output(job), "the task", rig.PATIENCE)
    last.agent.freeze()
    time.sleep(PATIENCE + 5)
    last.agent.thaw()
    lab.cluster.await_health()

    head.host.power_cut()
    assert_only_death(lab, last, lost=head)
    last.agent.await_state(job, "succeeded", rig.PATIENCE)


@pytest.mark.variant
def test_ray_is_told_of_a_lost_worker_but_not_of_a_short_outage_or_one_of_all_hosts(lab):
    head, standby, last = start(lab, docker=True)
    last.host.cut()
    time.sleep(8)
    last.host.reconnect()
    lab.cluster.await_health()

    lab.network.partition(*([server.host] for server in lab.servers))
    time.sleep(PATIENCE + 5)
    lab.network.heal()
    lab.cluster.await_health()
    lab.await_ready()

    job = lab.submit(standby, "retried.py", last.name)
    wait_for(lambda: "task has begun" in standby.agent.output(job), "the task", rig.PATIENCE)
    last.host.power_cut()
    assert_only_death(lab, head, lost=last)
    standby.agent.await_state(job, "succeeded", rig.PATIENCE)
