"""`usage`, its metrics and the rule on idle GPUs, with real agents."""

import json
import os
import re
import urllib.request

from nodeagent.client import Client
from nodeagent.client.connection import route
from tests.agents.rig import free_port
from tests.agents.test_permissions import call_as_nobody
from tests.agents.test_results import upload_to
from tests.waiting import wait_for


def counted(agent):
    with urllib.request.urlopen(f"http://{agent.settings['metrics_bind']}/metrics") as response:
        found = re.findall(
            r"^nodeagent_cluster_owner_(\w+)\S* (.*)", response.read().decode(), re.M
        )
    return {name: float(value) for name, value in found}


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
    with Client(host.socket) as client:
        assert [(it.owner, it.lost_gpu_hours) for it in client.usage("1h")] == [(row["owner"], 0)]
    series = host.client.get(route("usage", "series", since="7d"))
    assert (series["step_seconds"], series["gpus"], series["as_of"]) == (3600, 3, None)
    assert 0 < max(series["owners"][row["owner"]]) <= 3
    assert "is not a time" in host.try_ctl("usage", "--since", "lately").stderr
    if os.geteuid() == 0:
        assert call_as_nobody(host, "GET", "/v1/usage")[0] == 200

    other.kill()
    wait_for(lambda: not host.status()["quorum"], "the loss of quorum")
    stale = host.try_ctl("usage")
    assert "no quorum, so these figures end at" in stale.stderr
    assert "GPU time is counted from" in stale.stdout and row["owner"] in stale.stdout
