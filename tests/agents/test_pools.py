"""Pools whose commands start and stop real agents. tests/system has larger ones."""

import contextlib
import json
import os
import signal

from tests.agents.rack import Rack
from tests.agents.rig import assert_refused, is_running, lines_of
from tests.waiting import wait_for


def test_a_failing_command_is_quoted_and_one_that_hangs_is_killed_and_retried(cluster):
    (head,) = cluster.form(1)
    with contextlib.closing(Rack(cluster, 1, gpus=2)) as rack:
        rack.before("start", "printf 'ipmi: \\033]0;x\\007permission denied\\n' >&2; exit 3")
        assert rack.apply(shape={"gpus": 2}, start_timeout="2s") == "Pool rack created."
        submitted = head.try_ctl("run", "-d", "--gpus", 2, "--", "true")
        assert submitted.stderr == ""
        job = submitted.stdout.strip()
        wait_for(lambda: "pool_failing" in head.problems(), "the failure to show")
        head.await_job(job, lambda it: "exited with code 3" in it["reason"]["message"])
        for words in (["explain", job], ["events"], ["doctor"]):
            assert "permission denied" not in head.try_ctl(*words).stdout
        for words in (["status"], ["explain", "rack"], ["explain", "gpu-01"]):
            text = head.ctl(*words)
            assert "exited with code 3 on n1" in text and "permission denied" in text
            assert "\x1b" not in text
        assert_refused(head.try_ctl("node", "drain", "gpu-01"), "the pool rack has it off")

        rack.before("start", "sleep 600 & echo $! >> hung; echo calling the BMC; wait")
        wait_for(lambda: "gpu-01: calling the BMC" in head.ctl("status"), "it")
        assert "was killed after 2s on n1" in head.ctl("explain", "rack")
        first = int(lines_of(rack.folder / "hung")[0])
        wait_for(lambda: not is_running(first), "the command's child to be killed")
        rack.await_pool(off=1)
        commands = [line.split()[0] for line in lines_of(rack.folder / "log")]
        assert commands[:4] == ["start", "stop", "start", "stop"]

        rack.before("start", "")
        assert rack.apply(shape={"gpus": 2}, idle_timeout="0s") == "Pool rack updated."
        assert head.await_state(job, "succeeded")["tasks"][0]["node"] == "gpu-01"
        pool = rack.await_pool(off=1, wanted=0)
        assert (pool["reason"], pool["hosts"][0]["fault"], rack.running()) == (None, None, {})
        status = head.status()
        assert (status["problems"], [node["name"] for node in status["nodes"]]) == ([], ["n1"])
        codes = {event["code"] for event in json.loads(head.ctl("events", "--json"))}
        assert "pool_off" in codes and "node_lost" not in codes
        assert "gpu-01" in json.loads(head.try_ctl("key", "rotate", "--json").stdout)["missed"]

        head.ctl("pool", "remove", "rack")
        assert head.status()["pools"] == []
        assert_refused(head.try_ctl("pool", "remove", "rack"), "no pool named")


def test_a_host_that_vanishes_is_replaced_but_not_switched_off_while_it_may_have_work(cluster):
    cluster.form(3)
    with contextlib.closing(Rack(cluster, 2, gpus=1)) as rack:
        rack.apply(shape={"gpus": 1}, min=1, max=1, lost_after="1s")
        rack.await_pool(ready=1)
        job, pid = rack.witness.start_sleeper(gpus=1, name="rack")
        os.kill(rack.running()["gpu-01"], signal.SIGKILL)
        rack.await_pool(ready=1, lost=1)
        shown = rack.witness.ctl("pool", "show", "rack")
        assert "is left on, since it may still run 1 task" in shown
        assert is_running(pid) and rack.told("stop") == []

        rack.before("stop", "echo permission denied; exit 1")
        rack.witness.ctl("node", "forget", "gpu-01")
        rack.await_pool(ready=1, off=1)
        (warning,) = (w for w in rack.witness.status()["warnings"] if "pool" in w["code"])
        assert "may still be on" in warning["message"] and "permission denied" in warning["message"]
        assert (rack.told("start"), rack.told("stop")) == (["gpu-01", "gpu-02"], ["gpu-01"])
        assert rack.witness.job(job)["state"] == "failed"
