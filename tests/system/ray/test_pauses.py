"""A lapse of the lease pauses Ray's head, and only a successor ends it."""

import contextlib
import os
import random
import re
import time

import pytest

from nodeagent.exec.keeper import processes
from tests.system.ray.rig import PATIENCE, VENV, Witness, start_commands
from tests.waiting import wait_for


@contextlib.contextmanager
def standing_still(*servers, seconds=0.0):
    """Their agents, for at least that long."""
    until = time.monotonic() + seconds
    for server in servers:
        server.agent.freeze()
    try:
        yield
        time.sleep(max(until - time.monotonic(), 0))
    finally:
        for server in servers:
            server.agent.thaw()


def threads_of(pid):
    """Each one's state, and how often it has been on a CPU."""
    found = {}
    for thread in os.listdir(f"/proc/{pid}/task"):
        lines = processes.read_proc(pid, f"task/{thread}/status").splitlines()
        found[thread] = [line for line in lines if line.startswith(b"State") or b"ctxt" in line]
    return found


def await_pause(pid):
    def stopped():
        threads = threads_of(pid)
        return all(lines and b"stopped" in lines[0] for lines in threads.values()) and threads

    return wait_for(stopped, "the GCS to be paused")


def plain_job(server):
    """An attached `ray job submit` whose driver counts aloud. Gives a check that it goes on."""
    driver = (
        "import itertools, ray, time; ray.init(); echo = ray.remote(num_cpus=0)(lambda n: n)\n"
        "for n in itertools.count(): print('at', ray.get(echo.remote(n))); time.sleep(0.5)"
    )
    server.host.write("/tmp/code/count.py", driver)
    submit = f"{VENV}/bin/ray job submit --working-dir /tmp/code -- python -u count.py"
    script = f'eval "$(nodeagentctl ray env)"; PYTHONUNBUFFERED=1 {submit}'
    cli = server.host.spawn("runuser", "--login", "root", "--command", script, log="plain-job")

    def counted():
        output = (server.host.folder / "plain-job.log").read_text()
        numbers = [int(number) for number in re.findall(r"^at (\d+)\n", output, re.MULTILINE)]
        assert cli.poll() is None and numbers == list(range(len(numbers))), output
        return len(numbers)

    def assert_goes_on():
        before = counted()
        wait_for(lambda: counted() > before + 1, "the job's next lines", PATIENCE)

    assert_goes_on()
    return assert_goes_on


def three_servers(lab, docker, **keys):
    servers = [*lab.add_servers(2, docker), *lab.add_servers(1, docker, head_priority=0)]
    lab.join()
    lab.apply(**keys)
    assert lab.await_ready()["head"] == servers[0].name
    return servers


@pytest.mark.parametrize(
    "docker", [False, pytest.param(True, marks=pytest.mark.variant)], ids=["bare", "docker"]
)
def test_the_head_stands_still_until_it_has_the_lease_again_or_a_successor_has(lab, docker):
    head, standby, last = three_servers(lab, docker)
    witness, workers = Witness(lab, last), lab.workers()
    (gcs,) = lab.vital(head, "gcs_server")

    with standing_still(standby, last):
        await_pause(gcs)
    witness.assert_unharmed()
    with standing_still(head, seconds=4):
        await_pause(gcs)
    witness.assert_unharmed()
    assert (lab.vital(head, "gcs_server"), lab.workers()) == ({gcs}, workers)

    with standing_still(head):
        await_pause(gcs)
        wait_for(lambda: "paused lab-head" in last.agent.try_ctl("status").stdout, "word of it")
        paused = await_pause(gcs)
        wait_for(lambda: lab.vital(standby, "gcs_server"), "the successor's GCS", PATIENCE)
        witness.assert_unharmed()
        assert threads_of(gcs) == paused
    wait_for(lambda: not lab.vital(head, "gcs_server"), "the old GCS to be killed")
    ray = lab.await_ready()
    assert (ray["head"], ray["standbys"]) == (standby.name, [head.name])


@pytest.mark.variant
@pytest.mark.parametrize("docker", [False, True], ids=["bare", "docker"])
def test_twenty_pauses_end_nothing(lab, docker):
    head, standby, last = three_servers(lab, docker, **start_commands(head=""))
    assert_job_goes_on = plain_job(last)
    witness, workers = Witness(lab, last), lab.workers()
    (gcs,), chance = lab.vital(head, "gcs_server"), random.Random(int(docker))

    for number in range(20):
        servers, seconds = [(head,), (standby, last)][number % 2], chance.uniform(3, 10)
        with standing_still(*servers, seconds=seconds):
            await_pause(gcs)
        thawed_at = time.monotonic()
        wait_for(lambda: not processes.find(gcs).stopped, "the GCS to go on")
        late = time.monotonic() - thawed_at
        print(f"{[each.name for each in servers]} for {seconds:.1f} s; on again in {late:.1f} s")
        witness.assert_unharmed()
        assert_job_goes_on()
        assert (lab.vital(head, "gcs_server"), lab.workers()) == ({gcs}, workers)


@pytest.mark.variant
def test_a_pause_may_outlast_the_health_checks_of_ray_and_of_the_parts(lab):
    head, standby, last = three_servers(lab, docker=False)
    witness, workers = Witness(lab, last), lab.workers()
    vital = [lab.vital(head, name) for name in ("gcs_server", "raylet")]
    with standing_still(standby, last, seconds=150):
        await_pause(*vital[0])
    witness.assert_unharmed()
    # Ray takes 15 s and more to declare a raylet dead.
    time.sleep(30)
    witness.assert_unharmed()
    assert [lab.vital(head, name) for name in ("gcs_server", "raylet")] == vital
    assert lab.workers() == workers
