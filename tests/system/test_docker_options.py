"""Containers as people ask for them, through nodeagentctl."""

import json
import os

import pytest

from tests.agents.rig import Cluster
from tests.exec.registry import LOGIN, Registry
from tests.system.conftest import require
from tests.system.testbed import BUSYBOX, Network, start_engines
from tests.waiting import wait_for

SECRET = "hunter2-f00d"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A host with Docker and default mounts and variables, and one without Docker to type on."""
    require("ip", "nft", "nsenter", "dockerd", "containerd", "busybox")
    with Network() as network:
        worker, reconciler = network.add_host(gpus=2), network.add_host()
        start_engines([worker])
        worker.environment["DOCKER_CONFIG"] = str(worker.folder)
        for name in ("data", "scratch"):
            (worker.folder / name).mkdir()
            (worker.folder / name / "note").write_text(f"the host's {name}\n")
        volumes = [f"{worker.folder}/data:/data:ro", f"{worker.folder}/scratch:/scratch"]
        cluster = Cluster(tmp_path_factory.mktemp("pair"))
        try:
            cluster.add(host=worker, volumes=volumes, env={"SITE": "lab", "LEVEL": "host"})
            yield cluster.form(hosts=[reconciler])
        finally:
            cluster.close()


def run(pair, script, *options, **more):
    return pair[1].ctl("run", "--image", BUSYBOX, *options, "--", "sh", "-c", script, **more)


def test_a_jobs_mounts_join_and_override_the_hosts(pair, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "note").write_text("my own\n")
    script = "cat /data/note /scratch/note; touch /data/x 2>&-; echo $?; echo made > /scratch/x"
    shown = run(pair, script, "-v", "./mine:/scratch", cwd=tmp_path)
    assert shown.splitlines() == ["the host's data", "my own", "1"]
    assert (tmp_path / "mine" / "x").read_text() == "made\n"


def test_variables_come_from_the_host_then_env_files_then_flags(pair, tmp_path):
    (tmp_path / "vars").write_bytes(
        f"LEVEL=file\r\nexport KEY='{SECRET}'\r\nLAST=file\r\n".encode()
    )
    options = ("--env-file", tmp_path / "vars", "-e", "LAST=flag")
    assert run(pair, "echo $SITE $LEVEL $LAST $KEY", *options) == f"lab file flag {SECRET}"
    assert SECRET not in pair[1].ctl("jobs", "--json") + "".join(pair.logs().values())


def test_shm_ulimits_devices_user_and_gpus(pair):
    script = (
        "df -k /dev/shm | awk 'END {print $2}'; ulimit -Sn; ulimit -Hn; id -u; id -g; "
        "head -c 3 /dev/noughts | wc -c; echo $NVIDIA_VISIBLE_DEVICES"
    )
    options = ("--shm-size", "200M", "--ulimit", "nofile=321:654", "--user", "1234:567")
    options += ("--device", "/dev/zero:/dev/noughts", "--gpus", 2)
    *shown, gpus = run(pair, script, *options).split()
    assert shown == [str(200 * 1024), "321", "654", "1234", "567", "3"]
    assert sorted(gpus.split(",")) == sorted(pair[0].host.gpu_uuids)


def test_a_gang_needs_no_flags_for_its_network_shm_or_rendezvous(pair):
    script = "df -k /dev/shm | awk 'END {print $2}'; readlink /proc/self/ns/net; "
    script += "echo $PET_MASTER_ADDR $PET_NPROC_PER_NODE $GLOO_SOCKET_IFNAME"
    shm_kib, *shown = run(pair, script, "--nodes", 1, "--gpus", 2).split()
    host = pair[0].host
    assert int(shm_kib) > 64 * 1024
    assert shown == [f"net:[{host.namespace_path.stat().st_ino}]", host.address, "2", "eth0"]


def test_ipc_is_private_unless_the_hosts_is_asked_for(pair):
    script, hosts = "readlink /proc/self/ns/ipc", os.readlink("/proc/self/ns/ipc")
    assert run(pair, script) != hosts
    assert run(pair, script, "--ipc", "host") == hosts


def test_an_upload_is_the_working_folder(pair, tmp_path):
    (tmp_path / ".gitignore").write_text("*.ckpt\n")
    (tmp_path / "big.ckpt").touch()
    (tmp_path / "go.sh").write_text("#!/bin/sh\npwd; touch made; ls\n")
    (tmp_path / "go.sh").chmod(0o755)
    shown = run(pair, "./go.sh", "--upload", ".", "--user", "1234", cwd=tmp_path)
    assert shown.split() == ["/workspace", "go.sh", "made"]


def test_exec_enters_the_container_and_cancel_lets_it_save_its_work(pair):
    reconciler = pair[1]
    script = "trap 'sleep .5; echo saved; exit' TERM; echo inside > /tmp/mark; echo up; "
    job = run(pair, script + "sleep 600 & wait", "-d", "-e", "WORD=its", "--stop-grace", "1m")
    reconciler.await_state(job, "running")
    wait_for(lambda: reconciler.output(job), "its first line")

    script = "cat - /tmp/mark; echo $WORD >&2; exit 4"
    result = reconciler.try_ctl("exec", "-i", job, "--", "sh", "-c", script, input="piped\n")
    assert (result.returncode, result.stdout, result.stderr) == (4, "piped\ninside\n", "its\n")
    size = {"LINES": "31", "COLUMNS": "97"}
    assert (
        reconciler.ctl("exec", "-t", job, "--", "sh", "-c", "sleep .5; stty size", env=size)
        == "31 97"
    )
    missing = reconciler.try_ctl("exec", job, "--", "no-such-program")
    assert missing.returncode in (126, 127)
    assert "no-such-program" in missing.stdout + missing.stderr

    reconciler.ctl("cancel", job)
    assert reconciler.ctl("logs", "-f", job) == "up\nsaved"
    assert reconciler.job(job)["state"] == "cancelled"
    wait_for(lambda: not pair[0].host.engine.containers(stopped_too=True), "its removal")


def test_a_private_image_is_pulled_with_progress(pair):
    worker, reconciler = pair
    with worker.host.call(Registry) as registry:
        words = ("run", "--image", f"{registry.address}/app")
        denied = reconciler.try_ctl(*words)
        assert denied.returncode == 125
        assert "docker login" in denied.stderr

        config = {"auths": {registry.address: {"auth": LOGIN}}}
        (worker.host.folder / "config.json").write_text(json.dumps(config))
        with reconciler.spawn_ctl(*words) as pulling:
            assert any("of 1 layers done" in line for line in pulling.stderr)
            registry.fast.set()
            assert pulling.stdout.read() == "pulled\n"
        assert pulling.returncode == 0


def test_an_engine_that_is_down_is_the_hosts_problem_and_fails_no_job(pair):
    worker, reconciler = pair
    worker.host.engine.stop()
    try:
        # Sent at once, so it may be placed before the agent has noticed.
        early = reconciler.submit("echo ran", image=BUSYBOX)
        problem = wait_for(lambda: reconciler.problems().get("docker_down"), "the problem", 60)
        assert worker.name in problem
        assert problem in reconciler.ctl("explain", worker.name)
        late = reconciler.submit("echo ran", image=BUSYBOX)
        for job in (early, late):
            reconciler.await_job(
                job, lambda it: "Docker" in (it["reason"] or {}).get("message", "")
            )
        assert reconciler.job(late)["reason"]["code"] == "no_room"
        assert reconciler.ctl("run", "--node", worker.name, "--", "echo", "plain") == "plain"
    finally:
        worker.host.engine.start()
    for job in (early, late):
        assert reconciler.await_state(job, "succeeded")["tasks"][0]["attempt"] == 1
    assert reconciler.problems() == {}
