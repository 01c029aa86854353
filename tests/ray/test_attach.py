"""The way from `ray attach`'s job to a shell, with a worker's socket but no Ray and no agent."""

import asyncio
import contextlib
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from nodeagent.exec.keeper.processes import read_proc
from nodeagent.ray.attachment import ATTACH, offered
from nodeagent.ray.config import FOLDER_VARIABLE, VARIABLE, Part, PartConfig, RayCluster
from nodeagent.ray.folder import RayFolder
from nodeagent.ray.parts import inside
from nodeagent.ray.parts.driver_socket import DriverSocket
from nodeagent.ray.parts.sandbox import Invocation
from tests.agents.rig import environment, is_running
from tests.agents.terminal import Terminal
from tests.waiting import wait_for

CLUSTER = RayCluster("lab", "one", "token", "")
PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)


class Host:
    def __init__(self, path, closing):
        self.path, self._closing = path, closing
        self.folder = RayFolder(path / "ray").make(CLUSTER.instance)
        (path / ".bash_profile").write_text("export WORD=profile PATH=/usr/bin:/bin OWN=kept\n")
        (path / ".bashrc").write_text("PS1='ready> '; alias greet='echo hello from'\n")

    def start_worker(self, *words):
        for name in ("run_command.py", "shell.py"):
            shutil.copy(Path(inside.__file__).with_name(name), self.path)
        env = {"HOME": str(self.path), "PATH": "/usr/bin:/bin", "WORD": "a 'b' $c"}
        (self.path / "context").write_text(json.dumps({"env": env, "cwd": str(self.path)}))
        entry = Invocation([*words] or [sys.executable, "-I", f"{self.path}/run_command.py"], {})
        loop = asyncio.new_event_loop()
        serving = loop.create_task(DriverSocket(self.folder, CLUSTER.token).serve(entry))
        thread = threading.Thread(target=loop.run_until_complete, args=[asyncio.wait([serving])])
        thread.start()

        def stop():
            loop.call_soon_threadsafe(serving.cancel)
            thread.join()

        self._closing.callback(loop.close)
        self._closing.callback(stop)
        wait_for(self.folder.driver_socket.exists, "the worker's socket")
        return stop

    def spawn(self, words, cluster=CLUSTER, **options):
        env = environment(NODEAGENT_JOB_ID="job", NODEAGENT_NODE="gpu1", TERM="vt100")
        env |= {
            VARIABLE: PartConfig(Part.DRIVER, cluster).packed(),
            FOLDER_VARIABLE: str(self.path / "ray"),
            "NODEAGENT_SOCKET": str(self.path / "no-agent"),
        }
        process = self._closing.enter_context(subprocess.Popen(words, env=env, **options))
        self._closing.callback(process.kill)
        return process

    def drive(self, *command, **options):
        words = [sys.executable, "-m", "nodeagent.ray.parts", "driver", *command]
        return self.spawn(words, stdout=subprocess.PIPE, text=True, **options)

    def attach(self, **options):
        self.job = self.drive(*ATTACH)
        return self.spawn(offered(self.job.stdout.readline()), **options)

    def attach_terminal(self):
        terminal = self._closing.enter_context(contextlib.closing(Terminal()))
        terminal.resize(30, 100)
        streams = dict.fromkeys(PIPES, terminal.device)
        relay = self.attach(**streams, start_new_session=True, preexec_fn=terminal.take_control)
        return terminal, relay

    def pid(self, name):
        file = self.path / name
        return int(wait_for(lambda: file.exists() and file.read_text(), f"the pid of {name}"))


@pytest.fixture
def host(tmp_path):
    with contextlib.ExitStack() as closing:
        yield Host(tmp_path, closing)


def test_a_login_shell_has_the_users_files_and_then_rays_environment(host):
    host.start_worker()
    terminal, relay = host.attach_terminal()
    terminal.expect("ready> ")
    terminal.type('shopt -q login_shell && ! shopt -qo posix && greet "$WORD $OWN $TERM $PWD"\r')
    terminal.expect(f"hello from a 'b' $c kept vt100 {host.path}")
    terminal.type("echo ${PATH%%:*}; exit 7\r")
    terminal.expect(f"{os.path.dirname(sys.executable)}\r\n")
    assert (relay.wait(), host.job.wait()) == (7, 0)


def test_the_terminal_has_job_control_and_follows_the_window(host):
    host.start_worker()
    terminal, relay = host.attach_terminal()
    terminal.expect("ready> ")
    terminal.type("stty size; sh -c 'echo $$ > sleeper; exec sleep 600'\r")
    terminal.expect("30 100")
    sleeper = host.pid("sleeper")
    terminal.type("\x1a")
    terminal.expect("Stopped")
    terminal.type("bg; kill %1; wait; sh -c 'echo $$ > second; exec sleep 600'\r")
    second = host.pid("second")
    # A shell can swallow a signal that comes just before its `exec`.
    wait_for(lambda: read_proc(second, "comm") == b"sleep\n", "the command to start")
    terminal.type("\x03")
    wait_for(lambda: not (is_running(sleeper) or is_running(second)), "both to end")
    terminal.resize(40, 120)
    terminal.type("until stty size | grep ^40; do sleep 0.1; done; PS1=last'> '\r")
    terminal.expect("40 120")
    # Ctrl-D is lost if it comes before the shell reads again.
    terminal.expect("last> ")
    terminal.type("\x04")
    assert relay.wait() == 0


def test_piped_input_is_a_script_and_its_bytes_are_exact(host):
    host.start_worker()
    data = bytes(range(256)) * 4096
    script = b'echo "$WORD $OWN" >&2; cat; exit 3\n'
    relay = host.attach(**PIPES)
    assert relay.communicate(script + data) == (data, b"a 'b' $c kept\n")
    assert (relay.returncode, host.job.wait()) == (3, 0)


def test_a_killed_relay_leaves_nothing_that_ignores_a_hang_up(host):
    host.start_worker()
    terminal, relay = host.attach_terminal()
    terminal.type("trap '' HUP; echo $$ > shell; sleep 600 & echo $! > behind; sleep 600\r")
    pids = host.pid("shell"), host.pid("behind")
    relay.kill()
    wait_for(lambda: not any(map(is_running, pids)), "the shell's processes to end")
    assert host.job.wait() == 0


def test_a_hang_up_is_seen_behind_input_that_the_shell_does_not_read(host):
    host.start_worker()
    script = host.path / "script"
    script.write_text("sleep 1; echo $$ > shell; sleep 600\n" + "#" * 2**20)
    with script.open() as stdin:
        relay = host.attach(stdin=stdin)
    shell = host.pid("shell")
    relay.kill()
    wait_for(lambda: not is_running(shell), "the shell to end")


def test_a_worker_that_stops_is_named(host):
    stop = host.start_worker()
    relay = host.attach(**PIPES)
    relay.stdin.write(b"echo $$ > shell\n")
    relay.stdin.flush()
    host.pid("shell")
    stop()
    assert relay.wait() == 125
    assert b"Ray's worker on gpu1 stopped, and the shell with it" in relay.stderr.read()


def test_a_worker_that_only_runs_commands_is_said_to_be_too_old(host):
    runner = "import json, os; c = json.loads(input())['command']; os.execvp(c[0], c)"
    host.start_worker(sys.executable, "-c", runner)
    relay = host.attach(**PIPES)
    out, errors = relay.communicate(b"echo ran\n")
    assert (relay.returncode, out) == (125, b"") and b"older nodeagent" in errors


def test_a_driver_waits_for_its_worker(host):
    driver = host.drive("sh", "-c", 'echo "$WORD"; exit 4')
    assert driver.stdout.readline() == "nodeagent: waiting for Ray's worker on gpu1\n"
    host.start_worker()
    assert (driver.stdout.read(), driver.wait()) == ("a 'b' $c\n", 4)


def test_a_driver_passes_over_another_clusters_worker_and_ends_with_its_own_cluster(host):
    host.start_worker()
    other = RayCluster("team", "two", "other token", "")
    folder = RayFolder(host.path / "ray").make(other.instance)
    folder.driver_socket.symlink_to(host.folder.driver_socket)
    driver = host.drive("echo", "ran", cluster=other)
    assert "waiting" in driver.stdout.readline()
    shutil.rmtree(folder.path)
    assert driver.wait() == 125
    assert driver.stdout.read().startswith("nodeagent: The Ray cluster team was taken down")
