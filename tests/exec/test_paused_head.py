"""A head service and its sandbox stand still while the lease has lapsed."""

import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import nodeagent
from nodeagent.exec.keeper import processes
from tests.exec.rig import is_alive, job
from tests.waiting import wait_for

SERVICE = """
import os, signal, sys
from nodeagent.exec.keeper import processes, sandbox

lifeline = open(sys.argv[1], "w")
if first := processes.find(int(sys.argv[2])):
    sandbox.name_sandbox(os.environ[sandbox.SANDBOX_VARIABLE], first, [])
print(os.getpid(), flush=True)
signal.pause()
"""
# It leaves a trace of each time that it is woken.
SERVER = """
import signal, sys, time

signal.signal(signal.SIGCONT, lambda *_: open(sys.argv[1], "w").close())
print(flush=True)
time.sleep(600)
"""


class Head:
    """As with a container, the sandbox is not below the keeper."""

    def __init__(self, rig):
        self.rig, self.woken, self._lifeline = rig, rig.folder / "woken", rig.folder / "lifeline"
        os.mkfifo(self._lifeline)
        user = ("--user", "--map-current-user") if os.geteuid() else ()
        script = '(setsid "$0" -c "$1" "$2" &); read -r _ < "$3"'
        words = (sys.executable, SERVER, self.woken, self._lifeline)
        self.outer = subprocess.Popen(
            ["unshare", *user, "--pid", "--fork", "--kill-child", "sh", "-c", script, *words],
            stdout=subprocess.PIPE,
        )
        with self.outer.stdout:
            assert self.outer.stdout.readline()
        self.first, *_, self.server = processes.descendants({self.outer.pid}, processes.living())

    def start(self, named=None):
        self.rig.lease(3, 600)
        first = self.first.pid if named is None else named
        words = (sys.executable, "-c", SERVICE, str(self._lifeline), str(first))
        env = {"PYTHONPATH": str(Path(nodeagent.__file__).parents[1])}
        assignment = job(words, epoch=3, stop_grace=600, env=env)
        self.key = self.rig.start(replace(assignment, serves_host=True))
        self.service = processes.find(int(self.rig.said(self.key)[0]))

    def await_stopped(self, stopped):
        def settled():
            found = [processes.find(each.pid) for each in (self.service, self.server)]
            assert found == [self.service, self.server]
            return all(each.stopped == stopped for each in found)

        wait_for(settled, "the pause" if stopped else "the end of the pause")

    def await_gone(self):
        pids = [each.pid for each in (self.service, self.first, self.server)]
        wait_for(lambda: not any(map(is_alive, pids)), "the end of the service and its sandbox")


@pytest.fixture
def head(rig):
    head = Head(rig)
    yield head
    head.outer.kill()
    head.outer.wait()


def test_it_goes_on_with_the_same_pids_each_time_that_its_epoch_is_renewed(rig, head):
    head.start()
    assert rig.running(head.key).outlasts_lease
    for _ in range(2):
        rig.lease(3, 0.5)
        rig.close()
        head.await_stopped(True)
        assert rig.open()[head.key].outlasts_lease
        rig.lease(3, 600)
        head.await_stopped(False)
    wait_for(head.woken.exists, "the server to run")
    wait_for(lambda: rig.log(head.key).count(b"going on after") == 2, "the log to tell of it")
    assert rig.log(head.key).count(b"nodeagent: paused") == 2


@pytest.mark.parametrize(
    ("deed", "code"),
    [
        (lambda rig, head: rig.stop(head.key), "stopped"),
        (lambda rig, head: rig.lease(5, 600), "lease_ended"),
        (lambda rig, head: processes.signal_each(rig.keepers(), signal.SIGTERM), "host_shutdown"),
        (lambda rig, head: processes.signal_each(rig.keepers(), signal.SIGKILL), "keeper_killed"),
        (lambda rig, head: processes.signal_each([head.service], signal.SIGKILL), "lease_ended"),
        (lambda rig, head: processes.signal_each([head.first], signal.SIGKILL), "lease_ended"),
    ],
    ids=["stop", "later epoch", "shutdown", "keeper killed", "service killed", "sandbox killed"],
)
def test_a_paused_one_is_ended_without_being_woken(rig, head, deed, code):
    head.start()
    rig.lease(3, 0)
    head.await_stopped(True)
    deed(rig, head)
    assert rig.ended(head.key).reason.code == code
    head.await_gone()
    assert not head.woken.exists()


@pytest.mark.parametrize("named", [0, os.getpid()], ids=["none", "the keeper's own"])
def test_without_a_sandbox_that_can_be_paused_it_is_killed(rig, head, named):
    head.start(named)
    rig.lease(3, 0)
    assert rig.ended(head.key).reason.code == "lease_ended"
    head.await_gone()


def test_a_sandbox_that_outlives_its_task_is_killed(head):
    held = os.open(head.rig.folder / "lifeline", os.O_RDWR)
    try:
        head.start()
        head.rig.stop(head.key)
        head.rig.ended(head.key)
        head.await_gone()
    finally:
        os.close(held)
