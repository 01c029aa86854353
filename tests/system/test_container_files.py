"""The files in a container itself, through restarts of the agent and of Docker."""

import asyncio
import io
import tarfile
from dataclasses import replace

import pytest

from nodeagent.exec import handover
from nodeagent.exec.docker import results
from nodeagent.exec.transfer import Data, TreeWriter
from nodeagent.exec.tree import remove_tree
from nodeagent.exec.work import WorkFolders
from nodeagent.model.launch import Mount
from nodeagent.model.reports import Ending, Written
from tests.exec.rig import retry_of
from tests.system import test_containers
from tests.system.test_container_rights import import_image, link_to, open_folder, results_of
from tests.system.test_containers import container, rig_on
from tests.waiting import wait_for

rig, steady_engine = test_containers.rig, test_containers.steady_engine
UNTIL_GO = "until [ -e /shared/go ]; do sleep 0.05; done"


def folders(rig):
    return [path.name for path in (rig.state_dir / "work").glob("[!.]*")]


def ours(rig):
    names = (each["Names"][0][1:] for each in rig.engine.containers(stopped_too=True))
    return [name for name in names if name.startswith("nodeagent-")]


@pytest.mark.parametrize(("workdir", "changes"), [("/app", None), ("/app/run", "VOLUME /app")])
def test_a_working_folder_behind_a_link_is_saved_and_continued(rig, workdir, changes):
    files = {"srv": open_folder(), "srv/app": open_folder(), "app": link_to("srv/app")}
    image = import_image(rig.engine, "linked", files, changes)
    (data := rig.folder / "data").mkdir()
    (data / "set").touch()
    mounts = (Mount(str(data), f"{workdir}/data"),)
    mounted = rig.run(container("echo 1 > model", image, workdir=workdir, mounts=mounts))
    assert results_of(rig, mounted.key) == {"model": "1\n"}

    rig.restart(mounts=())
    rig.run(first := container("echo 1 > ckpt", image, workdir=workdir))
    second = rig.run(retry_of(first, "echo 2 >> ckpt"))
    assert results_of(rig, second.key) == {"ckpt": "1\n2\n"}


def test_a_retry_leaves_one_copy_though_the_agent_restarts(rig):
    rig.run(first := container("echo 1 > ckpt", workdir="/app"))
    rig.running(second := rig.start(retry_of(first, f"echo 2 >> ckpt; {UNTIL_GO}")))
    rig.restart()
    (rig.folder / "go").touch()
    rig.ended(second)
    wait_for(lambda: folders(rig) == [str(second)], "the earlier copy to go")
    assert results_of(rig, second) == {"ckpt": "1\n2\n"}


def test_an_agent_that_restarts_after_the_copy_keeps_no_container(rig, monkeypatch):
    reached = []

    async def hang(*_):
        reached.append(True)
        await asyncio.Event().wait()

    with monkeypatch.context() as patch:
        patch.setattr(WorkFolders, "finish", hang)
        key = rig.start(container("echo 1 | tee loss /model", upload=rig.upload([("code", b"")])))
        wait_for(lambda: reached, "the copy")
        rig.close()
    rig.open()
    assert rig.ended(key).results == Written(2, 4)
    assert results_of(rig, key) == {"loss": "1\n", f"container-{key}/model": "1\n"}
    wait_for(lambda: not ours(rig), "its container to go")


def test_a_retry_says_that_docker_refused_its_files_though_the_agent_restarts(rig):
    rig.run(first := container("echo 1 > a; head -c 9000000 /dev/zero > big", workdir="/app"))
    image = import_image(rig.engine, "clashing", {"app": open_folder(), "app/a": open_folder()})
    second = rig.start(retry_of(first, f"echo up; {UNTIL_GO}; test ! -e big", image=image))
    assert "Docker did not take them" in rig.running(second).reason.message
    assert rig.restart()[second].reason.code == "results_left_behind"
    (rig.folder / "go").touch()
    report = rig.ended(second)
    assert report.exit_code == 0 and b"started without" in report.tail
    assert results_of(rig, first.key)["a"] == "1\n"


def test_a_retry_that_cannot_run_leaves_no_second_copy(rig):
    rig.run(first := container("echo 1 > ckpt", workdir="/app"))
    second = retry_of(first, "")
    second = replace(second, launch=replace(second.launch, command=("/absent",)))
    assert rig.run(second).ending is Ending.NOT_STARTED
    wait_for(lambda: not ours(rig), "its container to go")
    assert results_of(rig, first.key) == {"ckpt": "1\n"}


def test_an_attempt_that_will_not_end_does_not_hide_the_folder_before_it(rig, monkeypatch):
    monkeypatch.setattr(handover, "JOB_PATIENCE_SECONDS", 0)
    rig.run(first := container("echo 1 > ckpt", workdir="/app", stop_grace=0))
    rig.running(rig.start(second := retry_of(first, "sleep 600")))
    tail = rig.run(retry_of(second, "cat ckpt")).tail
    assert tail.startswith(b"1\n") and b"attempt 2 left" in tail


def test_a_copy_that_docker_cuts_is_made_again_or_its_container_is_named(engine, monkeypatch):
    take, cuts = TreeWriter.take, []

    def take_and_cut(writer, batch):
        if cuts and any(isinstance(piece, Data) for piece in batch.pieces):
            cuts[0]()
            cuts.clear()
        take(writer, batch)

    def start_after_the_cut():
        # The agent may miss Docker before the thread that killed it has seen it end.
        wait_for(lambda: not cuts, "the cut")
        engine.start()

    monkeypatch.setattr(TreeWriter, "take", take_and_cut)
    script = "head -c 30000000 /dev/zero > model"
    with rig_on(engine, monkeypatch) as rig:
        cuts.append(engine.kill)
        key = rig.start(container(script, workdir="/app"))
        wait_for(lambda: rig.executor.resources.docker_fault, "the agent to miss Docker")
        start_after_the_cut()
        assert rig.ended(key).results == Written(1, 30000000)
        wait_for(lambda: not ours(rig), "its container to go")

        monkeypatch.setattr(results, "ENGINE_PATIENCE_SECONDS", 0)
        cuts.append(engine.kill)
        report = rig.run(container(script, workdir="/app"))
        name = f"nodeagent-kept-{report.key}"
        assert (report.exit_code, report.results) == (0, Written(container=name))
        start_after_the_cut()
        wait_for(lambda: ours(rig) == [name], "the container to be set aside")

        cuts.append(engine.kill)
        script = "echo 1 > loss; head -c 30000000 /dev/zero > /model"
        report = rig.run(container(script, upload=rig.upload([("code", b"")])))
        name = f"nodeagent-kept-{report.key}"
        assert report.results == Written(1, 2, container=name)
        start_after_the_cut()
        wait_for(lambda: name in ours(rig), "the upload's container to be set aside")
        assert len(engine.request("GET", f"/containers/{name}/archive?path=/model")) > 30000000


def test_a_head_job_does_not_wait_for_a_slow_copy_and_its_files_can_be_exported(rig, monkeypatch):
    async def hang(*_):
        await asyncio.Event().wait()

    monkeypatch.setattr(results, "find", hang)
    rig.lease(1, 600)
    upload = rig.upload([("code", b"")])
    report = rig.run(container("echo 1 | tee loss /model", upload=upload, epoch=1))
    name = f"nodeagent-kept-{report.key}"
    assert (report.exit_code, report.results) == (0, Written(1, 2, container=name))
    assert b"it took too long" in report.tail
    wait_for(lambda: ours(rig) == [name], "the container to be set aside")

    remove_tree(rig.state_dir / "work" / str(report.key))
    exported = io.BytesIO(rig.engine.request("GET", f"/containers/{name}/export"))
    with tarfile.open(fileobj=exported) as tar:
        assert tar.extractfile("model").read() == b"1\n"


def test_a_retry_that_a_reboot_ended_leaves_the_copy_that_it_was_given(rig):
    rig.run(first := container("echo 1 > ckpt", workdir="/app"))
    rig.said(second := rig.start(retry_of(first, f": > ckpt; echo up; {UNTIL_GO}")))
    rig.close()
    (rig.folder / "go").touch()
    wait_for(lambda: not rig.engine.containers(), "the container to end")
    rig.open(boot_id="two")
    assert rig.ended(second).ending is Ending.LOST
    wait_for(lambda: not ours(rig), "its container to go")
    rig.run(container("true"))
    assert (results_of(rig, first.key), results_of(rig, second)) == ({"ckpt": "1\n"}, {"ckpt": ""})
