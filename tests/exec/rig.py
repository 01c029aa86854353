"""An executor on an event loop of its own, so that tests can read from top to bottom."""

import asyncio
import io
import itertools
import os
import pwd
import signal
import subprocess
import sys
import tarfile
import tempfile
import threading
from dataclasses import replace
from pathlib import Path

from nodeagent import clock
from nodeagent.background import Background
from nodeagent.codec import Codec
from nodeagent.errors import Refusal
from nodeagent.exec.executor import Executor
from nodeagent.exec.host import HostSettings
from nodeagent.exec.keeper import processes
from nodeagent.exec.store import AttemptStore
from nodeagent.exec.tree import remove_tree
from nodeagent.model.launch import Assignment, AttemptKey, Launch, Owner, Stamp
from nodeagent.model.reports import Phase
from tests.waiting import wait_for

HOST = "gpu-07"
ME = Owner(pwd.getpwuid(os.geteuid()).pw_name, os.geteuid(), os.getegid(), admin=True)
ASSIGNMENTS = Codec(tuple[Assignment, ...])
_NUMBERS = itertools.count()
_ORDER = list(Phase)


def job(command, *, owner=ME, gpus=(), epoch=None, gang=False, service=False, **launch):
    """A string is a shell script."""
    command = ("sh", "-c", command) if isinstance(command, str) else tuple(command)
    key = AttemptKey(f"job{next(_NUMBERS)}", 0, 1)
    return Assignment(key, owner, Launch(command, **launch), tuple(gpus), {}, epoch, gang, service)


def retry_of(assignment, command, **launch):
    """The task's next attempt."""
    key = replace(assignment.key, number=assignment.key.number + 1)
    launch = replace(assignment.launch, command=("sh", "-c", command), **launch)
    return replace(assignment, key=key, launch=launch)


def files_in(folder):
    """Each file's text and each link's target, by path."""
    return {
        str(path.relative_to(folder)): os.readlink(path) if path.is_symlink() else path.read_text()
        for path in folder.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def folder_of(rig, key):
    return AttemptStore(rig.state_dir).folder(str(key))


def is_alive(pid):
    process = processes.find(pid)
    return process is not None and not process.dead


def tar_gz(path, entries):
    """Each entry is a name and either content or a dict of TarInfo's attributes."""
    with tarfile.open(path, "w:gz") as tar:
        for name, content in entries:
            member = tarfile.TarInfo(name)
            if isinstance(content, dict):
                for attribute, value in content.items():
                    setattr(member, attribute, value)
                tar.addfile(member)
            else:
                member.size, member.mode = len(content), 0o755
                tar.addfile(member, io.BytesIO(content))
    return path


class Rig:
    def __init__(self, **settings):
        # pytest's own folders are closed to the other users that tasks run as.
        self.folder = Path(tempfile.mkdtemp(prefix="exec-")).resolve()
        self.folder.chmod(0o755)
        self.state_dir = self.folder / "state"
        self.settings = {"name": HOST, "state_dir": self.state_dir, "boot_id": "one", **settings}
        self.uploads = {}
        self.history = []
        self.reports = {}
        self.resources = []
        self.executor = None
        self._failures = []
        self._agents = []
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for agent in self._agents:
            agent.kill()
            agent.wait()
        self.close()
        for keeper in self.keepers():
            tree = processes.descendants({keeper.pid}, processes.living())
            processes.signal_each([keeper, *tree], signal.SIGKILL)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        remove_tree(self.folder)
        if self._failures:
            raise self._failures[0]

    def wait(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(60)

    def call(self, function, *arguments):
        async def on_loop():
            return function(*arguments)

        return self.wait(on_loop())

    def open(self, **settings):
        """Starts an executor, and gives what it recovered."""
        self.settings |= settings
        self.reports = {}

        async def recover():
            self.executor = Executor(
                HostSettings(**self.settings),
                Background(self._failures.append),
                self._hear,
                self.resources.append,
                self._fetch_upload,
            )
            self.stamp, reports = await self.executor.recover()
            self.reports = {report.key: report for report in reports}
            return dict(self.reports)

        return self.wait(recover())

    def close(self):
        if self.executor:
            self.wait(self.executor.close())
            self.executor = None

    def restart(self, **settings):
        self.close()
        return self.open(**settings)

    def spawn_agent(self, *assignments):
        """An executor in a process of its own, to be killed. It holds the lease of epoch 1."""
        command = [sys.executable, "-m", "tests.exec.lone_executor", self.state_dir]
        agent = subprocess.Popen(
            [*command, self.settings.get("docker_socket") or ""],
            stdin=subprocess.PIPE,
            cwd=Path(__file__).parents[2],
        )
        self._agents.append(agent)
        agent.stdin.write(ASSIGNMENTS.encode(assignments))
        agent.stdin.close()
        return agent

    def upload(self, entries):
        digest = f"upload{len(self.uploads)}"
        self.uploads[digest] = tar_gz(self.folder / digest, entries)
        return digest

    def start(self, assignment):
        self.call(self.executor.start, assignment)
        return assignment.key

    def stop(self, key):
        self.call(self.executor.stop, key)

    def settle(self, *keys, stamp=None):
        """Returns once they are in the index."""
        self.call(self.executor.settle, keys, stamp or Stamp())
        folders = [folder_of(self, key).path for key in keys]
        wait_for(lambda: not any(map(Path.exists, folders)), "the archiving", interval=0.005)

    def lease(self, epoch, seconds):
        deadline = clock.now() + seconds
        self.call(self.executor.set_lease, epoch, deadline)
        return deadline

    def until(self, key, condition, what="a report"):
        def met():
            assert not self._failures, self._failures
            report = self.reports.get(key)
            return report if report and condition(report) else None

        try:
            return wait_for(met, what, timeout=60, interval=0.005)
        except AssertionError as error:
            raise AssertionError(f"{error}; {self.reports.get(key)}") from None

    def running(self, key):
        report = self.until(key, lambda report: report.phase is not Phase.STARTING, "the start")
        assert report.phase is Phase.RUNNING, report
        return report

    def ended(self, key):
        return self.until(key, lambda report: report.phase is Phase.ENDED, "the end")

    def waiting(self, key, code):
        return self.until(key, lambda report: report.reason and report.reason.code == code, code)

    def run(self, assignment):
        return self.ended(self.start(assignment))

    def chunks(self, key, offset=0, follow=False):
        async def read():
            return [chunk async for chunk in self.executor.read_log(key, offset, follow)]

        return self.wait(read())

    def log(self, key, follow=False):
        return b"".join(data for _, data in self.chunks(key, 0, follow))

    def said(self, key, lines=1):
        """Waits for that many lines of output, and gives their words."""
        wait_for(lambda: self.log(key).count(b"\n") >= lines, "output", interval=0.005)
        return self.log(key).decode().split()

    def exec(self, key, script, terminal=None, feed=None, env=None):
        """Gives the exit code, stdout and stderr."""
        command = ("sh", "-c", script) if isinstance(script, str) else script

        async def run():
            stdin = feed is not None
            session = await self.executor.open_exec(key, command, terminal, stdin, env or {})

            async def write():
                if stdin:
                    await session.write(feed)
                    await session.close_input()

            writing = asyncio.ensure_future(write())
            output = {1: b"", 2: b""}
            while chunk := await session.read():
                output[chunk[0]] += chunk[1]
            code = await session.wait()
            await writing
            await session.close()
            return code, output[1], output[2]

        return self.wait(run())

    def keepers(self):
        mark = f"\0{self.state_dir}/exec/attempts/".encode()
        return [
            process
            for process in processes.living()
            if process.pid == process.session
            and mark in processes.read_proc(process.pid, "cmdline")
        ]

    def _hear(self, report):
        before = self.reports.get(report.key)
        if before and _ORDER.index(report.phase) < _ORDER.index(before.phase):
            self._failures.append(AssertionError(f"{before} went back to {report}"))
        self.history.append(report)
        self.reports[report.key] = report

    async def _fetch_upload(self, digest):
        if digest not in self.uploads:
            raise Refusal("upload_unavailable", "No host that has the upload answers.")
        return self.uploads[digest]
