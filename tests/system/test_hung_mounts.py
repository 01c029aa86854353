"""A hung mount or directory server holds up only the tasks that need it."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from nodeagent.client.connection import route
from nodeagent.exec import lookups
from nodeagent.exec.accounts import owner_account
from nodeagent.exec.docker.credentials import registry_auth
from nodeagent.model.launch import Mount, Owner, Pull
from nodeagent.model.reports import Ending
from tests.agents.chores import cancel
from tests.exec.rig import Rig, job
from tests.system.conftest import require
from tests.system.sick_mounts import hung_mount, mounted, private_mounts
from tests.system.test_containers import container, rig_on
from tests.waiting import wait_for

ALICE, BOB = Owner("alice", 54321, 54321), Owner("bob", 54322, 54322)


@pytest.fixture
def homes():
    """A folder with the homes of alice and bob, who exist for this test alone."""
    require("mount")
    folder = Path(tempfile.mkdtemp(prefix="homes-"))
    folder.chmod(0o755)
    users = Path("/etc/passwd").read_text()
    for user in (ALICE, BOB):
        (folder / user.name).mkdir()
        users += f"{user.name}:x:{user.uid}:{user.gid}::{folder / user.name}:/bin/sh\n"
    (folder / "passwd").write_text(users)
    with private_mounts(), mounted("/etc/passwd", "--bind", folder / "passwd"):
        yield folder
    shutil.rmtree(folder)


def reason_of(job):
    return job["tasks"][-1]["reason"] or {}


def await_hung(agent, job, subject):
    waiting = agent.await_job(job, lambda it: reason_of(it).get("code") == "path_hung", "a reason")
    assert str(subject) in reason_of(waiting)["message"]


def threads_of(agent):
    return len(os.listdir(f"/proc/{agent.process.pid}/task"))


def test_a_hung_home_holds_up_only_its_users_tasks_and_not_the_agents_exit(homes, cluster):
    (agent,) = cluster.form(1)
    with hung_mount(homes / "alice") as answering:
        threads = threads_of(agent)
        many, one = (agent.submit("pwd", user="alice", array=size) for size in (40, 2))
        for each in (many, one):
            await_hung(agent, each, homes / "alice")
        assert agent.ctl("run", "--user", "bob", "--", "pwd") == str(homes / "bob")
        wait_for(lambda: f"n1, {homes}/alice does not answer" in agent.ctl("status"), "status")
        assert threads_of(agent) < threads + 30
        cancel(agent, many)

        agent.stop()
        agent.start()
        answering.set()
        agent.await_state(one, "succeeded")
        assert agent.output(one) == f"{homes / 'alice'}\n"


def test_any_number_of_hung_folders_take_a_bounded_share_and_are_named(homes):
    (homes / "data").mkdir()
    with hung_mount(homes / "data") as answering, Rig() as rig:
        rig.open()
        count = lookups.CALLS_FOR_EACH_USER + 8
        folders = [f"{homes}/data/{number}" for number in range(count)]
        keys = [rig.start(job("true", owner=ALICE, workdir=folder)) for folder in folders]
        program = rig.start(job([f"{homes}/data/train"], owner=BOB))
        for key in keys:
            assert f"{homes}/data/" in rig.waiting(key, "path_hung").reason.message
        assert f"{homes}/data/train" in rig.waiting(program, "path_hung").reason.message
        assert rig.run(job("true", owner=BOB)).exit_code == 0
        hung = rig.executor._context.lookups
        assert len(hung._calls) <= lookups.CALLS_FOR_EACH_USER + 1
        assert all(f"{homes}/data/" in notice.message for notice in hung.notices) and hung.notices
        rig.stop(keys[0])
        assert rig.ended(keys[0]).ending is Ending.NOT_STARTED

        answering.set()
        assert {rig.ended(key).reason.code for key in keys[1:]} == {"no_workdir"}
        assert rig.ended(program).reason.code == "command_not_found"
        assert not hung.notices


def test_a_hung_home_holds_up_only_the_containers_that_need_its_login(engine, homes, monkeypatch):
    with hung_mount(homes / "alice") as answering, rig_on(engine, monkeypatch) as rig:
        image, config = "127.0.0.1:9/absent", f"{homes}/alice/.docker/config.json"
        keys = [
            rig.start(container("true", image, owner=ALICE, pull=Pull.ALWAYS)) for _ in range(9)
        ]
        for key in keys:
            rig.until(key, lambda report: report.reason and config in report.reason.message)
        mounts = (Mount(f"{homes}/alice/data", "/data"),)
        for key in [rig.start(container("true", owner=ALICE, mounts=mounts)) for _ in range(9)]:
            assert mounts[0].source in rig.waiting(key, "path_hung").reason.message
            keys.append(key)
        for owner in (ALICE, BOB):
            assert rig.run(container("true", owner=owner)).exit_code == 0
        for key in (keys[0], *keys[9:]):
            rig.stop(key)
            assert rig.ended(key).reason.code == "stopped"
        answering.set()
        assert rig.ended(keys[1]).reason.code == "pull_failed"


def test_a_hung_directory_of_users_leaves_the_api_answering(homes, cluster):
    (agent,) = cluster.form(1)
    running, _ = agent.start_sleeper()
    os.mkfifo(homes / "silent")
    with mounted("/etc/passwd", "--bind", homes / "silent"):
        waiting = agent.submit("true")
        await_hung(agent, waiting, "the directory of users")
        for each in (waiting, running):
            agent.client.post(route("jobs", each, "cancel"))
        wait_for(lambda: {each["state"] for each in agent.jobs()} == {"cancelled"}, "the ends")
        agent.stop()


def test_a_link_in_a_users_home_lends_them_no_login_that_they_may_not_read(homes, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(homes))
    login = homes / "bob/config.json"
    login.write_text('{"auths": {"registry.test": {"username": "bob", "password": "secret"}}}')
    (homes / "alice/.docker").symlink_to(homes / "bob")
    alice = owner_account(ALICE, "gpu-07")
    login.chmod(0o644)
    assert registry_auth("registry.test/image", alice)
    login.chmod(0o600)
    assert registry_auth("registry.test/image", alice) is None
