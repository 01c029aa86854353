"""Hosts and their GPUs."""

import json

from nodeagent.client.connection import route
from tests.ctl.large import large_status
from tests.standins import log_xid

RAY = {"name": "lab", "ready": True, "head": "gpu-001", "dashboard": "http://127.0.0.1:8265"}


def test_a_hundred_hosts_and_their_problems_fit_on_one_screen(lab):
    page = lab.open()
    page.await_text("#live", "Live")
    ray = RAY | {"workers": {"ready": 97, "wanted": 99}}
    team = RAY | {"name": "team", "owner": "<b>ann", "workers": {"ready": 1, "wanted": 2}}
    status = large_status() | {"ray": ray, "ray_clusters": [ray, team]}
    for node in status["nodes"]:
        node["name"] = f"hall-b-{node['name']}.cluster.example.org"
    page.evaluate(
        f"const real = fetch, large = {json.dumps(json.dumps(status))};"
        "fetch = async (url, more) => /status/.test(url)"
        "  ? new Response(large, await real(url, more)) : real(url, more)"
    )
    page.await_text('[data-tile="Hosts"]', "98 of 100 up")
    page.await_text('[data-tile="Ray: lab"]', "97 of 99 workers")
    page.await_text('[data-tile="Ray: team"]', "<b>ann's; head on gpu-001")
    page.photograph("hundred")
    page.await_count(".cards .gpu.fault", 1)
    page.await_count(".cards .gpu.unknown", 16)
    page.await_texts("#hosts b", [f"…-{number:03}" for number in range(1, 101)])
    page.await_true("hosts.getBoundingClientRect().bottom <= innerHeight")
    page.resize(400, 800)
    page.await_true("document.documentElement.scrollWidth <= innerWidth")
    page.search("failed")
    assert [name.split(".")[0][-3:] for name in page.texts("#hosts b")] == ["041", "077"]


def test_an_error_under_a_running_job_stands_out_and_a_drained_gpu_is_not_free(lab):
    agent = lab.voters[-1]
    job, pid = agent.start_sleeper(gpus=8, node=agent.name)
    agent.client.post(route("nodes", "gpu-01", "gpus", "0", "drain"))
    page, row = lab.open(), f'tr[data-key="{job}"]'
    page.await_count('.host[data-key="gpu-01"] .gpu.free', 7)
    agent.client.post(route("nodes", "gpu-01", "gpus", "0", "resume"))

    log_xid(lab.kernel_log, agent.nvidia_smi.gpus[0], 31, pid=pid)
    page.await_text(f"{row} .rest .bad", "Xid 31")
    page.await_text(f"{row} .state.good", "running")
    page.click(f"{row} a")
    page.await_text("#detail p.bad", "Xid 31")
