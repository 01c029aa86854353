"""`usage` and the rule on idle GPUs through faults, which take too long for `make test`."""

import json

import pytest

from nodeagent.client.connection import route
from tests.agents.rig import free_port
from tests.agents.test_results import upload_to
from tests.agents.test_usage import counted
from tests.waiting import wait_for


@pytest.mark.variant
def test_idle_gpus_are_counted_and_taken_back_through_a_change_of_leader(cluster):
    for number in (1, 2, 3):
        address = f"127.0.0.{number}"
        cluster.add(gpus=1, metrics_bind=f"{address}:{free_port(address)}")
    leader = cluster[cluster.form()[0].status()["leader"]]
    host, other = (agent for agent in cluster if agent is not leader)
    other.nvidia_smi.gpus[0].percent = 80
    other.nvidia_smi.publish()
    wait_for(lambda: not host.status()["warnings"], "the ledger's level")
    assert host.client.get(route("usage")) == []
    host.ctl("policy", "reclaim_idle_after", "10s")
    script = "trap 'echo saved > checkpoint; exit 0' TERM; sleep 600 & wait"
    busy, _ = host.start_sleeper(gpus=1, hosts=[other.name])
    idle = host.submit(script, gpus=1, hosts=[host.name], retries=2, upload=upload_to(host))
    short = host.submit("sleep 2", gpus=1, hosts=[leader.name])

    host.await_state(short, "succeeded")
    before = wait_for(lambda: (it := counted(leader)).get("idle_gpu_seconds_total") and it, "idle")
    assert 2 <= before["gpu_seconds_total"] >= before["idle_gpu_seconds_total"]
    leader.kill()

    ended = host.await_state(idle, "failed")
    assert ended["reason"]["code"] == "gpus_idle" and ended["tasks"][0]["attempt"] == 1
    assert ended["tasks"][0]["results"]["files"] == 1
    told = [it["code"] for it in host.client.get(route("events")) if it["job"] == idle]
    assert told == ["gpus_idle", "gpus_reclaimed", "job_failed"]
    assert (host.job(busy)["state"], host.job(busy)["reason"]) == ("running", None)
    after = wait_for(lambda: counted(host) or counted(other), "the new leader's metrics")
    assert after["gpu_seconds_total"] >= 22 and after["gpus"] == 1
    assert after["idle_gpu_seconds_total"] >= before["idle_gpu_seconds_total"]

    (row,) = json.loads(other.ctl("usage", "--since", "2020-01-01", "--json"))
    assert 10 / 3600 <= row["idle_gpu_hours"] <= row["gpu_hours"] - 10 / 3600

    other.kill()
    wait_for(lambda: not host.status()["quorum"], "the loss of quorum")
    stale = host.try_ctl("usage")
    assert "no quorum, so these figures end at" in stale.stderr
    assert "GPU time is counted from" in stale.stdout and row["owner"] in stale.stdout


@pytest.mark.variant
def test_a_silent_hosts_task_is_charged_only_when_it_turns_out_to_have_run_on(cluster):
    def seconds():
        return sum(3600 * each["gpu_hours"] for each in leader.client.get(route("usage")))

    leader = cluster[cluster.form(3, gpus=1)[0].status()["leader"]]
    host = next(agent for agent in cluster if agent is not leader)
    wait_for(lambda: not leader.status()["warnings"], "the ledger's level")
    leader.start_sleeper(gpus=1, hosts=[host.name])
    host.kill()
    wait_for(lambda: leader.node(host.name)["silent_since"], "the silence")
    known = seconds()
    assert leader.ctl("usage") and seconds() == known
    host.start()
    wait_for(lambda: seconds() > known, "the charge to go on")
    assert seconds() >= known + 5
