"""A cluster.yaml's hosts, each with a thread that logs in to it and does its steps."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from nodeagent.ctl.progress import ProgressDisplay, StepState
from nodeagent.errors import Refusal
from nodeagent.ray.cli.hosts import addresses_of
from nodeagent.ray.cli.report import Failure
from nodeagent.ray.cli.rollout import hosts_of
from nodeagent.ray.file.mounts import find_key
from nodeagent.ray.file.reader import ClusterFile
from nodeagent.ray.launcher.config import destination_of
from nodeagent.ray.launcher.dialer import Dialer
from nodeagent.ray.launcher.fault import failure_of
from nodeagent.ray.launcher.machine import Machine
from nodeagent.ray.launcher.shell import Shell

TICK = 0.1


def require_hosts(file: ClusterFile, instead: str) -> None:
    if file.plan.head_host is None:
        raise Refusal(
            "invalid_file",
            f"{file.path}: has no addresses, and nodeagent launches no cloud instances; on hosts "
            f"that have joined a cluster, use `nodeagentctl {instead}`.",
        )


class Site:
    def __init__(self, file: ClusterFile, board: ProgressDisplay, dialer: Dialer) -> None:
        self.hosts = hosts_of(file.plan)
        self.board, self.dialer = board, dialer
        self._plan = file.plan
        self._key: Path | None = find_key(file)
        self._steps: dict[str, str] = {}
        self._failures: dict[str, Failure] = {}
        self._hostnames: dict[str, str] = {}
        self._addresses: dict[str, list[str]] = {}
        self._threads: dict[str, threading.Thread] = {}
        self._bug: BaseException | None = None

    def visit_all(self, work: Callable[[str, Machine], None]) -> None:
        """Returns at once. A Refusal from `work` is that host's failure."""
        for host in self.hosts:
            self.step(host, "connecting")
            self._threads[host] = threading.Thread(
                target=self._visit, args=(host, work), daemon=True
            )
            self._threads[host].start()

    def step(self, host: str, step: str) -> None:
        self._steps[host] = step
        self.board.show(host, StepState.WORKING, step)

    def fail(self, host: str, refusal: Refusal) -> None:
        self._failures[host] = failure = failure_of(host, self._steps[host], refusal)
        self.board.show(host, StepState.FAILED, f"{failure.step}: {failure.message}")

    def failures(self) -> dict[str, Failure]:
        return {host: self._failures[host] for host in self.hosts if host in self._failures}

    def busy(self) -> set[str]:
        """The hosts whose threads still run."""
        busy = {host for host, thread in self._threads.items() if thread.is_alive()}
        if self._bug is not None:
            raise self._bug
        return busy

    def addresses_of(self, host: str) -> list[str]:
        """Also for an alias from the SSH configuration."""
        name = self._hostnames.get(host, host)
        if name not in self._addresses:
            self._addresses[name] = addresses_of(name)
        return self._addresses[name]

    def _visit(self, host: str, work: Callable[[str, Machine], None]) -> None:
        try:
            destination = destination_of(host, self._plan.user, self._key, self._plan.proxy_command)
            self._hostnames[host] = destination.hostname
            shell = Shell(self.dialer, destination)
            shell.connect()
            self.step(host, "looking for nodeagent")
            work(host, Machine(shell, lambda step: self.step(host, step)))
        except Refusal as refusal:
            self.fail(host, refusal)
        except Exception as error:  # noqa: BLE001 - it is raised again in the main thread
            self._bug = error


@contextlib.contextmanager
def open_site(file: ClusterFile, accept_new: bool) -> Iterator[Site]:
    with ProgressDisplay() as board:
        dialer = Dialer(board, accept_new)
        try:
            yield Site(file, board, dialer)
        finally:
            dialer.questions.restore()
