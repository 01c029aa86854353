"""Who can get into a Ray cluster, and by which ports.

RAY_VENV may name an older Ray. One before 2.52 has no token, so only the ports keep it closed.
"""

import json
import re
import shlex
import sys

from nodeagent.exec.keeper import processes
from tests.agents.rig import assert_refused
from tests.system.ray.rig import PATIENCE, VENV, start_commands
from tests.system.ray.test_owner import close_the_way_to_the_state_folder
from tests.system.testbed.sshd import USER

ASK_THE_AGENT = """
import socket, sys
agent = socket.socket(socket.AF_UNIX)
agent.connect("/run/nodeagent/agent.sock")
agent.sendall(f"GET {sys.argv[1]} HTTP/1.1\\r\\nHost: agent\\r\\n\\r\\n".encode())
print(agent.recv(12).split()[1].decode())
"""
FETCH = """
import http.client, sys
connection = http.client.HTTPConnection(sys.argv[1], int(sys.argv[2]), timeout=60)
headers = {"Authorization": f"Bearer {sys.argv[3]}", "User-Agent": "test"}
connection.request("GET", "/api/version", headers=headers)
print(connection.getresponse().read())
"""


def reaches_dashboard(host, address, port, token):
    done = host.run(sys.executable, "-c", FETCH, address, port, token, check=False)
    return "ray_version" in done.stdout


def listening(server, port):
    rows = server.host.run("ss", "-Hltn", f"sport = :{port}").stdout.splitlines()
    return {row.split()[3].rpartition(":")[0] for row in rows}


def test_only_named_users_get_in_and_no_port_is_wider_than_rays_own(lab):
    head, other = lab.add_servers(2, group="users")
    for server in (head, other):
        server.host.run("usermod", "--append", "--groups", "users", USER)
        for name in ("ann", "bob"):
            server.host.run("useradd", "--create-home", "--groups", "users", name)
    lab.join()
    for server in (head, other):
        close_the_way_to_the_state_folder(lab, server)
    commands = start_commands(head="")
    commands["worker_start_ray_commands"].append("false --password=hunter2")
    lab.try_apply(nodeagent={"users": ["ann"]}, **commands)
    lab.await_ray(lambda ray: ray["head"] and ray["workers"]["ready"] == 2, "Ray")
    token = other.agent.ctl("ray", "token")

    def ctl(user, words):
        return other.shell(f"nodeagentctl {words}", user, check=False, timeout=PATIENCE)

    assert [ctl(user, "ray token").stdout.strip() for user in (USER, "ann")] == [token, token]
    driver = ctl("ann", "ray submit -d -- id -un").stdout.strip()
    other.agent.await_state(driver, "succeeded", PATIENCE)
    assert other.agent.output(driver) == f"{USER}\n"
    for words, code in (("ray token", 1), ("ray env", 1), ("ray submit -- id", 125)):
        assert_refused(ctl("bob", words), "users: [bob]", code=code)
    for port in ("dashboard", "client"):
        ask = f"python3 -c {shlex.quote(ASK_THE_AGENT)} /v1/ray/ports/{port}"
        assert [other.shell(ask, user).stdout for user in ("ann", "bob")] == ["200\n", "403\n"]
    for job in (driver, other.agent.job("lab-worker")["id"]):
        assert ctl("bob", f"logs {job}").returncode == 1
    shown = "".join(ctl("bob", f"{it} --json").stdout for it in ("status", "ray status", "jobs"))
    assert "exited with 1" in shown and token not in shown and "hunter2" not in shown
    assert "hunter2" in other.agent.try_ctl("ray", "status", "--json").stdout

    arguments = b" ".join(processes.read_proc(pid, "cmdline") for pid in head.host.pids())
    assert b"gcs_server" in arguments and token.encode() not in arguments
    assert not re.search(rb"password=[0-9a-f]{64}", arguments)

    for server in (head, other):
        assert reaches_dashboard(server.host, "127.0.0.1", 8265, token)
        assert listening(server, 8265) == {"127.0.0.1"}
        assert listening(server, 10001) == {"127.0.0.1", "127.0.0.2", server.address}
    assert listening(head, 6380) in ({"*"}, {"0.0.0.0"}), "6379 is wider than Ray's own GCS"
    for host in (lab.room.laptop.host, other.host):
        assert not reaches_dashboard(host, head.address, 6382, token)
    # With no RAY_API_SERVER_ADDRESS, Ray's tools ask the GCS where the dashboard is.
    script = 'eval "$(nodeagentctl ray env)"; unset RAY_API_SERVER_ADDRESS; '
    script += f"{VENV}/bin/ray list nodes --format json"
    assert len(json.loads(other.shell(script, "ann", timeout=PATIENCE).stdout)) == 3

    raylets = lab.workers()
    lab.try_apply(nodeagent={"users": ["bob"]}, **commands)
    assert [ctl(user, "ray token").returncode for user in ("ann", "bob")] == [1, 0]
    assert lab.workers() == raylets
