"""`forward`, between two agents on loopback."""

import asyncio
import contextlib
import hashlib
import json
import os
import shlex
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nodeagent.client import local_port
from nodeagent.client.connection import route
from nodeagent.client.local_port import LocalPort
from nodeagent.errors import Refusal
from nodeagent.exec.racing import first_of
from nodeagent.exec.tcp_sockets import listener_at
from tests.agents.forked_ctl import with_pipes
from tests.agents.rig import free_port
from tests.waiting import wait_for

SERVER = shlex.join([sys.executable, "-IS", str(Path(__file__).with_name("port_server.py"))])


def forwarding(agent, *words):
    return with_pipes(agent, "forward", "--json", *words)


def ask(port, request, host="127.0.0.1"):
    with socket.create_connection((host, port), 60) as connection:
        connection.sendall(request)
        connection.shutdown(socket.SHUT_WR)
        return connection.makefile("rb").read()


def fill(connection):
    """How much it takes before a second goes by in which it takes no more."""
    connection.settimeout(1)
    sent = 0
    with contextlib.suppress(TimeoutError):
        while sent < 2**30:
            sent += connection.send(bytes(2**16))
    connection.settimeout(60)
    return sent


def test_a_port_is_followed_from_the_queue_to_the_jobs_end(pair, tmp_path):
    port, go = free_port("127.0.0.1"), tmp_path / "go"
    # At first it is as if on another host, and leaves 127.0.0.1 to `forward`.
    script = f"""until [ -e {go}$NODEAGENT_ATTEMPT ]; do sleep .05; done
        exec {SERVER} 127.0.0.$((NODEAGENT_ATTEMPT == 1 ? 2 : 1)) {port}"""
    earlier, _ = pair[0].start_sleeper()
    job = pair[0].submit(script, node="n2", retries=2, after_any=[earlier])
    with forwarding(pair[0], job, port) as user:
        assert earlier in user.stderr.readline()
        pair[0].client.post(route("jobs", earlier, "cancel"))
        assert any(f"not listening on port {port} on n2" in line for line in user.stderr)
        Path(f"{go}1").touch()
        shown = json.loads(user.stdout.readline())
        assert shown == {"local_port": port, "port": port, "job": job, "rank": 0, "node": "n2"}
        assert ask(port, b"who\n") == b"n2 1"

        with contextlib.suppress(ConnectionResetError):
            ask(port, b"exit 1\n")
        wait_for(lambda: not listener_at("127.0.0.1", port), "the port to be left to the task")
        for attempt in (2, 3):
            Path(f"{go}{attempt}").touch()
        here = json.loads(user.stdout.readline())["local_port"]
        assert here != port

        blocks = [os.urandom(50_000) for _ in range(20)]
        with ThreadPoolExecutor(len(blocks)) as pool:
            digests = list(pool.map(lambda block: ask(here, b"digest\n" + block), blocks))
        assert digests == [hashlib.sha256(block).digest() for block in blocks]

        with socket.create_connection(("127.0.0.1", here)) as unread:
            unread.sendall(b"echo\n")
            sent = fill(unread)
            assert sent < 2**27
            unread.shutdown(socket.SHUT_WR)
            assert unread.makefile("rb").read() == bytes(sent)

        with pytest.raises(ConnectionResetError):
            ask(here, b"reset\n")
        ask(here, b"exit 1\n")
        assert ask(here, b"who\n") == b"n2 3"
        ask(here, b"exit 0\n")
        assert user.wait(60) == 0 and "has ended (succeeded)" in user.stderr.read()
    with forwarding(pair[0], job, port) as user:
        assert user.wait(60) == 1 and "has ended" in user.stderr.read()


def test_only_the_tasks_own_sockets_are_reached(pair):
    port = free_port("127.0.0.1")
    job = pair[0].submit(f"exec {SERVER} 127.0.0.2 {port}", node="n2")
    other, _ = pair[0].start_sleeper(node="n2")

    def refusal(job, port):
        try:
            pair[0].client.get(route("jobs", job, "ports", str(port)))
        except Refusal as refusal:
            return refusal.code

    wait_for(lambda: refusal(job, port) is None, "a server on one address to be found")
    assert refusal(other, port) == "foreign_port"
    assert refusal(other, 65536) == "bad_request"
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        assert refusal(job, stranger.getsockname()[1]) == "foreign_port"
        stranger.setblocking(False)
        with pytest.raises(BlockingIOError):
            stranger.accept()


def test_what_a_killed_forward_cuts_off_does_not_look_whole(pair):
    port = free_port("127.0.0.1")
    job = pair[0].submit(f"exec {SERVER} 127.0.0.1 {port}", node="n2")
    with forwarding(pair[0], job, f"0:{port}") as user:
        here = json.loads(user.stdout.readline())["local_port"]
        with socket.create_connection(("127.0.0.1", here), 60) as connection:
            connection.sendall(b"echo\n.")
            assert connection.recv(1) == b"."
            user.kill()
            with pytest.raises(ConnectionResetError):
                connection.recv(1)


def test_all_local_ports_together_stay_within_the_agents_limit(monkeypatch):
    monkeypatch.setattr(local_port, "MAX_CONNECTIONS", 1)
    steps = asyncio.Queue()

    async def handle(connection):
        steps.put_nowait("begun")
        await asyncio.sleep(0.05)
        steps.put_nowait("ended")

    async def two_connections():
        return [await steps.get() for _ in range(4)]

    async def serve(*ports):
        seen = asyncio.ensure_future(two_connections())
        await first_of(seen, *(port.serve(handle, print) for port in ports))
        return seen.result()

    with (
        LocalPort(0) as one,
        LocalPort(0) as other,
        socket.create_connection(("127.0.0.1", one.port)),
        socket.create_connection(("127.0.0.1", other.port)),
    ):
        assert asyncio.run(serve(one, other)) == ["begun", "ended"] * 2


def test_a_local_port_is_refused_if_localhost_might_lead_elsewhere():
    try:
        squatter = socket.create_server(("::1", 0), family=socket.AF_INET6)
    except OSError:
        pytest.skip("this machine has no IPv6")
    with squatter, pytest.raises(Refusal, match="Address already in use"):
        LocalPort(squatter.getsockname()[1])
