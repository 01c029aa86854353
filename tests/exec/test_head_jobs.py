"""A head job lives only while its host holds the lease."""

import signal

import pytest

from nodeagent.exec import attempt
from nodeagent.exec.keeper import processes
from nodeagent.model.reports import Ending, Phase
from tests.exec.rig import is_alive, job
from tests.waiting import wait_for

STUBBORN = "trap '' TERM; (setsid sleep 600 & echo $!); echo $$; exec sleep 600"


def assert_ended_with_lease(report):
    assert (report.ending, report.reason.code) == (Ending.LOST, "lease_ended")


def test_it_waits_for_its_lease_and_is_told_the_epoch(rig):
    key = rig.start(job("echo $NODEAGENT_EPOCH", epoch=3))
    rig.waiting(key, "awaiting_lease")
    rig.lease(3, 600)
    report = rig.ended(key)
    assert (report.exit_code, report.tail) == (0, b"3\n")


@pytest.mark.parametrize(("epoch", "seconds"), [(2, 600), (3, -1), (4, 600)])
def test_it_never_starts_without_a_live_lease_of_its_epoch(rig, monkeypatch, epoch, seconds):
    monkeypatch.setattr(attempt, "LEASE_WAIT_SECONDS", 0.05)
    rig.lease(epoch, seconds)
    report = rig.run(job("echo ran", epoch=3))
    assert_ended_with_lease(report)
    assert report.tail == b""


def test_the_keeper_checks_the_lease_for_itself(rig):
    rig.lease(3, 600)
    (rig.state_dir / "exec/lease").unlink()
    report = rig.run(job("echo ran", epoch=3))
    assert_ended_with_lease(report)
    assert report.started_at is None


@pytest.mark.parametrize(("epoch", "seconds"), [(3, 0), (4, 600)])
def test_a_shortened_or_superseded_lease_kills_it_and_nothing_else(rig, epoch, seconds):
    rig.lease(3, 600)
    head, ordinary = rig.start(job(STUBBORN, epoch=3, stop_grace=600)), rig.start(job("sleep 600"))
    pids = rig.said(head, lines=2)
    rig.lease(epoch, seconds)
    assert_ended_with_lease(rig.ended(head))
    assert not any(is_alive(int(pid)) for pid in pids)
    rig.running(ordinary)


def test_it_dies_before_the_deadline_while_the_agent_is_frozen(rig):
    rig.close()
    beats = rig.folder / "beats"
    beat = f"while :; do read up _ < /proc/uptime; echo $up >> {beats}; sleep 0.01; done"
    assignment = job(f"setsid sh -c '{beat}' & wait", epoch=1)
    agent = rig.spawn_agent(assignment)
    wait_for(beats.exists, "the job to start")
    agent.send_signal(signal.SIGSTOP)
    wait_for(lambda: not rig.keepers(), "the keeper's end")
    agent.kill()
    assert_ended_with_lease(rig.open()[assignment.key])
    _, deadline = rig.executor.lease
    assert deadline - 1.5 < float(beats.read_text().split()[-1]) < deadline


def test_the_lease_outlasts_an_agent_but_not_a_boot(rig):
    deadline = rig.lease(3, 600)
    key = rig.start(job("sleep 600", epoch=3))
    rig.running(key)
    assert rig.restart()[key].phase is Phase.RUNNING
    assert rig.executor.lease == (3, deadline)
    rig.restart(boot_id="two")
    assert rig.executor.lease is None


def test_it_dies_with_its_keeper(rig):
    rig.lease(3, 600)
    (pid,) = rig.said(rig.start(job("echo $$; exec sleep 600", epoch=3)))
    rig.close()
    processes.signal_each(rig.keepers(), signal.SIGKILL)
    wait_for(lambda: not is_alive(int(pid)), "the task's death")
