"""The dashboard's proxy, and the routes made for it. tests/browser has the page itself."""

import http.client
import json
import signal
import socket
import time
from datetime import datetime
from urllib.parse import urlsplit

import pytest

from nodeagent.client.connection import route
from tests.agents.chores import cancel, formed
from tests.agents.rig import assert_refused
from tests.waiting import wait_for


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with formed(tmp_path_factory.mktemp("dashboard"), 1) as cluster:
        yield cluster[0]


def test_the_page_is_on_loopback_behind_a_token_and_can_only_look(agent):
    with agent.spawn_ctl("dashboard", "--port", 0) as window:
        try:
            url = urlsplit(window.stdout.readline().strip())
            token = url.query.removeprefix("token=")

            def visit(target, token=token, method="GET"):
                connection = http.client.HTTPConnection(url.netloc)
                connection.request(method, target, headers={"Authorization": f"Bearer {token}"})
                with connection.getresponse() as response:
                    return response.status, response.headers, response.read()

            status, headers, page = visit(f"/?{url.query}")
            assert (status, headers.get_content_type()) == (200, "text/html")
            assert "default-src 'none'" in headers["Content-Security-Policy"]
            assert b"function hostCard" in page and b"://" not in page
            assert json.loads(visit("/v1/status")[2])["cluster"] == "test"

            for wrong in ("", token[:-1], "é"):
                assert visit("/v1/status", wrong)[0] == 403
            for target in ("/", "/?token=%ff"):
                assert visit(target)[::2] == (403, page)
            closed = ("token", "ray/token", "backup", "jobs/a/exec?command=id", "jobs/a/files")
            for target in (*closed, "nodes/../token", "jobs/a%2Fexec"):
                assert visit(f"/v1/{target}")[0] == 404
            assert visit("/v1/jobs", method="POST")[0] == 501
            with socket.socket() as probe:
                assert url.hostname == "127.0.0.1" and probe.connect_ex(("127.0.0.2", url.port))
            assert_refused(agent.try_ctl("dashboard", "--port", url.port), str(url.port), "in use")
        finally:
            window.send_signal(signal.SIGINT)
        assert token not in window.communicate()[1]


def test_a_log_can_be_read_from_near_its_end_and_a_long_queue_from_its_start(agent):
    waiting = [agent.submit("true", gpus=1) for _ in range(3)]
    job = agent.submit("seq 5000; sleep 600")
    wait_for(lambda: agent.job(job)["state"] == "running" and "5000" in agent.output(job), "output")
    assert agent.output(job, tail=10) == "4999\n5000\n"
    listed = agent.client.get(route("jobs", unfinished=2, finished=0))
    assert [each["id"] for each in listed] == [waiting[0], job]

    cancel(agent, *waiting, job)
    assert agent.output(job, tail=10) == "4999\n5000\n"
    assert len(agent.output(job, tail=9000)) == 9000


def test_the_list_can_be_of_the_jobs_that_are_held_or_wait_for_others(agent):
    queued, held, gone = (agent.submit("true", gpus=1) for _ in range(3))
    dependent = agent.submit("true", after=[queued])
    for job in (held, gone):
        agent.client.post(route("jobs", job, "hold"))
    cancel(agent, gone)
    assert [job["id"] for job in agent.client.get(route("jobs", blocked=1))] == [held, dependent]
    cancel(agent, held, dependent, queued)


def test_the_status_has_the_leaders_time(agent):
    before = time.time() - 0.001
    with agent.client.open("GET", route("status")) as response:
        told = datetime.fromisoformat(response.headers["Nodeagent-Time"])
    assert before <= told.timestamp() <= time.time()


def test_the_log_of_an_attempt_before_the_last_five_is_read_from_its_host(agent):
    job = agent.submit('echo "try $NODEAGENT_ATTEMPT"; exec sleep 600', retries=9)
    for number in range(1, 7):
        wait_for(lambda number=number: agent.output(job) == f"try {number}\n", "the next attempt")
        if number < 6:
            agent.client.post(route("nodes", agent.name, "drain"), {"now": True})
            agent.await_state(job, "pending")
            agent.client.post(route("nodes", agent.name, "resume"))
    assert agent.output(job, attempt=1, tail=100) == "try 1\n"
    cancel(agent, job)
    assert agent.output(job, attempt=1) == "try 1\n"
