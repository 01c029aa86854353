"""`usage` and its metrics, with a real agent."""

import json
import os
import re
import urllib.request

from nodeagent.client import Client
from nodeagent.client.connection import route
from tests.agents.rig import free_port
from tests.agents.test_permissions import call_as_nobody
from tests.waiting import wait_for


def counted(agent):
    with urllib.request.urlopen(f"http://{agent.settings['metrics_bind']}/metrics") as response:
        found = re.findall(
            r"^nodeagent_cluster_owner_(\w+)\S* (.*)", response.read().decode(), re.M
        )
    return {name: float(value) for name, value in found}


def test_a_jobs_idle_gpu_shows_in_usage_and_in_the_metrics(cluster):
    (host,) = cluster.form(1, gpus=1, metrics_bind=f"127.0.0.1:{free_port('127.0.0.1')}")
    wait_for(lambda: host.try_ctl("usage").returncode == 0, "the ledger's level")
    assert host.client.get(route("usage")) == []
    job, _ = host.start_sleeper(gpus=1)
    wait_for(lambda: any(it["idle_gpu_hours"] for it in host.client.get(route("usage"))), "idle")
    host.ctl("cancel", job)
    host.await_state(job, "cancelled")
    found = wait_for(lambda: (it := counted(host)).get("idle_gpu_seconds_total") and it, "metrics")
    assert found["gpu_seconds_total"] >= found["idle_gpu_seconds_total"]

    (row,) = json.loads(host.ctl("usage", "--since", "2020-01-01", "--json"))
    assert 0 < row["idle_gpu_hours"] <= row["gpu_hours"]
    with Client(host.socket) as client:
        assert [(it.owner, it.lost_gpu_hours) for it in client.usage("1h")] == [(row["owner"], 0)]
    series = host.client.get(route("usage", "series", since="7d"))
    assert (series["step_seconds"], series["gpus"], series["as_of"]) == (3600, 1, None)
    assert 0 < max(series["owners"][row["owner"]]) <= 1
    assert "is not a time" in host.try_ctl("usage", "--since", "lately").stderr
    if os.geteuid() == 0:
        assert call_as_nobody(host, "GET", "/v1/usage")[0] == 200
