"""Reading a task's output, and what becomes of it when there is too much."""

import asyncio
import os
import resource

import pytest

from nodeagent.codec import Codec
from nodeagent.errors import Refusal
from nodeagent.exec import folder
from nodeagent.exec.docker.replay import Mark, Replay, ReplayCursor
from nodeagent.exec.docker.unfinished import Digest, Unfinished
from nodeagent.exec.keeper import logfile, timefile
from nodeagent.model.launch import AttemptKey
from nodeagent.model.reports import TAIL_BYTES
from tests.exec.rig import folder_of, job


def test_following_gives_output_as_it_comes_and_ends_with_the_task(rig):
    go = rig.folder / "go"
    assignment = job(f"echo one; until [ -e {go} ]; do sleep 0.01; done; printf 'tw\\377o'")

    async def follow():
        rig.executor.start(assignment)
        chunks = []
        async for chunk in rig.executor.read_log(assignment.key, 0, True):
            chunks.append(chunk)
            await asyncio.to_thread(go.touch)
        return chunks

    assert rig.wait(follow()) == [(0, b"one\n"), (4, b"tw\xffo")]
    assert rig.chunks(assignment.key, 6) == [(6, b"\xffo")]
    assert rig.chunks(assignment.key, 10**30) == []


def test_an_unknown_attempt_has_no_log(rig):
    with pytest.raises(Refusal) as refusal:
        rig.log(AttemptKey("unknown", 0, 1))
    assert refusal.value.code == "no_log"


def test_a_long_log_keeps_its_start_and_its_end_and_offsets_hold(rig, monkeypatch):
    monkeypatch.setattr(folder, "LOG_SEGMENT_BYTES", 5000)
    monkeypatch.setattr(folder, "LOG_SEGMENTS", 3)
    whole = "".join(f"{number}\n" for number in range(1, 20001)).encode()
    report = rig.run(job(["seq", "20000"]))
    assert (report.log_size, report.tail) == (len(whole), whole[-TAIL_BYTES:])
    kept = rig.log(report.key)
    assert 10000 < len(kept) <= 15000
    assert kept[:5000] == whole[:5000] and whole.endswith(kept[5000:])
    assert not folder_of(rig, report.key).has(logfile.RESERVE)
    assert all(whole[offset:].startswith(data) for offset, data in rig.chunks(report.key))


def test_a_log_that_cannot_be_written_does_not_harm_the_task(rig):
    go = rig.folder / "go"
    key = rig.start(job(f"echo up; until [ -e {go} ]; do sleep 0.01; done; seq 200000 && exit 9"))
    rig.said(key)
    (keeper,) = rig.keepers()
    resource.prlimit(keeper.pid, resource.RLIMIT_FSIZE, (1000, 1000))
    go.touch()
    whole = b"up\n" + "".join(f"{number}\n" for number in range(1, 200001)).encode()
    assert (rig.ended(key).exit_code, rig.ended(key).log_size) == (9, len(whole))
    assert all(whole[offset:].startswith(data) for offset, data in rig.chunks(key))


FRAMES = [
    (1, 15, b"first\n"),
    (1, 17, bytes(16384)),
    (2, 16, b"stderr lags\n"),
    (1, 17, bytes(16384)),
    (1, 17, bytes(16384)),
    (1, 17, b"pieces\n"),
    (2, 18, b"the clock is set back\n"),
    (2, 11, b"last\n"),
]
WHOLE = b"".join(data for *_, data in FRAMES)


def stamped(frames):
    return [
        (stream, b"2030-01-01T00:00:%d.000000000Z %s" % (at, data)) for stream, at, data in frames
    ]


def replayed(path, frames, after_gap=None):
    replay = Replay(folder.AttemptFolder(path, path), patient=True)
    if replay.blank:
        replay.start_at(stamped(FRAMES)[0])
    replay.begin(after_gap)
    for frame in stamped(frames):
        replay.take([frame])
    return replay


def kept_in(path):
    return logfile.read(str(path), 0, 10**6)[1]


@pytest.mark.parametrize("cursor_lags", [0, 1, 2])
@pytest.mark.parametrize("copied", range(2, len(FRAMES) + 1))
def test_a_containers_output_resumes_with_no_gap_or_repeat(tmp_path, copied, cursor_lags):
    replayed(tmp_path, FRAMES[: copied - cursor_lags])
    saved = (tmp_path / "cursor").read_bytes()
    replayed(tmp_path, FRAMES[:copied])
    (tmp_path / "cursor").write_bytes(saved)
    for _ in range(2):
        assert replayed(tmp_path, FRAMES).caught_up
    assert kept_in(tmp_path) == WHOLE


@pytest.mark.parametrize("copied", range(1, len(FRAMES) + 1))
@pytest.mark.parametrize("start", range(len(FRAMES)))
def test_a_tail_of_the_engines_log_adds_all_that_is_new_or_nothing(tmp_path, copied, start):
    replayed(tmp_path, FRAMES[:copied])
    before = kept_in(tmp_path)
    caught_up = replayed(tmp_path, FRAMES[start:]).caught_up
    assert kept_in(tmp_path) == (WHOLE if caught_up else before)
    assert not caught_up or start < copied


def test_a_cursor_with_no_anchor_resumes_by_its_timestamps(tmp_path):
    copied = b"".join(data for *_, data in FRAMES[:4])
    (tmp_path / "log.0").write_bytes(copied)
    marks = {
        1: Mark(b"2030-01-01T00:00:17.000000000Z", 2, True),
        2: Mark(b"2030-01-01T00:00:16.000000000Z", 1, False),
    }
    (tmp_path / "cursor").write_bytes(Codec(ReplayCursor).encode(ReplayCursor(len(copied), marks)))
    assert not replayed(tmp_path, FRAMES[6:]).caught_up
    assert replayed(tmp_path, FRAMES[:4]).caught_up
    assert replayed(tmp_path, FRAMES).caught_up
    assert kept_in(tmp_path) == WHOLE


def unfinished(before, data):
    """What the tap says of stderr, while stdout has had its first line."""
    out = Unfinished(Digest.of(b"first\n"), b"", 0, 0)
    return {1: out, 2: Unfinished(Digest.of(before), data, 7, 8)}


@pytest.mark.parametrize("written", range(len(b" 2%") + 1))
def test_an_unfinished_line_is_logged_once_wherever_the_agent_is_killed(tmp_path, written):
    replay = replayed(tmp_path, FRAMES[:1])
    replay.take_early(unfinished(b"", b"1%"))
    replay.take_early(unfinished(b"", b"1% 2%"))
    assert kept_in(tmp_path) == b"first\n1% 2%"
    os.truncate(tmp_path / "log.0", len(b"first\n1%") + written)

    frames = [FRAMES[0], (1, 16, b"second\n"), (2, 17, b"1% 2% 3%\n")]
    replayed(tmp_path, frames[:1]).take_early(unfinished(b"", b"1% 2%"))
    for _ in range(2):
        replayed(tmp_path, frames).take_early(unfinished(b"", b"1% 2% 3%"))
    assert kept_in(tmp_path) == b"first\n1% 2%second\n 3%\n"
    spans = timefile.read(str(tmp_path), 0, 100)
    assert [moment % (60 * 10**9) for *_, moment in spans if moment > 8] == [
        seconds * 10**9 for seconds in (15, 16, 17)
    ]


def test_an_unfinished_line_waits_for_all_that_came_before_it(tmp_path):
    replayed(tmp_path, []).take_early(unfinished(b"", b"1%"))
    replayed(tmp_path, FRAMES[:1]).take_early(unfinished(b"1%\n", b"1%"))
    assert kept_in(tmp_path) == b"first\n"


def test_a_line_that_the_engine_lost_takes_nothing_from_the_next(tmp_path):
    replayed(tmp_path, FRAMES[:1]).take_early(unfinished(b"", b"1%"))
    replayed(tmp_path, [FRAMES[0], (2, 16, b"other\n")])
    assert kept_in(tmp_path) == b"first\n1%other\n"
