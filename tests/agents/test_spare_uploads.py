"""Uploads that no job needs, and that are kept for a rerun."""

import asyncio
import os
import time

import pytest

from nodeagent.daemon import upload_folder
from nodeagent.daemon.upload_folder import Sender, UploadFolder
from nodeagent.errors import Refusal

DAY = 86400


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(upload_folder, "MAX_STORED_BYTES", 1000)
    return UploadFolder(tmp_path)


def store(folder, data, others=()):
    async def chunks():
        yield data

    return asyncio.run(folder.store(chunks(), Sender("alice", frozenset(others))))


def spare(folder, size, days_old=0):
    digest = store(folder, os.urandom(size))
    os.utime(folder.path_of(digest), (time.time() - days_old * DAY - 7200,) * 2)
    assert asyncio.run(folder.drop(digest, time.time() - 3600, keep_spare=True))
    return digest


def left_after_trimming(folder, *digests):
    asyncio.run(folder.trim_spares(time.time() - 7 * DAY))
    return [asyncio.run(folder.use(digest)) for digest in digests]


def test_a_spare_can_be_read_and_its_use_makes_it_a_copy_again(folder):
    async def read():
        return b"".join([data async for data in folder.read(digest)])

    digest = spare(folder, 100)
    assert not asyncio.run(folder.copies())
    data = asyncio.run(read())
    assert left_after_trimming(folder, digest) == [True]
    assert folder.path_of(digest).read_bytes() == data and len(data) == 100


def test_spares_keep_no_new_upload_out_and_the_largest_gives_way(folder):
    small, large, middle = (spare(folder, size) for size in (100, 450, 300))
    store(folder, bytes(480), others=[small, large, middle])
    assert left_after_trimming(folder, small, large, middle) == [True, False, True]


def test_spares_go_after_a_week_and_beyond_their_number(folder, monkeypatch):
    assert left_after_trimming(folder, spare(folder, 9, 8), spare(folder, 9, 6)) == [False, True]
    monkeypatch.setattr(upload_folder, "MAX_SPARES", 1)
    assert left_after_trimming(folder, spare(folder, 9, 2), spare(folder, 9, 1)) == [False, True]


def test_a_spare_is_taken_up_only_within_the_bounds_on_a_new_upload(folder):
    def use(digest, name, *others):
        return asyncio.run(folder.use(digest, Sender(name, frozenset(others))))

    first, second, third = (spare(folder, 400) for _ in range(3))
    assert use(first, "alice") and use(first, "alice", first)
    with pytest.raises(Refusal, match="The uploads of alice take"):
        use(second, "alice", first)
    assert use(second, "bob")
    with pytest.raises(Refusal, match="uploads may take"):
        use(third, "carol")
    assert asyncio.run(folder.copies()).keys() == {first, second}
