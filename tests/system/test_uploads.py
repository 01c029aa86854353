"""Which hosts keep an upload, and what becomes of its job when none has."""

import os
import sys
import time

import pytest

from nodeagent.client.connection import route
from nodeagent.client.submission import JobSender
from nodeagent.errors import Refusal
from tests.exec.rig import tar_gz
from tests.waiting import wait_for

HASTY = (
    sys.executable,
    "-c",
    "from nodeagent.daemon import upload_folder, uploads; from nodeagent.main import main; "
    "uploads.REVIEW_EVERY = 0.1; upload_folder.MAX_STORED_BYTES = 2**20; main()",
)


def form(cluster, count):
    for _ in range(count):
        cluster.add(gpus=1).program = HASTY
    return cluster.form()


def upload(agent, folder, padding=0):
    entries = [("go", b"#!/bin/sh\necho it runs\n"), ("salt", os.urandom(16 + padding))]
    data = tar_gz(folder / "upload.tar.gz", entries).read_bytes()
    return agent.client.call("POST", route("uploads"), data)["upload"]


def copy_at(agent, digest):
    return agent.state / "uploads" / digest


def leave_for_two_hours(agent, digest, folder):
    """Returns once the agent has dropped an upload that is as old, but that no job needs."""
    unused = upload(agent, folder)
    for name in (digest, unused):
        os.utime(copy_at(agent, name), (time.time() - 7200,) * 2)
    wait_for(lambda: not copy_at(agent, unused).exists(), "the unused upload to go")


def test_a_job_that_has_waited_for_hours_runs_after_the_only_voter_is_lost(cluster, tmp_path):
    form(cluster, 2)
    voter, other = sorted(cluster, key=lambda agent: not agent.node(agent.name)["voter"])
    holder, _ = voter.start_sleeper(node=other.name, gpus=1)
    digest = upload(voter, tmp_path)
    job = voter.submit("./go", upload=digest, node=other.name, gpus=1)
    copy_at(other, digest).unlink()
    wait_for(copy_at(other, digest).exists, "the host with no vote to fetch the upload")
    leave_for_two_hours(other, digest, tmp_path)
    voter.kill()

    other.ctl("recover", "--yes")
    other.ctl("node", "forget", voter.name)
    other.ctl("cancel", holder)
    other.await_state(job, "succeeded")
    assert other.output(job) == "it runs\n"


def test_a_host_without_the_ledger_keeps_a_copy_until_its_job_ends(cluster, tmp_path):
    form(cluster, 4)
    (plain,) = (agent for agent in cluster if not agent.node(agent.name)["voter"])
    digest = upload(plain, tmp_path)
    job = plain.submit("./go", upload=digest, gpus=8)
    leave_for_two_hours(plain, digest, tmp_path)
    assert copy_at(plain, digest).exists()
    plain.ctl("cancel", job)
    os.utime(copy_at(plain, digest), (time.time() - 7200,) * 2)
    wait_for(lambda: not copy_at(plain, digest).exists(), "the upload to go")


def test_an_upload_is_lost_only_when_every_host_has_said_so(cluster, tmp_path):
    first, second, last = form(cluster, 3)
    holder, _ = first.start_sleeper(node="n1", gpus=1)
    digest = upload(first, tmp_path)
    job = first.submit("./go", upload=digest, node="n1", gpus=1)
    last.kill()
    second.freeze()
    first.freeze()
    for agent in cluster:
        copy_at(agent, digest).unlink(missing_ok=True)
    first.thaw()
    second.thaw()
    first.ctl("cancel", holder)

    def task_says(words):
        return lambda job: words in (job["tasks"][0]["reason"] or {}).get("message", "")

    assert first.await_job(job, task_says("It may be on n3"))["state"] == "starting"
    last.start()
    assert first.await_state(job, "failed")["reason"]["code"] == "upload_lost"


def test_uploads_take_a_bounded_room(cluster, tmp_path):
    (agent,) = form(cluster, 1)
    kept = upload(agent, tmp_path, 600_000)
    with pytest.raises(Refusal, match="one user may have"):
        upload(agent, tmp_path, 600_000)
    wait_for(lambda: os.listdir(agent.state / "uploads") == [kept], "the draft to go")
    agent.await_state(agent.submit("./go", upload=kept), "succeeded")


def test_an_upload_that_came_as_a_delta_takes_its_whole_size_of_the_room(cluster, tmp_path):
    (agent,), code = form(cluster, 1), tmp_path / "code"
    code.mkdir()
    (code / "data").write_bytes(os.urandom(300_000))
    kept = JobSender(agent.client, print, print).attach({}, code)["upload"]
    (code / "more").touch()
    with pytest.raises(Refusal, match="one user may have"):
        JobSender(agent.client, print, print).attach({}, code)
    wait_for(lambda: os.listdir(agent.state / "uploads") == [kept], "the drafts to go")
    copy_at(agent, kept).unlink()
    wait_for(lambda: not os.listdir(agent.state / "upload-records"), "its record to go")
