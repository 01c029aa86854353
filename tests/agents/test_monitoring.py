"""Metrics and health, as Prometheus and a load balancer read them."""

import http.client
import json
import re
import socket
import subprocess

import yaml
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from nodeagent.api.metrics import HELP, Scrape
from nodeagent.cluster.overview import HostView, Overview
from nodeagent.errors import Reason
from nodeagent.model.hosts import Facts, GpuDrain, Host, Rest
from nodeagent.pools.status import HOSTS_GAUGE
from nodeagent.ray.status import HEAD_GAUGE, WORKERS_GAUGE
from nodeagent.usage.feature import OWNER_METRICS
from tests.agents.rig import ROOT, assert_refused, environment, free_port
from tests.waiting import wait_for

AWKWARD = 'a"} 1 \\n # <b>é'


def fetch(agent, path):
    connection = http.client.HTTPConnection(agent.settings["metrics_bind"], timeout=30)
    connection.request("GET", path)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def scrape(agent):
    """Each metric's samples, as (label values…, value)."""
    families = text_string_to_metric_families(fetch(agent, "/metrics")[1])
    return {
        family.name.removeprefix("nodeagent_"): {
            (*(value for _, value in sorted(each.labels.items())), each.value)
            for each in family.samples
        }
        for family in families
    }


def test_metrics_and_health_follow_the_loss_of_the_head_and_of_quorum(cluster):
    for _ in range(3):
        agent = cluster.add(gpus=1, labels={"note": AWKWARD})
        host = agent.bind.partition(":")[0]
        agent.settings["metrics_bind"] = f"{host}:{free_port(host)}"
    head, *others = cluster.form()
    job, _ = head.start_sleeper(gpus=1, node="n2", name="private")

    first, second = scrape(head), scrape(others[0])
    assert (first["head"], first["leader"], second["head"]) == ({(1,)}, {(1,)}, {(0,)})
    assert {("running", 1), ("pending", 0)} <= first["cluster_jobs"]
    assert first["cluster_bearable_failures"] == {(1,)}
    assert not [name for name in second if name.startswith("cluster_")]
    assert second["gpu_job"] == {(others[0].nvidia_smi.uuids[0], job, 1)}
    assert second["label"] == {("note", AWKWARD, 1)}
    assert "private" not in str([first, second])
    assert [fetch(agent, "/healthz/head")[0] for agent in cluster] == [200, 503, 503]
    assert fetch(head, "/healthz")[0] == 200
    assert [fetch(head, path)[0] for path in ("/v1/status", "/v1/token")] == [404, 404]

    head.kill()
    heir = cluster[others[0].await_head(1)["name"]]
    wait_for(lambda: fetch(heir, "/healthz/head")[0] == 200, "the heir to pass as head")
    wait_for(lambda: ("n1", 0) in scrape(heir).get("cluster_node_up", ()), "n1 to be down")
    assert scrape(heir)["head_epoch"] == {(2,)}

    next(agent for agent in others if agent is not heir).kill()
    wait_for(lambda: scrape(heir)["quorum"] == {(0,)}, "quorum to be missed")
    code, body = fetch(heir, "/healthz")
    assert (code, json.loads(body)["faults"]) == (503, ["no_quorum"])


def test_a_metrics_port_that_is_taken_is_refused_by_name(cluster):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        agent = cluster.add(metrics_bind=f"127.0.0.1:{taken.getsockname()[1]}", log_level="error")
        result = subprocess.run(agent.command(), env=environment(), capture_output=True, text=True)
    assert_refused(result, "metrics_bind", "already in use")


def test_the_docs_and_the_example_rules_name_the_metrics_that_there_are():
    manual = (ROOT / "docs/monitoring.md").read_text()
    names = {*HELP, *OWNER_METRICS, *dict([HOSTS_GAUGE, HEAD_GAUGE, WORKERS_GAUGE])}
    assert [name for name in names if f"`{name}`" not in manual] == []
    (group,) = yaml.safe_load((ROOT / "docs/alerts.yml").read_text())["groups"]
    for rule in group["rules"]:
        used = set(re.findall(r"nodeagent_(\w+)", rule["expr"]))
        assert used and used <= names, rule
        if rule["alert"] == "NodeagentGpuUnhealthy":
            assert "gpu_healthy" in used, "agents of the last release have no other"


def test_drains_rests_and_stalls_are_gauges_and_counters_are_there_from_the_start():
    why = Reason("resting", "the job private fails there")
    rests = [Rest(kind, "GPU-b", False, why, 3, 60.0) for kind in ("private", "other")]
    rests += [
        Rest("private", None, True, why, 3, 60.0),
        Rest("a", "GPU-c", False, why, 3, 60.0, False),
    ]
    host = Host(
        Facts("id", "n1", "", 0), 0.0, gpu_drains=(GpuDrain("GPU-a", why, 0.0),), rests=tuple(rests)
    )
    overview = Overview(hosts=(HostView(host),), stalled_jobs=2, event_counts={"stalled": {"": 3}})
    scraped = Scrape()
    scraped.add_health(overview)
    text = generate_latest(scraped).decode().replace("nodeagent_cluster_", "")
    assert [line for line in text.splitlines() if line.startswith("resting")] == [
        'resting{gpu="",node="n1"} 1.0',
        'resting{gpu="GPU-b",node="n1"} 1.0',
    ]
    assert {
        'gpu_drained{gpu="GPU-a",node="n1"} 1.0',
        "jobs_stalled 2.0",
        "# TYPE stalls_total counter",
        "stalls_total 3.0",
        'gpu_faults_total{code="gpu_lost"} 0.0',
    } <= set(text.splitlines())
    assert "private" not in text
