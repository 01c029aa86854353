"""Losing the host in use costs a pause."""

import json
import os
import subprocess
import time
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from tests.waiting import wait_for

# It counts until it is told to stop, and then saves what it has counted.
_COUNTER = """
import os, sys, time
number = 0
while not os.path.exists(sys.argv[1]):
    print(number := number + 1, flush=True)
    time.sleep(0.05)
open("counted.txt", "w").write(f"counted to {number}")
"""
# Its job is taken, and the answer then lost, once it has read a line.
_SUBMITTER = """
import sys
from nodeagent.client import Client
client = Client()
connection, post = client._connection, client._connection.post

def post_then_lose_the_answer(*arguments):
    del connection.post
    post(*arguments)
    print("taken by", connection.path, flush=True)
    sys.stdin.readline()
    raise connection.lost()

connection.post = post_then_lose_the_answer
print(client.submit(command=["true"], name="once", exclude="gpu1").wait(), connection.path)
"""


def host_in_use(person):
    return json.loads(person.out("status", "--json"))["node"]


class Counting:
    """A job on gpu3, and a command on the laptop that follows it."""

    def __init__(self, lab):
        self._stop = lab.network.folder / f"stop-{time.monotonic_ns()}"
        lab.alice.write("counting/count.py", _COUNTER)
        self.words = ["--exclude=gpu1,gpu2", "--upload=.", "--", "python3", "count.py", self._stop]
        self._lab, self._seen = lab, []

    def follow(self, *words):
        self.follower = self._lab.alice.spawn("nodeagentctl", *words, cwd="counting")
        self.await_lines(1)

    def await_lines(self, beyond):
        while len(self._seen) < beyond:
            line = self.follower.stdout.readline()
            assert line, self.follower.stderr.read()
            self._seen.append(line)

    def await_fresh_lines(self, job):
        """Some that were written after this call."""
        self.await_lines(len(self._lab.gpu3.agent.output(job).splitlines()) + 2)

    def finish(self):
        """Checks that each line came once. Gives their number, and the standard error."""
        self._stop.touch()
        lines = [*self._seen, *self.follower.stdout]
        errors = self.follower.stderr.read()
        assert self.follower.wait() == 0, errors
        assert lines == [f"{number + 1}\n" for number in range(len(lines))]
        return len(lines), errors


def test_connect_upload_follow_through_a_power_cut_and_copy_the_result(lab):
    alice, counting = lab.alice, Counting(lab)
    assert alice.out("connect", "alice@gpu1").splitlines() == [
        "Connected to lab as alice, through gpu1.",
        "Its hosts: gpu1, gpu2 and gpu3.",
    ]
    job = alice.out("run", "-d", *counting.words, cwd="counting")
    counting.follow("logs", "-f", job)
    waiter = alice.spawn("nodeagentctl", "wait", job)
    submitter = alice.spawn(*lab.python, "-c", _SUBMITTER, stdin=subprocess.PIPE)
    dashboard = alice.spawn("nodeagentctl", "dashboard", "--port", "0")
    address, _, token = dashboard.stdout.readline().strip().partition("/?token=")
    request = Request(f"{address}/v1/status", headers={"Authorization": f"Bearer {token}"})

    def dashboards_host():
        with alice.host.call(build_opener(ProxyHandler({})).open, request) as response:
            return json.load(response)["node"]

    assert dashboards_host() == "gpu1"
    assert submitter.stdout.readline() == "taken by gpu1\n"

    lab.gpu1.host.power_cut()
    print(file=submitter.stdin, flush=True)
    assert dashboards_host() in ("gpu2", "gpu3")  # It pauses at the same time as the others.
    counting.await_fresh_lines(job)
    lines, errors = counting.finish()
    assert "gpu1" in errors and "Using gpu" in errors and "/tmp" not in errors
    assert waiter.wait() == 0
    assert submitter.communicate()[0] in ("0 gpu2\n", "0 gpu3\n")
    assert [each["name"] for each in lab.gpu2.agent.jobs()].count("once") == 1
    dashboard.terminate()
    assert "ssh -" not in dashboard.stderr.read()

    copied = alice.ctl("cp", f"{job}:counted.txt", ".")
    assert alice.path("counted.txt").read_text() == f"counted to {lines}"
    assert "gpu1" not in copied.stderr, "a later command tried the dead host"

    for words in (("logs", job), ("cp", f"{job}:counted.txt", ".")):
        refused = lab.bob.ctl("--ssh", "gpu2", *words)
        assert (refused.returncode, refused.stdout) == (1, "")
        assert "alice" in refused.stderr
    assert not lab.bob.path("counted.txt").exists()


@pytest.mark.variant
def test_a_job_is_made_once_when_the_network_loses_the_answer(lab):
    program = """
import sys
from nodeagent.client import Client
client = Client()
while sys.stdin.readline() == "look\\n":
    print(client.status().node, flush=True)
print(client.submit(command=["true"], name="unheard", inherit=False).wait(), client.status().node)
"""
    python = lab.alice.spawn(*lab.python, "-c", program, stdin=subprocess.PIPE)
    print("look", file=python.stdin, flush=True)
    assert python.stdout.readline() == "gpu1\n"
    lab.laptop.host.drop_from(lab.gpu1.host)
    output, errors = python.communicate("\n")
    assert output in ("0 gpu2\n", "0 gpu3\n"), errors
    assert [job["name"] for job in lab.gpu2.agent.jobs()].count("unheard") == 1


def _freeze(lab):
    lab.gpu1.agent.freeze()


def _cut_off(lab):
    lab.network.partition([lab.gpu1.host], [lab.gpu2.host, lab.gpu3.host])


@pytest.mark.variant
@pytest.mark.parametrize("fault", [_freeze, _cut_off])
def test_run_leaves_a_host_that_is_up_but_of_no_use(lab, fault):
    counting = Counting(lab)
    counting.follow("run", *counting.words)
    job = lab.gpu3.agent.jobs()[-1]["id"]
    fault(lab)
    assert lab.bob.out("run", "--exclude=gpu1", "--", "echo", "taken") == "taken"
    counting.await_fresh_lines(job)
    assert "Using gpu" in counting.finish()[1]


@pytest.mark.variant
@pytest.mark.timeout(400)
def test_following_outlasts_minutes_without_a_network(lab):
    counting = Counting(lab)
    counting.follow("run", *counting.words)
    job = lab.gpu3.agent.jobs()[-1]["id"]
    lab.laptop.host.cut()
    refused = lab.bob.ctl("status")
    assert refused.returncode == 1
    assert all(name in refused.stderr for name in ("gpu1", "gpu2", "gpu3"))
    time.sleep(110)  # Beyond the login's keepalives, and the minute that an agent is given.
    lab.laptop.host.reconnect()
    counting.await_fresh_lines(job)
    counting.finish()


@pytest.mark.variant
def test_a_transfer_that_fills_a_slow_link_is_not_taken_for_a_lost_host(lab):
    # Only SSH is slow, so that the cluster stays well.
    slow_ssh = """qdisc add dev eth0 root handle 1: htb
class add dev eth0 parent 1: classid 1:1 htb rate 1mbit
filter add dev eth0 parent 1: protocol ip u32 match ip sport 22 0xffff flowid 1:1
filter add dev eth0 parent 1: protocol ip u32 match ip dport 22 0xffff flowid 1:1
"""
    alice, ends = lab.alice, (lab.laptop.host, lab.gpu1.host)
    alice.write("slow/data", "")
    alice.path("slow/data").write_bytes(data := os.urandom(2 * 2**20))
    for host in ends:
        host.run("tc", "-batch", "-", input=slow_ssh)
    try:
        words = ("run", "--name=slow", "--upload=.", "--", "cp", "data", "copy")
        for done in (alice.ctl(*words, cwd="slow"), alice.ctl("cp", "slow:copy", "slow")):
            assert done.returncode == 0
            assert "Using" not in done.stderr
        assert alice.path("slow/copy").read_bytes() == data
    finally:
        for host in ends:
            host.run("tc", "qdisc", "del", "dev", "eth0", "root")


@pytest.mark.variant
def test_hosts_are_learned_as_they_join_and_never_used_once_in_another_cluster(lab):
    def remembered(person):
        return [host["name"] for host in json.loads(person.out("connect", "--json"))["hosts"]]

    def change(action, **body):
        gpu4.agent.client.post(f"/v1/{action}", body)

    alice, bob = lab.alice, lab.bob
    (gpu4,) = lab.add_servers("gpu4")
    try:
        change("join", token=lab.token)
        wait_for(lambda: host_in_use(alice) and "gpu4" in remembered(alice), "gpu4 to be learned")
        assert json.loads(alice.out("connect", "--json"))["hosts"][3]["host_keys"] == [
            gpu4.host_key
        ]
        bob.out("connect", "gpu4")
        assert json.loads(bob.out("--ssh", "gpu1,gpu4", "status", "--json"))["node"] == "gpu1"

        change("leave")
        change("init", name="lab")
        turned = bob.ctl("status", "--json")
        assert json.loads(turned.stdout)["node"] == "gpu1"
        assert "gpu4 is in another cluster" in turned.stderr
        wait_for(lambda: host_in_use(alice) and "gpu4" not in remembered(alice), "gpu4 to go")

        lab.gpu1.agent.kill()
        refused = bob.ctl("--ssh", "gpu1,gpu4", "status")
        assert refused.returncode == 1
        assert "gpu4 is in another cluster" in refused.stderr
    finally:
        gpu4.host.power_cut()
        lab.restore()
        lab.connect(bob)
