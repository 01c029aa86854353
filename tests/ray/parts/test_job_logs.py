"""A plain job's log, from its file and from the copy in Ray's key-value store."""

import asyncio

import pytest

from nodeagent.ray.parts.inside import nodeagent_job_logs as job_logs
from nodeagent.ray.parts.inside import nodeagent_log_copies as log_copies
from nodeagent.ray.parts.log_position import LogPosition

KEPT = log_copies.BLOCK_BYTES * log_copies.KEPT_BLOCKS


class Store(dict):
    def internal_kv_get(self, key, space):
        return self.get(key)

    def internal_kv_put(self, key, value, overwrite, space):
        self[key] = value

    def internal_kv_keys(self, prefix, space):
        return [key for key in self if key.startswith(prefix)]

    def internal_kv_del(self, key, by_prefix, space):
        for each in self.internal_kv_keys(key, space) if by_prefix else [key]:
            self.pop(each, None)


class Log:
    host = "gpu1"

    def __init__(self, path, store, job="one"):
        self.path, self.copies, self.job = path, log_copies.LogCopies(store), job
        self.reachable, self.steps = True, []
        path.write_bytes(b"")

    def write(self, data, complete=False):
        with self.path.open("ab") as file:
            file.write(data)
        self.copies.update(self.job, self.path, complete)

    async def has_ended(self):
        if self.steps:
            self.steps.pop(0)()
        return not self.steps

    async def file_from(self, position):
        if not self.reachable:
            raise OSError
        data = self.path.read_bytes()
        for start in range(position, len(data), 1001):
            yield data[start : start + 1001]

    async def copy_from(self, position):
        return self.copies.read(self.job, position)

    def pieces(self):
        async def collect():
            return [piece async for piece in job_logs.read_log(self, follow=True)]

        return asyncio.run(collect())


@pytest.fixture
def store():
    return Store()


@pytest.fixture
def log(tmp_path, store, monkeypatch):
    monkeypatch.setattr(job_logs, "LOOK_EVERY", 0)
    return Log(tmp_path / "log", store)


def test_the_text_is_as_long_as_the_file_whatever_its_bytes(log):
    log.write("é".encode() * 1000 + b"\xff\r\n\xc3")
    assert "".join(log.pieces()) == "é" * 1000 + "?\r\n?"


def test_a_whole_copy_reads_like_the_file(log):
    for number in range(9):
        log.write(b"%d" % number * 10_000, complete=number == 8)
    whole = "".join(log.pieces())
    log.path.write_bytes(b"000")
    assert "".join(log.pieces()) == whole
    log.reachable = False
    assert "".join(log.pieces()) == whole


def test_a_long_logs_copy_is_bounded_and_what_it_lacks_is_told(log, store):
    for byte in b"abc":
        log.write(bytes([byte]) * KEPT)
    assert KEPT < sum(map(len, store.values())) < KEPT + 100
    log.reachable = False
    gap, kept, end = log.pieces()
    assert f"up to byte {2 * KEPT} is only on gpu1" in gap
    assert kept == "c" * KEPT
    assert "any later output is only on gpu1" in end

    position = LogPosition()
    position.news_in(b"x" * (3 * KEPT - 1))
    position.rewind()
    assert [position.news_in(it.encode()) for it in (gap, kept, end)] == [b"", b"c", end.encode()]


def test_nothing_is_skipped_while_the_running_jobs_host_may_come_back(log):
    def reach(reachable):
        return lambda: setattr(log, "reachable", reachable)

    log.write(b"a" * 2 * KEPT)
    log.steps = [reach(False), reach(True)]
    assert "".join(log.pieces()) == "a" * 2 * KEPT


def test_a_log_with_no_copy_is_told_in_a_sentence(log):
    log.reachable = False
    (note,) = log.pieces()
    assert note == "[nodeagent: this job's log is only on gpu1, where it cannot be read now]\n"


def test_a_replica_that_missed_writes_is_filled_up(log, store):
    log.write(b"a" * 10)
    replica = dict(store)
    log.write(b"b" * 100_000)
    store.clear()
    store.update(replica)
    log.write(b"c", complete=True)
    assert log.copies.read("one", 0) == (0, log.path.read_bytes(), True)


def test_the_oldest_copies_give_way(tmp_path, store, monkeypatch):
    monkeypatch.setattr(log_copies, "MOST_BYTES", 25)
    logs = [Log(tmp_path / job, store, job) for job in ("a", "ab", "b")]
    for log in logs:
        log.write(b"0123456789")
    logs[0].copies.trim()
    assert [len(log.copies.read(log.job, 0)[1]) for log in logs] == [0, 10, 10]
    assert len(store) == 4
