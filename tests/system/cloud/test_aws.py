"""`up` and `down` with an AWS file, from a laptop, on moto and hosts that boot."""

import json
from collections import Counter

import pytest
import yaml

from tests.system.cloud.hypervisor import USER
from tests.system.cloud.moto_cloud import BARE_IMAGE, IMAGE, LAPTOP, REGION, ROLE, ROOT
from tests.system.cloud.rig import FILE, answer_in, name_of
from tests.system.ray.rig import NO_DASHBOARD, SMALL
from tests.system.testbed.sshd import make_key

TWELVE = ROOT.parent / "shared/data/cluster-yaml/aws-twelve-workers.yaml"
HEADS = ["head-1", "head-2", "head-3"]
REFUSAL = "is not authorized to perform: ec2:RunInstances"
SPOT = {"InstanceMarketOptions": {"MarketType": "spot"}}

THREE_ACTORS = """
import pathlib, ray
ray.init()
@ray.remote(num_cpus=2)
class Whole:
    def where(self):
        return ray.util.get_node_ip_address(), (pathlib.Path.home() / "setup").read_text().strip()
actors = [Whole.remote() for _ in range(3)]
answer(ray.get([actor.where.remote() for actor in actors]))
"""
CPUS_BY_HOST = """
import ray
ray.init()
nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
answer({node["NodeManagerAddress"]: node["Resources"]["CPU"] for node in nodes})
"""
TASK_ON_SPOT = """
import time, ray
ray.init()
@ray.remote(num_cpus=2)
def where(first):
    here = ray.util.get_node_ip_address()
    if here == first:
        print("begun", flush=True)
        time.sleep(3600)
    return here
again = ray.get(where.remote({first!r}))
answer([again, [node["DeathReasonMessage"] for node in ray.nodes() if not node["Alive"]]])
"""


def node_type(name, machine, cpus, least, most, **config):
    return {
        "node_config": {"InstanceType": machine, "ImageId": IMAGE, **config},
        "resources": {"CPU": cpus},
        "min_workers": least,
        "max_workers": most,
        "worker_setup_commands": [f"echo {name} > ~/setup"],
    }


def file_with(**worker_types):
    """The leading hosts run no worker, which saves three of Ray's nodes."""
    head = {"node_config": {"InstanceType": "m5.large", "ImageId": IMAGE, **SPOT}}
    return {
        "cluster_name": "lab",
        "max_workers": 7,
        "idle_timeout_minutes": 0.1,
        "provider": {"type": "aws", "region": REGION},
        "auth": {"ssh_user": USER},
        "available_node_types": {"head": head | {"resources": {"CPU": 0}}, **worker_types},
        "head_node_type": "head",
        "setup_commands": [],
        "head_start_ray_commands": [f"ray start --head --port=6379 {SMALL} {NO_DASHBOARD}"],
        "worker_start_ray_commands": [f"ray start --address=$RAY_HEAD_IP:6379 {SMALL}"],
    }


def is_big(listed):
    return listed.type == "m5.4xlarge"


def words(text):
    """Whatever lines it was broken into."""
    return " ".join(text.split())


def assert_no_secret_reached_the_cloud(lab, token):
    """Neither in any request, nor in what an instance's metadata would give."""
    metadata = [[each.user_data, each.tags] for each in lab.cloud.instances()]
    told = json.dumps([metadata, lab.cloud.requests()])
    assert "ssh-rsa" in told
    assert token not in told and "PRIVATE KEY" not in told


def test_the_count_ends_exact_through_a_refusal_a_lost_head_and_a_lost_spot_host(aws):
    cloud = aws.cloud
    cloud.make_rays_role()
    rays_tags = {"ray-cluster-name": "lab", "ray-node-type": "worker", "Name": "ray-lab-worker"}
    another_clusters = {"nodeagent-cluster": "lab2", "nodeagent-host": "big-1"}
    aws.strangers = [cloud.launch_stranger(tags) for tags in (rays_tags, another_clusters)]
    strangers = cloud.instances()
    small = node_type("small", "m5.large", 1, least=2, most=3, **SPOT)
    aws.write(file_with(small=small, big=node_type("big", "m5.4xlarge", 2, least=0, most=4)))

    # The head may not launch, as in the report of the twelve workers that never came.
    cloud.deny(ROLE)
    assert REFUSAL in words(aws.up(code=1))
    aws.ctl("connect", FILE)
    assert REFUSAL in words(aws.ctl("status", code=None))
    assert sorted(aws.running().elements()) == HEADS
    cloud.allow(ROLE)
    head = aws.await_workers(2)["head"]
    drivers_host, spot = sorted(set(aws.running()) - set(HEADS))

    # The cloud has made three instances, and the head never hears of them.
    cloud.hold("answer")
    job = aws.start_driver(THREE_ACTORS, "--node", drivers_host)
    aws.laptop.host.cut()
    aws.until(lambda: cloud.held() == 3, "three launches are under way")
    aws.lose(head, spot)
    cloud.release()
    aws.until(lambda: aws.has_ended(job), "the actors have answered")
    aws.until(lambda: not any(map(is_big, aws.ours("running"))), "the idle hosts are stopped")
    assert aws.await_workers(2)["head"] != head
    assert Counter((it.type, it.spot, it.state) for it in aws.ours()) == {
        ("m5.large", False, "running"): 3,
        ("m5.large", False, "terminated"): 1,
        ("m5.large", True, "running"): 2,
        ("m5.large", True, "terminated"): 1,
        ("m5.4xlarge", False, "stopped"): 3,
    }
    assert set(aws.running().values()) == {1}
    assert sorted(name_of(each) for each in aws.ours() if each.has_role) == HEADS
    assert cloud.requests("StartInstances") == []

    aws.laptop.host.reconnect()
    big = sorted(each.private_ip for each in aws.ours("stopped"))
    assert sorted(answer_in(aws.ctl("logs", job))) == [[address, "big"] for address in big]
    token = aws.machine(head).ctl("token").stdout.strip()
    said = aws.ctl("down", FILE, "--yes").partition("lab is down")[2]
    assert Counter(each.state for each in aws.ours()) == {"stopped": 6, "terminated": 4}
    assert all(name_of(each) in said for each in aws.ours("stopped"))
    assert cloud.instances()[:2] == strangers
    assert_no_secret_reached_the_cloud(aws, token)


@pytest.mark.variant
@pytest.mark.skipif(not TWELVE.exists(), reason=f"{TWELVE} is missing")
def test_the_file_that_asked_for_twelve_workers_gets_them(aws):
    """In an account that Ray has never used, on an image that lacks the package."""
    document = yaml.safe_load(TWELVE.read_text())
    for each in document["available_node_types"].values():
        each["node_config"]["ImageId"] = BARE_IMAGE
    aws.write(document | {"setup_commands": ["ray --version"]})
    public_key = make_key(aws.laptop.host, "/root/.ssh/example-key.pem")
    aws.cloud.import_key_pair("example-key", public_key)

    aws.cloud.deny(LAPTOP)
    assert REFUSAL in words(aws.up(code=1))
    assert aws.ours() == []

    aws.cloud.allow(LAPTOP)
    aws.cloud.deny(ROLE)
    assert REFUSAL in words(aws.up(code=1))
    aws.ctl("connect", FILE)
    assert REFUSAL in words(aws.ctl("status", code=None))
    assert sorted(aws.running().elements()) == HEADS

    aws.cloud.allow(ROLE)
    aws.await_workers(12 + len(HEADS))
    aws.up()
    assert len(aws.ours()) == 12 + len(HEADS)
    assert aws.python(CPUS_BY_HOST) == {each.private_ip: 4 for each in aws.ours()}
    aws.ctl("status")
    aws.ctl("down", FILE, "--yes")
    assert aws.ours("running") == []


@pytest.mark.variant
def test_a_spot_hosts_task_is_retried_and_up_after_down_starts_the_stopped_instances(aws):
    aws.cloud.make_rays_role()
    plain = node_type("plain", "m5.large", 1, least=1, most=1, ImageId=BARE_IMAGE)
    aws.write(file_with(plain=plain, spot=node_type("spot", "m5.xlarge", 2, 1, 1, **SPOT)))
    aws.up()
    first = {name_of(each): each for each in aws.ours("running")}
    assert sorted(first) == [*HEADS, "plain-1", "spot-1"]

    job = aws.start_driver(TASK_ON_SPOT.format(first=first["spot-1"].private_ip))
    aws.until(lambda: "begun" in aws.ctl("ray", "logs", FILE, job), "a task on the spot host")
    aws.lose("spot-1")
    aws.until(lambda: aws.has_ended(job), "the task to be retried on another spot host")
    assert answer_in(aws.ctl("ray", "logs", FILE, job)) == [
        aws.instance("spot-1").private_ip,
        ["nodeagent has found its host lost"],
    ]

    aws.ctl("down", FILE, "--yes")
    assert aws.ours("running") == []
    aws.up()
    again = {name_of(each): each for each in aws.ours("running")}
    assert [name for name in first if again[name].id != first[name].id] == ["spot-1"]
    assert len(aws.ours()) == len(first) + 2
    cpus = {again["plain-1"].private_ip: 1, again["spot-1"].private_ip: 2}
    assert aws.python(CPUS_BY_HOST) == cpus

    aws.cloud.sell_out("spot")
    aws.lose("spot-1")
    aws.until(lambda: aws.cloud.requests("RunInstances")[-1]["status"] != 200, "a refusal")
    assert "There is no Spot capacity available" in words(aws.up(code=1))
    aws.ctl("down", FILE, "--yes", "--terminate")
    assert {each.state for each in aws.ours()} == {"terminated"}
