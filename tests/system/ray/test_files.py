"""A cluster.yaml runs as Ray's launcher would run it."""

import json
import re

import pytest

from nodeagent.exec.keeper.processes import read_proc
from tests.system.ray.rig import (
    NO_DASHBOARD,
    PATIENCE,
    SMALL,
    Witness,
    docker_section,
    import_image,
    pids_named,
    start_commands,
)
from tests.system.ray.test_pauses import await_pause
from tests.system.testbed.sshd import USER
from tests.waiting import wait_for

# Neither returns, and the worker has its own idea of where the head is.
SCRIPTS = {
    "app/head.sh": f"""echo head >> /data/runs
        ray start --head {SMALL} {NO_DASHBOARD}
        tail -f /dev/null\n""",
    "app/worker.sh": f"""ray start --address=$HEAD:6379 {SMALL} --num-cpus=2 \\
        --resources='{{"'$(hostname)'": 10}}' --block\n""",
}
RESOURCES = "import json, ray; ray.init(); print(json.dumps(ray.cluster_resources()))"


def in_container(server, name, script):
    return server.host.run("docker", "exec", name, "bash", "-ic", script).stdout


@pytest.mark.variant
def test_setup_scripts_that_never_return_start_ray_in_docker(lab):
    first, second, third = servers = lab.add_servers(3, docker=True, gpus=2)
    for server in servers:
        import_image(server.host.engine, "testbed/app:latest", SCRIPTS)
        server.host.write("/tmp/app/.env", f"HEAD={first.address}\nWORD=two words\n")
    code = lab.network.folder / "code"
    code.mkdir()
    (code / "model.py").write_text("the model\n")
    lab.join()
    options = ("--gpus all", "-v", "/tmp/app:/data", "--env-file /tmp/app/.env", "-e HERE=$(pwd)")
    keys = {
        "docker": docker_section(*options) | {"image": "testbed/app:latest"},
        "file_mounts": {"~/code": str(code)},
        "initialization_commands": ["echo $USER >> ~/initialized"],
        "setup_commands": ["cat ~/code/model.py >> /set-up"],
        "head_setup_commands": ["bash /app/head.sh"],
        "worker_setup_commands": ["bash /app/worker.sh"],
        **dict.fromkeys(start_commands()),
    }
    lab.apply(**keys)

    def nodes():
        return in_container(third, "ray_node", "ray status --verbose").count("Node: ")

    # It prints what Ray's monitor last wrote, which is every 5 s.
    wait_for(lambda: nodes() == 4, "Ray's monitor to list four nodes", PATIENCE, interval=1)
    resources = json.loads(lab.python(third, RESOURCES))
    assert [resources[name] for name in ("CPU", "GPU", "gpu1", "gpu2", "gpu3")] == [
        6,
        6,
        10,
        10,
        10,
    ]
    said = in_container(second, "ray_node", "cat /set-up; echo $WORD $HERE $NVIDIA_VISIBLE_DEVICES")
    assert said == f"the model\ntwo words /home/{USER} {','.join(second.host.gpu_uuids)}\n"
    assert in_container(first, "ray_node-head", "echo $NVIDIA_VISIBLE_DEVICES") == "void\n"
    assert second.host.path(f"/home/{USER}/initialized").read_text() == f"{USER}\n"
    assert second.host.path("/tmp/app/runs").read_text() == "head\n"
    assert [bool(lab.vital(server, "gcs_server")) for server in servers] == [True, False, False]
    waiting = third.agent.submit("true", gpus=1)
    third.agent.await_job(waiting, lambda job: job["reason"] and "GPU" in job["reason"]["message"])

    workers = lab.workers()
    assert "No service changes" in lab.apply(**keys).stderr
    witness = Witness(lab, third)
    third.agent.ctl("head", "move", second.name)
    lab.await_ray(lambda ray: ray["ready"] and ray["head"] == second.name, "the head to move")
    witness.assert_unharmed()
    assert lab.workers() == workers
    assert json.loads(lab.python(third, RESOURCES))["GPU"] == 6
    assert in_container(second, "ray_node-head", "cat /set-up") == "the model\n"

    third.agent.ctl("ray", "down")
    for server in servers:
        assert server.host.engine.containers(stopped_too=True) == []
        assert not lab.vital(server, "redis")
    third.agent.await_state(waiting, "succeeded")


@pytest.mark.variant
def test_hosts_that_cannot_run_the_file_are_named_while_the_others_come_up(lab):
    lab.add_servers(1, docker=True)
    lab.add_servers(1)
    (failing,) = lab.add_servers(1, docker=True)
    lab.join()
    setup = ["[ $(hostname) != gpu3 -o -e /mended ] || { echo no wheel for torch; exit 3; }"]
    keys = {"worker_setup_commands": setup}
    done = lab.try_apply(**keys)

    assert done.returncode == 1
    report = done.stdout + done.stderr
    assert "Docker is not installed" in report
    assert "worker_setup_commands[1] exited with 3" in report
    assert "| no wheel for torch" in report
    ray = lab.await_ray(lambda ray: ray["settled"], "the hosts to settle")
    assert [(host["host"], host["ready"]) for host in ray["hosts"]] == [
        ("gpu1", True), ("gpu2", False), ("gpu3", False),
    ]  # fmt: skip
    status = failing.agent.try_ctl("status").stdout
    assert "Ray workers 1 of 3" in status
    assert "The Ray worker on gpu3 is not up: worker_setup_commands[1] exited with 3" in status

    (failing.host.folder / "mended").touch()
    failing.host.run("docker", "cp", failing.host.folder / "mended", "ray_node:/mended")
    workers = lab.workers(lab["gpu1"])
    assert lab.try_apply(**keys).returncode == 1
    wait_for(lambda: lab.raylets(failing), "the mended worker")
    assert lab.workers(lab["gpu1"]) == workers


def test_a_file_that_is_changed_and_changed_back_is_applied_each_time(lab):
    """Ray never starts here, since what comes before it is the point."""
    (server,) = lab.add_servers(1)
    lab.join()
    secret, home = lab.network.folder / "netrc", server.host.path(f"/home/{USER}")
    (home / ".netrc").symlink_to("dotfiles-netrc")

    for turn, version in enumerate("ABA", start=1):
        secret.write_text(version)
        secret.chmod(0o600)
        done = lab.try_apply(
            file_mounts={"~/.netrc": str(secret)},
            initialization_commands=["setsid tail -f /dev/null &"],
            setup_commands=[f"echo {version} >> versions"],
            head_setup_commands=["false"],
        )
        assert "head_setup_commands[1] exited with 1" in done.stdout + done.stderr
        assert (home / "versions").read_text().split() == list("ABA"[:turn])
        assert (home / ".netrc").read_text() == version
        assert (home / ".netrc").stat().st_mode & 0o777 == 0o600
        assert not (home / "dotfiles-netrc").exists()
        assert len(pids_named(server.host, "tail")) == 1


def test_one_host_keeps_its_image_and_its_head_is_fenced_past_an_entrypoint(lab):
    (server,) = lab.add_servers(1, docker=True)
    files = {"enter": '#!/bin/sh\n"$@"\nexec sleep infinity\n', "version": "old\n"}
    import_image(server.host.engine, files=files)
    lab.join()
    setup = ["echo set up >> /version", "tail -f /dev/null &>/dev/null &"]
    lab.apply(docker=docker_section("--entrypoint /enter"), head_setup_commands=setup)
    assert len(pids_named(server.host, "tail")) == 2

    import_image(server.host.engine, files=files | {"version": "new\n"})
    lab.kill(old := lab.raylets(server))
    wait_for(lambda: lab.raylets(server) - old, "a new raylet", PATIENCE)
    assert in_container(server, "ray_node", "cat /version") == "old\nset up\n"

    (gcs,) = lab.vital(server, "gcs_server")
    password = re.search(b"FLAGS_redis_password=([0-9a-f]+)", read_proc(gcs, "environ"))[1].decode()
    login = ("redis-cli", "-h", server.address, "-p", 6381, "AUTH", password)
    assert "WRONGPASS" in server.host.run(*login, check=False).stdout

    server.agent.kill()
    await_pause(gcs)
    part = b"nodeagent.ray.parts\0head\0"
    lab.kill([pid for pid in server.host.pids() if read_proc(pid, "cmdline").endswith(part)])
    wait_for(lambda: not lab.vital(server, "gcs_server"), "the paused head to end with its part")
