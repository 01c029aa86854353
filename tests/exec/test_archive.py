"""Settled attempts' logs and results on disk."""

import os
import time
from dataclasses import replace

import pytest

from nodeagent.errors import Refusal
from nodeagent.exec import archive
from nodeagent.exec import folder as attempt_folder
from nodeagent.exec.folder import AttemptRecord
from nodeagent.exec.store import AttemptStore
from nodeagent.model.launch import AttemptKey
from nodeagent.model.reports import AttemptReport, Ending, Phase, Written
from tests.exec.rig import ME, files_in, folder_of, job
from tests.waiting import wait_for

DAY = 24 * 3600
LARGE = "".join(f"{number}\n" for number in range(1, 30001)).encode()


def settled_in_format_1(rig, name, output, age=0):
    """The files that the last release kept of a settled attempt."""
    key = AttemptKey(name, 0, 1)
    folder = folder_of(rig, key)
    folder.create(AttemptRecord(replace(job("true"), key=key), "one"))
    (folder.path / "log.0").write_bytes(output)
    folder.write_result(AttemptReport(key, Phase.ENDED, ending=Ending.EXITED, exit_code=0))
    (folder.path / "assignment").rename(folder.path / "settled")
    os.truncate(folder.path / "settled", 0)
    os.utime(folder.path / "settled", (time.time() - age,) * 2)
    return key


def await_archiving(rig):
    wait_for(lambda: not os.listdir(rig.state_dir / "exec/attempts"), "the archiving", 60)


def test_a_result_and_a_log_outlast_thousands_of_other_tasks_which_take_little_room(rig):
    upload = rig.upload([("train.py", b"code")])
    report = rig.run(job("echo trained; printf weights > model.pt", upload=upload))
    rig.settle(report.key)
    rig.close()
    others = 2100
    for number in range(others):
        (folder := folder_of(rig, f"short{number}-0-1").path).mkdir()
        (folder / "settled").touch()
        (folder / "log.0").write_text("done\n")
    rig.open()
    await_archiving(rig)
    assert rig.restart() == {}
    assert rig.log(report.key) == b"trained\n"
    assert rig.log(AttemptKey("short0", 0, 1)) == b"done\n"
    assert files_in(folder_of(rig, report.key).work) == {"model.pt": "weights"}
    kept = list((rig.state_dir / "exec").rglob("*"))
    assert len(kept) < 20 and sum(path.stat().st_size for path in kept) < 400 * others


def test_a_large_log_is_kept_whole_and_its_result_is_given_again(rig):
    assignment = job(["seq", "30000"])
    report = rig.run(assignment)
    rig.settle(report.key)
    rig.restart()
    assert rig.log(report.key) == LARGE
    assert rig.wait(rig.executor.log_size(report.key)) == len(LARGE)
    store = AttemptStore(rig.state_dir)
    assert list(store.results(store.recent_keys())) == [report]
    assert rig.run(assignment) == report


def test_a_format_1_folder_opens_with_its_logs_and_its_work_folders_whole(rig):
    rig.close()
    small, large = settled_in_format_1(rig, "a", b"small\n"), settled_in_format_1(rig, "b", LARGE)
    (work := folder_of(rig, small).work).mkdir()
    (work / "train.py").write_text("code")
    (work / "model.pt").write_text("weights")
    (half_unpacked := work.with_name(".c-0-1")).mkdir()
    (rig.state_dir / "exec/index.db").unlink()
    (rig.state_dir / "exec/format").write_text("1\n")
    assert rig.open() == {}
    assert (rig.log(small), rig.log(large)) == (b"small\n", LARGE)
    await_archiving(rig)
    assert (rig.log(small), rig.log(large)) == (b"small\n", LARGE)
    wait_for(lambda: rig.wait(rig.executor.work.of_job("a"))[0].written, "its size")
    (folder,) = rig.wait(rig.executor.work.of_job("a"))
    assert (folder.owner.name, folder.written) == (ME.name, Written(2, 11))
    assert files_in(work) == {"train.py": "code", "model.pt": "weights"}
    assert not half_unpacked.exists()
    assert rig.wait(rig.executor.work.remove(folder)) is None and not work.exists()


def test_a_log_goes_after_90_days(rig):
    rig.close()
    kept = settled_in_format_1(rig, "kept", LARGE, age=89 * DAY)
    expired = settled_in_format_1(rig, "expired", LARGE, age=91 * DAY)
    rig.open()
    await_archiving(rig)
    wait_for(lambda: not AttemptStore(rig.state_dir).index.attempt(str(expired)), "the expiry")
    assert os.listdir(rig.state_dir / "exec/logs") == [str(kept)] and rig.log(kept) == LARGE
    with pytest.raises(Refusal, match="no log"):
        rig.log(expired)


@pytest.mark.parametrize("lines", [1, archive.SMALL_LOG_BYTES])
def test_a_removed_log_is_gone_and_its_attempt_still_does_not_run_again(rig, lines):
    assignment = job(f"echo x >> {rig.folder}/runs; yes secret | head -n {lines}")
    rig.settle(rig.run(assignment).key)
    assert rig.executor.archive.owners_of(assignment.key.job) == {ME.name}
    assert rig.wait(rig.executor.archive.remove_logs(assignment.key.job)) == 1
    rig.restart()
    with pytest.raises(Refusal, match="no log"):
        rig.log(assignment.key)
    report = rig.run(assignment)
    assert (report.exit_code, report.tail, (rig.folder / "runs").read_text()) == (0, b"", "x\n")


def test_a_damaged_index_is_set_aside_and_results_are_found_again(rig):
    key = rig.run(job("touch model.pt", upload=rig.upload([]))).key
    rig.close()
    (rig.state_dir / "exec/index.db").write_bytes(b"damage" * 1000)
    rig.open()
    assert rig.run(job("true")).exit_code == 0
    wait_for(lambda: rig.wait(rig.executor.work.of_job(key.job)), "the folder to be found")


def test_a_traceback_is_looked_for_once_and_goes_with_its_log(rig, monkeypatch):
    searches, search = [], attempt_folder.find_last_error
    monkeypatch.setattr(
        attempt_folder, "find_last_error", lambda *it: searches.append(it) or search(*it)
    )
    lines = "[rank0]: Traceback (most recent call last):", "[rank0]: KeyError: secret"
    report = rig.run(job(f"echo '{lines[0]}'; echo '{lines[1]}'; exit 1"))
    rig.settle(report.key)
    rig.wait(rig.executor.archive.remove_logs(report.key.job))
    files = [path for path in rig.state_dir.rglob("*") if path.is_file()]
    assert b"secret" in report.error.lines
    assert ([it for it in files if b"secret" in it.read_bytes()], len(searches)) == ([], 1)
