"""Real agents on loopback, in a temporary folder, and clearing all of it away again."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from nodeagent.client.connection import AgentConnection, route
from nodeagent.errors import Refusal

TIMEOUT_SECONDS = 20.0
T = TypeVar("T")


def until(condition: Callable[[], T | None], what: str) -> T:
    give_up_at = time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < give_up_at:
        with contextlib.suppress(Refusal):
            if value := condition():
                return value
        time.sleep(0.02)
    raise Refusal("demo_failed", f"The demo waited {TIMEOUT_SECONDS:g} s in vain for {what}.")


class DemoCluster:
    def __init__(self, head_priorities: dict[str, int]) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="nodeagent-demo-"))
        self._priorities = head_priorities
        self._ports: dict[str, int] = {}
        self.agents: dict[str, subprocess.Popen[bytes]] = {}
        # The host's own settings, such as a token file, are not the demo's.
        (self.folder / "agent.toml").write_text('docker_socket = "none"\n')

    def client(self, name: str) -> AgentConnection:
        return AgentConnection(str(self.folder / name / "agent.sock"))

    def start(self, name: str) -> None:
        host = f"127.0.0.{list(self._priorities).index(name) + 1}"
        if name not in self._ports:
            with socket.create_server((host, 0)) as probe:
                self._ports[name] = probe.getsockname()[1]
        command = [sys.executable, "-m", "nodeagent", "run", f"--name={name}"]
        command += [f"--config={self.folder / 'agent.toml'}", f"--state-dir={self.folder / name}"]
        command += [f"--bind={host}:{self._ports[name]}"]
        command += [f"--head-priority={self._priorities[name]}"]
        environment = {k: v for k, v in os.environ.items() if not k.startswith("NODEAGENT_")}
        with open(self.folder / f"{name}.log", "ab") as log:
            self.agents[name] = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log,
                start_new_session=True,
            )  # fmt: skip

    def await_agent(self, name: str) -> None:
        def answers() -> bool:
            return self.agents[name].poll() is not None or self.client(name).get(route("status"))

        until(answers, f"{name} to start")
        if self.agents[name].poll() is not None:
            last_line = (self.folder / f"{name}.log").read_text().strip().rpartition("\n")[2]
            raise Refusal("demo_failed", f"The agent {name} did not start: {last_line}")

    def kill(self, name: str) -> None:
        self.agents[name].kill()
        self.agents[name].wait()

    def close(self) -> None:
        for name in self.agents:
            self.kill(name)
        end_jobs_under(self.folder)
        shutil.rmtree(self.folder)


def end_jobs_under(folder: Path) -> None:
    """Jobs outlive their agents. Each keeper names its own folder, and ends its job on SIGTERM."""
    mark = os.fsencode(f"{folder.resolve()}/")

    def keepers() -> list[int]:
        pids = []
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                words = Path("/proc", pid, "cmdline").read_bytes().split(b"\0")
                if b"-I" in words and any(word.startswith(mark) for word in words):
                    pids.append(int(pid))
        return pids

    told: set[int] = set()

    def have_ended() -> bool:
        """One that its agent was just starting shows its folder only at a later look."""
        left = set(keepers())
        for pid in left - told:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        told.update(left)
        return not left

    until(have_ended, "the jobs to end")
