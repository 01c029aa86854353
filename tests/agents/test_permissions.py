"""Every route of the API, called by a user who is no admin."""

import contextlib
import http.client
import os
import pwd
import re
import socket
from unittest.mock import Mock

import pytest

from nodeagent import features
from nodeagent.api.server import core_routes
from nodeagent.client.connection import route
from nodeagent.model.permissions import Who
from tests.agents.test_http import ask

OPEN_TO_ANYONE = {
    "GET /v1/dashboard",
    "GET /v1/doctor",
    "GET /v1/events",
    "GET /v1/jobs",
    "GET /v1/jobs/{job}",
    "GET /v1/jobs/{job}/grid",
    "GET /v1/jobs/{job}/tasks",
    "GET /v1/me",
    "GET /v1/members",
    "GET /v1/nodes/{node}",
    "GET /v1/policy",
    "GET /v1/pools/{pool}",
    "DELETE /v1/ray",
    "GET /v1/ray",
    "GET /v1/ray/ports/{port}",
    "GET /v1/ray/token",
    "GET /v1/results",
    "GET /v1/ssh-keys",
    "GET /v1/status",
    "GET /v1/usage",
    "GET /v1/usage/series",
    "POST /v1/apply",
    "POST /v1/batches",
    "POST /v1/cancel-mine",
    "POST /v1/jobs",
    "POST /v1/ray/drivers",
    "POST /v1/uploads",
    "POST /v1/uploads/search",
    "POST /v1/uploads/{base}/delta",
    "POST /v1/uploads/{base}/offsets",
    "PUT /v1/ray",
}
OPEN_TO_A_JOBS_OWNER = {
    "DELETE /v1/jobs/{job}/results",
    "GET /v1/jobs/{job}/attach",
    "GET /v1/jobs/{job}/exec",
    "GET /v1/jobs/{job}/files",
    "GET /v1/jobs/{job}/logs",
    "GET /v1/jobs/{job}/ports/{port}",
    "GET /v1/jobs/{job}/results",
    "GET /v1/sessions/{token}",
    "POST /v1/jobs/{job}/cancel",
    "POST /v1/jobs/{job}/files",
    "POST /v1/jobs/{job}/hold",
    "POST /v1/jobs/{job}/priority",
    "POST /v1/jobs/{job}/release",
    "POST /v1/jobs/{job}/rerun",
    "POST /v1/jobs/{job}/sshd",
    "POST /v1/jobs/{job}/tasks/cancel",
}
POOL = {"kind": "pool", "name": "rack", "hosts": ["gpu-01"], "start": "true", "stop": "true"}
BODIES = {"POST /v1/pools": POOL | {"max": 0}, "POST /v1/caps": {"gpus": 1}}
BODIES["POST /v1/policy"] = {"max_timeout": "1h"}

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root to call as another user")


def routes_for(who):
    """Declaring a route asks nothing of the agent's parts."""
    every = [*core_routes(Mock(), Mock()), *features.routes(Mock(), Mock())]
    return {
        f"{each.method} {re.sub(r':[^}]*', '', each.path)}"
        for each in every
        if each.permission.who is who
    }


def call_as_nobody(agent, method, path, body=None):
    """The kernel names the user who connected. That user cannot enter the test's folder."""
    os.chmod(agent.socket, 0o666)
    with contextlib.closing(http.client.HTTPConnection("agent")) as connection:
        connection.auto_open = False
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(60)
        descriptor = os.open(agent.socket, os.O_PATH)
        os.seteuid(pwd.getpwnam("nobody").pw_uid)
        try:
            connection.sock.connect(f"/proc/self/fd/{descriptor}")
        finally:
            os.seteuid(0)
            os.close(descriptor)
        return ask(connection, method, path, body)


def what_admins_can_change(agent):
    status = agent.status()
    return {
        "token": agent.client.get(route("token")),
        "events": agent.client.get(route("events")),
        "nodes": [(node["name"], node["state"], node["draining"]) for node in status["nodes"]],
        "pools": [(pool["name"], pool["max"]) for pool in status["pools"]],
        **{key: status[key] for key in ("cluster", "head", "gpu_caps", "ray")},
    }


def test_the_routes_that_need_no_admin_are_exactly_these():
    assert routes_for(Who.ANYONE) == OPEN_TO_ANYONE
    assert routes_for(Who.OWNER) == OPEN_TO_A_JOBS_OWNER


@as_root
def test_each_route_for_admins_refuses_anyone_else_and_changes_nothing(cluster):
    (agent,) = cluster.form(1, gpus=1)
    agent.client.post(route("pools"), POOL | {"min": 0})
    assert call_as_nobody(agent, "GET", "/v1/status")[0] == 200
    before = what_admins_can_change(agent)

    assert routes_for(Who.ADMIN)
    for name in sorted(routes_for(Who.ADMIN)):
        method, path = name.format(node=agent.name, pool=POOL["name"], gpu=0, user="a").split()
        status, answer = call_as_nobody(agent, method, path, BODIES.get(name))
        assert (name, status, answer["error"]["code"]) == (name, 403, "forbidden")
        assert answer["error"]["message"].startswith("Only an admin may ")
        assert what_admins_can_change(agent) == before, name
