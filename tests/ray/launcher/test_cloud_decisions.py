"""What `up` and `down` decide and say in a cloud. Nothing here reaches one."""

import json
from dataclasses import replace

import pytest

from nodeagent.cloud.records import CloudNodeType, CloudSpec, Instance, InstanceShape, InstanceState
from nodeagent.ray.launcher.cloud import decisions, losses, wording
from nodeagent.ray.launcher.cloud.outcome import LaunchTally, as_judged

HEADS = ("head-1", "head-2", "head-3")
HEAD = CloudNodeType("head", "{}", HEADS, 3, leads=True)
GPU = CloudNodeType("gpu", "{}", ("gpu-1", "gpu-2", "gpu-3", "gpu-4"), least=2)
SPEC = CloudSpec("lab", "aws", json.dumps({"region": "us-west-2"}), "{}", "ubuntu", (HEAD, GPU), 4)
SHAPES = {
    "head": InstanceShape("m5.large", keeps_disk=True),
    "gpu": InstanceShape("g5.xlarge", spot=True),
}
RUNNING = {
    "launching": True,
    "max_workers": 4,
    "node_types": [
        {"name": "head", "min": 3, "max": 3, "instance_type": "m5.large", "spot": False},
        {"name": "gpu", "min": 2, "max": 4, "instance_type": "g5.xlarge", "spot": True},
    ],
}


def instance(host, state="running", **fields):
    kind = host.partition("-")[0]
    made = Instance(
        f"i-{host}", host, kind, InstanceState(state), "", kind == "head", kind == "gpu"
    )
    return replace(made, **fields)


def instances(**states):
    return [instance(host.replace("_", "-"), state) for host, state in states.items()]


# The question


def proposal(listing=(), spec=SPEC, shapes=SHAPES):
    return "\n".join(wording.proposal(spec, shapes, decisions.launches(spec, listing), [], True))


def test_the_question_says_what_starts_where_how_far_it_grows_and_what_down_does():
    said = proposal()
    assert said.splitlines()[:3] == [
        "For lab, this starts 5 instances in AWS us-west-2:",
        "   3  m5.large   on-demand  the head and 2 standbys",
        "   2  g5.xlarge  spot       gpu, at most 4",
    ]
    assert "on top of the file's numbers" in said and "up to 4 workers" in said
    assert "terminates the spot ones and stops the others" in said


def test_it_names_no_standby_and_no_kept_disk_where_there_is_none():
    spec = replace(SPEC, node_types=(replace(HEAD, hosts=HEADS[:1]), GPU))
    said = proposal(spec=spec, shapes=SHAPES | {"head": InstanceShape("m5.large")})
    assert "starts 3 instances" in said and "terminates them and deletes their disks" in said
    assert "standby" not in said and "keeps its disk" not in said


def test_only_what_is_missing_counts_and_twins_count_once():
    listing = instances(head_1="running", head_2="stopped", gpu_3="pending", gpu_4="stopping")
    listing += [instance("gpu-3", id="i-twin"), instance("head-1", "stopped", id="i-old")]
    counts = [(it.on, it.missing, it.stopped) for it in decisions.launches(SPEC, listing)]
    assert counts == [(1, 2, 1), (1, 1, 0)]


@pytest.mark.parametrize(
    ("spec", "shape", "said"),
    [
        (SPEC, {}, []),
        (replace(SPEC, max_workers=2, node_types=(HEAD, replace(GPU, least=0))), {}, []),
        (replace(SPEC, max_workers=5), {}, ["max_workers rises from 4 to 5"]),
        (
            replace(SPEC, node_types=(HEAD, replace(GPU, least=3, hosts=(*GPU.hosts, "gpu-5")))),
            {},
            ["min_workers of gpu rises from 2 to 3", "max_workers of gpu rises from 4 to 5"],
        ),
        (SPEC, {"instance_type": "p5.48xlarge"}, ["gpu changes from g5.xlarge to p5.48xlarge"]),
        (SPEC, {"spot": False}, ["gpu is no longer spot"]),
    ],
)
def test_it_asks_again_only_for_what_may_cost_more(spec, shape, said):
    shapes = SHAPES | {"gpu": replace(SHAPES["gpu"], **shape)}
    assert decisions.raises(spec, shapes, RUNNING) == said


def test_a_new_type_and_a_head_that_was_told_to_stop_are_asked_about():
    assert decisions.raises(SPEC, SHAPES, RUNNING | {"node_types": RUNNING["node_types"][:1]})
    assert decisions.raises(SPEC, SHAPES, RUNNING | {"launching": False})


# Who starts what


@pytest.mark.parametrize(
    ("listing", "members", "has_head", "started"),
    [
        ([], [], False, list(HEADS)),
        (instances(head_1="running"), [], False, ["head-2", "head-3"]),
        (instances(gpu_1="running"), ["gpu-1"], False, list(HEADS)),
        (instances(head_1="running", head_2="stopped"), ["head-1"], True, []),
        (instances(head_1="running"), ["head-1"], False, []),
        (instances(head_1="stopped", head_3="stopped"), [], False, ["head-1", "head-3"]),
    ],
)
def test_the_laptop_launches_only_what_no_head_can(listing, members, has_head, started):
    assert decisions.leads_to_start(HEADS, listing, members, has_head) == started


def test_of_twins_each_up_ends_only_its_own_and_never_one_that_was_there():
    listing = [
        instance("head-1", id="i-1", launch="a"),
        instance("head-1", id="i-2", launch="b"),
        instance("head-2", id="i-4", launch="a"),
        instance("head-2", id="i-3", launch="b"),
        instance("head-3", id="i-5", launch="a"),
    ]
    ended = {it: [each.id for each in decisions.own_twins(listing, it, ())] for it in "ab"}
    assert ended == {"a": ["i-4"], "b": ["i-2"]}
    assert decisions.own_twins(listing, "a", earlier={"i-4"}) == []


@pytest.mark.parametrize(
    ("listing", "started"),
    [
        (instances(head_1="running", gpu_1="pending", gpu_2="stopped"), []),
        (instances(head_1="running", gpu_1="stopped", gpu_3="stopped"), ["gpu-1"]),
        (instances(head_1="running", gpu_3="stopped"), None),
    ],
)
def test_a_cluster_is_recovered_only_when_no_voter_can_be_started(listing, started):
    assert decisions.voters_to_start(["head-1", "gpu-1", "gpu-2"], listing) == started


# When `up` ends


def seen(**hosts):
    """Status and Ray's report. A host is its state in its pool, or its fault's code."""
    pooled, in_ray = [], []
    for name, state in ({f"head_{n}": "ready" for n in (1, 2, 3)} | hosts).items():
        name, is_fault = name.replace("_", "-"), "_" in state
        fault = {"code": state, "message": "its words", "output": []} if is_fault else None
        shown = "off" if is_fault else "ready" if state in ("setting up", "broken") else state
        pooled.append({"name": name, "state": shown, "fault": fault})
        ready, failed = state == "ready", is_fault or state in ("broken", "lost")
        part = {"part": "worker", "code": "c", "message": "m", "queued": False}
        flags = {"ready": ready, "failed": failed}
        in_ray.append({"host": name, "joined": True, "parts": [part | flags], **flags})
    return {"pools": [{"node_type": "any", "hosts": pooled}]}, {"hosts": in_ray, "edit": None}


def failed_in(tally, **hosts):
    failures = tally.judge(*seen(**hosts))
    return None if failures is None else [failure.host for failure in failures]


@pytest.mark.parametrize(
    ("hosts", "failed"),
    [
        ({}, None),
        ({"gpu_1": "ready", "gpu_2": "starting"}, None),
        ({"gpu_1": "ready", "gpu_2": "setting up"}, None),
        ({"gpu_1": "ready", "gpu_2": "lost"}, None),
        ({"gpu_1": "ready", "gpu_2": "ready", "head_3": "starting"}, None),
        ({"gpu_1": "ready", "gpu_2": "ready", "gpu_3": "starting", "gpu_4": "cloud_quota"}, []),
        ({"gpu_1": "starting", "gpu_2": "cloud_quota"}, ["gpu-2"]),
        ({"gpu_1": "starting", "gpu_2": "apt_failed"}, None),
        ({"gpu_1": "ready", "gpu_2": "apt_failed"}, ["gpu-2"]),
        ({"gpu_1": "ready", "gpu_2": "broken"}, ["gpu-2"]),
    ],
)
def test_up_waits_for_min_workers_and_ends_at_once_when_the_cloud_refuses(hosts, failed):
    assert failed_in(LaunchTally(SPEC), **hosts) == failed


def test_hosts_that_fail_in_turn_end_it_and_one_that_comes_up_after_all_does_not():
    tally = LaunchTally(SPEC)
    assert failed_in(tally, gpu_1="apt_failed", gpu_2="starting") is None
    assert failed_in(tally, gpu_1="starting", gpu_2="apt_failed") == ["gpu-1", "gpu-2"]
    assert failed_in(tally, gpu_1="ready", gpu_2="ready") == []


def test_a_host_above_the_minimum_that_is_starting_does_not_fail_it():
    status, ray = seen(gpu_1="ready", gpu_2="ready", gpu_3="starting")
    assert as_judged(ray | {"ready": False}, [], status)["ready"]


# What `down` would lose


def job(name, state, *command, service=False):
    ended = "then" if state == "failed" else None
    shown = {"id": name, "name": None, "owner": "ann", "state": state, "ended_at": ended}
    return shown | {"command": command, "service": service}


def test_rays_own_parts_are_nothing_to_lose_but_a_driver_is():
    part = job("a", "running", "nodeagent", "ray-part", "worker", service=True)
    driver = job("b", "running", "nodeagent", "ray-part", "driver", "python", "x.py")
    waiting, ended = job("c", "pending", "true"), job("d", "failed", "true")
    assert losses.of_jobs([part, waiting, ended], keeps_ledger=True, deletes_disks=True) == []
    assert losses.of_jobs([part, driver, waiting], keeps_ledger=False, deletes_disks=False) == [
        "This ends 1 running job:",
        "  b  ann  python x.py",
        "This drops 1 waiting job:",
        "  c  ann  true",
    ]


def test_only_results_on_a_disk_that_goes_are_named_and_a_silent_host_may_have_some():
    owners = [{"owner": "ann", "size": 2048}]
    on_head = {"name": "head-1", "owners": owners, "containers": [], "jobs": ["a1"]}
    on_head["unsaved"] = [{"job": "b2"}]
    held = {"hosts": [on_head], "silent": ["gpu-2"]}
    assert losses.of_results(held, {"gpu-1"}, []) == []
    said = "\n".join(losses.of_results(held, {"head-1", "gpu-2"}, []))
    assert all(word in said for word in ("head-1", "ann", "a1", "b2", "gpu-2"))
