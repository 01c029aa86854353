"""A service of the host can report its progress and hear of the head."""

import json
import os
import shlex
from dataclasses import replace

from nodeagent.errors import Reason
from nodeagent.exec.progress import HeadNotice
from tests.exec.rig import job
from tests.waiting import wait_for


def service(script):
    return replace(job(script, workdir="/"), serves_host=True)


def reporting(text):
    script = f"printf %s {shlex.quote(text)} > $NODEAGENT_PROGRESS_FILE; echo; exec sleep 600"
    return service(script)


def progress_of(rig, key):
    return wait_for(lambda: rig.executor.progress.latest.get(key), "its progress")


def test_progress_outlives_the_agent_and_goes_with_the_task(rig):
    key = rig.start(reporting('{"message": "epoch 3"}'))
    assert progress_of(rig, key).reason == Reason("progress", "epoch 3")
    rig.restart()
    assert progress_of(rig, key).reason == Reason("progress", "epoch 3")
    rig.stop(key)
    rig.ended(key)
    assert os.listdir(rig.state_dir / "progress") == []
    wait_for(lambda: not rig.executor.progress.latest, "its progress to go")


def test_only_a_host_service_has_the_files(rig):
    said = {"message": "x", "code": "own", "failed": True, "output": ["line"], "freshness": [9]}
    full = progress_of(rig, rig.start(reporting(json.dumps(said))))
    assert (full.failed, full.output, full.freshness) == (True, ("line",), (9,))
    assert rig.run(job("echo [$NODEAGENT_PROGRESS_FILE$NODEAGENT_HEAD_FILE]")).tail == b"[]\n"
    assert (rig.state_dir / "progress").stat().st_mode & 0o077 == 0


def test_a_file_that_makes_no_sense_is_passed_over(rig):
    texts = ("", "done", "[" * 4000, '{"message": 1}', '{"message": "", "since": NaN}')
    for text in texts:
        rig.said(rig.start(reporting(text)))
    too_long = """printf '{"message": "%200000s"}' > $NODEAGENT_PROGRESS_FILE; echo; sleep 600"""
    rig.said(rig.start(service(too_long)))
    progress_of(rig, good := rig.start(reporting(r'{"message": "\ud800"}')))
    assert list(rig.executor.progress.latest) == [good]


def test_a_task_reads_who_is_head(rig):
    notice = HeadNotice(epoch=4, head="gpu-02", head_ip="192.0.2.2")
    rig.wait(rig.executor.progress.announce(notice))
    heard = json.loads(rig.run(service("cat $NODEAGENT_HEAD_FILE")).tail)
    assert (heard["epoch"], heard["head"], heard["head_ip"]) == (4, "gpu-02", "192.0.2.2")
