"""A cluster.yaml's hosts, each with a thread that logs in to it and does its steps."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from nodeagent.ctl.progress import ProgressDisplay, StepState
from nodeagent.ctl.prompts import TerminalPrompter
from nodeagent.errors import Refusal
from nodeagent.provision.installer import Installer
from nodeagent.ray.cli.hosts import addresses_of
from nodeagent.ray.cli.report import LAST_LINES, Failure
from nodeagent.ray.cli.rollout import hosts_of, targets_of
from nodeagent.ray.file.reader import ClusterFile
from nodeagent.ssh.client import SshClient
from nodeagent.ssh.errors import HostError
from nodeagent.ssh.shell import RemoteShell

POLL_EVERY = 0.1


def require_hosts(file: ClusterFile, instead: str) -> None:
    if file.plan.head_host is None:
        raise Refusal(
            "invalid_file",
            f"{file.path}: has no addresses, and nodeagent launches no cloud instances; on hosts "
            f"that have joined a cluster, use `nodeagentctl {instead}`.",
        )


class HostGroup:
    def __init__(
        self,
        file: ClusterFile,
        display: ProgressDisplay,
        prompter: TerminalPrompter,
        ssh: SshClient,
    ) -> None:
        self.hosts = hosts_of(file.plan)
        self.display, self.prompter, self._ssh = display, prompter, ssh
        self.targets = {target.host: target for target in targets_of(file)}
        self._steps: dict[str, str] = {}
        self._failures: dict[str, Failure] = {}
        self._hostnames: dict[str, str] = {}
        self._addresses: dict[str, list[str]] = {}
        self._threads: dict[str, threading.Thread] = {}
        self._bug: BaseException | None = None

    def start_on_each(self, work: Callable[[str, Installer], None]) -> None:
        """Returns at once. A Refusal from `work` is that host's failure."""
        for host in self.hosts:
            self.step(host, "connecting")
            self._threads[host] = threading.Thread(
                target=self._run_on, args=(host, work), daemon=True
            )
            self._threads[host].start()

    def step(self, host: str, step: str) -> None:
        self._steps[host] = step
        self.display.show(host, StepState.WORKING, step)

    def fail(self, host: str, refusal: Refusal) -> None:
        step = self._steps[host]
        output = _last_lines(refusal.output) if isinstance(refusal, HostError) else ()
        self._failures[host] = Failure(host, step, refusal.code, refusal.message, output)
        self.display.show(host, StepState.FAILED, f"{step}: {refusal.message}")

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

    def _run_on(self, host: str, work: Callable[[str, Installer], None]) -> None:
        try:
            shell = RemoteShell(self._ssh, self.targets[host])
            self._hostnames[host] = shell.config.hostname
            shell.connect()
            self.step(host, "looking for nodeagent")
            work(host, Installer(shell, lambda step: self.step(host, step)))
        except Refusal as refusal:
            self.fail(host, refusal)
        except Exception as error:  # noqa: BLE001 - it is raised again in the main thread
            self._bug = error


@contextlib.contextmanager
def open_group(file: ClusterFile, accept_new: bool) -> Iterator[HostGroup]:
    prompter = TerminalPrompter(display := ProgressDisplay())
    # The display ends first, so that it does not show the closing of a login as a failure.
    with contextlib.closing(SshClient(prompter, accept_new)) as ssh, display:
        try:
            yield HostGroup(file, display, prompter, ssh)
        finally:
            prompter.restore()


def _last_lines(output: bytes) -> tuple[str, ...]:
    lines = output.decode(errors="replace").split("\n")
    return tuple(line.rstrip() for line in lines if line.strip())[-LAST_LINES:]
