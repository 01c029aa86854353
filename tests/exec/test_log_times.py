"""When a log's lines were written, and where its last lines begin."""

import asyncio
import itertools
import os
import time

import pytest

from nodeagent.daemon.last_lines import find_last_lines
from nodeagent.exec import log_times
from nodeagent.exec.keeper import timefile
from nodeagent.exec.store import AttemptStore
from nodeagent.timestamps import Stamper, rfc3339
from tests.exec.rig import job

MS = 10**6


def noted(folder, writes, offset=0):
    writer = timefile.TimeWriter(str(folder))
    for data, moment in writes:
        writer.note(offset, data, moment)
        offset += len(data)
    writer.close()


def test_each_line_has_the_time_of_its_first_byte_to_a_millisecond(tmp_path):
    writes = [(b"a\n", 5 * MS), (b"b", 5 * MS + 9), (b"b\n", 8 * MS), (b"c", 9 * MS)]
    writes += [(b"c\nd\n", 11 * MS), (b"set back\n", 2 * MS)]
    noted(tmp_path, writes)
    log, stamper = b"".join(data for data, _ in writes) + b"unknown\n", Stamper()
    times = log_times.pack(timefile.read(str(tmp_path), 0, len(log)))
    pieces = log_times.split(0, log, times)
    text = b"".join(stamper.stamp(data, rfc3339(at) if at else b"") for _, data, at in pieces)
    assert text.decode().splitlines() == [
        "1970-01-01T00:00:00.005000000Z a",
        "1970-01-01T00:00:00.005000000Z bb",
        "1970-01-01T00:00:00.009000000Z cc",
        "1970-01-01T00:00:00.011000000Z d",
        "1970-01-01T00:00:00.002000000Z set back",
        "[no time recorded]             unknown",
    ]


def test_times_are_bounded_and_those_that_are_dropped_are_not_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(timefile, "FILE_SPANS", 10)
    noted(tmp_path, [(b"\n", line * MS) for line in range(1000)])
    assert len(os.listdir(tmp_path)) == timefile.MOST_FILES
    kept = [(line, line + 1, line * MS) for line in (*range(10), *range(930, 1000))]
    assert timefile.read(str(tmp_path), 0, 2000) == kept
    assert timefile.read(str(tmp_path), 5, 945) == kept[5:25]


def test_times_of_output_that_never_came_or_that_a_crash_tore_are_not_used(tmp_path):
    noted(tmp_path, [(b"one\n", MS), (b"two\n", 2 * MS), (b"six\n", 3 * MS)])
    with open(tmp_path / "log.times.0", "ab") as file:
        file.write(bytes(100))
    assert len(timefile.read(str(tmp_path), 0, 100)) == 3
    noted(tmp_path, [(b"\n", 9 * MS)], offset=6)
    assert timefile.read(str(tmp_path), 0, 100) == [(0, 4, MS), (4, 6, 2 * MS), (6, 7, 9 * MS)]


@pytest.mark.parametrize("size", [1, 100_000], ids=["in the index", "in a folder"])
def test_times_stay_with_a_settled_log_and_go_with_it(rig, size):
    began = time.time_ns()
    report = rig.run(job(f"echo; sleep 0.01; head -c {size} /dev/zero"))

    def times():
        return rig.wait(rig.executor.log_times(report.key, 0, size + 1))

    before = times()
    assert log_times.covers(before, 0, size + 1)
    assert all(began < moment < time.time_ns() for *_, moment in log_times.unpack(before))
    rig.settle(report.key)
    assert times() == before
    assert AttemptStore(rig.state_dir).settled_result(str(report.key)) == (True, report)
    rig.wait(rig.executor.archive.remove_logs(report.key.job))
    assert times() == AttemptStore(rig.state_dir).index.attempt(str(report.key)).result.times == b""


def last_lines(log, lines, floor=0):
    """Where they start, and how much was read to find that."""
    sizes = []

    async def read(offset, tail):
        for at in range(max(offset, len(log) - (tail or len(log))), len(log), 1000):
            sizes.append(1000)
            yield at, log[at : at + 1000]

    start, end = asyncio.run(find_last_lines(read, lines, floor))
    assert end == len(log)
    return start, sum(sizes)


@pytest.mark.parametrize("end", [b"", b"unfinished\rline"])
@pytest.mark.parametrize("width", [1, 7, 4096, 10_000])
def test_the_last_lines_are_those_that_tail_gives(width, end):
    line = b"\r" * (width - 1) + b"\n"
    for total, wanted in itertools.product([0, 1, 3, 50], [0, 1, 2, 3, 49, 50, 51, 10**9]):
        lines = [*[line] * total, *filter(None, [end])]
        log = b"".join(lines)
        assert log[last_lines(log, wanted)[0] :] == b"".join(lines[max(len(lines) - wanted, 0) :])


def test_little_more_of_a_huge_log_is_read_than_its_last_lines():
    log = b"123456789\n" * 10**6
    assert last_lines(log, 10)[1] < 10_000
    assert last_lines(log, 10_000)[1] < 500_000
    assert last_lines(log, 10_000, floor=len(log) - 25)[0] == len(log) - 25
