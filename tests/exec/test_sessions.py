"""Commands beside a process task, and the health checks that use them."""

import http.server
import os
import socket
import threading

import pytest

from nodeagent.errors import Refusal
from nodeagent.exec import health
from nodeagent.model.launch import HealthCheck
from nodeagent.model.reports import Ending
from tests.exec.rig import is_alive, job
from tests.waiting import wait_for


@pytest.fixture
def task(rig, gpus):
    key = rig.start(job("sleep 600", env={"A": "task"}, workdir=str(rig.folder), gpus=gpus[1:]))
    rig.running(key)
    return key


def test_a_command_shares_the_tasks_environment_and_folder(rig, task):
    script = "echo $A $B $CUDA_VISIBLE_DEVICES $PWD; cat; echo err >&2; exit 3"
    answer = rig.exec(task, script, env={"B": "extra"})
    assert answer == (3, f"task extra 1 {rig.folder}\n".encode(), b"err\n")
    assert rig.log(task) == b""


def test_much_input_passes_through(rig, task):
    data = os.urandom(2_000_000)
    assert rig.exec(task, "cat", feed=data) == (0, data, b"")
    assert rig.exec(task, "exit 1", feed=data)[0] == 1


def test_a_missing_command_is_127(rig, task):
    assert rig.exec(task, ("nonesuch",)) == (127, b"", b"nonesuch: command not found\n")


def test_a_terminal_has_a_size_and_can_be_interrupted(rig, task):
    script = "stty -echo; stty size; read _; stty size; exec sleep 600"
    session = rig.wait(rig.executor.open_exec(task, ("sh", "-c", script), (24, 80), True, {}))

    def line():
        said = b""
        while not said.endswith(b"\n"):
            said += rig.wait(session.read())[1]
        return said

    assert line() == b"24 80\r\n"
    rig.wait(session.resize(50, 132))
    rig.wait(session.write(b"\n"))
    assert line() == b"50 132\r\n"
    # The shell may swallow an interrupt that comes just before its exec.
    wait_for(lambda: rig.wait(session.write(b"\x03")) or session._exited.is_set(), "the interrupt")
    assert rig.wait(session.wait()) == 130
    rig.wait(session.close())


@pytest.mark.parametrize("ended_by", ["close", "task"])
def test_a_command_ends_with_its_session_or_its_task(rig, task, ended_by):
    command = ("sh", "-c", "sleep 600 & echo $!; wait")
    session = rig.wait(rig.executor.open_exec(task, command, None, False, {}))
    pid = int(rig.wait(session.read())[1])
    if ended_by == "task":
        rig.stop(task)
        rig.ended(task)
        assert not is_alive(pid) and rig.wait(session.wait()) == 143
        with pytest.raises(Refusal, match="not running"):
            rig.exec(task, "true")
    rig.wait(session.close())
    wait_for(lambda: not is_alive(pid), "the command's end")


def service(**check):
    return job("sleep 600", service=True, health=HealthCheck(**{"interval": 0.02, **check}))


def test_a_service_with_no_check_is_ready_after_a_while(rig, monkeypatch):
    monkeypatch.setattr(health, "READY_AFTER_SECONDS", 0.1)
    key = rig.start(job("sleep 600", service=True))
    rig.until(key, lambda report: report.ready)
    assert rig.restart()[key].ready


def test_failures_count_once_the_check_has_passed(rig):
    well, asked = rig.folder / "well", rig.folder / "asked"
    asked.touch()
    script = f"echo >> {asked}; test -e {well} || {{ echo no model; exit 2; }}"
    key = rig.start(service(command=("sh", "-c", script), failures=2))
    wait_for(lambda: asked.stat().st_size > 3, "checks in the start period")
    assert not rig.running(key).ready
    well.touch()
    rig.until(key, lambda report: report.ready)
    well.unlink()
    report = rig.ended(key)
    assert (report.ending, report.reason.code) == (Ending.KILLED, "unhealthy")
    assert "no model" in report.reason.message


def test_a_check_that_hangs_fails(rig):
    report = rig.run(service(command=("sleep", "600"), timeout=0.05, start_period=0))
    assert "did not end" in report.reason.message


def test_a_port_must_accept_connections(rig):
    with socket.create_server(("127.0.0.1", 0)) as server:
        key = rig.start(service(port=server.getsockname()[1]))
        rig.until(key, lambda report: report.ready)
    assert "Connection refused" in rig.ended(key).reason.message


def test_a_path_must_answer_below_400(rig):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(204 if self.path == "/well" else 503)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        well = rig.start(service(port=server.server_port, path="/well"))
        ill = rig.start(service(port=server.server_port, path="/ill", start_period=0))
        rig.until(well, lambda report: report.ready)
        assert "status 503" in rig.ended(ill).reason.message
        server.shutdown()
