"""Any process can report its progress and hear of the head."""

import json
import os
import shlex
from dataclasses import replace

import pytest

from nodeagent.errors import Reason
from nodeagent.excerpt import LINE_CHARACTERS
from nodeagent.exec.progress import HeadNotice
from nodeagent.model.launch import Owner
from tests.exec.rig import ME, job
from tests.waiting import wait_for

SOMEONE = ME if os.geteuid() else Owner("nobody", 65534, 65534)


def reporting(text, **keys):
    script = f"printf %s {shlex.quote(text)} > $NODEAGENT_PROGRESS_FILE; echo; exec sleep 600"
    return job(script, workdir="/", **keys)


def progress_of(rig, key):
    return wait_for(lambda: rig.executor.progress.latest.get(key), "its progress")


def test_a_users_progress_outlives_the_agent_and_goes_with_the_task(rig):
    key = rig.start(reporting('{"message": "epoch 3"}', owner=SOMEONE))
    assert progress_of(rig, key).reason == Reason("progress", "epoch 3")
    rig.restart()
    assert progress_of(rig, key).reason == Reason("progress", "epoch 3")
    rig.stop(key)
    rig.ended(key)
    assert os.listdir(rig.state_dir / "progress") == []
    wait_for(lambda: not rig.executor.progress.latest, "its progress to go")


def test_only_a_host_service_says_more_than_one_line(rig):
    said = {
        "message": "x" * 1000,
        "code": "own",
        "failed": True,
        "output": ["line"],
        "freshness": [9],
    }
    plain = progress_of(rig, rig.start(reporting(json.dumps(said))))
    assert (len(plain.reason.message), plain.failed) == (LINE_CHARACTERS, False)
    assert (plain.reason.code, plain.output, plain.freshness) == ("progress", (), ())
    full = progress_of(rig, rig.start(replace(reporting(json.dumps(said)), serves_host=True)))
    assert (full.failed, full.output, full.freshness) == (True, ("line",), (9,))


def test_a_file_that_makes_no_sense_is_passed_over(rig):
    texts = ("", "done", "[" * 4000, '{"message": 1}', '{"message": "", "since": NaN}')
    for text in (*texts, json.dumps({"message": "x" * 5000})):
        rig.said(rig.start(reporting(text)))
    progress_of(rig, good := rig.start(reporting(r'{"message": "\ud800"}')))
    assert list(rig.executor.progress.latest) == [good]


@pytest.mark.parametrize("owner", [ME, SOMEONE])
def test_a_task_reads_who_is_head(rig, owner):
    notice = HeadNotice(epoch=4, head="gpu-02", head_ip="192.0.2.2")
    rig.wait(rig.executor.progress.announce(notice))
    heard = json.loads(rig.run(job("cat $NODEAGENT_HEAD_FILE", owner=owner, workdir="/")).tail)
    assert (heard["epoch"], heard["head"], heard["head_ip"]) == (4, "gpu-02", "192.0.2.2")
