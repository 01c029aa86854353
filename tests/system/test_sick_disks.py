"""The ledger on disks that are full, read-only, stalled or slow."""

import contextlib
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nodeagent.client.connection import route
from nodeagent.errors import Refusal
from nodeagent.ledger.records import Ballot, Entry, Snapshot, Write
from nodeagent.ledger.room import MIB
from nodeagent.ledger.store import Store
from tests.agents.rig import is_running
from tests.agents.test_doctor import findings
from tests.system.conftest import require
from tests.system.testbed import kernel
from tests.system.testbed.slow_disk import SlowDisk
from tests.waiting import wait_for

DISK_MIB = 200
# Like a job that writes without end: it takes each block that is freed.
GRAB = 'while :; do dd if=/dev/zero of="$1" bs=4k oflag=append conv=notrunc 2>&-; sleep 0.02; done'


def form_on_small_disks(network, cluster, count, **settings):
    require("mkfs.ext4", "fsfreeze")
    for host in network.add_hosts(count):
        agent, disk = cluster.add(host=host, docker_socket="none", **settings), host.folder / "disk"
        disk.mkdir()
        kernel.run("mkfs.ext4", "-q", "-m0", "-b4096", host.folder / "disk.img", f"{DISK_MIB}M")
        kernel.run("mount", "-o", "loop,errors=remount-ro", host.folder / "disk.img", disk)
        agent.state = disk / "state"
        agent.socket = agent.client.path = str(host.folder / "agent.sock")
        agent.settings |= {"socket": agent.socket, "env": {"FILLER": str(disk / "filler")}}
    return cluster.form()


def is_full(agent):
    return kernel.run("df", "--output=avail", agent.state).stdout.split()[-1] == "0"


def fill(agent):
    agent.host.spawn("sh", "-c", GRAB, "sh", agent.state.with_name("filler"))
    wait_for(lambda: is_full(agent), f"the disk of {agent.name} to fill")


@contextlib.contextmanager
def frozen(*agents):
    with contextlib.ExitStack() as stack:
        for agent in agents:
            kernel.run("fsfreeze", "--freeze", agent.state.parent)
            stack.callback(kernel.run, "fsfreeze", "--unfreeze", agent.state.parent)
        yield


def voters(agent):
    return {node["name"] for node in agent.status()["nodes"] if node["voter"]}


def named(agent, code):
    return {problem["node"] for problem in agent.status()["problems"] if problem["code"] == code}


def refusal_of_a_large_job(agent):
    try:
        agent.submit("true", gpus=1, env={"A": "a" * 100_000})
    except Refusal as refusal:
        return refusal


def test_full_disks_keep_quorum_and_the_head_job_and_a_cancel_works(network, cluster):
    first, second, third = form_on_small_disks(network, cluster, 3)
    head = first.await_head()
    head_job, pid = first.start_sleeper(placement="head")
    waiting = [first.submit("true", gpus=1) for _ in range(2)]
    gang = first.submit(f'set -- "$FILLER"; {GRAB}', nodes=3)
    wait_for(lambda: all(map(is_full, cluster)), "the gang to fill every disk", 60)

    # Enough to pass through the whole write-ahead log several times.
    def change(number):
        first.client.post(route("caps"), {"owner": "bob", "gpus": number % 8})

    with ThreadPoolExecutor(16) as threads:
        list(threads.map(change, range(1000)))
    refusal = wait_for(lambda: refusal_of_a_large_job(first), "new jobs to be refused", 60, 0)
    assert "disk" in refusal.message
    second.ctl("cancel", waiting[0])
    assert first.job(waiting[0])["state"] == "cancelled"

    third.stop()
    third.start()
    second.kill()
    wait_for(lambda: third.status()["quorum"], "the restarted voter to count")
    third.ctl("cancel", waiting[1], gang)
    second.start()
    first.await_state(gang, "cancelled")
    assert first.status()["head"] == head
    assert is_running(pid) and first.job(head_job)["tasks"][0]["attempt"] == 1


def test_the_room_on_a_full_disk_is_used_over_and_over(network):
    require("mkfs.ext4")
    disk = network.folder / "disk"
    disk.mkdir()
    kernel.run("mkfs.ext4", "-q", "-m0", "-b4096", network.folder / "disk.img", "64M")
    kernel.run("mount", "-o", "loop", network.folder / "disk.img", disk)

    def take_what_is_free():
        grab = ("if=/dev/zero", f"of={disk}/filler", "bs=4k", "oflag=append", "conv=notrunc")
        assert "No space left" in kernel.run("dd", *grab, check=False).stderr

    store, index, state = Store.create(disk / "ledger.db"), 0, b"s" * 3 * MIB
    store.write(Write(Ballot(1), 0, 1, snapshot=Snapshot(state=state)))
    take_what_is_free()
    for turn in range(12):
        store.write(Write(Ballot(1), index, index + 1))
        assert not store.short_of_room
        for _ in range(20):
            entries = tuple(Entry(index + n, 1, b"e" * 3000) for n in range(1, 31))
            store.write(Write(Ballot(1), index, index + 1, entries))
            index += len(entries)
        assert store.short_of_room
        snapshot = Snapshot(index, 1, state=state + bytes(turn))
        store.write(Write(Ballot(1), index, index + 1, snapshot=snapshot))
        store.close()
        take_what_is_free()
        store = Store(disk / "ledger.db")
        assert store.load().snapshot == snapshot
    store.close()


def test_the_vote_of_a_full_disk_goes_to_another_host(network, cluster):
    asker, *others = form_on_small_disks(network, cluster, 4)
    victim = next(agent for agent in others if agent.name in voters(asker))
    fill(victim)
    sound = {agent.name for agent in cluster} - {victim.name}
    wait_for(lambda: voters(asker) == sound, "the vote to move", 60)
    wait_for(lambda: asker.status()["bearable_failures"] == 1, "the new voter to count")
    assert named(asker, "disk_full") == {victim.name}


def test_a_voter_that_cannot_write_is_named_and_not_counted(network, cluster):
    first, second, third = form_on_small_disks(network, cluster, 3, metrics_bind="127.0.0.1")
    head = first.await_head()

    def metrics():
        with first.host.call(urllib.request.urlopen, "http://127.0.0.1:7847/metrics") as page:
            return page.read().decode().splitlines()

    def fail(agent):
        """As ext4 does when it finds an error, with `errors=remount-ro`."""
        device = kernel.run("findmnt", "-no", "SOURCE", agent.state.parent).stdout.strip()
        Path("/sys/fs/ext4", Path(device).name, "trigger_fs_error").write_text("test")

    fail(third)
    wait_for(lambda: named(first, "disk_fault") == {third.name}, "the disk to be named")
    status = first.status()
    assert (status["quorum"], status["bearable_failures"]) == (True, 0)
    assert "no_failover" in findings(first)
    assert "nodeagent_cluster_bearable_failures 0.0" in metrics()

    fail(second)
    wait_for(lambda: not first.status()["quorum"], "quorum to be shown as lost")
    assert f"{second.name} and {third.name} cannot vote" in first.problems()["no_quorum"]
    assert f"{head['name']} keeps the head's lease" in first.problems()["no_quorum"]
    assert "Quorum   lost" in third.ctl("status")
    wait_for(lambda: "nodeagent_quorum 0.0" in metrics(), "the metric to follow")


@pytest.mark.parametrize("lasting", [False, pytest.param(True, marks=pytest.mark.variant)])
def test_a_head_whose_disk_alone_is_frozen_answers_and_gives_way(network, cluster, lasting):
    head, asker, *_ = form_on_small_disks(network, cluster, 4)
    before = asker.await_head()
    assert before["name"] == head.name
    with frozen(head):
        asker.await_state(asker.submit("true", node=asker.name), "succeeded")
        assert asker.await_head(before["epoch"])["name"] != head.name
        assert head.status()["quorum"]
        if not lasting:
            return
        wait_for(lambda: named(head, "disk_stalled") == {head.name}, "the disk to be named", 60)
        wait_for(lambda: head.name not in voters(asker), "the vote to move", 60)
    cluster.await_health()


@pytest.mark.parametrize("then", ["nothing", pytest.param("head dies", marks=pytest.mark.variant)])
@pytest.mark.timeout(400)
def test_slow_disks_slow_submissions_and_stop_nothing(network, cluster, then):
    require("cc")
    disk, hosts = SlowDisk(network.folder, 3.5), network.add_hosts(3)
    for host in hosts:
        host.environment["LD_PRELOAD"] = str(disk.library)
    first, second, _ = cluster.form(hosts=hosts, docker_socket="none")
    before = first.status()
    head_job, pid = first.start_sleeper(placement="head")

    disk.slow_down()
    job = second.ctl("run", "-d", "--gpus", "1", "--", "true")
    wait_for(lambda: len(named(second, "disk_slow")) == 3, "the slow disks to be named")
    status = second.status()
    assert [status[key] for key in ("quorum", "leader", "head", "bearable_failures")] == [
        before[key] for key in ("quorum", "leader", "head", "bearable_failures")
    ]
    assert is_running(pid) and second.job(head_job)["tasks"][0]["attempt"] == 1
    if then == "head dies":
        first.kill()

        def has_new_head():
            status = second.status()
            renewing = "head_silent" not in {problem["code"] for problem in status["problems"]}
            return status["head"] and status["head"]["name"] != first.name and renewing

        wait_for(has_new_head, "a new head", 200)
        head = second.status()["head"]
        second.ctl("cancel", job)
        second.ctl("run", "-d", "--gpus", "1", "--", "true")
        assert second.status()["head"] == head and has_new_head()
