"""Idle workers give their GPUs to other jobs, and return for Ray's work."""

import pytest

from nodeagent.client.connection import route
from nodeagent.ray.config import environment_with
from tests.system.ray.rig import NO_DASHBOARD, PATIENCE, VENV, start_commands
from tests.waiting import wait_for

BY_HAND = """
import os, sys, time, ray
ray.init(sys.argv[1])
print("connected", flush=True)
while not os.path.exists(sys.argv[2]):
    time.sleep(0.1)
print(ray.get(ray.remote(num_gpus=2, resources={"gpu3": 1})(lambda: "worked").remote()))
"""


@pytest.mark.variant
def test_an_idle_worker_gives_its_gpus_to_a_job_and_returns_for_rays_work(lab):
    _, kept, spare = lab.add_servers(3, gpus=2)
    lab.join()
    agent, file = kept.agent, start_commands(head=f"{NO_DASHBOARD} --num-cpus=0")
    file["nodeagent"] = {"takeover": False}
    lab.apply(**file)
    job = agent.submit("sleep 600", gpus=1, node=spare.name)
    explained = agent.ctl("explain", job)
    assert "the Ray cluster lab holds GPUs on gpu3 (min_workers below 2" in explained

    # Ray finds a worker with a driver as idle as one without.
    go, address = agent.state / "go", agent.client.get(route("ray"))["address"]
    command = [f"{VENV}/bin/python", "-c", BY_HAND, address, str(go)]
    env = environment_with(agent.ctl("ray", "token"))
    by_hand = {"command": command, "env": env, "node": kept.name}
    driver = agent.client.post(route("jobs"), by_hand)["id"]

    def has_said(word):
        ended, output = agent.job(driver)["ended_at"], agent.output(driver)
        assert word in output or not ended, output
        return word in output

    wait_for(lambda: has_said("connected"), "the driver", PATIENCE)
    raylets = lab.raylets(kept)

    lab.apply(**file, min_workers=0, idle_timeout_minutes=0.05)
    agent.await_state(job, "running", PATIENCE)
    assert not lab.raylets(spare)
    assert lab.await_ready()["idle"] == [spare.name]
    assert agent.problems() == {}

    go.touch()
    lab.await_ray(lambda ray: not ray["idle"] and ray["settled"], "the worker to be queued")
    assert lab.raylets(kept) == raylets
    agent.ctl("cancel", job)
    wait_for(lambda: has_said("worked"), "Ray's task", PATIENCE)

    lab.await_ray(lambda ray: spare.name in ray["idle"], "the worker to leave again")
    assert lab.python(spare, "print('woken')") == "woken"


@pytest.mark.variant
def test_a_plain_job_keeps_its_worker_until_it_ends_and_the_next_one_wakes_it(lab):
    head, _, _ = lab.add_servers(3, gpus=2)
    lab.join()
    file = start_commands(head="--num-cpus=0") | {"nodeagent": {"takeover": False}}

    def ray(command):
        script = f'eval "$(nodeagentctl ray env)"; {VENV}/bin/ray {command}'
        return head.shell(script, user="root", timeout=PATIENCE).stdout

    lab.apply(**file)
    waiting = "sh -c 'until [ -e /tmp/go ]; do sleep 1; done'"
    ray(f"job submit --no-wait --submission-id one -- {waiting}")
    wait_for(lambda: "RUNNING" in ray("job list"), "the job to run", PATIENCE)
    lab.apply(**file, min_workers=0, idle_timeout_minutes=0.05)
    [idle] = lab.await_ray(lambda it: it["idle"], "the other worker to leave")["idle"]
    for server in lab.servers:
        if server.name != idle:
            server.host.write("/tmp/go", "")
    lab.await_ray(lambda it: len(it["idle"]) == 2, "the job's worker to leave")
    assert "succeeded" in ray("job status one")
    assert "two ran" in ray("job submit --entrypoint-num-gpus 1 -- echo two ran")
