"""`doctor` on loopback. tests/system/test_doctor.py has the faults that need root."""

import asyncio
import itertools
import json
import sys

from nodeagent.client.connection import route
from nodeagent.doctor import paths
from nodeagent.doctor.records import ECHO, WALL_CLOCK
from tests.net.hosts import with_hosts
from tests.waiting import wait_for

CHECKS = {
    "cluster",
    "failover",
    "versions",
    "tcp",
    "udp",
    "mtu",
    "clock",
    "docker",
    "nvidia",
    "disk",
}
# An agent of another release, on a host whose clock is ahead.
ODD_AGENT = """
import time, nodeagent
nodeagent.__version__ = "0.0.1"
time.time = lambda real=time.time: real() + 5400
from nodeagent.main import main
main()
"""
# An agent that is too busy for the first echo that each peer asks of it, and for its first checkup.
BUSY_AGENT = """
from nodeagent.doctor import host
from nodeagent.doctor import feature
from nodeagent.errors import Refusal
seen = set()
async def echo(stream, real=feature._echo):
    if stream.peer in seen:
        await real(stream)
    seen.add(stream.peer)
async def examine_host(*arguments, real=host.examine_host):
    host.examine_host = real
    raise Refusal("too_busy", "Not now.")
feature._echo, host.examine_host = echo, examine_host
from nodeagent.main import main
main()
"""
AGENT_OF_A_LOW_LIMIT = """
from nodeagent.doctor import survey
survey.ALL_PATHS_UP_TO = 6
from nodeagent.main import main
main()
"""


def findings(agent):
    return {each["code"]: each for each in agent.client.get(route("doctor"))["findings"]}


def test_doctor_passes_a_sound_cluster_and_names_each_fault_with_its_remedy(cluster):
    first, second = cluster.add(gpus=1), cluster.add(docker_socket="/nonexistent/docker.sock")
    odd = cluster.add()
    odd.program = (sys.executable, "-c", ODD_AGENT)
    cluster.form()

    answer = json.loads(second.ctl("doctor", "--json"))
    assert answer["ok"] and {each["check"] for each in answer["findings"]} == CHECKS
    by_check = {each["check"]: each for each in answer["findings"]}
    assert by_check["udp"]["message"].startswith("6 round trips")
    assert "loss of 1 of its 3 voters" in by_check["failover"]["message"]
    assert "1.5 h ahead on n3." in by_check["clock"]["message"]
    assert "0.0.1 on n3" in by_check["versions"]["message"]
    blamed = {check: by_check[check]["nodes"] for check in ("clock", "versions", "docker", "mtu")}
    assert blamed == {"clock": ["n3"], "versions": ["n3"], "docker": ["n2"], "mtu": []}

    second.kill()
    first.nvidia_smi.fail()
    first.submit("true", gpus=1, node="n1")  # The GPUs are looked at around each task.
    wait_for(lambda: "driver_mismatch" in first.problems(), "the driver's fault")
    result = odd.try_ctl("doctor")
    lines = result.stdout.splitlines()
    assert result.returncode == 1
    assert "no answer from n2" in lines[0] and "connection refused" in lines[0]
    assert lines[2].split()[:3] == ["problem", "nvidia", "n1:"]
    for line, following in itertools.pairwise(lines):
        assert line.startswith(("problem", "warning")) == ("Remedy:" in following)
    assert "warning  failover" in result.stdout and "ok       udp" in result.stdout


def test_a_failure_that_does_not_come_again_is_blamed_on_no_firewall(cluster):
    asker, _, busy = (cluster.add() for _ in range(3))
    busy.program = (sys.executable, "-c", BUSY_AGENT)
    cluster.form()
    found = asker.client.get(route("doctor"))["findings"]
    assert not {"tcp_blocked", "not_examined"} & {each["code"] for each in found}
    assert any(each["check"] == "udp" and each["message"].startswith("6 round") for each in found)


def test_doctor_says_when_it_left_paths_out_and_tries_them_when_asked(cluster):
    asker = cluster.add()
    asker.program = (sys.executable, "-c", AGENT_OF_A_LOW_LIMIT)
    cluster.form(6)
    shown = asker.ctl("doctor")
    assert "36 round trips" in shown and "Each host tried n1 and four others" in shown
    shown = asker.ctl("doctor", "--all-paths")
    assert "42 round trips" in shown and "--all-paths" not in shown


@with_hosts
async def test_slow_peers_are_tried_less_often(hosts, monkeypatch):
    monkeypatch.setattr(paths, "FIRST_PAUSE", 3600)  # Only an answer can shorten it.
    now, asked_at = asyncio.get_running_loop().time, []

    async def slow_echo(stream):
        asked_at.append(now())
        await asyncio.sleep(0.2)
        while (frame := await stream.receive()) is not None:
            await stream.send(WALL_CLOCK.pack(0) + frame)

    own, *peers = [await hosts.start(f"n{number}") for number in range(3)]
    for peer in peers:
        peer.transport.serve(ECHO, slow_echo)
    began_at = now()
    tried = await paths.try_paths(own.transport, {peer.id: peer.address for peer in peers})
    assert sorted(path.peer for path in tried if path.large_tcp) == ["n1", "n2"]
    assert asked_at[1] - began_at > 1.9
