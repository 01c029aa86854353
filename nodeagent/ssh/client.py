"""Logging in. Each host gets one `ssh` master process, which then carries all of its commands."""

import contextlib
import os
import shlex
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from nodeagent.ssh.askpass import Answers, Askpass, Prompter
from nodeagent.ssh.config import OWN_ALIAS, SshConfig, SshTarget, literal, read_config
from nodeagent.ssh.diagnosis import TOO_MANY_KEYS, added_host_keys, diagnose
from nodeagent.ssh.errors import HostError
from nodeagent.ssh.processes import SshProcesses

# A key in the SSH agent may wait for a touch.
LOG_IN_WITHIN = 60.0
MAX_JUMPS = 8
_LOOK_EVERY = 0.02

_Route = tuple[SshTarget, ...]


@dataclass(frozen=True, slots=True)
class ControlMaster:
    process: subprocess.Popen[bytes]
    socket: Path

    def command(self, *options: str) -> list[str]:
        """An `ssh` that uses this login, and fails without it. A command may follow."""
        return over_master(self.socket, *options)


class SshClient:
    """Any thread may use it. `close` ends all of its logins."""

    def __init__(self, prompter: Prompter, accept_new_hosts: bool = False) -> None:
        self.processes = SshProcesses()
        self._answers = Answers(prompter, accept_new_hosts)
        self._jump_locks: dict[_Route, threading.Lock] = {}
        self._jumps: dict[_Route, ControlMaster | HostError] = {}

    def close(self) -> None:
        self.processes.close()

    def log_in(self, config: SshConfig) -> ControlMaster:
        """Raises HostError."""
        return self._log_in(config, self._jump_master(config.jumps, ()))

    def _jump_master(self, route: _Route, beyond: _Route) -> ControlMaster | None:
        """All hosts share one login to a jump host, which would turn away a hundred at once.

        `ssh` would also apply none of our options to a jump host that it reached by itself.
        """
        if not route:
            return None
        *before, last = route
        if last in beyond or len(beyond) >= MAX_JUMPS:
            raise HostError("ssh_config", f"ProxyJump leads in a circle, through {last.host}.")
        with self._jump_locks.setdefault(route, threading.Lock()):
            known = self._jumps.get(route)
            is_lost = isinstance(known, ControlMaster) and known.process.poll() is not None
            if known is None or is_lost:
                try:
                    config = read_config(last)
                    jump = self._jump_master(tuple(before) or config.jumps, (*beyond, last))
                    self._jumps[route] = self._log_in(config, jump)
                except HostError as error:
                    error.message = f"The jump host {last.host} failed. {error.message}"
                    self._jumps[route] = error
        if isinstance(outcome := self._jumps[route], HostError):
            raise outcome
        return outcome

    def _log_in(self, config: SshConfig, jump: ControlMaster | None) -> ControlMaster:
        options = ["-oStrictHostKeyChecking=accept-new"] if self._answers.accept_new_hosts else []
        if jump is not None:
            options.append(through(jump.socket, config))
        end_last_line(config.known_hosts)
        try:
            return self._start_master(config, options)
        except HostError as error:
            if TOO_MANY_KEYS.encode() not in error.output:
                raise
        # The SSH agent's keys go first, and the host hung up before the named ones.
        return self._start_master(config, [*options, "-oIdentitiesOnly=yes"])

    def _start_master(self, config: SshConfig, options: list[str]) -> ControlMaster:
        folder = Path(tempfile.mkdtemp(dir=self.processes.folder))
        socket, log_file, output = folder / "s", folder / "log", folder / "output"
        command = ["ssh", "-N", "-M", "-S", literal(socket), "-E", str(log_file)]
        command += ["-oLogLevel=DEBUG1", "-oBatchMode=no", "-oControlPersist=no"]
        command += ["-oPreferredAuthentications=publickey", *options, *config.arguments]
        prompter = self._answers.prompter
        askpass = Askpass(folder, self._answers, may_ask=prompter.can_ask and not config.batch)
        log_file.touch()
        with contextlib.closing(askpass), output.open("wb") as file:
            process = self.processes.start_master(
                command, stdout=file, stderr=file, env=askpass.environment
            )
            asked_at, limit = time.monotonic(), config.connect_within + LOG_IN_WITHIN
            while not socket.exists() and process.poll() is None:
                if askpass.answer_one():
                    asked_at = time.monotonic()
                elif time.monotonic() > asked_at + limit:
                    self.processes.stop(process)
                    raise HostError("ssh_failed", f"The login did not finish within {limit:g} s.")
                time.sleep(_LOOK_EVERY)
        log = log_file.read_text(errors="replace")
        if not socket.exists():
            self.processes.stop(process)
            raise diagnose(log, output.read_bytes(), askpass.unanswered)
        for line in added_host_keys(log):
            if config.options.get("hostkeyalias") != OWN_ALIAS:
                prompter.remark(line)
        return ControlMaster(process, socket)


def over_master(socket: Path, *options: str) -> list[str]:
    """An `ssh` that uses the login with that control socket, and fails without it."""
    shared = ["-S", literal(socket), "-oProxyCommand=false"]
    return ["ssh", "-F", os.devnull, "-T", *shared, *options, "--", "host"]


def through(jump_socket: Path, config: SshConfig) -> str:
    """The option by which `ssh` reaches a host over the login to a jump host."""
    tunnel = shlex.join(over_master(jump_socket, "-W", f"[{config.hostname}]:{config.port}"))
    return f"-oProxyCommand={literal(tunnel)}"


def end_last_line(known_hosts: Path) -> None:
    """`ssh` 9.2 would join a new key to a last line that has no newline, and so spoil both."""
    with contextlib.suppress(OSError):  # `ssh` then says that it cannot add the key.
        if known_hosts.read_bytes()[-1:] not in (b"", b"\n"):
            with known_hosts.open("ab") as file:
                file.write(b"\n")
