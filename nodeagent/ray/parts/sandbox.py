"""Where a head or a worker runs: a pid space of its own, which ends when its part does.

Its first process reads a pipe that the part holds open. So a part that is killed, as the head's is
when it has a successor, takes all of Ray with it and needs no help from Docker or the agent.
"""

import abc
import contextlib
import os
import secrets
import shlex
import stat
import subprocess
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nodeagent.exec.accounts import Account, rights_of
from nodeagent.exec.keeper import processes
from nodeagent.exec.racing import first_of
from nodeagent.ray.parts import programs
from nodeagent.ray.parts.context import PartFailure
from nodeagent.ray.parts.login import Login
from nodeagent.ray.parts.shared_folder import SharedFolder

SHARED = "/run/nodeagent-ray"
"""Where a sandbox sees its shared folder, whatever the modes of the folders above that."""
_SHOW_FOLDER = f'mkdir -p -m 755 {SHARED} && mount --no-mtab --bind -- "$0" {SHARED} && '

HOST = "host"
"""The identity of every sandbox without Docker."""


@dataclass(frozen=True, slots=True)
class Invocation:
    words: list[str]
    env: dict[str, str]


class Sandbox(abc.ABC):
    folder: SharedFolder
    shared: str
    """The folder's path, from inside."""
    identity: str
    """Changes when what setup has done is gone."""
    _first: processes.Process | None = None

    @property
    def first_pid(self) -> int:
        """As the host sees it, or 0 while nothing runs inside.

        A container's user can end it at any time, and the pid may then pass to anyone's process.
        """
        first = self._first
        return first.pid if first and processes.find(first.pid) == first else 0

    @abc.abstractmethod
    def opened(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Nothing runs in it at first, and nothing is left running afterwards."""

    @abc.abstractmethod
    def call(self, words: Sequence[str], variables: Mapping[str, str]) -> Invocation:
        """How to run `words` inside. Root's programs see `variables`, so no user chooses them."""

    def entry_point(self, python: str) -> Invocation:
        """It reads a command from its input, and runs that as `ray start` was run."""
        return self.call([python, "-I", f"{self.shared}/run_command.py"], {})

    def pids(self) -> set[int]:
        space = self._space_of(self.first_pid)
        return {it.pid for it in processes.living() if space and self._space_of(it.pid) == space}

    def find(self, *names: str) -> dict[str, processes.Process]:
        """The oldest process inside that has each name."""
        space, found = self._space_of(self.first_pid), []
        for pid in processes.all_pids():
            name = processes.read_proc(pid, "comm").decode(errors="replace").strip()
            inside = name in names and space and self._space_of(pid) == space
            if inside and (process := processes.find(pid)) and not process.dead:
                found.append((name, process))
        return dict(sorted(found, key=lambda each: -each[1].ticks))

    def _space_of(self, pid: int) -> str:
        try:
            return os.readlink(f"/proc/{pid}/ns/pid")
        except OSError:
            return ""

    @property
    def _wait_for_lifeline(self) -> str:
        return f"read -r < {shlex.quote(self.shared)}/lifeline"


class HostSandbox(Sandbox):
    """For a file without Docker. It shares the host's files, network and users."""

    def __init__(self, folder: SharedFolder, login: Login) -> None:
        self.folder, self.identity, self._login = folder, HOST, login
        # An agent that is not root runs Ray as itself, and can mount nothing.
        self.shared = str(folder.path) if os.geteuid() else SHARED

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        script = ("" if os.geteuid() else _SHOW_FOLDER) + self._wait_for_lifeline
        words = [
            *("unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--propagation=slave"),
            *(("--user", "--map-current-user") if os.geteuid() else ()),
            *("bash", "--norc", "-c", script, str(self.folder.path)),
        ]
        output = programs.OutputPipe()
        # The first process is not the user's, so it gets nothing that leads to their files.
        env = {"PATH": os.environ["PATH"]}
        if folder := self._private_temp:
            make_private(folder, self._login.account)
        self.folder.prepare()
        async with programs.running(words, env, output.sink, output.sink) as outer:
            os.close(output.sink)
            try:
                if await first_of(self.folder.hold_lifeline(), outer.wait()):
                    message = "cannot give Ray a pid space of its own"
                    raise PartFailure("no_pid_space", message, output.tail())
                self._first = next(p for p in processes.living() if p.parent == outer.pid)
                yield
            finally:
                self.folder.close()
                if self._first:
                    # The kernel lets it end only when every process inside has.
                    self._first = None
                    await outer.wait()

    def call(self, words: Sequence[str], variables: Mapping[str, str]) -> Invocation:
        user = ("--user", "--preserve-credentials") if os.geteuid() else ()
        enter = ["nsenter", f"--target={self.first_pid}", "--pid", "--mount", *user, "--"]
        temp = {"RAY_TMPDIR": str(self._private_temp)} if self._private_temp else {}
        env = {**temp, **self._login.environment(), **variables}
        return Invocation([*enter, *self._login.command(words)], env)

    @property
    def _private_temp(self) -> Path | None:
        """Ray opens its own folders to all, with its logs and the code that it runs."""
        owner = self._login.owner
        return Path(f"/tmp/ray-{owner.uid}") if owner else None


def make_private(folder: Path, account: Account) -> None:
    """In a place where any user may have been first."""
    with contextlib.suppress(OSError):
        # Its owner could not remove a stranger's from /tmp.
        if folder.lstat().st_uid != account.uid:
            folder.rename(folder.with_name(f"{folder.name}.{secrets.token_hex(4)}"))
    # As the user, so that there is no moment at which it is root's.
    subprocess.run(["mkdir", "-m700", folder], stderr=subprocess.DEVNULL, **rights_of(account))
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != account.uid or found.st_mode & 0o077:
        message = f"{folder} is not a folder that only {account.name} can enter; remove it"
        raise PartFailure("temp_folder_taken", message)
