"""What `exec` sessions must come through, beside a process or a container alike."""

import asyncio
import contextlib
import hashlib
import os
import subprocess
import threading

import aiohttp

from nodeagent.client.connection import route
from nodeagent.exec.keeper import processes
from tests.agents.terminal import in_terminal
from tests.waiting import wait_for

MIB = 1024**2
SLEEP = ("sh", "-c", "echo $$; exec sleep 600")


def holders(agent):
    mark = os.fsencode(f"\0{agent.state}/exec/sessions/")
    return [each for each in processes.living() if mark in processes.read_proc(each.pid, "cmdline")]


@contextlib.contextmanager
def piped(agent, *words, **options):
    with agent.spawn_ctl("exec", *words, **{"text": False, "bufsize": 0, **options}) as user:
        try:
            yield user
        finally:
            user.kill()


@contextlib.asynccontextmanager
async def websocket(path, target):
    async with (
        asyncio.timeout(60),
        aiohttp.ClientSession(connector=aiohttp.UnixConnector(path)) as client,
        client.ws_connect(f"http://agent{target}") as socket,
    ):
        yield socket


async def frame_of(socket, kind):
    while (frame := await socket.receive_bytes())[:1] != kind:
        pass
    return frame[1:]


def read_exactly(pipe, size):
    data = bytearray()
    while len(data) < size and (more := pipe.read(size - len(data))):
        data += more
    return bytes(data)


def come_through_restarts(reconciler, worker, job, folder):
    """The task's agent is killed, the user's is stopped, and then both, the other way round.

    The commands see `folder` at the same path.
    """
    data = os.urandom(16 * MIB)
    (folder / "big").write_bytes(data)
    pause = f"echo up; until [ -e {folder}/go ]; do sleep .1; done"
    late = f"{pause}; echo out; echo err >&2; touch {folder}/gone; exit 9"
    with (
        in_terminal(reconciler, "exec", "-it", job, "--", "sh") as (terminal, shell),
        piped(reconciler, "-i", job, "cat", stdin=subprocess.PIPE) as echoing,
        piped(reconciler, job, "cat", folder / "big") as copying,
        piped(reconciler, job, "--", "sh", "-c", late) as ending,
    ):

        def feed():
            with contextlib.suppress(BrokenPipeError), echoing.stdin:
                rest = memoryview(data)
                while rest:
                    rest = rest[echoing.stdin.write(rest) :]

        threading.Thread(target=feed, daemon=True).start()
        terminal.type("word=kept; echo $((6 * 7))\r")
        terminal.expect("42")
        assert ending.stdout.readline() == b"up\n"
        echoed, copied = b"", b""
        breaks = ([worker.kill], [reconciler.stop], [worker.stop, reconciler.kill])
        for number, steps in enumerate(breaks, 1):
            # Both have more on its way than any buffer holds.
            echoed += read_exactly(echoing.stdout, 2 * MIB)
            copied += read_exactly(copying.stdout, 2 * MIB)
            for step in steps:
                step()
            terminal.expect("Reconnecting; Ctrl-C gives up.", number)
            terminal.resize(40 + number, 120)
            terminal.type("echo $word $(stty size)\r")
            if number == len(breaks):
                (folder / "go").touch()
                wait_for((folder / "gone").exists, "a command to end with no agent")
            for step in steps:
                step.__self__.launch()
            terminal.expect(f"kept {40 + number} 120")
        terminal.type("exit 5\r")
        assert shell.wait(60) == 5
        assert terminal.screen.count(b"kept 41 120") == 1
        assert terminal.screen.count(b"Reconnected") >= len(breaks)
        for user, first in ((echoing, echoed), (copying, copied)):
            whole = first + user.stdout.read()
            assert (user.wait(60), len(whole)) == (0, len(data)), user.stderr.read()
            assert hashlib.sha256(whole).digest() == hashlib.sha256(data).digest()
        out, err = ending.communicate(timeout=60)
        assert (ending.returncode, out, err.count(b"err\n")) == (9, b"out\n", 1)
    wait_for(lambda: not holders(worker), "the holders to end")


def hang_up_on_a_terminal(reconciler, job, folder):
    """A client that is told to end gives its command SIGHUP, as closing a window would."""
    script = f"trap 'touch {folder}/saved; exit' HUP; echo $TERM; while :; do sleep .05; done"
    words = ("exec", "-it", job, "--", "sh", "-c", script)
    with in_terminal(reconciler, *words, env={"TERM": "xterm-kitty"}) as (terminal, user):
        # Any line would not do: the client prints one of its own when a host is slow.
        terminal.expect("xterm")
        terminal.expect("\n")
        user.terminate()
        assert user.wait(60) == 143
    wait_for((folder / "saved").exists, f"the command to hear of it, after {terminal.screen!r}")
    return terminal.screen.decode().strip()


def stop_under_open_sessions(reconciler, **keys):
    """Gives the sessions' exit codes. None of their commands would end at SIGTERM."""
    job, _ = reconciler.start_sleeper(stop_grace="1h", **keys)
    deaf = "trap '' TERM HUP; echo up; sleep 600"
    with (
        in_terminal(reconciler, "exec", "-it", job, "sh") as (terminal, shell),
        piped(reconciler, job, "sh", "-c", deaf) as other,
    ):
        terminal.type("echo $((6 * 7))\r")
        terminal.expect("42")
        assert other.stdout.readline() == b"up\n"
        reconciler.client.post(route("jobs", job, "cancel"))
        reconciler.await_state(job, "cancelled")
        return shell.wait(60), other.wait(60)
