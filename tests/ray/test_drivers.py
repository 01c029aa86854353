"""Which host a driver goes to."""

from dataclasses import replace

import pytest

from nodeagent.errors import Reason, Refusal
from nodeagent.ray.attachment import ATTACH
from nodeagent.ray.config import Part, RayCluster
from nodeagent.ray.drivers import driver_spec
from nodeagent.ray.report import PartStatus, RayReport
from tests.schedule.harness import spec

CLUSTER = RayCluster("lab", "one", "token", "password")


def place(job=None, **states):
    """The head is on `a`."""
    parts = [PartStatus(Part.HEAD, "a", Reason("ready", ""), 0.0, ready=True)]
    for host, state in states.items():
        if state != "idle":
            flags = {} if state == "starting" else {state: True}
            parts.append(PartStatus(Part.WORKER, host, Reason(state, ""), 0.0, **flags))
    idle = tuple(host for host, state in states.items() if state == "idle")
    report = RayReport("lab", "", "", tuple(parts), idle=idle)
    driver, warnings = driver_spec(job or spec(), CLUSTER, report)
    return "".join(driver.hosts), " ".join(warnings)


def test_a_ready_worker_comes_before_any_that_is_not():
    assert place(a="ready", b="queued", c="idle", d="starting", e="ready") == ("e", "")


def test_a_worker_that_is_starting_is_waited_for_to_stay_off_the_heads_host():
    assert place(a="ready", b="starting", c="queued") == ("b", "")


def test_the_heads_host_is_better_than_a_wait_for_gpus():
    hosts, warning = place(a="ready", b="queued", c="idle")
    assert hosts == "a" and "lost with it; with --node b" in warning


def test_with_no_worker_that_has_gpus_it_waits_and_says_so():
    hosts, warning = place(a="idle", b="queued", c="idle", d="failed")
    assert hosts == "bc" and "waits" in warning


def test_an_idle_workers_host_can_be_named():
    assert place(spec(node="c"), b="ready", c="idle")[0] == "c"


def test_a_host_without_a_worker_is_told_from_one_whose_worker_has_failed():
    with pytest.raises(Refusal, match="lab has no Ray worker on x, only on b and c"):
        place(spec(node="x"), b="failed", c="idle")
    with pytest.raises(Refusal, match=r"No Ray worker is up on b .* --cluster lab` says why"):
        place(spec(node="b"), b="failed", c="idle")


def test_a_shell_is_called_one():
    job = replace(spec(), launch=replace(spec().launch, command=ATTACH))
    assert "the shell runs on the head's host" in place(job, a="ready")[1]
