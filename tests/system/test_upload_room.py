"""The room that uploads take on a small disk."""

import asyncio
import os
import threading
from pathlib import Path

import pytest

from nodeagent.daemon.upload_folder import Sender, UploadFolder
from nodeagent.errors import Refusal
from nodeagent.exec.space import Space
from tests.system.conftest import require
from tests.system.sick_mounts import private_mounts, small_disk

MIB = 2**20


@pytest.fixture
def disk(tmp_path):
    require("mount")
    with private_mounts(), small_disk(tmp_path, "120m"):
        # The threads of uploads may be older than this mount namespace, and outside it.
        yield Path(f"/proc/{threading.get_native_id()}/root{tmp_path}")


def store(folder, mebibytes, sender):
    async def chunks():
        yield os.urandom(MIB)
        for _ in range(mebibytes - 1):
            yield bytes(MIB)

    return asyncio.run(folder.store(chunks(), sender))


def test_uploads_leave_room_for_other_users_and_the_disks_reserve(disk):
    folder = UploadFolder(disk / "uploads")
    hers = store(folder, 45, Sender("alice", frozenset()))
    with pytest.raises(Refusal, match="uploads of alice take 45 MiB"):
        store(folder, 10, Sender("alice", frozenset([hers])))
    store(folder, 40, Sender("bob", frozenset()))
    with pytest.raises(Refusal, match="must keep"):
        store(folder, 30, None)
    assert Space.of(disk).free >= Space.of(disk).reserve


def test_a_spare_gives_way_before_the_disks_reserve_is_touched(disk):
    folder = UploadFolder(disk / "uploads")
    old = store(folder, 50, None)
    assert asyncio.run(folder.drop(old, float("inf"), keep_spare=True))
    store(folder, 80, None)
    assert not asyncio.run(folder.use(old))


def test_deltas_that_are_applied_at_once_leave_the_disks_reserve(disk):
    folder = UploadFolder(disk)
    with folder.scratch(50 * MIB), pytest.raises(Refusal, match="no room"):
        folder.scratch(50 * MIB).close()
