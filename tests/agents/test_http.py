"""The routes, as a script that knows only HTTP uses them."""

import contextlib
import http.client
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from nodeagent.socket_path import short_path
from tests.agents.rig import lines_of


def connect(agent):
    connection = http.client.HTTPConnection("localhost")
    connection.auto_open = False
    connection.sock = socket.socket(socket.AF_UNIX)
    with short_path(agent.socket) as name:
        connection.sock.connect(name)
    # With a time-out already set, connect would fail at a full queue, and not wait its turn.
    connection.sock.settimeout(60)
    return contextlib.closing(connection)


def ask(connection, method, path, body=None, headers=()):
    data = json.dumps(body) if isinstance(body, dict | list) else body
    connection.request(method, path, data, dict(headers))
    response = connection.getresponse()
    return response.status, json.load(response)


def call(agent, method, path, body=None, headers=()):
    with connect(agent) as connection:
        return ask(connection, method, path, body, headers)


def test_a_connection_carries_one_request_after_another(trio):
    with connect(trio[1]) as connection:
        for _ in range(2):
            assert ask(connection, "GET", "/v1/status")[0] == 200
            assert ask(connection, "POST", "/v1/jobs", "{" + " " * 300_000 + "}")[0] == 400
            assert ask(connection, "GET", "/v1/jobs/none")[0] == 404
        code, answer = ask(connection, "GET", "/v1/status", headers={"Long": "a" * 17_000})
        assert (code, answer["error"]["code"]) == (431, "too_large")


def test_requests_that_are_sent_together_are_answered_in_order(trio):
    pair = (
        b"GET /v2 HTTP/1.1\r\nHost: agent\r\n\r\n"
        b"POST /v1/jobs HTTP/1.1\r\nHost: agent\r\nContent-Length: 4\r\n\r\n{\n\n}"
    )
    last = b"GET /v1/status HTTP/1.1\r\nHost: agent\r\nConnection: close\r\n\r\n"
    with connect(trio[1]) as connection, connection.sock.makefile("rb") as answers:
        connection.sock.sendall(pair * 200 + last)
        assert re.findall(rb"HTTP/1.1 (\d+)", answers.read()) == [b"404", b"400"] * 200 + [b"200"]


def test_the_answer_says_so_when_it_is_a_connections_last(trio):
    with connect(trio[1]) as connection:
        connection.request("POST", "/v1/jobs", iter([b"{", b"}"]))
        response = connection.getresponse()
        assert response.getheader("Connection") == "close"
        assert json.load(response)["error"]["code"] == "invalid_job"


def test_status_has_its_promised_fields(trio):
    code, status = call(trio[1], "GET", "/v1/status")
    assert (code, status["cluster"], status["node"], status["quorum"]) == (200, "test", "n2", True)
    assert (status["leader"], status["head"]["name"], status["head"]["epoch"]) == ("n1", "n1", 1)
    node = status["nodes"][2]
    expected = {"name": "n3", "address": trio[2].bind, "state": "alive", "voter": True}
    expected |= {"head_priority": 1, "draining": False, "labels": {}}
    assert {key: node[key] for key in expected} == expected
    assert [(g["uuid"], g["model"], g["memory_mib"], g["healthy"]) for g in node["gpus"]] == [
        (gpu.uuid, gpu.model, gpu.memory_mib, True) for gpu in trio[2].nvidia_smi.gpus
    ]


def test_a_posted_job_is_there_at_once_on_every_node(trio):
    code, job = call(trio[2], "POST", "/v1/jobs", {"command": ["true"]})
    assert code == 201
    for agent in trio:
        assert call(agent, "GET", f"/v1/jobs/{job['id']}")[1]["id"] == job["id"]
        assert job["id"] in [each["id"] for each in call(agent, "GET", "/v1/jobs")[1]]


def test_one_idempotency_key_makes_one_job_whichever_nodes_are_asked(trio, tmp_path):
    body, key = {"command": f"echo ran >> {tmp_path}/runs"}, {"Idempotency-Key": "nightly"}
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda a: call(a, "POST", "/v1/jobs", body, key), trio.agents * 2))
    assert sorted(code for code, _ in answers) == [200] * 5 + [201]
    (job,) = {answer["id"] for _, answer in answers}
    trio[0].await_state(job, "succeeded")
    assert call(trio[1], "POST", "/v1/jobs", body, key)[1]["state"] == "succeeded"
    assert lines_of(tmp_path / "runs") == ["ran"]
    code, answer = call(trio[1], "POST", "/v1/jobs", {"command": ["false"]}, key)
    assert (code, answer["error"]["code"]) == (409, "key_reused")


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "code", "word"),
    [
        ("POST", "/v1/jobs", "{", 400, "bad_request", "JSON"),
        ("POST", "/v1/jobs", b"\xff\x00\xfe", 400, "bad_request", "JSON"),
        ("POST", "/v1/jobs", ["true"], 400, "bad_request", "object"),
        ("POST", "/v1/jobs", {}, 400, "invalid_job", "command"),
        ("POST", "/v1/jobs", {"command": ["true"], "gpu": 1}, 400, "invalid_job", "gpus"),
        ("POST", "/v1/jobs", {"command": ["true"], "gpus": -1}, 400, "invalid_job", "gpus"),
        ("POST", "/v1/jobs", {"command": ["true"], "upload": "0" * 64}, 404, "no_upload", "upload"),
        ("POST", "/v1/caps", {"owner": "alice", "gpu": 4}, 400, "bad_request", "gpus"),
        ("GET", "/v1/jobs/none", None, 404, "no_such_job", "none"),
        ("GET", "/v1/jobs?finished=some", None, 400, "bad_request", "finished"),
        ("GET", "/v2/status", None, 404, "not_found", "/v2/status"),
        ("DELETE", "/v1/status", None, 405, "method_not_allowed", "DELETE"),
    ],
)
def test_an_error_has_a_code_and_names_its_cause(trio, method, path, body, status, code, word):
    got, answer = call(trio[1], method, path, body)
    assert (got, answer["error"]["code"]) == (status, code)
    assert word in answer["error"]["message"]
