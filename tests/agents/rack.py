"""Hosts for a pool. Its commands really start and stop their agents, which join unattended."""

import contextlib
import json
import os
import shlex
import signal
from pathlib import Path

from nodeagent.client.connection import route
from tests.agents.rig import lines_of
from tests.waiting import wait_for

# A file named `start.sh` or `stop.sh` is run first, so that a test can delay or break either.
_COMMAND = """
cd {folder}; echo {deed} "$NODEAGENT_HOST" >> log
if [ -e {deed}.sh ]; then . ./{deed}.sh; fi
"""
_START = 'setsid sh "$NODEAGENT_HOST.boot" & echo $! > "$NODEAGENT_HOST.pid"'
_STOP = 'kill "$(cat "$NODEAGENT_HOST.pid")" && rm "$NODEAGENT_HOST.pid"'


class Rack:
    def __init__(self, cluster, count, **settings):
        self.folder = cluster.folder / "rack"
        self.folder.mkdir()
        self._cluster, self.witness = cluster, cluster[-1]
        token = self.folder / "token"
        token.write_text(self.witness.client.get(route("token"))["token"])
        settings = {"token_file": str(token), "head_priority": 0} | settings
        self.agents = {}
        for name in (f"gpu-{number:02}" for number in range(1, count + 1)):
            self.agents[name] = agent = cluster.add(name, **settings)
            path = f"PATH={shlex.quote(str(agent.folder / 'bin'))}:$PATH"
            boot = f"{path} exec {shlex.join(agent.command())} >> {agent.log} 2>&1\n"
            (self.folder / f"{name}.boot").write_text(boot)

    def apply(self, **keys):
        commands = {
            deed: _COMMAND.format(folder=shlex.quote(str(self.folder)), deed=deed) + last
            for deed, last in (("start", _START), ("stop", _STOP))
        }
        pool = {"kind": "pool", "name": "rack", "hosts": list(self.agents), **commands, **keys}
        (self.folder / "pool.json").write_text(json.dumps(pool))
        return self.witness.ctl("apply", self.folder / "pool.json")

    def before(self, deed, script):
        (self.folder / f"{deed}.sh").write_text(script)

    @contextlib.contextmanager
    def holding(self, deed):
        """Its commands begin, and then wait."""
        self.before(deed, f"while [ -e {deed}.sh ]; do sleep 0.2; done")
        yield
        (self.folder / f"{deed}.sh").unlink()

    def told(self, deed):
        """The hosts that the command has run for, in order."""
        return [line.split()[1] for line in lines_of(self.folder / "log") if deed in line]

    def running(self):
        """By the kernel's word."""
        pids = {}
        for file in self.folder.glob("*.pid"):
            with contextlib.suppress(OSError, ValueError):
                pid = int(file.read_text())
                if file.stem in Path(f"/proc/{pid}/cmdline").read_text():
                    pids[file.stem] = pid
        return pids

    def pool(self):
        return self.witness.status()["pools"][0]

    def await_pool(self, timeout=120, **numbers):
        try:
            matches = lambda pool: numbers.items() <= pool.items() and pool  # noqa: E731
            return wait_for(lambda: matches(self.pool()), numbers, timeout, interval=0.25)
        except AssertionError as error:
            said = "\n".join(self.witness.ctl(*w) for w in (["pool", "show", "rack"], ["events"]))
            raise AssertionError(f"{error}\n{said}") from None

    def close(self):
        for agent in self._cluster:
            if agent.process is not None:
                agent.kill()
        for file in self.folder.glob("*.boot"):
            file.unlink()
        for file in self.folder.glob("*.sh"):
            file.unlink()
        for pid in self.running().values():
            os.kill(pid, signal.SIGKILL)
