"""A cluster.yaml's hosts, each with a thread that logs in to it and does its steps."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from nodeagent.client.connection import AgentConnection, route
from nodeagent.ctl.progress import ProgressDisplay, StepState
from nodeagent.ctl.prompts import TerminalPrompter
from nodeagent.ctl.screen import Json
from nodeagent.errors import Refusal
from nodeagent.provision.installer import Installer
from nodeagent.ray.cli.hosts import addresses_of
from nodeagent.ray.cli.report import LAST_LINES, Failure
from nodeagent.ray.cli.rollout import targets_of
from nodeagent.ray.file.reader import ClusterFile
from nodeagent.ssh.client import SshClient
from nodeagent.ssh.config import SshTarget
from nodeagent.ssh.errors import HostError
from nodeagent.ssh.shell import RemoteShell

POLL_EVERY = 0.1
CONNECTING = "connecting"

LogIn = Callable[["HostGroup", str], RemoteShell]
"""Called on a host's own thread."""


@dataclass(frozen=True, slots=True)
class Logins:
    """What all of a command's hosts share."""

    display: ProgressDisplay
    prompter: TerminalPrompter
    ssh: SshClient


@dataclass(frozen=True, slots=True)
class ClusterMember:
    host: str
    client: AgentConnection
    status: Json


def require_hosts(file: ClusterFile, instead: str) -> None:
    if file.plan.head_host is None:
        raise Refusal(
            "invalid_file",
            f"{file.path}: has no addresses, and nodeagent launches instances only for the "
            f"providers aws and azure; on hosts that have joined a cluster, use `nodeagentctl "
            f"{instead}`.",
        )


class HostGroup:
    def __init__(self, logins: Logins, hosts: Sequence[str], log_in: LogIn) -> None:
        self.hosts, self._log_in, self._ssh = list(hosts), log_in, logins.ssh
        self.display, self.prompter = logins.display, logins.prompter
        self.targets: dict[str, SshTarget] = {}
        """Of the hosts that a login has been tried on."""
        self._steps: dict[str, str] = {}
        self._failures: dict[str, Failure] = {}
        self._hostnames: dict[str, str] = {}
        self._addresses: dict[str, list[str]] = {}
        self._threads: dict[str, threading.Thread] = {}
        self._bug: BaseException | None = None
        self._is_shown = True

    def start_on_each(self, work: Callable[[str, Installer], None]) -> None:
        """Returns at once. A Refusal from `work` is that host's failure."""
        for host in self.hosts:
            self.step(host, CONNECTING)
            self._threads[host] = threading.Thread(
                target=self._run_on, args=(host, work), daemon=True
            )
            self._threads[host].start()

    def shell_for(self, host: str, target: SshTarget) -> RemoteShell:
        shell = RemoteShell(self._ssh, target)
        self.targets[host], self._hostnames[host] = target, shell.config.hostname
        return shell

    def step(self, host: str, step: str) -> None:
        self._steps[host] = step
        self.show(host, StepState.WORKING, step)

    def show(self, host: str, state: StepState, text: str) -> None:
        if self._is_shown:
            self.display.show(host, state, text)

    def hide(self) -> None:
        """For a group whose slower hosts are not waited for."""
        self._is_shown = False
        self.display.keep_only(set())

    def fail(self, host: str, refusal: Refusal) -> None:
        step = self._steps[host]
        output = _last_lines(refusal.output) if isinstance(refusal, HostError) else ()
        self._failures[host] = Failure(host, step, refusal.code, refusal.message, output)
        self.show(host, StepState.FAILED, f"{step}: {refusal.message}")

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

    def ask_agent(self, host: str, installer: Installer) -> ClusterMember | None:
        """On the host's own thread. It changes nothing there."""
        if not installer.has_nodeagent:
            self.show(host, StepState.READY, "has no nodeagent")
            return None
        self.step(host, "asking the agent")
        client = installer.connect(start=False)
        status = client.get(route("status"))
        if status["cluster"] is None:
            self.show(host, StepState.READY, "is in no cluster")
            return None
        return ClusterMember(host, client, status)

    def _run_on(self, host: str, work: Callable[[str, Installer], None]) -> None:
        try:
            shell = self._log_in(self, host)
            self.step(host, "looking for nodeagent")
            work(host, Installer(shell, lambda step: self.step(host, step)))
        except Refusal as refusal:
            self.fail(host, refusal)
        except Exception as error:  # noqa: BLE001 - it is raised again in the main thread
            self._bug = error


@contextlib.contextmanager
def open_logins(accept_new: bool) -> Iterator[Logins]:
    prompter = TerminalPrompter(display := ProgressDisplay())
    # The display ends first, so that it does not show the closing of a login as a failure.
    with contextlib.closing(SshClient(prompter, accept_new)) as ssh, display:
        try:
            yield Logins(display, prompter, ssh)
        finally:
            prompter.restore()


@contextlib.contextmanager
def open_group(file: ClusterFile, accept_new: bool) -> Iterator[HostGroup]:
    """Of the hosts that the file names."""
    targets = {target.host: target for target in targets_of(file)}

    def log_in(group: HostGroup, host: str) -> RemoteShell:
        (shell := group.shell_for(host, targets[host])).connect()
        return shell

    with open_logins(accept_new) as logins:
        yield HostGroup(logins, list(targets), log_in)


def _last_lines(output: bytes) -> tuple[str, ...]:
    lines = output.decode(errors="replace").split("\n")
    return tuple(line.rstrip() for line in lines if line.strip())[-LAST_LINES:]
