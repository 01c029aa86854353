"""Ask for N hosts and get N, with commands that start and stop real agents."""

import contextlib
import json
import shlex

import pytest

from tests.agents.rack import Rack
from tests.agents.rig import CTL
from tests.waiting import wait_for


@pytest.mark.variant
@pytest.mark.timeout(400)
def test_the_count_is_exact_while_others_stop_and_while_the_head_dies(cluster):
    cluster.form(3)
    with contextlib.closing(Rack(cluster, 14, gpus=2)) as rack:
        witness, shape = rack.witness, {"gpus": 2}
        rack.apply(shape=shape, min=3, idle_timeout="0s")
        rack.await_pool(ready=3)

        with rack.holding("stop"):
            rack.apply(shape=shape, min=0, idle_timeout="0s")
            wait_for(lambda: len(rack.told("stop")) == 3, "three to be stopping")
            with rack.holding("start"):
                jobs = [witness.submit("exec sleep 600", gpus=2) for _ in range(10)]
                wait_for(lambda: len(rack.told("start")) == 13, "ten launches")
                rack.await_pool(wanted=10, ready=0, starting=10, stopping=3)
                assert "10 wanted, 0 ready, 10 starting, 3 stopping" in witness.ctl("status")
                assert witness.job(jobs[0])["reason"]["code"] == "awaiting_hosts"
                before = witness.await_head()
                (head := cluster[before["name"]]).kill()
                witness = rack.witness = next(agent for agent in cluster if agent is not head)
                witness.await_head(before["epoch"])
                # By now the new head has made plans of its own.
                wait_for(lambda: rack.pool()["reason"]["code"] == "starting", "a plan")
            for job in jobs:
                witness.await_state(job, "running", 180)
            head.start()
        rack.apply(shape=shape, min=0, idle_timeout="0s", stop_timeout="5s")
        rack.await_pool(wanted=10, ready=10, starting=0, stopping=0, off=4)
        assert len(rack.running()) == 10
        assert sorted(rack.told("start")) == sorted(rack.agents)[:13]

        rack.apply(shape=shape, min=12, idle_timeout="0s")
        rack.await_pool(wanted=12, ready=12, starting=0, stopping=0)
        assert len(rack.running()) == 12 and len(rack.told("start")) == 15

        # With 15 hosts, two of the five votes are in the pool.
        def voters():
            return {node["name"] for node in witness.status()["nodes"] if node["voter"]}

        wait_for(lambda: len(voters() & set(rack.agents)) == 2, "five voters", 60)
        ctl = f"{shlex.join(CTL)} --socket {witness.socket}"
        rack.before("stop", f'{ctl} explain --json "$NODEAGENT_HOST" > "$NODEAGENT_HOST.seen"')
        witness.ctl("cancel", *jobs[1:])
        rack.apply(shape=shape, min=0, idle_timeout="0s")
        rack.await_pool(wanted=1, ready=1, stopping=0, off=13)
        assert list(rack.running()) == [witness.job(jobs[0])["tasks"][0]["node"]]
        assert witness.job(jobs[0])["tasks"][0]["attempt"] == 1
        seen = [json.loads(file.read_text()) for file in rack.folder.glob("*.seen")]
        assert [(n["voter"], n["draining"], n["tasks"]) for n in seen] == [(False, True, 0)] * 11
        assert voters() == {"n1", "n2", "n3"}
