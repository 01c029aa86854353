"""What stays of a task's working folder, and what a retry finds there."""

import os
import shutil
import tarfile
from dataclasses import replace

import pytest

from nodeagent.exec import handover
from nodeagent.exec.manifest import Manifest
from nodeagent.exec.store import AttemptStore
from nodeagent.model.launch import EarlierAttempt
from nodeagent.model.reports import Ending, Written
from tests.exec.rig import files_in, folder_of, job, retry_of
from tests.waiting import wait_for

CODE = [
    ("train.py", b"code"),
    ("config", b"lr=1"),
    ("lib/util.py", b"util"),
    ("data/set", b"data"),
    ("soft", {"type": tarfile.SYMTYPE, "linkname": "train.py"}),
]


def work_folders(rig):
    return sorted(set(os.listdir(rig.state_dir / "work")) - {".drafts"})


def test_what_a_task_made_or_changed_stays_and_the_rest_of_the_upload_goes(rig):
    script = """
        printf weights > model.pt; printf made > data/made; mkdir empty
        cp -p config /tmp/$$.config; printf lr=2 > config; touch -r /tmp/$$.config config
        rm /tmp/$$.config; ln -sf model.pt soft
    """
    report = rig.run(job(script, upload=rig.upload(CODE)))
    work = folder_of(rig, report.key).work
    kept = {"model.pt": "weights", "data/made": "made", "config": "lr=2", "soft": "model.pt"}
    assert files_in(work) == kept
    assert sorted(os.listdir(work)) == ["config", "data", "empty", "model.pt", "soft"]
    assert report.results == Written(4, sum(map(len, kept.values())))


def test_a_task_that_wrote_nothing_leaves_nothing(rig):
    report = rig.run(job("cat train.py lib/util.py", upload=rig.upload(CODE)))
    assert (report.tail, report.results, work_folders(rig)) == (b"codeutil", None, [])
    assert rig.wait(rig.executor.work.of_job(report.key.job)) == []


def test_a_folder_swapped_for_a_link_does_not_lead_the_clean_up_outside(rig):
    outside = rig.folder / "outside"
    report = rig.run(job(f"mv lib {outside}; ln -s {outside} lib", upload=rig.upload(CODE)))
    assert files_in(outside) == {"util.py": "util"}
    (folder,) = rig.wait(rig.executor.work.of_job(report.key.job))
    assert rig.wait(rig.executor.work.remove(folder)) is None
    assert (work_folders(rig), files_in(outside)) == ([], {"util.py": "util"})


def test_a_retry_continues_at_the_same_path_with_the_upload_restored(rig):
    script = "pwd; printf 5 > ckpt; printf lr=2 > config; printf made > data/made; rm train.py"
    first = job(script, upload=rig.upload(CODE))
    path = rig.run(first).tail
    rig.settle(first.key)
    rig.restart()
    report = rig.run(retry_of(first, "pwd; cat ckpt config train.py data/made data/set lib/*"))
    assert report.tail == path + b"5lr=2codemadedatautil"
    assert work_folders(rig) == [str(first.key)]
    kept = {"ckpt": "5", "config": "lr=2", "data/made": "made"}
    assert files_in(folder_of(rig, first.key).work) == kept


def test_restoring_the_upload_does_not_follow_a_link_that_the_task_left(rig):
    (outside := rig.folder / "outside").mkdir()
    first = job(
        f"rm -r lib config; ln -s {outside} lib; ln -s {outside}/x config", upload=rig.upload(CODE)
    )
    rig.run(first)
    assert rig.run(retry_of(first, "cat train.py")).tail == b"code"
    assert os.listdir(outside) == []


def test_a_new_upload_takes_the_place_of_links_and_writes_through_none(rig):
    (outside := rig.folder / "outside").mkdir()
    (outside / "util.py").write_text("kept")
    outward = {"type": tarfile.SYMTYPE, "linkname": str(outside)}
    script = f"rm config; ln -s {outside}/util.py config; ln -s {outside} own"
    first = job(script, upload=rig.upload([("lib", outward), ("config", b"1")]), service=True)
    rig.run(first)
    newer = rig.upload([("lib/util.py", b"a"), ("config", b"b"), ("own/util.py", b"c")])
    second = retry_of(first, "cat lib/util.py config own/util.py own.~1~/util.py", upload=newer)
    assert rig.run(second).tail == b"abckept"
    assert files_in(outside) == {"util.py": "kept"}


def test_an_updated_service_gets_the_new_files_and_loses_none_of_its_own(rig):
    script = "printf hacked > train.py; printf lr=2 > config; printf rows > db"
    first = job(script, upload=rig.upload(CODE), service=True)
    rig.run(first)
    newer = rig.upload([("train.py", b"newer"), ("config", b"lr=1")])
    second = retry_of(first, "cat train.py config db train.py.~1~; ls lib", upload=newer)
    assert rig.run(second).tail.startswith(b"newerlr=2rowshackedls: ")


def test_a_retry_waits_for_the_attempt_that_still_runs_in_its_folder(rig):
    first = job("echo up; sleep 600", upload=rig.upload(CODE))
    rig.said(rig.start(first))
    (folder_of(rig, first.key).work / "ckpt").write_text("5")
    second = rig.start(retry_of(first, "cat ckpt"))
    assert "still running" in rig.waiting(second, "awaiting_results").reason.message
    rig.stop(first.key)
    assert rig.ended(second).tail == b"5"


def test_a_retry_gets_another_folder_if_that_attempt_will_not_end(rig, monkeypatch):
    monkeypatch.setattr(handover, "JOB_PATIENCE_SECONDS", 0)
    first = job("printf 5 > ckpt; echo up; sleep 600", upload=rig.upload(CODE), stop_grace=0)
    rig.said(rig.start(first))
    report = rig.run(retry_of(first, "test -e ckpt || printf 0 > ckpt"))
    assert b"attempt 1 left on gpu-07: that attempt is still running" in report.tail
    assert files_in(folder_of(rig, report.key).work) == {"ckpt": "0"}
    assert (folder_of(rig, first.key).work / "ckpt").read_text() == "5"


def test_a_retry_that_waits_for_another_host_can_be_stopped(rig):
    second = retry_of(job("true", upload=rig.upload(CODE)), "true")
    key = rig.start(replace(second, earlier=(EarlierAttempt(1, "id", "gpu-01"),)))
    assert "gpu-01 is not answering" in rig.waiting(key, "awaiting_results").reason.message
    rig.stop(key)
    assert rig.ended(key).ending is Ending.NOT_STARTED


def test_an_upload_that_a_power_cut_emptied_is_not_taken_for_the_tasks_work(rig):
    first = job("printf 5 > ckpt; echo up; sleep 600", upload=rig.upload(CODE))
    rig.said(rig.start(first))
    rig.close()
    folder = folder_of(rig, first.key)
    # As ext4 leaves a file whose data was never written: empty, with its times from before.
    before = (folder.work / "train.py").stat()
    os.truncate(folder.work / "train.py", 0)
    os.utime(folder.work / "train.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    folder.write_manifest(folder.read_manifest())
    rig.open(boot_id="two")
    assert rig.ended(first.key).reason.code == "host_rebooted"
    assert rig.run(retry_of(first, "cat train.py ckpt")).tail == b"code5"


def test_a_folder_is_kept_whole_and_continued_when_its_records_are_wiped(rig):
    first = job("printf 5 > ckpt", upload=rig.upload(CODE))
    rig.run(first)
    rig.close()
    shutil.rmtree(rig.state_dir / "exec")
    rig.open()
    assert rig.run(retry_of(first, "cat ckpt train.py")).tail == b"5code"


def test_an_agent_that_died_while_restoring_the_upload_finishes_the_job(rig):
    first = job("printf 5 > ckpt", upload=rig.upload(CODE))
    rig.run(first)
    second = retry_of(first, "cat ckpt train.py lib/util.py", upload="late")
    rig.waiting(rig.start(second), "upload_unavailable")
    rig.close()
    folder_of(rig, second.key).write_manifest(Manifest(str(first.key)))
    (draft := AttemptStore(rig.state_dir).new_draft()).mkdir()
    rig.uploads["late"] = rig.uploads[first.launch.upload]
    rig.open()
    assert rig.ended(second.key).tail == b"5codeutil"
    wait_for(lambda: not draft.exists(), "the old draft to go")


@pytest.mark.parametrize("retention", [None, 3600])
def test_only_an_admins_retention_deletes_results_and_never_a_running_tasks(rig, retention):
    upload = rig.upload(CODE)
    ended = rig.run(job("touch model.pt", upload=upload)).key
    recent = rig.run(job("touch model.pt", upload=upload)).key
    running = rig.start(job("touch model.pt; echo up; sleep 600", upload=upload))
    rig.said(running)
    index = AttemptStore(rig.state_dir).index
    index.put_folder(replace(index.folder(str(ended)), ended_at=0.0))
    rig.restart(results_retention=retention)
    if retention:
        wait_for(lambda: not folder_of(rig, ended).work.exists(), "the retention")
    rig.settle(rig.run(job("true")).key)
    assert work_folders(rig) == sorted(map(str, [running, recent, *([] if retention else [ended])]))
