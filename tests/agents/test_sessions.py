"""`exec` through restarts of the agents, and its WebSocket."""

import asyncio
import contextlib
import os
import signal
import subprocess

import pytest

from nodeagent import frames
from nodeagent.client.connection import route
from tests.agents import broken_sessions
from tests.agents.broken_sessions import SLEEP, frame_of, holders, piped, websocket
from tests.agents.rig import is_running
from tests.agents.terminal import in_terminal
from tests.waiting import wait_for


@pytest.fixture(scope="module")
def task(pair):
    return pair[0].start_sleeper(node="n2")[0]


def await_exec(agent, job):
    agent.await_socket()

    def accepted():
        return agent.try_ctl("exec", job, "true").returncode == 0

    wait_for(accepted, "exec to work again")


def test_sessions_outlive_restarts_of_either_agent_and_of_both(pair, task, tmp_path):
    broken_sessions.come_through_restarts(*pair, task, tmp_path)
    await_exec(pair[0], task)


def test_ctrl_c_gives_up_reconnecting_and_a_session_that_is_gone_says_so(pair, task):
    agent = pair[1]
    with (
        in_terminal(agent, "exec", "-it", task, "--", *SLEEP) as (terminal, user),
        piped(agent, task, "--", *SLEEP) as other,
    ):
        terminal.expect("\n")
        pids = [int(terminal.screen), int(other.stdout.readline())]
        agent.kill()
        terminal.expect("Ctrl-C gives up")
        terminal.type("\x03")
        terminal.expect("The command is ended within 10 minutes")
        assert user.wait(60) == 130 and all(map(is_running, pids))
        for holder in holders(agent):
            os.kill(holder.pid, signal.SIGKILL)
        wait_for(lambda: not any(map(is_running, pids)), "the commands to end with their holders")
        agent.launch()
        assert other.wait(60) == 125 and b"no such session" in other.stderr.read()
    await_exec(agent, task)
    wait_for(lambda: not os.listdir(agent.state / "exec/sessions"), "their sockets to be removed")


def test_a_terminal_is_hung_up_on_when_its_client_ends(pair, task, tmp_path):
    assert broken_sessions.hang_up_on_a_terminal(pair[0], task, tmp_path) == "xterm-kitty"


def test_open_sessions_do_not_hold_up_a_stop(pair):
    assert broken_sessions.stop_under_open_sessions(pair[0]) == (129, 137)


def test_a_client_that_asks_for_no_resuming_gets_only_the_first_releases_frames(pair, task):
    async def converse():
        target = route("jobs", task, "exec", command=["sh", "-c", "cat; exit 4"], stdin=1)
        async with websocket(pair[0].socket, target) as socket:
            for frame in (b"0hello", b"0"):
                await socket.send_bytes(frame)
            return [message.data async for message in socket if message.data != frames.STDOUT]

    assert asyncio.run(converse()) == [b"1hello", b"x4"]


def test_a_client_that_ignores_the_window_loses_its_session(pair, task):
    async def flood():
        target = route("jobs", task, "exec", command=SLEEP, stdin=1, resumable=1)
        async with websocket(pair[0].socket, target) as socket:
            await frame_of(socket, frames.SESSION)
            await socket.send_bytes(frames.ACK + b"0")
            pid = int(await frame_of(socket, frames.STDOUT))
            for _ in range(32):
                await socket.send_bytes(frames.STDIN + bytes(65536))
            assert b"more than a window" in await frame_of(socket, frames.ERROR)
            return pid

    pid = asyncio.run(flood())
    wait_for(lambda: not is_running(pid), "the command to end")


def test_a_host_that_cannot_hold_a_session_still_runs_its_command(pair, task):
    wait_for(lambda: not holders(pair[1]), "earlier sessions to end")
    folder = pair[1].state / "exec/sessions"
    with contextlib.suppress(FileNotFoundError):
        folder.rmdir()
    folder.touch()
    data = os.urandom(3_000_000)
    try:
        with piped(pair[0], "-i", task, "cat", stdin=subprocess.PIPE) as cat:
            assert (*cat.communicate(data), cat.returncode) == (data, b"", 0)
    finally:
        folder.unlink()


def test_input_that_does_not_block_is_waited_for(pair, task):
    theirs, ours = os.pipe()
    os.set_blocking(theirs, False)
    with piped(pair[0], "-i", task, "--", "sh", "-c", "echo up; cat", stdin=theirs) as user:
        os.close(theirs)
        with open(ours, "wb") as pipe:
            assert user.stdout.readline() == b"up\n"
            pipe.write(b"late")
        assert user.communicate(timeout=60) == (b"late", b"")
