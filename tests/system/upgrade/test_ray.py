"""A Ray cluster that the last release started, with real Ray at work, while hosts are upgraded."""

import shutil

import pytest

from nodeagent.client.connection import route
from nodeagent.exec.keeper.processes import read_proc
from tests import release
from tests.system.conftest import require
from tests.system.ray.rig import NO_DASHBOARD, PATIENCE, Lab, Witness, start_commands, without_forks
from tests.system.upgrade.rig import MixedCluster
from tests.waiting import wait_for

pytestmark = pytest.mark.timeout(600)
OLD_PART, NEW_PART = b"nodeagent.raycluster.parts", b"nodeagent.ray.parts"
FILE = start_commands(head=f"{NO_DASHBOARD} --num-cpus=0")
"""With no worker on the first head's host, Ray starts sooner."""


@pytest.fixture
def lab(network, tmp_path):
    """With an installation of its own, since a test removes it as a package upgrade would."""
    require("sshd", "redis-check-rdb")
    old = tmp_path / "release"
    cluster = MixedCluster(tmp_path, release.install(old))
    lab = Lab(network, cluster, shared=[old])
    lab.add_servers(2)
    lab.add_servers(1, head_priority=0)
    lab.join()
    lab.apply(**FILE)
    yield lab
    for server in lab.servers:
        server.host.power_cut()
    cluster.close()


def parts(server, module):
    return without_forks({it for it in server.host.pids() if module in read_proc(it, "cmdline")})


def every_pid(lab):
    def of(server):
        vital = [lab.vital(server, name) for name in ("gcs_server", "raylet", "redis")]
        return parts(server, OLD_PART), lab.raylets(server), *vital

    return {server.name: of(server) for server in lab.servers}


def test_a_running_cluster_is_carried_over_with_no_restart_and_still_fails_over(lab, tmp_path):
    first, second, third = lab.servers
    witness, pids = Witness(lab, third), every_pid(lab)

    def assert_applied_with_no_restart():
        lab.await_ready()
        assert "No service changes" in lab.apply(**FILE).stderr
        witness.assert_unharmed()
        assert every_pid(lab) == pids

    lab.cluster.upgrade(third.agent)
    assert_applied_with_no_restart()
    refused = lab.try_apply(**FILE, worker_setup_commands=["true"])
    assert refused.returncode == 1 and "needs a newer nodeagent" in refused.stderr
    for server in (second, third):
        words = ("ray", "submit", "--node", server.name, "--", "hostname")
        assert third.agent.ctl(*words) == server.name

    lab.cluster.upgrade(second.agent)
    lab.cluster.upgrade(first.agent)
    (package,) = tmp_path.glob("release/lib/*/site-packages/nodeagent")
    shutil.rmtree(package)
    lab.await_ready()
    agents = lab.cluster.agents
    record = wait_for(lambda: lab.cluster.agreed_state(agents).get("ray"), "the record")
    assert record["by_name"]["lab"]["cluster"]["token"] == third.agent.ctl("ray", "token")
    assert_applied_with_no_restart()

    # The head that takes over is new, and its Redis, its standby and the forwarders are old.
    first.host.power_cut()
    witness.assert_unharmed()
    lab.await_ray(lambda ray: ray["head"] == second.name, "the standby to be head")
    assert len(parts(second, NEW_PART)) == 1
    assert parts(second, OLD_PART) == pids[second.name][0]

    # An old part cannot start Ray again without its package.
    lab.kill(old := lab.raylets(second))
    wait_for(lambda: lab.raylets(second) - old, "a new raylet", PATIENCE)
    assert len(parts(second, NEW_PART)) == 2
    witness.assert_unharmed()


@pytest.mark.variant
def test_a_half_upgraded_cluster_fails_over_both_ways_and_is_taken_down(lab):
    first, second, third = lab.servers
    witness, workers = Witness(lab, third), lab.workers()
    lab.cluster.upgrade(second.agent)
    lab.cluster.upgrade(third.agent)

    for head in (second, first):
        lab.await_ready()
        third.agent.ctl("head", "move", head.name)
        lab.await_ray(lambda ray, head=head: ray["head"] == head.name, "the head to move")
        witness.assert_unharmed()
        for server in lab.servers:
            lab.await_ready(server)
        assert "No service changes" in lab.apply(**FILE).stderr
    assert lab.workers() == workers

    assert "3 hosts confirmed" in third.agent.ctl("ray", "down")
    assert not any(lab.raylets(server) or lab.vital(server, "redis") for server in lab.servers)


def test_a_cluster_in_a_backup_of_the_last_release_is_carried_over(cluster):
    """The file's host never joins, so no part starts."""
    body = {"text": "cluster_name: lab\nprovider: {type: local, head_ip: absent}\n"}
    (old,) = cluster.form(1)
    old.client.put(route("ray"), body)
    token = old.client.get(route("ray", "token"))["token"]
    cluster.ctl(old, "backup", backup := cluster.folder / "backup")
    old.stop()

    new = cluster.add(old=False)
    new.start()
    new.ctl("recover", "--yes", "--from", backup)
    new.ctl("node", "forget", old.name)
    record = wait_for(lambda: cluster.agreed_state([new]).get("ray"), "the record")
    assert record["by_name"]["lab"]["cluster"]["token"] == token
    changes = new.client.put(route("ray"), body)["changes"]
    assert [change["action"] for change in changes] == ["unchanged"] * 5
