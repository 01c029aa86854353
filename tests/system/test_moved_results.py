"""Moving results off a pool's host through kills, retries, full disks and a host's loss."""

import io
import os
import re
import tarfile

import pytest

from nodeagent.client.connection import route
from tests.agents.rig import assert_refused
from tests.agents.test_result_moves import LONG_LOG, Machine, holders
from tests.agents.test_results import TRAIN, WRITTEN, finished, upload_to
from tests.exec.rig import files_in
from tests.system.test_cloud_pools import cloud, set_cloud  # noqa: F401
from tests.system.test_container_rights import import_image, open_folder
from tests.system.test_results_and_disks import add, ctl_as, seen_by
from tests.waiting import wait_for

pytestmark = pytest.mark.variant


@pytest.mark.parametrize("victim", ["source", "custodian", "head"])
def test_a_move_that_a_kill_cuts_short_is_finished_before_the_host_stops(cluster, tmp_path, victim):
    *leads, worker = cluster.form(4, eligible=3)
    machine, head = Machine(cluster), cluster[leads[0].await_head()["name"]]
    script = f"{TRAIN}; echo start > big; truncate -s 400M big; echo end >> big; seq 20000"
    job = finished(head, script, node=worker.name)
    machine.apply(idle_timeout="0s")

    def receiving():
        return next((it for it in leads if list(it.state.glob("work/.drafts/*/big"))), None)

    custodian = wait_for(receiving, "the copy to begin")
    worker.freeze()
    assert custodian is not head and list(worker.state.glob(f"work/{job}*/big"))
    assert not machine.told_to_stop.exists()
    killed = {"source": worker, "custodian": custodian, "head": head}[victim]
    killed.kill()
    if killed is not worker:
        worker.thaw()
    if killed is not head:
        killed.start()
    witness = next(it for it in leads if it not in (head, custodian))
    machine.end_when_told(witness)

    witness.ctl("cp", f"{job}:", tmp_path / "out")
    with open(big := tmp_path / "out/big", "rb") as file:
        ends = file.read(6), file.seek(-4, os.SEEK_END), file.read()
    big.unlink()
    assert ends == (b"start\n", 400 * 2**20, b"end\n")
    assert files_in(tmp_path / "out") == WRITTEN and witness.output(job) == LONG_LOG
    wait_for(lambda: not receiving(), "the cut copy to be removed")


@pytest.mark.parametrize("eligible", [1, 2])
def test_a_retry_continues_in_the_folder_that_was_moved(cluster, tmp_path, eligible):
    """With one leading host the retry is on the custodian itself."""
    head, *_, worker = cluster.form(3 if eligible == 1 else 4, eligible=eligible)
    others = cluster.agents[:-1]
    machine = Machine(cluster)
    for agent in others:
        head.client.post(route("nodes", agent.name, "drain"))
    script = (
        "if [ -e ckpt ]; then cat ckpt > resumed; exit; fi; printf 7 > ckpt; echo up; sleep 600"
    )
    job = head.submit(script, upload=upload_to(head), retries=1)
    wait_for(lambda: head.output(job), "the first attempt")
    head.ctl("node", "drain", worker.name, "--now")
    machine.apply()
    wait_for(lambda: holders(head, job) not in ([], [worker.name]), "the move")
    (custodian,) = holders(head, job)
    machine.vanish()
    machine.forget(head)

    target = custodian if eligible == 1 else next(it.name for it in others if it.name != custodian)
    head.ctl("node", "resume", target)
    assert head.await_state(job, "succeeded")["tasks"][0]["node"] == target
    head.ctl("cp", f"{job}:", tmp_path / "out")
    assert files_in(tmp_path / "out") == {"ckpt": "7", "resumed": "7"}
    assert (holders(head, job), head.output(job)) == ([target], "")


def test_a_host_stays_on_and_says_why_until_what_cannot_be_moved_is_removed(cluster, tmp_path):
    head = add(cluster, "-t tmpfs -o size=100m,mode=711 tmpfs")
    cluster.add(head_priority=0)
    cluster.form()
    machine = Machine(cluster)
    seen_by(head, head.state / "filler").write_bytes(bytes(30 * 2**20))
    large = finished(head, "head -c 70M /dev/urandom > weights", node="n2")
    small = finished(head, TRAIN, node="n2")
    machine.apply(idle_timeout="0s")
    message = wait_for(lambda: head.problems().get("results_not_moved"), "the problem")
    for words in ("n2 stays on", "n1 has no room for 70", large, "nodeagentctl cp", "rm JOB"):
        assert words in message
    assert (holders(head, large), holders(head, small)) == (["n2"], ["n1"])
    (problem,) = head.client.post(route("results", "move"))["problems"]
    assert "n2's results are not all moved: n1 has no room" in problem
    assert not machine.told_to_stop.exists()

    head.ctl("cp", f"{large}:", tmp_path / "out")
    head.ctl("rm", large)
    wait_for(machine.told_to_stop.exists, "the stop command")
    assert "results_not_moved" not in head.problems()


def test_a_copy_that_is_under_way_is_not_cut_by_a_move(cluster):
    head, worker = cluster.form(2, eligible=1)
    job = finished(head, "truncate -s 100M big", node="n2")
    with head.client.open("GET", route("jobs", job, "files", path="big")) as copy:
        first = copy.read(1)
        Machine(cluster).apply()
        wait_for(lambda: list(head.state.glob(f"work/{job}*")), "the custodian to have it")
        assert holders(head, job) == ["n1"] and list(worker.state.glob(f"work/{job}*"))
        with tarfile.open(fileobj=io.BytesIO(first + copy.read())) as tar:
            assert len(tar.extractfile("big").read()) == 100 * 2**20
    wait_for(lambda: not list(worker.state.glob(f"work/{job}*")), "its host to give it up")
    assert holders(head, job) == ["n1"]


def test_a_silent_host_is_left_on_and_once_it_is_given_up_its_results_are_lost(cluster, tmp_path):
    head, worker = cluster.form(2, eligible=1)
    machine = Machine(cluster)
    machine.apply(lost_after="1s")
    saved = finished(head, f"{TRAIN}; seq 20000", node="n2")
    unmovable = finished(head, "truncate -s 8T sparse", node="n2")
    wait_for(lambda: holders(head, saved) == ["n1"], "the move after the task")
    wait_for(lambda: not list(worker.state.glob(f"exec/*/{saved}*")), "its log to be moved")
    wait_for(lambda: "n2 may go at any time" in head.try_ctl("status").stdout, "the warning")
    machine.vanish()

    message = wait_for(lambda: head.problems().get("results_not_moved"), "the problem")
    assert "node forget n2" in message and not machine.told_to_stop.exists()
    head.ctl("node", "forget", "n2")
    wait_for(lambda: head.status()["pools"][0]["off"], "the pool to stop it")
    machine.replace(head)
    worker.freeze()
    assert_refused(head.try_ctl("cp", f"{unmovable}:", tmp_path / "lost"), "lost with n2's disk")
    assert "the disk of n2 has since been lost" in head.ctl("explain", unmovable)
    worker.thaw()
    head.ctl("cp", f"{saved}:", tmp_path / "saved")
    assert files_in(tmp_path / "saved") == WRITTEN and head.output(saved) == LONG_LOG


def test_a_task_whose_machine_is_taken_has_lost_its_log_and_its_retry_says_so(cluster):
    head, _ = cluster.form(2, eligible=1)
    machine = Machine(cluster)
    machine.apply()
    script = f"[ $NODEAGENT_ATTEMPT = 2 ] && exit; {TRAIN}; seq 20000; exec sleep 600"
    job = head.submit(script, upload=upload_to(head), node="n2", retries=1)
    wait_for(lambda: head.output(job) == LONG_LOG, "its output")
    machine.vanish()
    machine.forget(head)
    machine.replace(head)
    head.await_state(job, "succeeded")
    assert "the log was lost with n2's disk" in head.output(job, attempt=1)
    assert "files of attempt 1: they were lost with n2's disk" in head.output(job)


def test_a_users_container_results_stay_theirs_and_a_kept_container_keeps_its_host_on(
    docker, network, cluster, tmp_path
):
    hosts = network.add_hosts(2)
    (engine,) = docker(hosts[1:])
    head = cluster.add(host=hosts[0], group="nogroup")
    worker = cluster.add(host=hosts[1], group="nogroup", head_priority=0)
    cluster.form()
    machine = Machine(cluster)
    image = import_image(
        engine, "open", {"app": open_folder(), "app/table": (b"", {"mode": 0o666})}
    )
    options = ("--image", image, "--workdir", "/app", "--volume", "/usr/share:/data:ro")
    script = "echo 1 > model; echo 2 >> table; echo trained"
    ran = ctl_as("nobody", head, "run", "--node", worker.name, *options, "--", "sh", "-c", script)
    kept, job = re.search("(nodeagent-kept-([0-9a-f]+)-0-1)", ran.stderr).groups()

    machine.apply(idle_timeout="0s")
    message = wait_for(lambda: head.problems().get("results_not_moved"), "the problem")
    assert kept in message and "docker cp" in message and not machine.told_to_stop.exists()
    engine.request("DELETE", f"/containers/{kept}")
    machine.end_when_told(head)

    (folder,) = head.state.glob(f"work/{job}*")
    assert [(it.owner(), it.stat().st_mode & 0o077) for it in [folder]] == [("nobody", 0)]
    assert (folder / "model").owner() == "nobody" and files_in(folder) == {"model": "1\n"}
    assert job in ctl_as("nobody", head, "results").stdout
    for words in (["cp", f"{job}:", str(tmp_path / "out")], ["logs", job], ["rm", job]):
        assert_refused(ctl_as("daemon", head, *words), "belongs to nobody")
    assert ctl_as("nobody", head, "rm", job).returncode == 0 and not folder.exists()


def test_a_clouds_results_are_there_once_its_workers_are_terminated_or_stopped(cloud, tmp_path):  # noqa: F811
    (head,) = cloud.form(1)
    set_cloud(head, small=1, large=1, idle_timeout=0.0)
    script, upload = f"{TRAIN}; seq 20000", upload_to(head)
    jobs = [head.submit(script, upload=upload, node=name) for name in ("small-1", "large-1")]
    for job in jobs:
        head.await_state(job, "succeeded", 120)
    wait_for(lambda: cloud.running() == ["head-1"], "the workers to end", 120)
    assert [it.host for it in cloud.listing()] == ["head-1", "large-1"]
    for job in jobs:
        head.ctl("cp", f"{job}:", tmp_path / job)
        assert files_in(tmp_path / job) == WRITTEN and head.output(job) == LONG_LOG
    head.ctl("rm", *jobs)
    assert head.client.get(route("results", "hosts")) == {"hosts": [], "silent": []}
