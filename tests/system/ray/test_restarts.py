"""Ray's parts are restarted one by one."""

import collections
import os
import random
import shutil
import time

import pytest

from tests.system.ray.rig import ACTIVATE, PATIENCE, Witness, start_commands
from tests.system.testbed.sshd import USER
from tests.waiting import wait_for

ROUNDS = int(os.environ.get("SOAK_ROUNDS", "4"))
SEED = int(os.environ.get("SOAK_SEED", "0"))
SLOW_CHILDREN = """
import os, sys, time
if "--multiprocessing-fork" in sys.orig_argv:
    time.sleep(35)
elif "multiprocessing.forkserver" in " ".join(sys.orig_argv):
    os.register_at_fork(after_in_child=lambda: time.sleep(35))
"""


@pytest.mark.variant
def test_a_killed_head_process_restarts_no_worker(lab):
    """A kill may land while the head is still coming back from the one before."""
    *_, last = lab.add_servers(3)
    lab.join()
    lab.apply()
    witness, workers = Witness(lab, last), lab.workers()
    chance, killed, began = random.Random(SEED), collections.Counter(), time.monotonic()

    for number in range(ROUNDS):
        name = ("gcs_server", "raylet", "redis")[number % 3 if number < 3 else chance.randrange(3)]
        time.sleep(chance.uniform(0, 5))

        def on_the_head(name=name):
            return lab.vital(lab[last.agent.await_head()["name"]], name)

        lab.kill(wait_for(on_the_head, f"the head's {name}", PATIENCE))
        killed[name] += 1
        if chance.random() < 0.4:
            witness.assert_unharmed()
        assert lab.workers() == workers, f"round {number}\n{lab.logs()}"

    witness.assert_unharmed()
    lab.await_ready()
    assert lab.workers() == workers
    heads = last.agent.await_head()["epoch"]
    print(f"\n{dict(killed)} in {time.monotonic() - began:.0f} s, up to epoch {heads}")


def test_agents_restart_workers_rejoin_and_lost_state_is_told(lab):
    head, worker = lab.add_servers(2)
    lab.join()
    lab.apply(nodeagent={"takeover": False})
    witness, workers = Witness(lab, worker), lab.workers()
    gcs = lab.vital(head, "gcs_server")

    for server in (worker, head):
        server.agent.stop()
        server.agent.start()
    witness.assert_unharmed()
    lab.await_ready()
    assert (lab.workers(), lab.vital(head, "gcs_server")) == (workers, gcs)

    lab.kill(workers[worker.name])
    lost = worker.agent.await_state(witness.job, "failed")
    assert lost["exit_code"] != 0
    wait_for(lambda: lab.raylets(worker) - workers[worker.name], "a new raylet", PATIENCE)
    lab.await_ready()
    assert (
        lab.python(worker, "import ray; ray.init(); print(ray.cluster_resources()['CPU'])") == "4.0"
    )
    assert (lab.raylets(head), lab.vital(head, "gcs_server")) == (workers[head.name], gcs)

    workers = lab.workers()
    (state,) = head.agent.state.glob("ray/clusters/*/redis")
    for folder in state.iterdir():
        shutil.rmtree(folder)
    lab.kill(lab.vital(head, "redis"))

    def told(ray):
        lost = [note for note in ray["notes"] if "every copy of Ray's state was lost" in note]
        return ray["ready"] and lost and "gpu1 and gpu2" in lost[0]

    lab.await_ray(told, "word that the state was lost")
    assert all(pids and pids != workers[name] for name, pids in lab.workers().items())
    assert "every copy of Ray's state was lost" in worker.agent.try_ctl("status").stdout


@pytest.mark.variant
def test_the_dashboard_starts_where_its_modules_are_slow_to(lab):
    """As on a busy host. Ray gives each of those processes 30 s."""
    (server,) = lab.add_servers(1)
    server.host.write("/tmp/slow/sitecustomize.py", SLOW_CHILDREN)
    server.host.write(f"/home/{USER}/.bashrc", f"{ACTIVATE} PYTHONPATH=/tmp/slow\n")
    lab.join()
    lab.apply(**start_commands(head=""))
    lab.await_ray(lambda ray: ray["ready"] and not ray["no_dashboard"], "the dashboard")


@pytest.mark.variant
def test_ray_starts_where_its_dashboard_agent_is_slow_to(lab):
    """As with a slow `nvidia-smi` or cold imports. A raylet waits 15 s for that agent's ports."""
    (server,) = lab.add_servers(1)
    slow = "import sys, time\ntime.sleep(20 * ('dashboard/agent.py' in ' '.join(sys.orig_argv)))\n"
    server.host.write("/tmp/slow/sitecustomize.py", slow)
    server.host.write(f"/home/{USER}/.bashrc", f"{ACTIVATE} PYTHONPATH=/tmp/slow\n")
    lab.join()
    lab.apply()
    Witness(lab, server).assert_unharmed()
    assert "restarting" not in lab.logs()
