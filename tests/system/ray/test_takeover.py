"""Ray's work goes on when the head's host is lost."""

import pytest

from tests.system.ray.plain_jobs import PlainJobs, Talker
from tests.system.ray.rig import PATIENCE, Witness, start_commands
from tests.system.ray.test_pauses import await_pause
from tests.waiting import wait_for


def assert_shows_its_actors_output(witness, server):
    said = f"counted to {witness.words()[-1]['count'] + 2}."
    wait_for(lambda: said in server.agent.output(witness.job), "the actor's output", PATIENCE)


@pytest.mark.parametrize(
    ("docker", "once"),
    [
        pytest.param(True, True, id="once"),
        pytest.param(True, False, id="docker", marks=pytest.mark.variant),
        pytest.param(False, False, id="bare", marks=pytest.mark.variant),
    ],
)
def test_work_lives_through_a_lost_host_its_return_and_a_partition(lab, docker, once):
    """`once` ends after the first takeover."""
    first, second = lab.add_servers(2, docker)
    (last,) = lab.add_servers(1, docker, head_priority=0)
    lab.join()
    lab.apply(**start_commands(head=""))
    assert lab.await_ready()["head"] == first.name
    witness, workers = Witness(lab, last), lab.workers(second, last)
    jobs = PlainJobs(lab, head=first, client=last)
    assert jobs.host_of("talker") == last.address
    ray_client = Talker.by_hand(last, "RAY_ADDRESS=ray://127.0.0.1:10001")

    first.host.power_cut()
    witness.assert_unharmed()
    ray = lab.await_ray(lambda ray: ray["head"] == second.name, "the standby to be head")
    assert ray["workers"] == {"ready": 2, "wanted": 3}
    assert "Ray workers 2 of 3" in last.agent.try_ctl("status").stdout
    assert lab.workers(second, last) == workers
    assert_shows_its_actors_output(witness, last)
    jobs.assert_they_outlived_the_head()
    ray_client.assert_goes_on()
    assert ray_client.end(0) == 0
    if once:
        return jobs.assert_the_attached_one_ends(with_code=0)

    first.start()
    ray = lab.await_ready()
    assert (ray["head"], ray["standbys"]) == (second.name, [first.name])
    workers = lab.workers()

    lab.network.partition([second.host], [first.host, last.host])
    witness.assert_unharmed()
    assert lab.vital(first, "gcs_server")
    await_pause(*lab.vital(second, "gcs_server"))
    lab.network.heal()
    wait_for(lambda: not lab.vital(second, "gcs_server"), "the old GCS to be killed", PATIENCE)
    ray = lab.await_ready()
    assert (ray["head"], ray["standbys"]) == (first.name, [second.name])
    witness.assert_unharmed()
    assert_shows_its_actors_output(witness, last)
    jobs.assert_the_attached_one_ends(with_code=0)
    assert lab.workers(first, last) == {name: workers[name] for name in (first.name, last.name)}

    last.agent.ctl("cancel", witness.job)
    wait_for(lambda: last.agent.job(witness.job)["state"] == "cancelled", "the driver to stop")
    # The actor is detached, so it outlives its driver, and a new one finds it by name.
    code = (
        "import ray; ray.init(namespace='witness', log_to_driver=False);"
        "counter = ray.get_actor('counter');"
        "print(ray.get(counter.add.remote())[1], ray.cluster_resources()['CPU'])"
    )
    assert lab.python(first, code) == f"{witness.first['pids'][1]} 6.0"
