"""A queue whose snapshot is larger than any one message. `-s` prints the times and the memory."""

import contextlib
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nodeagent.client.connection import AgentConnection, route
from nodeagent.ledger.store import Store
from nodeagent.net.connection import MAX_FRAME
from tests.waiting import wait_for

KIB = 1024


@contextlib.contextmanager
def timed(what):
    began = time.monotonic()
    yield
    print(f"{what}: {time.monotonic() - began:.1f} s")


def peak_mib(agent):
    status = Path(f"/proc/{agent.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) // KIB


@pytest.mark.parametrize(
    ("jobs", "size"),
    [(300, 240 * KIB), pytest.param(50_000, 4 * KIB, marks=pytest.mark.variant)],
)
@pytest.mark.timeout(3000)
def test_a_wiped_voter_catches_up_and_the_head_is_then_lost_with_no_job(cluster, jobs, size):
    head, other, wiped = cluster.form(3)
    first = head.await_head()

    def submit(number):
        half = f"{number:08}" * (size // 16)
        job = {"command": ["true"], "gpus": 1, "env": {"A": half, "B": half}}
        return AgentConnection(head.socket).post(route("jobs"), job)["id"]

    with timed(f"{jobs} submissions"), ThreadPoolExecutor(8) as threads:
        accepted = set(threads.map(submit, range(jobs)))
    assert len(accepted) == jobs

    wiped.kill()
    shutil.rmtree(wiped.state)
    wait_for(lambda: head.status()["bearable_failures"] == 0, "the voter to be missed")
    wiped.start()
    with timed("from joining to voting"):
        wiped.client.post(route("join"), {"token": head.ctl("token")})
        wait_for(lambda: head.status()["bearable_failures"] == 1, "it to catch up", 600, 0.5)
    assert head.status()["head"] == first
    print("peak MiB:", {agent.name: peak_mib(agent) for agent in cluster})

    head.kill()
    with timed("from the head's death to the next change"):
        wiped.client.post(route("caps"), {"owner": "bob", "gpus": 1})
    wiped.await_head(first["epoch"])
    assert {job["id"] for job in wiped.jobs() if job["state"] == "pending"} == accepted

    # With no one else to ask, it answers from its own copy.
    other.kill()
    wait_for(lambda: not wiped.status()["quorum"], "quorum to be lost")
    assert {job["id"] for job in wiped.jobs()} == accepted
    wiped.stop()
    with contextlib.closing(Store(wiped.state / "ledger.db")) as store:
        snapshot_bytes = len(store.load().snapshot.state)
    print(f"snapshot: {snapshot_bytes >> 20} MiB")
    assert snapshot_bytes > MAX_FRAME
