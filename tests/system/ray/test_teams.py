"""Two users each have a Ray cluster on the same hosts. OTHER_RAY_VENV may name another Ray."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.agents.rig import assert_refused
from tests.system.conftest import require
from tests.system.ray.rig import PATIENCE, PROGRAMS, VENV, Lab, Witness
from tests.waiting import wait_for

VENVS = {"ann": VENV, "bob": Path(os.environ.get("OTHER_RAY_VENV", VENV)).resolve()}
WHO = """
import getpass, ray
ray.init()
print(ray.get(ray.remote(getpass.getuser).remote()), ray.__version__)
"""
START = "ray start --object-store-memory=100000000 --object-manager-port=8076"
LIST_NODES = "import sys, ray; print(len(ray._raylet.GcsClient(sys.argv[1]).get_all_node_info(5)))"


@pytest.fixture
def lab(network, cluster):
    require("sshd", "redis-check-rdb")
    lab = Lab(network, cluster, shared={VENVS["bob"]} - {VENV})
    yield lab
    for server in lab.servers:
        server.host.power_cut()


class UsersWitness(Witness):
    def __init__(self, lab, server, user):
        self._agent, self._lab = server.agent, lab
        server.host.write("/tmp/witness.py", (PROGRAMS / "witness.py").read_text())
        submit = f"ray submit -d --node {server.name} -- python /tmp/witness.py {server.name}"
        self.job = server.shell(f"nodeagentctl {submit}", user).stdout.strip()


def add_users(lab):
    for server in lab.servers:
        for user, venv in VENVS.items():
            server.host.run("useradd", "--create-home", "--groups", "users", user)
            server.host.write(f"/home/{user}/.bashrc", f"export PATH={venv}/bin:$PATH\n")


@pytest.mark.variant
def test_two_users_clusters_share_the_hosts_and_a_lost_head_and_no_token(lab):
    servers = lab.add_servers(2, gpus=2, group="users")
    (last,) = lab.add_servers(1, gpus=2, group="users", head_priority=0)
    add_users(lab)
    lab.join()
    head = lab[last.agent.await_head()["name"]]
    (standby,) = (server for server in servers if server is not head)

    def ctl(user, words):
        return last.shell(f"nodeagentctl {words}", user, check=False, timeout=PATIENCE)

    def apply(user, name):
        """Both files have the usual ports. Each has workers with one GPU on the other hosts."""
        workers = [last.name, standby.name]
        keys = {
            "cluster_name": name,
            "provider": {"type": "local", "head_ip": head.name, "worker_ips": workers},
            "head_start_ray_commands": [f"{START} --head --num-cpus=0 --include-dashboard=false"],
            "worker_start_ray_commands": [
                f"""{START} --address=$RAY_HEAD_IP:6379 --num-gpus=1 --resources='{{"gpu3": 9}}'"""
            ],
        }
        last.host.write(f"/home/{user}/cluster.yaml", lab.write_file(**keys).read_text())
        return ctl(user, f"apply /home/{user}/cluster.yaml")

    def ray(name):
        return json.loads(last.agent.ctl("ray", "status", "--json", "--cluster", name))

    assert (done := apply("ann", "vision")).returncode == 0, done.stderr + lab.logs()
    assert "your cluster runs as you, ann" in done.stderr
    assert "belongs to ann" in apply("bob", "vision").stderr
    last.agent.ctl("cap", "bob", "0")
    assert (done := apply("bob", "speech")).returncode == 0, done.stderr + lab.logs()
    assert "waits in the queue" in done.stderr and "bob may hold at most 0" in done.stderr
    last.agent.ctl("cap", "bob", "none")
    witnesses = [UsersWitness(lab, last, user) for user in VENVS]
    for witness in witnesses:
        witness.first = witness.await_word(lambda word: True)
    assert last.agent.await_head()["name"] == head.name

    tokens = {user: ctl(user, "ray token").stdout.strip() for user in VENVS}
    for user, theirs in (("ann", "speech"), ("bob", "vision")):
        assert_refused(ctl(user, f"ray token --cluster {theirs}"), f"users: [{user}]", code=1)
        assert_refused(ctl(user, f"ray down --cluster {theirs}"), "or an admin", code=1)
        assert ctl(user, f"logs {theirs}-worker").returncode == 1
    assert "ray attach" in ctl("ann", "exec vision-worker -- id").stderr

    def lets_in(name, user, token):
        env = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
        words = (VENVS[user] / "bin/python", "-c", LIST_NODES, ray(name)["address"])
        return last.host.run(*words, env=env, check=False).returncode == 0

    for name, user in (("vision", "ann"), ("speech", "bob")):
        assert {it for it in tokens if lets_in(name, user, tokens[it])} == {user}

    def by_ray_client(name, user):
        env = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": tokens[user]}
        env["RAY_ADDRESS"] = ray(name)["client"]
        words = (VENVS[user] / "bin/python", "-c", WHO)
        return last.host.run(*words, env=env, timeout=PATIENCE).stdout

    with ThreadPoolExecutor() as together:
        sessions = together.map(by_ray_client, ("vision", "speech"), VENVS)
        for user, said in zip(VENVS, sessions, strict=True):
            assert user in said.split()

    head.host.power_cut()
    for witness in witnesses:
        witness.assert_unharmed()
    for name, (user, venv) in zip(("vision", "speech"), VENVS.items(), strict=True):
        wait_for(lambda name=name: ray(name)["head"] == standby.name, "the new head", PATIENCE)
        assert ray(name)["owner"] == user
        ran = ctl(user, f"ray submit --node {last.name} -- python -c '{WHO}'")
        (installed,) = venv.glob("lib/*/site-packages/ray-*.dist-info")
        assert ran.returncode == 0, ran.stdout
        assert f"{user} {installed.stem.removeprefix('ray-')}" in ran.stdout.splitlines()

    ctl("ann", "ray down")
    witnesses[1].assert_unharmed()
    status = json.loads(last.agent.try_ctl("status", "--json").stdout)
    assert [each["name"] for each in status["ray_clusters"]] == ["speech"]


@pytest.mark.variant
def test_a_users_cluster_follows_the_head_to_a_host_it_does_not_list_and_is_edited_there(lab):
    servers = lab.add_servers(2, group="users")
    (last,) = lab.add_servers(1, group="users", head_priority=0)
    add_users(lab)
    lab.join()
    head = lab[last.agent.await_head()["name"]]
    (heir,) = (server for server in servers if server is not head)
    worker = f"""{START} --address=$RAY_HEAD_IP:6379 --resources='{{"gpu3": 9}}'"""

    def apply(*setup, flags=""):
        path = lab.write_file(
            provider={"type": "local", "head_ip": last.name, "worker_ips": []},
            setup_commands=["id -un >> ~/log", *setup],
            head_start_ray_commands=[f"{START} --head --include-dashboard=false"],
            worker_start_ray_commands=[worker + flags],
        )
        last.host.write("/home/ann/cluster.yaml", path.read_text())
        return last.shell("nodeagentctl apply cluster.yaml", "ann", check=False, timeout=PATIENCE)

    assert (done := apply()).returncode == 0, done.stderr + lab.logs()
    witness = UsersWitness(lab, last, "ann")
    witness.first = witness.await_word(lambda word: True)
    assert not heir.host.path("/home/ann/log").exists()

    head.host.power_cut()
    lab.await_ray(lambda ray: ray["head"] == heir.name, "the new head")
    witness.assert_unharmed()
    assert heir.host.path("/home/ann/log").read_text() == "ann\n"

    head.start()
    lab.await_ready()
    gcs = lab.vital(heir, "gcs_server")
    done = apply("python -m pip install --no-index numpyy")
    assert done.returncode == 1 and "numpyy" in done.stdout + done.stderr
    assert (done := apply("id -un >> ~/added")).returncode == 0, done.stderr + lab.logs()
    for server in (heir, last):
        assert server.host.path("/home/ann/added").read_text() == "ann\n"
    done = apply("id -un >> ~/added", flags=" --num-cpus=1")
    assert done.returncode == 1 and witness.job in done.stdout + done.stderr
    witness.assert_unharmed()
    assert gcs and lab.vital(heir, "gcs_server") == gcs


@pytest.mark.variant
def test_a_users_cluster_outlives_a_drain_of_every_host_that_had_its_state(lab):
    *standbys, last = lab.add_servers(4, group="users")
    add_users(lab)
    lab.join()
    path = lab.write_file(
        head_start_ray_commands=[f"{START} --head --include-dashboard=false"],
        worker_start_ray_commands=[
            f"""{START} --address=$RAY_HEAD_IP:6379 --resources='{{"gpu4": 9}}'"""
        ],
    )
    last.host.write("/home/ann/cluster.yaml", path.read_text())
    last.shell("nodeagentctl apply cluster.yaml", "ann", timeout=PATIENCE)
    witness = UsersWitness(lab, last, "ann")
    witness.first = witness.await_word(lambda word: True)
    assert not lab.vital(last, "redis")

    def drain(server):
        last.agent.ctl("node", "drain", server.name, timeout=PATIENCE)

    with ThreadPoolExecutor() as together:
        list(together.map(drain, standbys))
    lab.await_ray(lambda ray: ray["head"] == last.name, "the last host to be head")
    witness.assert_unharmed()
