"""`exec` beside a container."""

import asyncio
import json
import os
import pwd
import signal
import subprocess
import time
from urllib.request import ProxyHandler, build_opener

import pytest

from nodeagent import frames
from nodeagent.client.connection import route
from tests.agents import broken_sessions
from tests.agents.broken_sessions import MIB, SLEEP, frame_of, piped, websocket
from tests.agents.rig import Cluster
from tests.agents.terminal import in_terminal
from tests.system.conftest import require
from tests.system.testbed import BUSYBOX, Network, start_engines
from tests.waiting import wait_for

DOCKER_DROPS_OUTPUT_AFTER = 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="module")
def pair(tmp_path_factory, folder):
    """A host to type on, and one with Docker."""
    require("ip", "nft", "nsenter", "dockerd", "containerd", "busybox")
    with Network() as network:
        reconciler, worker = network.add_hosts(2)
        start_engines([worker])
        cluster = Cluster(tmp_path_factory.mktemp("pair"))
        try:
            cluster.add(host=reconciler)
            cluster.add(host=worker, volumes=[f"{folder}:{folder}"])
            yield cluster.form()
        finally:
            cluster.close()


@pytest.fixture(scope="module")
def task(pair):
    return pair[0].start_sleeper(image=BUSYBOX)[0]


def test_a_terminal_is_hung_up_on_and_is_of_a_kind_that_images_know(pair, task, folder):
    assert broken_sessions.hang_up_on_a_terminal(pair[0], task, folder) == "xterm-256color"


def test_open_sessions_do_not_hold_up_a_stop(pair):
    assert broken_sessions.stop_under_open_sessions(pair[0], image=BUSYBOX) == (137, 137)


def test_a_token_is_of_use_only_to_the_user_who_was_given_it(pair, task):
    os.chmod(pair[0].socket, 0o666)
    # Another user cannot enter the folders above it.
    handle = os.open(pair[0].socket, os.O_PATH)
    path = f"/proc/self/fd/{handle}"

    async def resume_as(uid, token):
        os.seteuid(uid)
        try:
            async with websocket(path, route("sessions", token)) as socket:
                return await socket.receive_bytes()
        finally:
            os.seteuid(0)

    async def try_both():
        async with websocket(path, route("jobs", task, "exec", command=SLEEP, resumable=1)) as own:
            token = (await frame_of(own, frames.SESSION)).decode()
            assert b"no such session" in await resume_as(pwd.getpwnam("nobody").pw_uid, token)
            assert await resume_as(0, token) == frames.NEXT + b"0"

    try:
        asyncio.run(try_both())
    finally:
        os.close(handle)


def test_a_missing_command_is_127_and_is_not_output(pair, task):
    for program in ("nonesuch", "/bin/nonesuch"):
        result = pair[0].try_ctl("exec", task, program)
        assert (result.returncode, result.stdout) == (127, "") and program in result.stderr
    assert pair[0].try_ctl("exec", task, "/tmp").returncode == 126


def test_output_arrives_though_the_command_leaves_its_input_unread(pair, task):
    script = "head -c 500000 /dev/zero; exit 3"
    with (
        open("/dev/zero") as zero,
        piped(pair[0], "-i", task, "sh", "-c", script, stdin=zero) as it,
    ):
        assert (len(it.stdout.read()), it.wait(60)) == (500_000, 3)


def test_a_reader_that_is_behind_when_the_command_ends_loses_nothing(pair, task, folder):
    # It writes until every buffer on the way is full.
    script = f"""n=0; while timeout 1 dd if=/dev/zero bs=4096 count=16 2>&-; do n=$((n + 1)); done
        echo $n > {folder}/count; exit 7"""
    with piped(pair[0], task, "sh", "-c", script) as user:
        count = folder / "count"
        blocks = int(wait_for(lambda: count.exists() and count.read_text(), "full buffers"))
        time.sleep(DOCKER_DROPS_OUTPUT_AFTER + 1)
        assert len(user.stdout.read()) >= blocks * 65536 > MIB
        assert user.wait(60) == 7


def test_sessions_outlive_restarts_of_either_agent_and_of_both(pair, task, folder):
    broken_sessions.come_through_restarts(*pair, task, folder)


def test_run_it_gives_a_containers_own_command_a_terminal(pair):
    words = ("run", "-it", "--name", "shell", "--image", BUSYBOX, "--", "sh")
    with in_terminal(pair[0], *words, env={"TERM": "xterm-kitty"}) as (terminal, user):
        terminal.expect("# ")  # Its first output, which ends in no newline.
        terminal.type("word=kept; echo $TERM $(stty size)\r")
        terminal.expect("xterm-256color 30 100")
        pair[1].kill()
        terminal.expect("Reconnecting")
        pair[1].launch()
        terminal.type("\x10\r")  # Docker would keep Ctrl-P for itself.
        terminal.expect("xterm-256color 30 100", 2)
        terminal.type("echo $word > /tmp/made; exit 7\r")
        assert user.wait(60) == 7
    assert pair[0].job("shell")["exit_code"] == 7


def test_run_i_pipes_through_a_container(pair):
    data, script = os.urandom(3 * MIB), "cat; echo aside >&2; exit 3"
    words = ("run", "-i", "--image", BUSYBOX, "sh", "-c", script)
    with pair[0].spawn_ctl(*words, stdin=subprocess.PIPE, text=False) as user:
        assert (*user.communicate(data, 60), user.returncode) == (data, b"aside\n", 3)


@pytest.mark.parametrize("killed", ["client", pytest.param("holder", marks=pytest.mark.variant)])
def test_a_container_ends_with_its_session(pair, folder, killed):
    script = f"echo up; read x; : > {folder}/{killed}; sleep 600"
    flag, volume = "-i" if killed == "client" else "-t", f"--volume={folder}:{folder}"
    words = ("run", flag, "--name", killed, "--image", BUSYBOX, volume, "sh", "-c", script)
    with pair[0].spawn_ctl(*words, stdin=subprocess.PIPE) as user:
        try:
            assert user.stdout.readline() == "up\n"
            holder = max(broken_sessions.holders(pair[1]), key=lambda it: it.ticks)
            user.send_signal(signal.SIGSTOP)  # It would cancel the job.
            os.kill(user.pid if killed == "client" else holder.pid, signal.SIGKILL)
            ended = pair[0].await_job(killed, lambda job: job["ended_at"])
        finally:
            user.kill()
    assert ended["reason"]["code"] == "session_ended"
    assert not (folder / "client").exists(), "input that was cut off was taken for the whole"


@pytest.mark.parametrize("network", ["host", "inner"])
def test_forward_reaches_a_containers_own_loopback(pair, network):
    if network != "host":
        subnet = {"Config": [{"Subnet": "198.19.201.0/24"}]}
        pair[1].host.engine.request("POST", "/networks/create", {"Name": network, "IPAM": subnet})
    script = "echo hello > /tmp/page; exec httpd -f -p 127.0.0.1:8000 -h /tmp"
    job = pair[0].submit(script, image=BUSYBOX, network=network)
    with pair[0].spawn_ctl("forward", "--json", job, "0:8000") as user:
        try:
            url = f"http://localhost:{json.loads(user.stdout.readline())['local_port']}/page"
            assert build_opener(ProxyHandler({})).open(url, timeout=60).read() == b"hello\n"
        finally:
            pair[0].client.post(route("jobs", job, "cancel"))
        assert user.wait(60) == 0
