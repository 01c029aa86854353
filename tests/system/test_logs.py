"""Logs through Docker's rotation, an absent agent and full disks."""

import re
import resource
import signal
import time
from datetime import datetime

import pytest

from nodeagent.exec import log_times
from nodeagent.exec.docker import output
from nodeagent.exec.keeper import logfile, processes
from nodeagent.model.launch import Mount
from tests.exec.rig import Rig, folder_of, job
from tests.system.conftest import require
from tests.system.sick_mounts import fill, private_mounts, small_disk
from tests.system.test_containers import container, rig_on
from tests.system.testbed import Network, start_engines
from tests.waiting import wait_for

GAP = re.compile(rb"\n\[nodeagent: (output .* missing here.*)\]\n")


@pytest.fixture(scope="module")
def steady_engine():
    require("ip", "nft", "nsenter", "dockerd", "containerd", "busybox")
    with Network() as network:
        yield start_engines([network.add_host()])[0]


@pytest.fixture
def rig(steady_engine, monkeypatch):
    with private_mounts(), rig_on(steady_engine, monkeypatch) as rig:
        yield rig


def engine_keeps(monkeypatch, size, files):
    monkeypatch.setitem(output.LOG_CONFIG["Config"], "max-size", size)
    monkeypatch.setitem(output.LOG_CONFIG["Config"], "max-file", str(files))


def numbers(first, last):
    return b"".join(b"%d\n" % number for number in range(first, last + 1))


def after(name):
    return f"until [ -e /shared/{name} ]; do sleep 0.01; done"


@pytest.mark.parametrize("pause", [0, 0.02], ids=["fast", "steady"])
def test_output_is_exact_through_the_engines_rotations_and_restarts_of_the_agent(
    rig, monkeypatch, pause
):
    engine_keeps(monkeypatch, "100k", 40)
    burst = f"seq ${{i}}001 $((i+1))000; sleep {pause}"
    key = rig.start(container(f"echo 0; {after('go')}; for i in $(seq 0 49); do {burst}; done"))
    rig.said(key)
    (rig.folder / "go").touch()
    for lines in (10_000, 30_000):
        rig.said(key, lines)
        rig.restart()
    assert rig.ended(key).exit_code == 0
    assert rig.log(key) == numbers(0, 50_000)


def test_long_lines_and_both_streams_are_exact_through_rotations(rig, monkeypatch):
    engine_keeps(monkeypatch, "100k", 100)
    script = "for i in $(seq 20); do head -c 100000 /dev/zero; echo e$i >&2; sleep 0.05; done; echo"
    log = rig.log(rig.run(container(script)).key)
    assert log.count(b"\0") == 2_000_000
    assert log.replace(b"\0", b"").split() == [b"e%d" % number for number in range(1, 21)]


@pytest.mark.parametrize("start", [numbers(1, 3), b""], ids=["middle", "start"])
def test_what_the_engine_dropped_while_the_agent_was_away_is_marked(rig, monkeypatch, start):
    engine_keeps(monkeypatch, "100k", 3)
    key = rig.start(container(f"seq {len(start) // 2}; {after('go')}; seq 4 30000"))
    rig.running(key)
    wait_for(lambda: rig.log(key) == start, "the first lines")
    rig.close()
    (rig.folder / "go").touch()
    wait_for(lambda: not rig.engine.containers(), "the container's end")
    rig.open()
    rig.ended(key)
    before, why, end = GAP.split(rig.log(key))
    assert before == start and b"Docker dropped" in why
    assert end == numbers(int(end.split()[0]), 30_000) and len(end) > 30_000


def test_a_full_disk_leaves_a_process_the_start_and_the_end_of_its_log():
    with private_mounts(), Rig() as rig:
        rig.state_dir.mkdir()
        with small_disk(rig.state_dir, "8m"):
            rig.open()
            steps = [f"until [ -e {rig.folder}/{step} ]; do sleep 0.01; done" for step in "abc"]
            script = "echo 0; {}; seq 100000; {}; seq 100001 100003; {}; seq 100004 200000"
            key = rig.start(job(script.format(*steps)))
            rig.said(key)
            fill(rig.state_dir / "filler")
            (rig.folder / "a").touch()
            wait_for(lambda: rig.log(key).endswith(b"\n100000\n"), "the end of the first part")
            (rig.state_dir / "filler").unlink()
            (rig.folder / "b").touch()
            wait_for(lambda: rig.log(key).endswith(b"\n100003\n"), "the second part")
            fill(rig.state_dir / "filler")
            (rig.folder / "c").touch()
            report, whole = rig.ended(key), numbers(0, 200_000)
            assert (report.exit_code, report.log_size) == (0, len(whole))
            chunks = rig.chunks(key)
            assert all(whole[offset:].startswith(data) for offset, data in chunks)
            kept = rig.log(key)
            assert kept.startswith(numbers(0, 100)) and numbers(99_000, 100_003) in kept
            assert kept.endswith(whole[-logfile.RESERVE_BYTES :]) and len(kept) < len(whole) / 4
            rig.close()


@pytest.mark.parametrize("freed", [True, False], ids=["for a while", "to the end"])
def test_a_containers_output_waits_in_the_engine_while_the_disk_is_full(rig, freed):
    rig.close()
    with small_disk(rig.state_dir, "8m"):
        rig.open()
        key = rig.start(container(f"echo 0; {after('a')}; seq 30000; {after('b')}"))
        rig.said(key)
        fill(rig.state_dir / "filler")
        (rig.folder / "a").touch()
        wait_for(lambda: len(rig.log(key)) > 2, "the last block to be used")
        whole = numbers(0, 30_000)
        if freed:
            (rig.state_dir / "filler").unlink()
            wait_for(lambda: rig.log(key) == whole, "the whole log")
        (rig.folder / "b").touch()
        assert rig.ended(key).log_size == len(whole)
        assert all(whole[offset:].startswith(data) for offset, data in rig.chunks(key))
        assert rig.log(key).endswith(whole[-logfile.RESERVE_BYTES :])
        assert not folder_of(rig, key).has(logfile.RESERVE)
        rig.close()


def test_what_the_engine_could_not_write_is_marked_and_what_follows_is_kept(rig):
    script = f"echo 1; {after('a')}; seq 2 2000; touch /shared/sent; {after('b')}; seq 2001 2100"
    key = rig.start(container(script))
    rig.said(key)
    limit = (rig.engine.dockerd.pid, resource.RLIMIT_FSIZE)
    (log,) = rig.engine.host.folder.glob(
        f"docker/data/containers/{rig.engine.containers()[0]['Id']}/local-logs/*"
    )
    before = resource.prlimit(*limit, (16_001, resource.RLIM_INFINITY))
    try:
        (rig.folder / "a").touch()
        wait_for(lambda: log.stat().st_size == 16_001, "the engine's log to be torn")
        wait_for((rig.folder / "sent").exists, "the first part")
    finally:
        resource.prlimit(*limit, before)
    (rig.folder / "b").touch()
    rig.ended(key)
    start, why, end = GAP.split(rig.log(key))
    assert start.startswith(b"1\n") and b"could not store" in why
    assert end == numbers(int(end.split()[0]), 2100) and end.endswith(numbers(2001, 2100))


def taps_of(rig):
    mark = f"/tap.py\0{rig.state_dir}/".encode()
    return [it for it in processes.living() if mark in processes.read_proc(it.pid, "cmdline")]


def test_output_with_no_newline_shows_at_once_and_only_once_through_restarts(rig):
    steps = [
        ("printf '\\r1%%' >&2", b"\r1%"),
        ("printf out", b"out"),
        ("printf '\\r2%%' >&2", b"\r2%"),
        ("echo; echo line; printf more", b"\nline\nmore"),
        ("head -c 40000 /dev/zero >&2", bytes(40000)),
        ("printf '\\r3%%' >&2", b"\r3%"),
        ("echo >&2; printf '\\r1%%' >&2", b"\n\r1%"),
    ]
    script = "".join(f"{after(at)}; {step}; " for at, (step, _) in enumerate(steps))
    key, shown = rig.start(container(script + after("end"))), b""
    rig.running(key)
    for at, (_, written) in enumerate(steps):
        if away := at in (2, 4, 5):
            rig.close()
        (rig.folder / str(at)).touch()
        if away:
            rig.open()
        shown += written
        wait_for(lambda shown=shown: rig.log(key) == shown, f"the output of step {at}")
    assert len(taps_of(rig)) == 1
    (rig.folder / "end").touch()
    assert rig.ended(key).log_size == len(shown) and rig.log(key) == shown
    wait_for(lambda: not taps_of(rig), "the tap's end")


def test_a_frozen_agent_or_a_killed_tap_costs_a_container_nothing(rig):
    rig.close()
    script = (
        f"printf bar; {after('a')}; head -c 9000000 /dev/zero; touch /shared/sent; {after('b')}"
    )
    assignment = container(f"{script}; echo", mounts=(Mount(str(rig.folder), "/shared"),))
    agent, log = rig.spawn_agent(assignment), folder_of(rig, assignment.key).path / "log.0"
    wait_for(lambda: log.exists() and log.read_bytes() == b"bar", "the unfinished line")
    agent.send_signal(signal.SIGSTOP)
    (rig.folder / "a").touch()
    wait_for((rig.folder / "sent").exists, "the container to go on")
    agent.kill()
    agent.wait()
    processes.signal_each(taps_of(rig), signal.SIGKILL)
    rig.open()
    (rig.folder / "b").touch()
    assert rig.ended(assignment.key).exit_code == 0
    assert rig.log(assignment.key) == b"bar" + bytes(9_000_000) + b"\n"


def test_a_containers_lines_have_the_engines_times_also_those_that_no_agent_saw(rig):
    script = f"echo up; {after('a')}; echo away >&2"
    key = rig.start(container(script))
    rig.said(key)
    rig.close()
    (name,) = (entry["Id"] for entry in rig.engine.containers())
    (rig.folder / "a").touch()
    wait_for(lambda: not rig.engine.containers(), "the container's end")
    logged = rig.engine.request("GET", f"/containers/{name}/logs?stdout=1&stderr=1&timestamps=1")
    stamps = [frame.split()[0].decode() for _, frame in output.split_frames(logged)[0]]
    back_at = time.time_ns()
    rig.open()
    spans = log_times.unpack(rig.ended(key).times)
    assert [span[:2] for span in spans] == [(0, 3), (3, 8)] and spans[1][2] < back_at
    for (*_, moment), stamp in zip(spans, stamps, strict=True):
        assert moment / 1e9 == pytest.approx(datetime.fromisoformat(stamp).timestamp(), abs=1e-5)


def test_a_long_last_line_gains_a_newline_only_from_an_engine_that_drops_them(rig):
    log = rig.log(rig.run(container("head -c 20000 /dev/zero")).key)
    is_old = rig.engine.request("GET", "/version")["Version"].startswith("20.")
    assert log == bytes(20000) + b"\n" * is_old
