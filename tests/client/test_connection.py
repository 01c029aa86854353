"""Sockets and retries, against a server that fails on cue."""

import json
import os
import socket
import socketserver
import stat
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest

from nodeagent import frames
from nodeagent.client import Client, ClusterStatus, JobInfo, Refusal
from nodeagent.client.connection import AgentConnection
from nodeagent.client.download import download
from nodeagent.codec import Codec
from nodeagent.exec.transfer import Batch, FileEntry
from nodeagent.socket_path import short_path
from tests.agents.rig import environment

HANG_UP = "hang up"


class Scripted(BaseHTTPRequestHandler):
    """Takes its next answer from `script`: an error's code, HANG_UP, or a function that is called
    before it hangs up. After those, a job.
    """

    protocol_version = "HTTP/1.1"

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self, self.headers.get("Idempotency-Key")))
        step = self.server.script.pop(0) if self.server.script else None
        if callable(step):
            step(self)
        if step == HANG_UP or callable(step):
            self.close_connection = True
            return
        body = json.dumps({"error": {"code": step, "message": step}} if step else {"id": "a"})
        head = f"HTTP/1.1 {503 if step else 200} -\r\nContent-Length: {len(body)}"
        self.wfile.write(f"{head}\r\n\r\n{body}".encode())

    do_GET = do_POST = answer


@pytest.fixture
def server(tmp_path):
    with short_path(path := str(tmp_path / "agent.sock")) as name:
        server = socketserver.ThreadingUnixStreamServer(name, Scripted)
    server.path, server.script, server.requests, server.daemon_threads = path, [], [], True
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    with server:
        yield server
        server.shutdown()


def sockets_and_keys(server):
    return tuple(len(set(column)) for column in zip(*server.requests, strict=True))


def test_one_socket_carries_every_call_but_not_a_forked_childs(server):
    client = Client(server.path)
    server.script = ["no_such_job"]
    with pytest.raises(Refusal):
        client.job("a")
    client.submit(command=["true"]).cancel()
    assert sockets_and_keys(server)[0] == 1
    if (child := os.fork()) == 0:
        try:
            client.status()
            client.close()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    client.status()
    assert (len(server.requests), sockets_and_keys(server)[0]) == (5, 2)


def test_a_socket_with_an_unread_answer_is_not_used_again(server):
    connection = AgentConnection(server.path)
    with connection.open("GET", "/") as response:
        response.read(1)
    assert connection.get("/") == {"id": "a"} and sockets_and_keys(server)[0] == 2


def test_a_request_is_repeated_unasked_only_if_that_is_harmless(server):
    connection = AgentConnection(server.path)
    connection.get("/")
    server.script = [HANG_UP]
    assert connection.get("/") == {"id": "a"}
    server.script = [HANG_UP]
    with pytest.raises(Refusal, match="went away"):
        connection.post("/")
    assert len(server.requests) == 4


def test_every_try_of_one_submission_has_the_same_key(server):
    client = Client(server.path)
    server.script = [HANG_UP, "no_quorum", "outcome_unknown"]
    assert client.submit(command=["true"]).id == "a"
    assert (len(server.requests), sockets_and_keys(server)[1]) == (4, 1)
    client.submit(command=["true"])
    assert sockets_and_keys(server)[1] == 2


@pytest.mark.parametrize(
    ("first", "code"),
    [
        ("no_quorum", "no_quorum"),
        ("queue_full", "queue_full"),
        (HANG_UP, "outcome_unknown"),
        ("outcome_unknown", "outcome_unknown"),
    ],
)
def test_a_submission_that_may_have_arrived_is_never_called_failed(
    server, monkeypatch, first, code
):
    monkeypatch.setattr("nodeagent.client.connection.AGENT_RETURNS_WITHIN", 0.1)
    server.script = [first, *["no_quorum"] * 100]
    with pytest.raises(Refusal) as caught:
        Client(server.path).submit(command=["true"])
    assert caught.value.code == code


def test_a_submission_that_close_cuts_off_may_have_arrived_and_waits_for_nothing(server, caplog):
    client = Client(server.path)
    client.status()
    server.script = [lambda request: client.close()]
    with pytest.raises(Refusal) as caught:
        client.submit(command=["true"])
    assert caught.value.code == "outcome_unknown" and "waiting" not in caplog.text


def test_a_call_that_close_cuts_off_does_not_say_that_the_agent_is_away(server, caplog):
    client = Client(server.path)
    server.script = [lambda request: client.close()]
    with pytest.raises(Refusal) as caught:
        client.status()
    assert caught.value.code == "closed" and not caplog.text


def test_a_call_that_fails_after_an_hour_of_work_is_still_tried_again(server, monkeypatch):
    hours = []
    clock = SimpleNamespace(monotonic=lambda: 3600 * len(hours), sleep=time.sleep)
    monkeypatch.setattr("nodeagent.client.connection.time", clock)
    server.script = [hours.append]
    assert Client(server.path).job("a").id == "a"


def test_a_frozen_agent_whose_queue_is_full_does_not_hold_a_call_for_ever(tmp_path):
    with socket.socket(socket.AF_UNIX) as frozen, socket.socket(socket.AF_UNIX) as queued:
        with short_path(path := str(tmp_path / "agent.sock")) as name:
            frozen.bind(name)
            frozen.listen(0)
            queued.connect(name)
        with pytest.raises(Refusal) as caught, AgentConnection(path).open("GET", "/", timeout=0.1):
            pass
    assert caught.value.code == "agent_silent"


def test_a_copy_that_stalls_blames_the_agent_and_not_the_disk(server, tmp_path):
    def begin_and_stall(request):
        batch = Codec(Batch).encode(Batch((FileEntry((), stat.S_IFDIR | 0o755),)))
        header = frames.LOG_HEADER.pack(frames.STDOUT, 0, len(batch))
        request.wfile.write(b"HTTP/1.1 200 -\r\n\r\n" + header + batch)
        request.rfile.read()

    server.script = [begin_and_stall]
    with pytest.raises(Refusal) as caught:
        download(AgentConnection(server.path), "a", 0, None, "", str(tmp_path / "copy"), timeout=1)
    assert caught.value.code == "agent_silent" and os.listdir(tmp_path) == ["agent.sock"]


def test_a_path_with_no_agent_is_refused_without_waiting(tmp_path, caplog):
    with pytest.raises(Refusal) as caught:
        Client(tmp_path / "absent").status()
    assert caught.value.code == "no_agent" and not caplog.text


def test_answers_of_other_releases_do_no_harm():
    task = {"rank": 0, "state": "hibernating", "colour": "red"}
    job = JobInfo.from_json({"id": "a", "state": "held", "tasks": [task], "queue_position": 3})
    assert (job.state, job.ended, job.outcome, job.erased) == ("held", False, None, False)
    assert (job.tasks[0].results, job.raw["queue_position"]) == (None, 3)
    assert JobInfo.from_json({"state": "expired", "ended_at": "2030-01-01T00:00:00Z"}).outcome
    assert ClusterStatus.from_json({"head": None, "nodes": [{"new": {}}]}).work_known


def modules_after(program):
    program += "; import sys; print(*sys.modules, file=sys.stderr)"
    ran = subprocess.run(
        [sys.executable, "-c", program], env=environment(), capture_output=True, check=True
    )
    return set(ran.stderr.decode().split())


def test_the_client_imports_only_the_standard_library_until_it_submits(server):
    program = f"from nodeagent.client import Client; Client({server.path!r}).job('a').info()"
    added = modules_after(program) - modules_after("pass")
    assert {name.split(".")[0] for name in added} - sys.stdlib_module_names == {"nodeagent"}
    ours = {name.split(".")[1] for name in added if name.startswith("nodeagent.")}
    assert ours == {"client", "errors", "frames", "socket_path", "wording"}
