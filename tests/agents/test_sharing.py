"""Backfill and preemption, from the command line down to the processes."""

import json
from datetime import datetime

import pytest

from tests.agents.chores import cancel, formed
from tests.agents.test_results import upload_to
from tests.standins import StandInProcess
from tests.waiting import wait_for

SAVES_WHEN_ASKED = """
cat checkpoint 2>/dev/null && exit
trap 'echo saved by attempt $NODEAGENT_ATTEMPT > checkpoint; exit 0' USR1
echo ready
while :; do sleep 0.05; done
"""


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with formed(tmp_path_factory.mktemp("sharing"), 1, gpus=2) as cluster:
        yield cluster[0]


def test_a_preempted_job_gets_its_signal_and_goes_on_in_its_folder(agent):
    keys = {"upload": upload_to(agent), "preemptible": True, "stop_signal": "USR1"}
    victim = agent.submit(SAVES_WHEN_ASKED, gpus=2, **keys)
    wait_for(lambda: agent.output(victim), "the trap")
    assert agent.ctl("run", "--gpus", 1, "--", "echo", "urgent") == "urgent"
    (task,) = agent.await_state(victim, "succeeded")["tasks"]
    assert (task["attempt"], task["restarted"]["code"]) == (2, "preempted")
    assert agent.output(victim) == "saved by attempt 1\n"


def test_a_victim_that_ignores_its_signal_is_killed_after_its_grace(agent):
    script = "trap '' TERM; echo ready; exec sleep 600"
    victim = agent.submit(script, gpus=2, preemptible=True, stop_grace=0.2)
    wait_for(lambda: agent.output(victim), "the trap")
    agent.await_state(agent.submit("true", gpus=2), "succeeded")
    cancel(agent, victim)


def test_a_victims_processes_in_the_last_probe_do_not_keep_its_gpus_from_the_next_job(agent):
    def probed(mib):
        return all(gpu["memory_used_mib"] == mib for gpu in agent.node("n1")["gpus"])

    def show(processes, mib):
        for gpu in driver.gpus:
            gpu.processes, gpu.used_mib = processes, mib
        driver.publish()

    driver = agent.nvidia_smi
    victim, pid = agent.start_sleeper(gpus=2, preemptible=True)
    show([StandInProcess(pid)], 777)
    wait_for(lambda: probed(777), "a probe", 60)
    driver.hang()
    try:
        agent.await_state(agent.submit("true", gpus=2), "succeeded", timeout=30)
    finally:
        show([], 0)
        driver.resume()
    cancel(agent, victim)


def test_a_short_job_uses_reserved_room_and_those_that_wait_say_until_when(agent):
    blocker, _ = agent.start_sleeper(gpus=1, timeout="1h")
    large = agent.submit("true", gpus=2, timeout="10m")
    unlimited = agent.submit("true", gpus=1)
    assert agent.ctl("run", "--gpus", 1, "--timeout", "30m", "--", "echo", "in") == "in"
    began = datetime.fromisoformat(agent.job(blocker)["started_at"])
    shown = [json.loads(agent.ctl("explain", job, "--json")) for job in (large, unlimited)]
    waits = [(datetime.fromisoformat(it["expected_start"]) - began).total_seconds() for it in shown]
    assert waits == pytest.approx([3610, 4220], abs=1.1)
    assert [(it["queue_position"], it["behind"]) for it in shown] == [(1, [blocker]), (2, [large])]
    cancel(agent, blocker)
    agent.await_state(unlimited, "succeeded")
