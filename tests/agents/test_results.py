"""Getting and removing what jobs wrote, and retries that continue on another host."""

import io
import json
import os
import subprocess
import tarfile

import pytest

from nodeagent.client.connection import route
from tests.agents.rig import assert_refused
from tests.exec.rig import files_in
from tests.jobfile.test_archive import fill
from tests.waiting import wait_for

TRAIN = (
    "mkdir -p out/deep; printf weights > model.pt; printf loss > out/deep/log; ln -s model.pt best"
)
WRITTEN = {"model.pt": "weights", "out/deep/log": "loss", "best": "model.pt"}


def upload_to(agent):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        member = tarfile.TarInfo("train.py")
        member.size = 4
        tar.addfile(member, io.BytesIO(b"code"))
    return agent.client.call("POST", route("uploads"), packed.getvalue())["upload"]


def finished(agent, script, **keys):
    job = agent.submit(script, upload=upload_to(agent), **keys)
    agent.await_state(job, "succeeded")
    return job


@pytest.fixture(scope="module")
def trained(trio):
    return finished(trio[0], TRAIN, node="n2")


def test_run_says_how_to_get_the_results_and_rm_deletes_them_with_the_log(trio, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/train.sh").write_text(f"{TRAIN}; echo trained")
    ran = trio[0].try_ctl("run", "--node=n2", "--upload", tmp_path / "code", "sh", "train.sh")
    job = ran.stderr.partition("nodeagentctl cp ")[2].partition(":")[0]
    assert ran.stdout == "trained\n" and "results on n2: 3 files" in ran.stderr
    assert f"nodeagentctl cp {job}: DEST" in trio[2].ctl("explain", job)
    assert trio[2].job(job)["tasks"][0]["results"] == {"files": 3, "size": 19, "container": None}
    listed = [it for it in json.loads(trio[2].ctl("results", "--json")) if it["job"] == job]
    assert [(it["node"], it["size"]) for it in listed] == [("n2", 19)]

    trio[2].ctl("cp", f"{job}:", tmp_path / "all")
    assert files_in(tmp_path / "all") == WRITTEN

    assert "deleted" in trio[2].ctl("rm", job)
    assert not list((trio["n2"].state / "work").glob(f"{job}*"))
    assert trio[0].output(job) == "" and trio[0].job(job)["erased"]
    assert_refused(trio[0].try_ctl("cp", f"{job}:", tmp_path / "again"), "deleted with `rm`")


@pytest.mark.parametrize(
    ("path", "destination", "expected"),
    [
        ("model.pt", ".", {"model.pt": "weights"}),
        ("best", "old/kept", {"old/kept": "weights"}),
        ("out", "new", {"new/deep/log": "loss"}),
        ("out", "old", {"old/out/deep/log": "loss"}),
        ("out/.", "old", {"old/deep/log": "loss"}),
    ],
)
def test_cp_puts_files_where_cp_would(trio, trained, tmp_path, path, destination, expected):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/kept").write_text("kept")
    trio[0].ctl("cp", f"{trained}:{path}", destination, cwd=tmp_path)
    assert files_in(tmp_path) == {"old/kept": "kept"} | expected


def test_cp_writes_through_no_link_and_a_refusal_leaves_nothing(trio, trained, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (destination := tmp_path / "destination").mkdir()
    (destination / "out").symlink_to(outside)
    assert_refused(trio[0].try_ctl("cp", f"{trained}:", destination), "out is there already")
    assert_refused(trio[0].try_ctl("cp", f"{trained}:train.py", destination), "has no train.py")
    assert (os.listdir(outside), os.listdir(destination)) == ([], ["out"])


def test_cp_follows_no_link_that_has_the_name_of_what_it_copies(trio, trained, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    os.utime(outside, (1, 1))
    (destination := tmp_path / "destination").mkdir()
    for name in ("0", "model.pt"):
        (destination / name).symlink_to(outside)
    assert_refused(trio[0].try_ctl("cp", "--all-tasks", f"{trained}:", destination), "is a link")
    trio[0].ctl("cp", f"{trained}:model.pt", destination)
    assert (destination / "model.pt").read_text() == "weights"
    assert outside.stat().st_mtime == 1


def test_links_out_of_an_upload_stay_links_on_their_way_to_another_host(trio, tmp_path):
    shared, code = tmp_path / "shared", tmp_path / "code"
    fill(tmp_path, {"shared/set": "rows", "code/lib/util.py": "", "code/env/pyvenv.cfg": ""})
    with open(code / "env/large", "wb") as file:
        file.truncate(200 * 2**20)
    (code / "data").symlink_to("../shared")
    (code / "loop").symlink_to("loop")
    script = f"""
        if [ -L lib ]; then cat data/set lib/set > resumed; exit; fi
        rm -r lib; ln -s {shared} lib; echo $NODEAGENT_NODE; exec sleep 600
    """
    words = ("run", "-d", "--upload", code, "--retries", "1", "--", "sh", "-c", script)
    started = trio[0].try_ctl(*words)
    assert "Warning: the upload leaves out env: " in started.stderr
    job = started.stdout.strip()
    first = wait_for(lambda: trio[0].output(job), "the first attempt").strip()
    assert_refused(trio[0].try_ctl("cp", f"{job}:data/set", tmp_path), f"is a link to {shared}")
    assert_refused(trio[0].try_ctl("cp", f"{job}:loop", tmp_path), "loop")
    try:
        trio[0].ctl("node", "drain", first, "--now")
        assert trio[0].await_state(job, "succeeded")["tasks"][0]["node"] != first
    finally:
        trio[0].ctl("node", "resume", first)
    trio[0].ctl("cp", f"{job}:", tmp_path / "results")
    assert files_in(tmp_path / "results") == {"resumed": "rowsrows", "lib": str(shared)}
    trio[0].ctl("rm", job)
    assert files_in(shared) == {"set": "rows"}


def test_the_api_gives_a_tar_archive(trio, trained, tmp_path):
    with trio[0].client.open("GET", route("jobs", trained, "files")) as response:
        subprocess.run(["tar", "-x", "-C", tmp_path], input=response.read(), check=True)
    assert files_in(tmp_path) == WRITTEN


def test_a_running_task_can_be_copied_from_but_not_removed(trio, tmp_path):
    script = r"""printf 5 > "$(printf 'ck \377+pt')"; printf 6 > 'a b'; echo up; exec sleep 600"""
    job = trio[0].submit(script, upload=upload_to(trio[0]))
    trio[0].await_state(job, "running")
    wait_for(lambda: trio[0].output(job), "its output")
    odd = os.fsdecode(b"ck \xff+pt")
    trio[1].ctl("cp", f"{job}:", tmp_path)
    trio[1].ctl("cp", f"{job}:{odd}", tmp_path / "one")
    assert files_in(tmp_path) == {odd: "5", "a b": "6", "one": "5"}
    assert_refused(trio[1].try_ctl("rm", job), "has not ended")
    trio[0].client.post(route("jobs", job, "cancel"))
    assert trio[0].await_state(job, "cancelled")["tasks"][0]["results"]["files"] == 2


def test_each_rank_of_a_gang_finds_its_own_checkpoint_on_a_retry(trio, tmp_path):
    script = f"""
        if [ -e ckpt ]; then cat ckpt train.py > resumed; rm ckpt; exit; fi
        printf $NODEAGENT_TASK > ckpt; touch {tmp_path}/$NODEAGENT_TASK
        until [ -e {tmp_path}/0 -a -e {tmp_path}/1 ]; do sleep 0.02; done; exit 1
    """
    job = finished(trio[0], script, nodes=2, retries=1)
    trio[0].ctl("cp", "--all-tasks", f"{job}:", tmp_path / "all")
    assert files_in(tmp_path / "all") == {"0/resumed": "0code", "1/resumed": "1code"}


def test_a_copy_that_starts_first_gets_no_stale_folder_and_its_owner_is_told(trio, tmp_path):
    agent = trio[0]
    keys = {"name": "diary", "service": True, "update": "start-first", "upload": upload_to(agent)}
    keys |= {"command": "echo $V >> diary; sleep 600", "health_cmd": "grep -q $V diary"}

    def update(version):
        notes = agent.client.post(route("apply"), keys | {"env": {"V": version}})["notes"]
        job = agent.await_job("diary", lambda it: not it["updating"] and it["task_count"] == 1)
        agent.await_job("diary", lambda it: it["tasks"][0]["ready"])
        return " ".join(notes), job

    def diary(*options):
        copied = agent.try_ctl("cp", *options, "diary:diary", tmp_path / "diary")
        assert copied.returncode == 0, copied.stderr
        return (tmp_path / "diary").read_text(), copied.stderr

    assert update("one")[0] == ""
    notes, job = update("two")
    text, said = diary()
    assert (text, "That was task 1, of 2" in said) == ("two\n", True)
    assert "working folder" in notes and "stop-first" in notes
    assert f"results {job['id']}" in job["update_note"]
    update("three")
    assert diary()[0] == "three\n"
    assert diary("--task", 0, "--attempt", 1)[0] == "one\n"
    assert diary("--task", 1)[0] == "two\n"
    agent.ctl("cancel", "diary")
    agent.await_state(job["id"], "cancelled")
    agent.ctl("rm", job["id"])
