"""`forward` and `run -it` from the laptop."""

import asyncio
import contextlib
import json
import os
import re
import signal
import socket
import sys
import termios

import aiohttp

from nodeagent.exec.keeper.processes import read_proc
from tests.agents.terminal import Terminal
from tests.system.testbed.interior import ROOT

JUPYTER = ROOT / ".venv-jupyter/bin/python"
TOKEN = "only-for-this-test"
FETCH = "import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1]).status)"


@contextlib.contextmanager
def in_terminal(person, *words):
    with contextlib.closing(Terminal()) as terminal:
        terminal.resize(30, 100)
        before = termios.tcgetattr(terminal.device)
        stdio = dict.fromkeys(("stdin", "stdout", "stderr"), terminal.device)
        yield terminal, person.spawn("setsid", "--wait", "nodeagentctl", *words, **stdio), before


def drop_logins(server, user):
    for pid in server.host.pids():
        if re.match(rf"sshd(-session)?: {user}".encode(), read_proc(pid, "cmdline")):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def gpus_held(lab):
    return [gpu["job"] for gpu in lab.gpu3.agent.node("gpu3")["gpus"] if gpu["job"]]


async def run_in_a_kernel(code):
    """As JupyterLab's page does it."""
    headers = {"Authorization": f"token {TOKEN}"}
    async with (
        asyncio.timeout(120),
        aiohttp.ClientSession("http://127.0.0.1:8888", headers=headers) as browser,
    ):
        assert "<title>JupyterLab" in await (await browser.get("/lab")).text()
        kernel = await (await browser.post("/api/kernels")).json()
        async with browser.ws_connect(f"/api/kernels/{kernel['id']}/channels") as channels:
            header = {"msg_id": "1", "msg_type": "execute_request", "version": "5.3", "session": ""}
            request = {"header": header, "parent_header": {}, "metadata": {}, "channel": "shell"}
            await channels.send_json(request | {"content": {"code": code, "silent": False}})
            while (reply := await channels.receive_json())["msg_type"] != "stream":
                assert reply["msg_type"] != "error", reply
    return reply["content"]["text"].strip()


def test_jupyterlab_answers_through_forward_and_only_to_its_owner(lab):
    assert JUPYTER.exists(), "run `make .venv-jupyter/has-jupyter`"
    alice, bob, on_gpu3 = lab.alice, lab.bob, ("run", "-d", "--node", "gpu3")
    jupyter = (JUPYTER, "-m", "jupyterlab", "--no-browser", "--LabApp.extension_manager=readonly")
    job = alice.out(*on_gpu3, "--gpus", 1, "-e", f"JUPYTER_TOKEN={TOKEN}", "--no-inherit", *jupyter)
    bobs = bob.out(*on_gpu3, "sleep", 600)
    try:
        forward = alice.spawn("nodeagentctl", "forward", job, 8888)
        line = forward.stdout.readline()
        assert line == f"127.0.0.1:8888 leads to port 8888 of job {job}, on gpu3.\n", (
            line or forward.stderr.read(),
            alice.out("logs", job),
        )
        code = "import os; print(os.getuid(), os.environ['NODEAGENT_NODE'], 6 * 7)"
        assert lab.laptop.host.call(asyncio.run, run_in_a_kernel(code)) == "2001 gpu3 42"

        for words in (("forward", job, "0:8888"), ("exec", job, "true")):
            refused = bob.ctl(*words)
            assert refused.returncode and "belongs to alice" in refused.stderr
        # Nor through a job of his own, to her port or to root's.
        for port in (8888, 22):
            refused = bob.ctl("forward", bobs, f"0:{port}")
            assert refused.returncode == 1 and "belongs to another program" in refused.stderr
        # Nor through her port on the machine that they share.
        fetch = ("sh", "-c", '"$0" -Ic "$1" http://localhost:8888/api 2>&1', sys.executable, FETCH)
        assert alice.run(*fetch).stdout == "200\n"
        assert "Connection reset" in bob.run(*fetch).stdout
    finally:
        alice.out("cancel", job)
        bob.out("cancel", bobs)
    assert forward.wait(60) == 0 and "has ended (cancelled)" in forward.stderr.read()


def test_a_terminal_and_a_port_ride_out_a_dropped_link_and_a_lost_host(lab):
    words = ("run", "-it", "--gpus", 2, "--node", "gpu3", "--name", "shell")
    with in_terminal(lab.alice, *words) as (terminal, user, modes):
        terminal.type("word=kept; busybox httpd -p 127.0.0.1:8000; echo $0 $USER $(stty size)\r")
        terminal.expect("/bin/bash alice 30 100")
        (job,) = set(gpus_held(lab))
        forward = lab.alice.spawn("nodeagentctl", "forward", "--json", job, "0:8000")
        port = json.loads(forward.stdout.readline())["local_port"]

        def answer():
            with lab.laptop.host.socket() as browser:
                browser.settimeout(90)
                browser.connect(("127.0.0.1", port))
                browser.sendall(b"GET /none HTTP/1.0\r\n\r\n")
                return browser.recv(12, socket.MSG_WAITALL)

        assert answer() == b"HTTP/1.1 404"
        # sshd closes the agent's socket, just as if the client had ended.
        drop_logins(lab.gpu1, "alice")
        terminal.expect("Reconnected")
        terminal.type("echo $word $((6 * 7))\r")
        terminal.expect("kept 42")

        assert json.loads(lab.alice.out("status", "--json"))["node"] == "gpu1"
        lab.gpu1.host.power_cut()
        terminal.type("echo $word $((7 * 7))\r")
        terminal.expect("kept 49")
        assert answer() == b"HTTP/1.1 404"

        terminal.type("exit 7\r")
        assert user.wait(60) == 7
        assert termios.tcgetattr(terminal.device) == modes
    # The client heard of the end from whichever host it uses, and gpu3 may hear later.
    assert (lab.gpu3.agent.await_state(job, "failed")["exit_code"], gpus_held(lab)) == (7, [])
    assert forward.wait(60) == 0


def test_a_client_that_is_killed_frees_its_gpus(lab):
    words = ("run", "-t", "--gpus", 1, "--node", "gpu3", "sh", "-c", "echo up; sleep 600")
    user = lab.alice.spawn("nodeagentctl", *words)
    assert user.stdout.readline() == "up\n"
    (job,) = gpus_held(lab)
    user.kill()
    ended = lab.gpu3.agent.await_state(job, "failed")
    assert (ended["reason"]["code"], gpus_held(lab)) == ("session_ended", [])
