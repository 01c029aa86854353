"""The leader's API under callers that idle, stall or send too much."""

import contextlib
import json
import os
import resource
import socket
from pathlib import Path

import pytest

from nodeagent.api import gate, server
from nodeagent.client.connection import route
from nodeagent.socket_path import short_path
from tests.agents.rig import lines_of
from tests.agents.test_http import call
from tests.waiting import wait_for

MAX_GROWTH_MIB = 256
UNIT_NICE = -5


class Callers(contextlib.ExitStack):
    def __init__(self, agent):
        super().__init__()
        self._agent = agent

    def open(self, count, data=b""):
        callers = [self.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(count)]
        with short_path(self._agent.socket) as name:
            for caller in callers:
                caller.connect(name)
                caller.settimeout(60)
                with contextlib.suppress(ConnectionError):
                    caller.sendall(data)
        return callers


def get(target):
    return f"GET {target} HTTP/1.1\r\nHost: agent\r\n\r\n".encode()


def post(body, length=None):
    head = f"POST /v1/jobs HTTP/1.1\r\nHost: agent\r\nContent-Length: {length or len(body)}\r\n\r\n"
    return head.encode() + body


def statuses(callers):
    return {int(caller.recv(12)[9:]) for caller in callers}


def peak_mib(agent):
    status = Path(f"/proc/{agent.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) >> 10


def favour(agent):
    """Gives its loop the unit's `Nice=`, without which the tests beside this one may starve it."""
    os.setpriority(os.PRIO_PROCESS, agent.process.pid, UNIT_NICE)
    # Where the kernel shares the CPU out among sessions, the session's value counts instead.
    if (session := Path(f"/proc/{agent.process.pid}/autogroup")).exists():
        session.write_text(str(UNIT_NICE))


@pytest.fixture(autouse=True)
def descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 8192), hard))


def test_no_caller_exhausts_the_leader_or_causes_an_election(cluster):
    leader, other, _ = cluster.form(3)
    favour(leader)
    noisy = leader.submit("head -c 8000000 /dev/zero", node=other.name)
    quiet, _ = leader.start_sleeper()
    leader.await_state(noisy, "succeeded")
    memory, logged = peak_mib(leader), {agent: len(lines_of(agent.log)) for agent in cluster}

    def still_serves():
        assert call(leader, "GET", "/v1/status")[1]["leader"] == leader.name
        assert peak_mib(leader) - memory < MAX_GROWTH_MIB

    with Callers(leader) as callers:
        # More than may be in progress, since a connection that is kept open holds no place.
        kept = callers.open(server.MAX_REQUESTS // 2 + 50, get("/v1/none"))
        assert statuses(kept) == {404}
        idle = callers.open(2500) + callers.open(2500, b"GET /v1/status HTTP/1.1\r\nHost: ag")
        still_serves()
        assert all(caller.makefile("rb").read().endswith(b"}}") for caller in kept)
        assert {caller.recv(1) for caller in idle[:2500]} == {b""}
        assert len(list(Path(f"/proc/{leader.process.pid}/fd").iterdir())) < gate.MAX_WAITING + 100

    with Callers(leader) as callers:
        for reader in callers.open(400, get(route("jobs", noisy, "logs"))):
            with contextlib.suppress(ConnectionError):
                reader.recv(1)
        still_serves()
        callers.open(600, post(bytes(500_000), length=500_001))
        still_serves()
        assert len(leader.output(noisy)) == 8_000_000

    with Callers(leader) as callers:
        assert statuses(callers.open(50, post(bytes(3_000_000)))) == {413}
        assert statuses(callers.open(200, b"GET /" + b"a" * 100_000)) == {431}
        assert statuses(callers.open(500, b"\x16\x03\xff nonsense\r\n\r\n")) == {400}
        costly = json.dumps({"command": "a" * 120_000, "gpus": -1}).encode()
        assert statuses(callers.open(10, post(costly))) == {400}
        (eager,) = callers.open(1, get("/v1/status") * 5000)
        assert eager.makefile("rb").read(12) == b"HTTP/1.1 200"
        still_serves()

    with Callers(leader) as callers:
        array = leader.submit("true", array=300, gpus=1)
        seen = leader.await_job(array, lambda job: job["reason"])["revision"]
        waiters = callers.open(400, get(route("jobs", array, after=seen)))
        still_serves()
        leader.ctl("cancel", array)
        assert statuses(waiters) == {200}

    with Callers(leader) as callers:
        follow = get(route("jobs", quiet, "logs", follow=1))
        assert statuses(callers.open(server.MAX_REQUESTS // 2 + 50, follow)) == {200, 429}
    wait_for(lambda: call(leader, "GET", "/v1/status")[0] == 200, "room for a request")
    still_serves()

    for agent in cluster:
        news = lines_of(agent.log)[logged[agent] :]
        assert len(news) < 15 and not [line for line in news if "leader" in line], news
