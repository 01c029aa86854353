"""Uploads and copies over real SSH, with the bytes counted on the laptop's network card."""

import contextlib
import filecmp
import os
from pathlib import Path

import pytest

from tests.agents.terminal import Terminal
from tests.system.testbed.host import Host
from tests.waiting import wait_for

MIB = 2**20


def traffic(laptop):
    """Bytes received and sent."""
    lines = laptop.call(Path("/proc/thread-self/net/dev").read_text).splitlines()
    (fields,) = (line.split() for line in lines if line.split()[0] == f"{Host.interface}:")
    return int(fields[1]), int(fields[9])


@contextlib.contextmanager
def slowed(host, rate):
    """What it sends."""
    queue = ("dev", host.interface, "root")
    host.run("tc", "qdisc", "add", *queue, "tbf", "rate", rate, "burst", "64k", "latency", "200ms")
    try:
        yield
    finally:
        if host.powered:
            host.run("tc", "qdisc", "del", *queue)


@pytest.mark.parametrize("loss", ["agent", pytest.param("power", marks=pytest.mark.variant)])
def test_a_second_upload_is_small_and_a_copy_outlasts_the_loss_of_its_host(lab, loss):
    alice, laptop, fetched = lab.alice, lab.laptop.host, f"{loss}-fetched"
    run = ("run", "--node=gpu3", "--upload", ".", "--", "sh", "train.sh")
    alice.write(f"{loss}/train.sh", "echo first")
    alice.path(f"{loss}/weights").write_bytes(os.urandom(16 * MIB))
    assert alice.out(*run, cwd=loss) == "first"

    alice.write(f"{loss}/train.sh", "cp weights ckpt; echo second")
    before = traffic(laptop)[1]
    ran = alice.ctl(*run, cwd=loss)
    assert ran.stdout == "second\n" and "as the cluster has the rest" in ran.stderr
    assert traffic(laptop)[1] - before < 100_000

    job, before = ran.stderr.partition("nodeagentctl cp ")[2].partition(":")[0], traffic(laptop)[0]
    with contextlib.closing(Terminal()) as terminal, slowed(lab.gpu1.host, "50mbit"):
        words, env = ("nodeagentctl", "cp", f"{job}:", fetched), {"TERM": "xterm"}
        copying = alice.spawn(*words, env=env, stderr=terminal.device)
        wait_for(lambda: traffic(laptop)[0] - before > 8 * MIB, "half of the copy", interval=0.01)
        (lab.gpu1.host.power_cut if loss == "power" else lab.gpu1.agent.kill)()
        assert not alice.path(fetched).exists()
        terminal.expect("MiB of 16 MiB, ")
        terminal.expect("Copied 1 file (16 MiB)")
        assert copying.wait(60) == 0
    assert filecmp.cmp(alice.path(f"{fetched}/ckpt"), alice.path(f"{loss}/weights"), shallow=False)
    assert traffic(laptop)[0] - before < 21 * MIB
    alice.out("rm", job)
