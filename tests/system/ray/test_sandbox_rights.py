"""What a part, which is root, does with a user's input. These need no Ray."""

import asyncio
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from nodeagent.exec import progress
from nodeagent.exec.accounts import Account
from nodeagent.exec.tree import remove_tree
from nodeagent.model.launch import Launch, Mount, Owner
from nodeagent.ray import config
from nodeagent.ray.config import NodeSetup, Part, PartConfig, RayCluster
from nodeagent.ray.parts import programs
from nodeagent.ray.parts.completed_steps import CompletedSteps
from nodeagent.ray.parts.container import ContainerSandbox
from nodeagent.ray.parts.context import PartContext, PartFailure
from nodeagent.ray.parts.job_container import JobContainer
from nodeagent.ray.parts.login import Login
from nodeagent.ray.parts.mounts import place_mounts
from nodeagent.ray.parts.sandbox import HostSandbox, make_private
from nodeagent.ray.parts.shared_folder import HookMessage, SharedFolder
from nodeagent.ray.plan import ContainerPlan, FileMount, NodeRole
from tests.exec.registry import LOGIN, Registry
from tests.system.conftest import require
from tests.system.ray.rig import IMAGE, import_image
from tests.system.testbed.interior import ROOT

NOBODY = Owner("nobody", 65534, 65534)
CLUSTER = RayCluster("lab", "one", "token", "password", owner=NOBODY)
BOX = ContainerPlan(IMAGE, "box", pull=False)
KEYS = """
import sys
from nodeagent.exec.keeper import syscalls
from nodeagent.model.launch import Owner
from nodeagent.ray.parts.login import Login
def keyring():
    return syscalls.call("keyctl", 0, -3, 0)
syscalls.call("keyctl", 1, 0)
before = keyring()
Login.of(None, Owner("nobody", 65534, 65534))
sys.exit(keyring() == before)
"""


@pytest.fixture(autouse=True)
def part_environment(tmp_path, monkeypatch):
    """The state folder is in one that only root can enter."""
    require()
    tmp_path.chmod(0o700)
    (tmp_path / "upload").mkdir()
    monkeypatch.chdir(tmp_path / "upload")
    for name, value in {
        config.FOLDER_VARIABLE: tmp_path / "ray",
        config.BOOT_VARIABLE: "boot",
        config.VARIABLE: PartConfig(Part.WORKER, CLUSTER).packed(),
        progress.PROGRESS_VARIABLE: tmp_path / "progress",
        "NODEAGENT_NODE": "gpu1",
        "NODEAGENT_GPUS": "",
        **{"NODEAGENT_JOB_ID": "job", "NODEAGENT_TASK": 0, "NODEAGENT_ATTEMPT": 1},
    }.items():
        monkeypatch.setenv(name, str(value))


def place(cluster, user=None):
    async def run():
        setup = NodeSetup(NodeRole((), container=BOX), user, mounts=(FileMount("~/file", "file"),))
        context = PartContext(PartConfig(Part.WORKER, cluster, setup))
        login = Login.of(user, cluster.owner)
        return await place_mounts(context, setup, CompletedSteps(context), login)

    return asyncio.run(run())["~/file"]


def test_a_link_in_a_users_upload_is_not_followed(tmp_path):
    (tmp_path / "secret").write_text("root's")
    Path("0").symlink_to(tmp_path / "secret")
    with pytest.raises(PartFailure, match="has a link for ~/file"):
        place(CLUSTER)
    assert not list(tmp_path.glob("ray/files/*/*/content"))


def test_a_users_copy_is_theirs_alone_and_cannot_give_way_to_a_link():
    Path("0").write_text("the admin's")
    admins = place(replace(CLUSTER, owner=None), "nobody")
    Path("0").write_text("the user's")
    users = place(replace(CLUSTER, instance="two"))

    assert (admins.read_text(), users.read_text()) == ("the admin's", "the user's")
    assert (users.stat().st_uid, users.stat().st_mode & 0o777) == (NOBODY.uid, 0o600)
    assert (users.parent.stat().st_uid, users.parent.stat().st_mode & 0o777) == (0, 0o711)


def test_a_host_sandbox_reaches_the_hook_and_has_no_secret_of_its_part(tmp_path):
    async def run():
        login = Login.of("nobody")
        sandbox = HostSandbox(SharedFolder(tmp_path / "worker", login.account), login)
        asked = {"kind": "asked", "id": "right"}
        wrong = ({"id": "../up"}, {"id": "a" * 300}, {"env": []}, {"python": 1}, {"more": 1})
        notes = "".join(json.dumps(asked | it) + "\n" for it in (*wrong, {}))
        script = f"cd {sandbox.shared} && test -r hook/nodeagent_ray_hook.py -a ! -w lifeline"
        script += ' && printf %s "$0" > notes && env'
        async with sandbox.opened():
            call = sandbox.call(["sh", "-c", script, "[" * 50_000 + "\n" + notes], {})
            printed = await programs.ask(call.words, call.env, "failed", "the script")
            assert await sandbox.folder.next_message("asked") == HookMessage(**asked)
            assert os.readlink(f"/proc/{sandbox.first_pid}/fd/0") == f"{sandbox.shared}/lifeline"
        assert config.VARIABLE not in printed
        assert (sandbox.first_pid, sandbox.pids()) == (0, set())

    asyncio.run(run())


def test_rays_temp_folder_is_the_users_alone_or_is_refused(network):
    account, shared = Login.of(None, NOBODY).account, network.folder / "tmp"
    shared.mkdir()
    shared.chmod(0o1777)
    for _ in range(2):
        make_private(shared / "own", account)
    assert ((shared / "own").stat().st_uid, (shared / "own").stat().st_mode) == (65534, 0o40700)
    (shared / "anothers").mkdir(0o700)
    (shared / "link").symlink_to("own")
    for name in ("anothers", "link"):
        make_private(shared / name, account)
        assert ((shared / name).lstat().st_uid, (shared / name).lstat().st_mode) == (65534, 0o40700)
        assert len(list(shared.glob(f"{name}.*"))) == 1, "a stranger's is moved aside"
    (shared / "own").chmod(0o755)
    with pytest.raises(PartFailure, match="only nobody can enter"):
        make_private(shared / "own", account)


def test_a_users_commands_do_not_inherit_roots_keyring():
    subprocess.run([sys.executable, "-c", KEYS], check=True, cwd=ROOT)


def test_another_clusters_container_of_the_same_name_is_left_alone(engine, monkeypatch):
    monkeypatch.setenv(config.DOCKER_VARIABLE, str(engine.socket))
    monkeypatch.setattr("nodeagent.ray.parts.container._SWEPT_WITHIN", 0)
    import_image(engine)

    async def make(instance):
        context = PartContext(PartConfig(Part.WORKER, replace(CLUSTER, instance=instance)))
        folder = SharedFolder(context.folder.path / "worker", None)
        sandbox = ContainerSandbox(context, folder, Login.of(None, NOBODY), BOX, "box")
        await sandbox.make(await sandbox.pull(), {})
        return sandbox, context

    async def run():
        first, context = await make("one")
        assert (await make("one"))[0].identity == first.identity
        with pytest.raises(PartFailure, match="another Ray cluster has a container named box"):
            await make("two")
        assert await first.exists()
        # As when the state folder has been wiped.
        remove_tree(context.folder.path)
        second, _ = await make("two")
        await first.remove()
        assert await second.exists()
        await second.remove()
        assert engine.containers(stopped_too=True) == []

    asyncio.run(run())


def test_a_colleagues_private_image_is_refused_also_by_its_id(engine, network):
    ann = Account("ann", 4001, 4001, (4001,), str(network.folder / "ann"))
    (login := Path(ann.home, ".docker/config.json")).parent.mkdir(parents=True)

    async def run(registry):
        context, image = PartContext(PartConfig(Part.WORKER, CLUSTER)), f"{registry.address}/app"
        anns, bobs = (
            JobContainer(context, account, str(engine.socket), "box")
            for account in (ann, Account("bob", 4002, 4002, (4002,)))
        )
        login.write_text(json.dumps({"auths": {registry.address: {"auth": LOGIN}}}))
        pulled = await anns.pull(image, always=True)
        for name, always in ((image, False), (image, True), (pulled, False)):
            with pytest.raises(PartFailure):
                await bobs.pull(name, always)
        with pytest.raises(PartFailure, match="another user's login"):
            await bobs.create(Launch(image=pulled), {}, Mount("/tmp", "/shared"), {})
        login.unlink()
        assert await anns.pull(image, always=True) == pulled

    with engine.host.call(Registry) as registry:
        registry.fast.set()
        asyncio.run(run(registry))
