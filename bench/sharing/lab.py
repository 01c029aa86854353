"""Four hosts with an account for each owner, on which the trace is played."""

import shutil
import threading
import time
from abc import abstractmethod
from pathlib import Path

from bench.sharing.measures import Exit, Run, not_started
from bench.sharing.trace import OWNERS, Submission
from bench.systems.base import System

GROUP = "users"
UIDS = {owner: 61_001 + number for number, owner in enumerate(OWNERS)}
# After the last submission. A cluster that needs more is stuck, and the row has no result.
_PATIENCE = 900.0


class Lab(System):
    def furnish(self) -> None:
        """Before anything runs on the hosts."""
        self._task = shutil.copy(Path(__file__).with_name("task"), self.network.folder)
        self.notes: Path = self.network.folder / "notes"
        self.notes.touch()
        self.notes.chmod(0o666)
        names = "".join(f"{host.address} {host.name}\n" for host in self.hosts)
        for host in self.hosts:
            host.seclude()
            host.write("/etc/hosts", f"127.0.0.1 localhost\n{names}")
            for owner, uid in UIDS.items():
                host.run("useradd", "--create-home", "--no-log-init", "-u", uid, "-g", GROUP, owner)

    @abstractmethod
    def enqueue(self, job: Submission) -> None: ...

    def evidence(self, runs: list[Run]) -> dict[str, str]:
        """That the system's policy was in force, while the last tasks still run."""
        return {}

    def command_of(self, job: Submission) -> list[str]:
        return list(map(str, (self._task, self.notes, job.name, *job.seconds)))

    def run_as(self, owner: str, *command: object) -> str:
        """On the last host, from the owner's home."""
        account = ("setpriv", f"--reuid={owner}", f"--regid={GROUP}", "--init-groups")
        home = f"/home/{owner}"
        shell = {"HOME": home, "USER": owner, "LC_ALL": "C"}
        return str(self.hosts[-1].run(*account, "env", "-C", home, *command, env=shell).stdout)

    def play(self, trace: list[Submission], zero: float, ended: threading.Event) -> list[Run]:
        """From the time `zero`, until every ordinary task has started or `ended` is set."""
        for job in trace:
            if ended.wait(zero + job.at - time.time()):
                break
            self.enqueue(job)
        while not_started(trace, runs := self._runs(zero)):
            if time.time() > zero + trace[-1].at + _PATIENCE or ended.wait(1):
                break
        return runs

    def _runs(self, zero: float) -> list[Run]:
        return parse_notes(self.notes.read_text(), zero, time.time())


def parse_notes(text: str, zero: float, now: float) -> list[Run]:
    names = {str(uid): owner for owner, uid in UIDS.items()}
    runs = {}
    for line in text.split("\n")[:-1]:
        job, task, uid, host, gpus, start, noted, word = line.split(" ")
        end = now if Exit(word) is Exit.NOT_YET else float(noted)
        where = host, tuple(filter(None, gpus.split(",")))
        times = float(start) - zero, end - zero
        run = Run(job, int(task), names.get(uid, uid), *where, *times, Exit(word))
        runs[job, task, host, start] = run
    return list(runs.values())
