"""What a task writes in a home or a volume, on a host whose disk goes, and what cannot be moved."""

import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest

from nodeagent.client.connection import route
from nodeagent.exec.index import Index
from tests.agents.rig import AGENT, assert_refused, environment
from tests.agents.test_result_moves import Machine, holders
from tests.agents.test_results import TRAIN, WRITTEN, finished, upload_to
from tests.exec.rig import files_in
from tests.system.test_container_rights import import_image
from tests.system.test_results_and_disks import add, cluster, ctl_as, seen_by  # noqa: F401
from tests.waiting import wait_for

pytestmark = pytest.mark.variant


@pytest.fixture
def pair(cluster):  # noqa: F811
    """A head, and a worker whose state folder has 100 MiB."""
    head, worker = add(cluster), add(cluster, "-t tmpfs -o size=100m,mode=711 tmpfs")
    worker.settings["head_priority"] = 0
    cluster.form()
    return head, worker, Machine(cluster)


@pytest.fixture
def home(cluster):  # noqa: F811
    (folder := cluster.folder / "home").mkdir()
    for name in ("old", "log"):
        (folder / name).write_text("old")
    for path in (folder, *folder.iterdir()):
        shutil.chown(path, "daemon")
    return folder


def run_as_user(head, script, *options):
    ran = ctl_as("daemon", head, "run", "--node", "n2", *options, "--", "sh", "-c", script)
    assert ran.returncode == 0, ran.stderr
    return ran.stderr


def test_what_a_plain_job_writes_in_its_workdir_outlives_the_disk(pair, home, tmp_path):
    head, _, machine = pair
    assert "results" not in run_as_user(head, "echo 1 > early", "--workdir", str(home))
    machine.apply()
    script = f"{TRAIN}; printf er >> log; cp -p old dated; mkdir .cache; echo 1 > .cache/x"
    said = run_as_user(head, script, "--workdir", str(home))
    job = re.search("cp ([0-9a-f]+): DEST", said)[1]
    machine.apply(idle_timeout="0s")
    wait_for(machine.told_to_stop.exists, "the stop command")
    assert (home / "model.pt").read_text() == "weights" and holders(head, job) == ["n1"]
    shutil.rmtree(home)
    head.ctl("cp", f"{job}:", tmp_path / "out")
    assert files_in(tmp_path / "out") == WRITTEN | {"log": "older", "dated": "old"}
    assert_refused(ctl_as("nobody", head, "cp", f"{job}:", "/tmp"), "belongs to daemon")
    (folder,) = head.state.glob(f"work/{job}*")
    assert (folder.owner(), folder.stat().st_mode & 0o077) == ("daemon", 0)


def test_files_that_cannot_be_copied_keep_their_host_on(pair, home, tmp_path):
    head, _, machine = pair
    machine.apply()
    said = run_as_user(head, "truncate -s 99M model.pt", "--workdir", str(home))
    job = re.search("Not all that job ([0-9a-f]+) wrote on n2 could be saved: A copy", said)[1]
    machine.apply(idle_timeout="0s")
    message = wait_for(lambda: head.problems().get("results_not_moved"), "the problem")
    assert f"n2 stays on, and draws power, since what daemon's job {job} wrote" in message
    assert_refused(head.try_ctl("cp", f"{job}:", tmp_path / "out"), "only there: A copy takes 99")
    assert str(home) in head.output(job)
    left = head.client.post(route("results", "move"))
    unsaved = {host["name"]: [it["job"] for it in host["unsaved"]] for host in left["hosts"]}
    assert unsaved == {"n1": [], "n2": [job]} and not machine.told_to_stop.exists()

    assert ctl_as("daemon", head, "rm", job).returncode == 0
    wait_for(machine.told_to_stop.exists, "the stop command")
    assert (home / "model.pt").exists()


def test_a_file_that_its_jobs_owner_may_not_read_keeps_its_host_on(pair):
    head, worker, machine = pair
    (code := machine.told_to_stop.with_name("code")).mkdir()
    (code / "train.sh").write_text(TRAIN)
    said = run_as_user(head, "sh train.sh", "--upload", str(code))
    job = re.search("cp ([0-9a-f]+): DEST", said)[1]
    (folder,) = seen_by(worker, worker.state).glob(f"work/{job}*")
    (folder / "secret").touch(0o600)
    machine.apply(idle_timeout="0s")
    message = wait_for(lambda: head.problems().get("results_not_moved"), "the problem")
    assert "not its owner's to read" in message and "secret" not in message
    assert holders(head, job) == ["n2"] and not machine.told_to_stop.exists()
    (folder / "secret").unlink()
    wait_for(machine.told_to_stop.exists, "the stop command")
    assert holders(head, job) == ["n1"]


def test_moved_results_expire_by_their_tasks_end_also_once_the_job_is_unknown(cluster, tmp_path):  # noqa: F811
    head, worker = cluster.form(2, eligible=1)
    machine = Machine(cluster)
    job = finished(head, f"{TRAIN}; echo trained", node="n2")
    # A new cluster of the same hosts has no record of the job.
    for agent in (worker, head):
        agent.kill()
        reset = [*AGENT, "reset", "--state-dir", agent.state]
        subprocess.run(reset, env=environment(), check=True)
        agent.start()
    index = Index(worker.state / "exec/index.db")
    (folder,) = index.folders_of(job, 0)
    index.put_folder(replace(folder, ended_at=folder.ended_at - 7200))
    token = head.client.post(route("init"), {"name": "next"})["token"]
    worker.client.post(route("join"), {"token": token})
    cluster.await_health()
    assert head.try_ctl("explain", job).returncode
    machine.apply(idle_timeout="0s")
    machine.end_when_told(head)
    head.ctl("cp", f"{job}:", tmp_path / "out")
    assert files_in(tmp_path / "out") == WRITTEN

    head.kill()
    head.settings["results_retention"] = "1h"
    head.start()
    wait_for(lambda: not list(head.state.glob(f"work/{job}*")), "the results to expire")


def test_a_leading_host_that_holds_nothing_is_stopped_when_it_falls_silent(cluster):  # noqa: F811
    head, *_, last = cluster.form(4)
    machine = Machine(cluster)
    machine.apply(min=1, lost_after="1s")
    job = head.submit("true", upload=upload_to(head), node=last.name)
    head.await_state(job, "succeeded")
    wait_for(lambda: not head.job(job)["tasks"][0]["results_move"], "a look at the host")
    machine.vanish()
    wait_for(machine.told_to_stop.exists, "the stop command")


def test_what_a_container_writes_in_a_volume_is_saved(docker, network, cluster, home, tmp_path):  # noqa: F811
    hosts = network.add_hosts(2)
    (engine,) = docker(hosts[1:])
    head = cluster.add(host=hosts[0], group="nogroup")
    worker = cluster.add(host=hosts[1], group="nogroup", head_priority=0)
    cluster.form()
    Machine(cluster).apply()
    options = ("--image", import_image(engine, "plain", {}), "--volume", f"{home}:/data/out")
    script = "printf 1 > /data/out/model; printf 2 > /inside"
    ran = head.try_ctl("run", "--node", worker.name, "--user", "0", *options, "sh", "-c", script)
    job = re.search("cp ([0-9a-f]+): DEST", ran.stderr)[1]
    wait_for(lambda: holders(head, job) == [head.name], "the move")
    head.ctl("cp", f"{job}:", tmp_path / "out")
    files = files_in(tmp_path / "out")
    assert files.pop(f"host-{job}-0-1/data/out/model") == "1" and [*files.values()] == ["2"]
    assert sorted(os.listdir(home)) == ["log", "model", "old"]
