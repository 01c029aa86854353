"""Logging in. Each host gets one `ssh` master process, which then carries all of its commands."""

import contextlib
import itertools
import os
import shlex
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from nodeagent.ssh.askpass import PASSPHRASE_TRIES, SCRIPT, Answers, Askpass, Prompter
from nodeagent.ssh.config import SshConfig, SshTarget, read_config
from nodeagent.ssh.diagnosis import TOO_MANY_KEYS, added_host_key, diagnose
from nodeagent.ssh.errors import HostError
from nodeagent.ssh.processes import SshProcesses

# A key in the SSH agent may wait for a touch.
LOG_IN_WITHIN = 60.0
MAX_JUMPS = 8
_MAX_TRIES = 5
_LOOK_EVERY = 0.02

_Route = tuple[SshTarget, ...]


@dataclass(frozen=True, slots=True)
class ControlMaster:
    process: subprocess.Popen[bytes]
    socket: Path

    def command(self, *options: str) -> list[str]:
        """An `ssh` that uses this login, and fails without it. A command may follow."""
        shared = ["-S", _literal(str(self.socket)), "-oProxyCommand=false"]
        return ["ssh", "-F", os.devnull, "-T", *shared, *options, "--", "host"]


@dataclass(frozen=True, slots=True)
class _FailedLogin:
    error: HostError
    offered_too_many: bool
    lacked_passphrase: bool
    was_asked: bool


class SshClient:
    """Any thread may use it. `close` ends all of its logins."""

    def __init__(self, prompter: Prompter, accept_new_hosts: bool = False) -> None:
        self.processes = SshProcesses()
        self._answers = Answers(prompter, accept_new_hosts)
        self._numbers = itertools.count()
        self._jump_locks: dict[_Route, threading.Lock] = {}
        self._jumps: dict[_Route, ControlMaster | HostError] = {}
        self._askpass = self.processes.folder / "askpass"
        self._askpass.write_text(SCRIPT)
        self._askpass.chmod(0o700)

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
            if route not in self._jumps:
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
        # A proxy command may be an `ssh` too, which would go on to ask for a password.
        options, may_unlock = [], config.has_proxy_command
        if jump is not None:
            tunnel = shlex.join(jump.command("-W", f"[{config.hostname}]:{config.port}"))
            options.append(f"-oProxyCommand={_literal(tunnel)}")
        for _ in range(_MAX_TRIES):
            outcome = self._try(config, options, may_unlock)
            if isinstance(outcome, ControlMaster):
                return outcome
            if outcome.offered_too_many and "-oIdentitiesOnly=yes" not in options:
                # The SSH agent's keys go first, and the host hung up before the named ones.
                options.append("-oIdentitiesOnly=yes")
            elif outcome.lacked_passphrase and not may_unlock and self._may_ask(config):
                may_unlock = True  # Nobody is asked while another key will do.
            elif not (outcome.was_asked and outcome.error.code in ("no_route", "ssh_failed")):
                break
            # Or else the host may have hung up while the person thought.
        assert isinstance(outcome, _FailedLogin)
        raise outcome.error

    def _may_ask(self, config: SshConfig) -> bool:
        return self._answers.prompter.can_ask and not config.batch

    def _try(
        self, config: SshConfig, options: list[str], may_unlock: bool
    ) -> ControlMaster | _FailedLogin:
        (folder := self.processes.folder / str(next(self._numbers))).mkdir()
        socket, log_file, output = folder / "s", folder / "log", folder / "output"
        strictness = "accept-new" if self._answers.accept_new_hosts else config.strict_host_keys
        if strictness == "ask" and not self._may_ask(config):
            strictness = "yes"
        if strictness != "yes":
            _prepare_to_append(Path(config.known_hosts))
        command = [
            *("ssh", "-N", "-M", "-S", _literal(str(socket)), "-E", str(log_file)),
            *("-oLogLevel=DEBUG1", f"-oStrictHostKeyChecking={strictness}", "-oBatchMode=no"),
            f"-oNumberOfPasswordPrompts={PASSPHRASE_TRIES}",
            *(*options, *config.arguments, "--", config.host),
        ]
        environment = os.environ | {
            "SSH_ASKPASS": str(self._askpass),
            "SSH_ASKPASS_REQUIRE": "force",
            "NODEAGENT_ASKPASS": str(folder),
        }
        askpass = Askpass(folder, self._answers, self._may_ask(config), may_unlock)
        with contextlib.closing(askpass):
            log_file.touch()
            with output.open("wb") as file:
                process = self.processes.start_master(
                    command, stdout=file, stderr=file, env=environment
                )
            asked_at = started_at = time.monotonic()
            limit = config.connect_within + LOG_IN_WITHIN
            while not socket.exists() and process.poll() is None:
                if askpass.answer_one():
                    asked_at = time.monotonic()
                elif time.monotonic() > asked_at + limit:
                    self.processes.stop(process)
                    raise HostError("ssh_failed", f"The login did not finish within {limit:g} s.")
                time.sleep(_LOOK_EVERY)
        log = log_file.read_text(errors="replace")
        if added := added_host_key(log, config):
            self._answers.prompter.remark(added)
        if socket.exists():
            return ControlMaster(process, socket)
        self.processes.stop(process)
        error = HostError(*diagnose(log, config, askpass.locked_keys), output.read_bytes())
        return _FailedLogin(
            error, TOO_MANY_KEYS in log, bool(askpass.locked_keys), asked_at > started_at
        )


def _prepare_to_append(known_hosts: Path) -> None:
    """`ssh` 9.2 would join a new key to a last line that has no newline, and so spoil both."""
    with contextlib.suppress(OSError):  # `ssh` then says that it cannot add the key.
        known_hosts.parent.mkdir(mode=0o700, exist_ok=True)
        if known_hosts.read_bytes()[-1:] not in (b"", b"\n"):
            with known_hosts.open("ab") as file:
                file.write(b"\n")


def _literal(text: str) -> str:
    """`ssh` expands a % in paths and proxy commands."""
    return text.replace("%", "%%")
