"""A host ends its worker only while no driver is there, and none can come."""

import asyncio
from types import SimpleNamespace

import pytest

from nodeagent.model.launch import AttemptKey, Launch
from nodeagent.ray.config import FOLDER_VARIABLE, VARIABLE, Part, PartConfig, RayCluster
from nodeagent.ray.folder import RayFolder
from nodeagent.ray.idle_service import GiveBack, IdleService
from nodeagent.ray.parts import draining

CLUSTER = RayCluster("lab", "abc", "token", "")
WORKER = AttemptKey("worker", 0, 1)


def task(key, part):
    launch = Launch(env={VARIABLE: PartConfig(part, CLUSTER).packed()})
    return SimpleNamespace(key=key, launch=launch, env={FOLDER_VARIABLE: ""})


@pytest.mark.parametrize("case", ["idle", "busy", "driver", "other attempt", "restarted"])
def test_the_worker_is_stopped_or_else_drivers_can_reach_it_again(tmp_path, monkeypatch, case):
    door, stopped, handlers = RayFolder(tmp_path).make("abc").driver_socket, [], []
    door.with_suffix(".aside").write_text("as an agent that died has left it")
    tasks = [task(AttemptKey("worker", 0, 2) if case == "other attempt" else WORKER, Part.WORKER)]
    tasks += [task(AttemptKey("driver", 0, 1), Part.DRIVER)] if case == "driver" else []

    async def ask_ray(folder, token):
        assert folder.driver_socket.exists()
        assert not door.exists()
        if case == "restarted":
            door.write_text("new")
        return case != "busy"

    async def give_back():
        calls = SimpleNamespace(serve=lambda service, handler: handlers.append(handler))
        executor = SimpleNamespace(processes=lambda: tasks, stop=stopped.append)
        await IdleService(calls, RayFolder(tmp_path), executor).start()
        return [reply.idle async for reply in handlers[0](GiveBack("abc", "token", WORKER))]

    monkeypatch.setattr(draining, "release_if_idle", ask_ray)
    expected = ([True], [WORKER], []) if case == "idle" else ([False], [], [door])
    assert (asyncio.run(give_back()), stopped, list(door.parent.iterdir())) == expected
    if case == "restarted":
        assert door.read_text() == "new"
