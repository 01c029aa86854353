"""`jobs` and `GET /v1/jobs`: filters and pages, and what they say without quorum."""

import contextlib
import json
import os
import sqlite3
import time
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import pytest

from nodeagent.client import Client
from nodeagent.client.connection import route
from nodeagent.client.job_lists import get_page
from nodeagent.errors import Refusal
from nodeagent.history.records import HistoryRow
from nodeagent.history.store import HistoryStore
from tests.agents.chores import formed
from tests.agents.test_permissions import as_root, call_as_nobody
from tests.history.test_store import finished
from tests.standins import StandInProcess
from tests.waiting import wait_for

QUEUED, ENDED, OLD = 300, 25, 40
DAY = 86400


def waiting(name):
    return {"command": ["true"], "node": "nowhere", "name": name}


def submit_all(agent, jobs):
    return agent.client.post(route("batches"), {"jobs": jobs})["jobs"]


def listed(agent, **parameters):
    return [job["name"] for job in agent.client.get(route("jobs", **parameters))]


def rows(text):
    return [line.split() for line in text.splitlines()[1:] if len(line.split()[0]) == 12]


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """Ann's jobs ended days ago, and are only in the history. No test adds any."""
    with formed(tmp_path_factory.mktemp("lists"), 1, gpus=1) as cluster:
        (agent,) = cluster
        for job in submit_all(agent, [waiting(f"ended-{n}") for n in range(ENDED)]):
            agent.client.post(route("jobs", job, "cancel"))
        agent.await_state(agent.submit("sleep 600", name="runs", env={"A": "hunter2"}), "running")
        submit_all(agent, [waiting(f"queued-{n}") for n in range(QUEUED)])
        wait_for(lambda: list(agent.state.glob("history/*.db")), "the history")
        with contextlib.closing(HistoryStore(next(agent.state.glob("history/*.db")))) as store:
            start = time.time() - (OLD + 0.5) * DAY
            old = [finished(f"{n:012}", ended_at=start + n * DAY) for n in range(OLD)]
            store.apply(
                replace(job, spec=replace(job.spec, name=f"Über_{n}")) for n, job in enumerate(old)
            )
            wait_for(lambda: store.counts().get("cancelled") == ENDED, "the records")
        agent.client.post(route("jobs", agent.submit("true", name="last", node="none"), "cancel"))
        wait_for(lambda: agent.status()["jobs"]["succeeded"] == OLD, "status to count them")
        yield agent


EVERY_NAME = [f"Über_{n}" for n in range(OLD)] + [f"ended-{n}" for n in range(ENDED)]
EVERY_NAME += ["runs", *(f"queued-{n}" for n in range(QUEUED)), "last"]


@pytest.mark.parametrize(
    ("parameters", "names"),
    [
        ({"search": "queued-249"}, ["queued-249"]),
        ({"search": "ENDED-0 cancel"}, ["ended-0"]),
        ({"search": "über_0"}, ["Über_0"]),
        ({"search": "sleep running"}, ["runs"]),
        ({"search": "hunter2"}, []),
        ({"name": "sleep"}, []),
        ({"name": "d_1"}, []),
        ({"owner": "ann", "since": "3d"}, ["Über_38", "Über_39"]),
        ({"state": ["running", "failed,succeeded"], "since": "2d"}, ["Über_39", "runs"]),
        ({"owner": "ann", "finished": 1}, ["Über_39"]),
        ({"finished": ENDED + 2, "unfinished": 1}, [*EVERY_NAME[OLD - 1 : -QUEUED - 1], "last"]),
        ({"order": "queue", "name": "-29", "limit": 2}, ["queued-29", "queued-290"]),
        ({"order": "newest", "limit": 2}, ["last", "queued-299"]),
        ({"mine": 1, "limit": 1, "search": "", "cursor": ""}, ["ended-0"]),
    ],
)
def test_filters_look_through_every_job(agent, parameters, names):
    assert listed(agent, **parameters) == names


@as_root
def test_mine_is_whoever_calls(agent):
    assert call_as_nobody(agent, "GET", "/v1/jobs?mine=1") == (200, [])
    assert len(call_as_nobody(agent, "GET", "/v1/jobs?owner=ann")[1]) == OLD


@pytest.mark.parametrize(
    "query",
    ["state=done", "since=2026", "order=up", "limit=0", "cursor=1", "search=%00", "mine=1&owner=a"],
)
def test_a_wrong_parameter_is_named(agent, query):
    with pytest.raises(Refusal, match=query.partition("=")[0]) as refusal:
        agent.client.get(f"/v1/jobs?{query}")
    assert refusal.value.code == "bad_request"


def test_json_is_whole_and_the_table_says_what_it_leaves_out(agent):
    whole = json.loads(agent.ctl("jobs", "--json"))
    assert [job["name"] for job in whole] == EVERY_NAME
    assert all(len(job["tasks"]) == 1 and job["as_of"] is None for job in whole)
    shown = agent.ctl("jobs")
    ended = [f"ended-{n}" for n in range(ENDED - 2, ENDED)]
    queued = [f"queued-{n}" for n in range(26)]
    assert [row[1] for row in rows(shown)] == [*ended, "last", "runs", *queued]
    assert f"Not shown: {QUEUED - 26} waiting, {OLD + ENDED - 2} finished." in shown
    shown = agent.ctl("jobs", "--owner", "ann", "--name", "_3", "--since", "30d", "--limit", 2)
    assert [(row[1], row[5]) for row in rows(shown)] == [("Über_38", "n1"), ("Über_39", "n1")]
    assert "Not shown: 8 finished." in shown


def test_the_table_has_the_job_that_the_queue_is_behind(cluster):
    """`runs` is older, and the limit on jobs on hosts leaves room for only one."""
    (agent,) = cluster.form(1, gpus=1)
    agent.await_state(agent.submit("sleep 600", name="runs"), "running")
    submit_all(agent, [waiting("queued")])
    holder = agent.submit("sleep 600", name="holder", gpus=1)
    agent.await_state(holder, "running")
    waiter = agent.submit("true", name="waiter", gpus=1, priority=1)
    agent.await_job(waiter, lambda job: job["behind"] == [holder])
    assert listed(agent, placed=1, waiting=1, finished=0) == ["holder", "waiter"]
    owner = agent.job(holder)["owner"]
    assert f"[#1 in queue, behind {holder} of {owner}" in agent.ctl("jobs")


def test_a_sweep_has_its_counts_and_a_page_of_many_tasks_ends_early(cluster):
    (agent,) = cluster.form(1, gpus=2)
    script = "case $NODEAGENT_TASK in 0) exit 1;; 1) exit;; esac; sleep 600"
    last = agent.submit(script, array=500, gpus=1, preemptible=True)
    agent.await_job(last, lambda job: [t["state"] for t in job["tasks"][2:4]] == ["running"] * 2)
    (row,) = rows(shown := agent.ctl("jobs"))
    assert (row[3], *row[5:7]) == ("running", "n1", "2")
    assert "[1 done, 1 failed, 2 running, 496 waiting, #1 in queue, preemptible] " in shown
    assert agent.job(last)["reason"] == agent.client.get(route("jobs", tasks=0))[0]["reason"]

    agent.client.post(route("jobs", last, "cancel"))
    path = wait_for(lambda: next(agent.state.glob("history/*.db"), None), "the history")
    with contextlib.closing(HistoryStore(path)) as store:
        store.apply([model := finished("model", tasks=1000)])
        (row,) = store.rows([model.id]).rows
        store.merge(replace(row, id=f"copy{n}") for n in range(21))
    page = get_page(agent.client, {"limit": 100})
    assert len(page.jobs) < 23 and page.cursor
    whole = agent.jobs()
    assert (len(whole), whole[-1]["id"]) == (23, last)


def lists_stay_whole_while_the_leader_copies_its_history_anew(cluster, leader, caller):
    def history_of(agent):
        return wait_for(lambda: next(agent.state.glob("history/*.db"), None), "the history")

    def is_copied():
        page = get_page(caller.client, {"owner": "ann", "total": 1, "limit": 1, "order": "newest"})
        assert (page.total, page.counted_all, page.partial) == (len(old), True, False)
        assert [job["id"] for job in page.jobs] == [old[-1].id]
        if not Path(f"{path}.damaged-shm").exists():
            return False
        with contextlib.closing(HistoryStore(path)) as store:
            return store.counts().get("succeeded") == len(old)

    old = [HistoryRow.of(finished(f"{n:012}", ended_at=time.time() - DAY + n)) for n in range(600)]
    for agent in cluster:
        with contextlib.closing(HistoryStore(history_of(agent))) as store:
            store.merge(old)
    path = history_of(leader)
    with contextlib.closing(sqlite3.connect(path, timeout=60)) as database:
        # With its log empty, the agent has to read the file again.
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    with path.open("r+b") as file:
        file.write(b"\xff" * path.stat().st_size)
    wait_for(is_copied, "the leader to have its history again")


def test_pages_and_ages_hold_through_the_loss_of_the_leader_and_then_of_quorum(cluster, tmp_path):
    cluster.form(3, gpus=2)
    leader = cluster[cluster[0].await_leader()]
    survivor, other = (agent for agent in cluster if agent is not leader)
    first = submit_all(survivor, [waiting(f"job-{n}") for n in range(9)])
    outside = survivor.nvidia_smi.gpus[1]
    outside.processes, outside.used_mib = [StandInProcess(os.getpid(), "blender")], 2048
    survivor.nvidia_smi.publish()
    script = f"while [ ! -e {tmp_path}/go ]; do sleep 0.1; done; touch {tmp_path}/ended"
    running = survivor.submit(script, node=survivor.name, name="runs")
    survivor.await_state(running, "running")
    assert survivor.status()["as_of"] is None

    lists_stay_whole_while_the_leader_copies_its_history_anew(cluster, leader, survivor)

    page = get_page(survivor.client, {"order": "newest", "limit": 4, "since": "1h"})
    for job in (first[7], first[6], first[2]):
        survivor.client.post(route("jobs", job, "cancel"))
    leader.kill()
    wait_for(lambda: survivor.status()["leader"] not in (None, leader.name), "a new leader")
    submit_all(survivor, [waiting("late")])
    found = page.jobs
    while page.cursor:
        page = get_page(
            other.client, {"order": "newest", "limit": 4, "since": "1h", "cursor": page.cursor}
        )
        found += page.jobs
    assert [job["id"] for job in found] == [running, *first[::-1]]

    wait_for(lambda: all(g["use_known"] for g in survivor.node(other.name)["gpus"]), "a report")
    assert not any(gpu["use_known"] for gpu in survivor.node(leader.name)["gpus"])
    assert ", 2 unknown" in survivor.ctl("status")

    survivor.await_commit_of(other)
    other.kill()
    lost_at = time.time()
    (tmp_path / "go").touch()
    wait_for((tmp_path / "ended").exists, "the job to end")
    wait_for(lambda: "missing" in survivor.problems().get("no_quorum", ""), "no leader")
    job, status = Client(survivor.socket).jobs(name="runs")[0], survivor.status()
    assert job.state == "running" and job.started_at <= job.as_of
    for as_of in (job.raw["as_of"], status["as_of"], survivor.job(running)["as_of"]):
        assert datetime.fromisoformat(as_of).timestamp() < lost_at
    assert get_page(survivor.client, {"name": "nothing"}).as_of is not None
    assert not any(gpu["use_known"] for node in status["nodes"] for gpu in node["gpus"])

    shown = survivor.ctl("jobs", "--name", "runs").splitlines()
    ran = int((job.as_of - job.started_at).total_seconds())
    assert "no quorum, so this is as of " in shown[0]
    state, *_, clock = shown[2].split()[3:8]
    assert state == "running?" and (ran >= 59 or abs(int(clock.removesuffix("s")) - ran) <= 1)
    shown = survivor.ctl("status")
    assert "? of 6 free" in shown and "cancelled, as of " in shown
    assert " was running as of " in survivor.ctl("explain", running)
