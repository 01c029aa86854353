"""What the laptop itself decides in `up` and `down`, on moto."""

import contextlib
import json
import os
import pty
import select
import signal
import sys

import pytest

from tests.system.cloud.hypervisor import PRIVATE
from tests.system.cloud.moto_cloud import LAPTOP
from tests.system.cloud.rig import FILE, PROJECT, name_of
from tests.system.cloud.test_aws import HEADS, REFUSAL, SPOT, file_with, node_type, words
from tests.system.ray.rig import pids_named, without_forks
from tests.waiting import wait_for

NEVER_BOOTS = "ami-0000000000000dead"


@pytest.fixture
def lab(aws):
    aws.cloud.make_rays_role()
    return aws


def spawn(lab, *arguments, **options):
    command = lab.laptop.command("env", f"--chdir={PROJECT}", "nodeagentctl", *arguments)
    return lab.laptop.host.spawn(*command, **options)


@contextlib.contextmanager
def on_a_terminal(lab, *arguments):
    """Gives the process, and a function that types an answer once a text has been shown."""
    terminal, its_end = pty.openpty()
    process = spawn(lab, *arguments, **dict.fromkeys(("stdin", "stdout", "stderr"), its_end))
    screen = bytearray()

    def after(text, answer=""):
        def look():
            while select.select([terminal], [], [], 0)[0]:
                screen.extend(os.read(terminal, 4096))
            return text.encode() in screen

        wait_for(look, f"{text} on the terminal", 300)
        os.write(terminal, answer.encode())
        return screen.decode()

    try:
        yield process, after
    finally:
        print(screen.decode()[-3000:])
        os.close(terminal)
        os.close(its_end)


def as_json(lab, *arguments, code):
    said = lab.ctl(*arguments, "--json", code=code)
    return json.loads(said[said.index("{\n") :])


def changes(lab):
    return [it["Action"] for it in lab.cloud.requests() if not it["Action"].startswith("Describe")]


def test_nothing_is_made_in_the_account_without_a_yes(lab):
    lab.write(file_with(small=node_type("small", "m5.large", 1, least=1, most=2, **SPOT)))
    before = changes(lab)
    said = lab.ctl("up", FILE, code=1)
    assert "this starts 4 instances in AWS us-west-2" in said
    assert "Nothing was launched. To go ahead, add --yes." in said
    assert changes(lab) == before


@pytest.mark.variant
def test_instances_that_never_answer_are_named_never_doubled_and_ended_by_down(lab):
    document = file_with()
    document["available_node_types"]["head"]["node_config"]["ImageId"] = NEVER_BOOTS
    lab.write(document)
    before = changes(lab)
    with on_a_terminal(lab, "up", FILE) as (process, after):
        after("Go ahead? [y/N]", "\n")
        assert process.wait(60) == 1 and changes(lab) == before

    lab.cloud.deny(LAPTOP)
    answer = as_json(lab, "up", FILE, "--yes", code=1)
    assert {it["code"] for it in answer["failures"]} == {"cloud_denied"}
    assert REFUSAL in answer["failures"][0]["message"] and answer["instances"] == []

    lab.cloud.allow(LAPTOP)
    with on_a_terminal(lab, "up", FILE) as (process, after):
        after("Go ahead? [y/N]", "y\n")
        lab.until(lambda: len(lab.ours("running")) == 3, "three instances")
        pids = without_forks(pids_named(lab.laptop.host, os.path.basename(sys.executable)))
        os.kill(min(pids), signal.SIGINT)
        said = after(f"`nodeagentctl down {FILE}` ends them.")
        assert process.wait(60) == 128 + signal.SIGINT
    costs = said.partition("3 instances are running and cost money")[2]
    assert all(each.id in costs for each in lab.ours())

    lab.cloud.terminate(lab.instance("head-3").id)
    said = lab.ctl("up", FILE, "--yes", code=1)
    assert "Nothing was launched, since a running instance cannot be reached." in said
    assert len(lab.ours()) == 3

    assert "jobs may be ended" in lab.ctl("down", FILE, code=1)
    lab.cloud.deny(LAPTOP, ("StopInstances",))
    said = words(lab.ctl("down", FILE, "--yes", code=1))
    assert "not authorized to perform: ec2:StopInstances" in said
    assert "2 instances are running" in said
    lab.cloud.allow(LAPTOP)
    answer = as_json(lab, "down", FILE, "--yes", code=0)
    assert [it["state"] for it in answer["instances"]] == ["stopped"] * 2

    assert "deletes the disks" in lab.ctl("down", FILE, "--terminate", code=1)
    assert "2 instances terminated" in lab.ctl("down", FILE, "--terminate", "--yes")
    assert {each.state for each in lab.ours()} == {"terminated"}
    assert "lists no running head" in lab.ctl("ray", "status", FILE, code=1)


@pytest.mark.variant
def test_two_ups_make_one_cluster_that_keeps_its_results_through_down_and_lost_voters(lab):
    lab.write(file_with(spot=node_type("spot", "m5.large", 1, least=1, most=1, **SPOT)))
    lab.ctl("down", FILE)
    lab.cloud.deny(LAPTOP)
    lab.up(code=1)  # Ray's bootstrap, which makes the key pair, is not for two at once.
    lab.cloud.allow(LAPTOP)
    lab.cloud.hold("request")
    both = [spawn(lab, "up", FILE, "--yes", log=f"up-{number}") for number in range(2)]
    lab.until(lambda: lab.cloud.held() == 6, "each has asked for three instances")
    lab.cloud.release()
    codes = [process.wait(600) for process in both]
    for number in range(2):
        print((lab.laptop.host.folder / f"up-{number}.log").read_text())
    assert codes == [0, 0]
    assert sorted(lab.running().elements()) == [*HEADS, "spot-1"]

    launched = len(lab.ours())
    assert "Go ahead" not in lab.ctl("up", FILE) and len(lab.ours()) == launched
    lab.ctl("connect", FILE)
    asked = len([it for it in lab.cloud.requests() if it["who"] == LAPTOP])
    lab.ctl("status")
    lab.ctl("ray", "status", FILE)
    writes = ("--upload", ".", "--", "sh", "-c", "echo 42 >answer")
    lab.ctl("run", "--name", "kept", "--node", "spot-1", *writes)
    lab.ctl("run", "--detach", "--name", "long", "--", "sleep", "inf")
    assert len([it for it in lab.cloud.requests() if it["who"] == LAPTOP]) == asked

    said = lab.ctl("down", FILE, code=1)
    assert "This ends 1 running job" in said and "long" in said
    assert len(lab.ours("running")) == 4 and lab.ask("/v1/cloud")["launching"]
    lab.ctl("cancel", "long")
    lab.ctl("wait", "long", code=None)
    lab.ctl("down", FILE)
    assert sorted(map(name_of, lab.ours("stopped"))) == HEADS and not lab.ours("running")

    # Another machine starts them, so that every address that this one knows is stale.
    remembered = list(lab.laptop.host.path("/root/.config/nodeagent/clouds").glob("*.json"))
    assert "this starts 4 instances" in lab.ctl("up", FILE, code=1)
    lab.up()
    [hosts] = remembered
    hosts.write_text(hosts.read_text().replace("198.19.", "198.18."))
    lab.ctl("cp", "kept:answer", ".")
    assert lab.laptop.host.path(f"{PROJECT}/answer").read_text() == "42\n"

    lab.ctl("down", FILE)
    for listed in lab.ours("stopped"):
        if name_of(listed) != "head-2":
            lab.cloud.terminate(listed.id)
    assert "The instances of most of the cluster's voters are gone." in lab.up()
    assert sorted(lab.running().elements()) == [*HEADS, "spot-1"]
    assert "kept" in lab.ctl("jobs", "--name", "kept")


@pytest.mark.variant
def test_a_lone_head_behind_a_proxy_whose_results_are_deleted_only_after_a_yes(lab):
    # Only the proxy's user has a route to the private addresses.
    for change in (
        ("route", "del", "blackhole", PRIVATE),
        ("route", "add", "blackhole", PRIVATE, "table", "9"),
        ("rule", "add", "uidrange", "0-0", "table", "9"),
    ):
        lab.laptop.host.run("ip", *change)
    proxy = "setpriv --reuid=65534 bash -c 'exec 3<>/dev/tcp/%h/%p; cat <&3 & cat >&3; kill $!'"
    document = file_with(plain=node_type("plain", "m5.large", 1, least=2, most=2))
    document["provider"] |= {"use_internal_ips": True}
    document["auth"] |= {"ssh_proxy_command": proxy}
    lab.write(document | {"nodeagent": {"takeover": False}})
    said = lab.up()
    assert "this starts 3 instances" in said and f"at {lab.instance('head-1').private_ip}" in said
    assert lab.python("answer(6 * 7)") == 42

    lab.ctl("ray", "down", FILE)
    first = {each.id for each in lab.ours("stopped")}
    lab.up()
    assert {each.id for each in lab.ours("running")} == first and len(lab.ours()) == 3

    assert "This deletes jobs' results" in lab.ctl("down", FILE, "--terminate", code=1)
    assert len(lab.ours("running")) == 3
    lab.ctl("down", FILE, "--terminate", "--yes")
    assert {each.state for each in lab.ours()} == {"terminated"}


@pytest.mark.variant
def test_no_second_cluster_is_founded_beside_the_workers_of_a_lost_lone_head(lab):
    document = file_with(plain=node_type("plain", "m5.large", 1, least=1, most=1))
    lab.write(document | {"nodeagent": {"takeover": False}})
    lab.up()
    old = lab.instance("plain-1").id
    lab.lose("head-1")
    assert "has lost its head" in words(lab.up(code=1)) and len(lab.ours()) == 2
    lab.ctl("down", FILE, "--yes")
    lab.up()
    assert sorted(lab.running().elements()) == ["head-1", "plain-1"]
    assert [each.id for each in lab.ours("stopped")] == [old]
