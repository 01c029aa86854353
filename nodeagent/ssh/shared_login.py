"""A login that outlives the command that made it: an `ssh` master with ControlPersist.

- It is named for all that the user's configuration says of the host, so an edit gets a new one.
- One process at a time makes it. The others wait, and then use it.
- It has a session of its own and none of the caller's streams, so that neither Ctrl-C nor a pipe
  ties it to that command. Its questions reach the terminal through us.
- A jump host has a shared login too, so reaching a second host asks nothing of it again.
"""

import contextlib
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nodeagent.ssh.askpass import Answers, Askpass
from nodeagent.ssh.client import LOG_IN_WITHIN, MAX_JUMPS, end_last_line, over_master, through
from nodeagent.ssh.config import SshTarget, literal, read_config
from nodeagent.ssh.diagnosis import TOO_MANY_KEYS, added_host_keys, diagnose
from nodeagent.ssh.errors import HostError
from nodeagent.ssh.login_folder import locked, login_folder, name_for
from nodeagent.ssh.tty import TtyPrompter

IDLE_FOR = "1h"
"""Unless the user has set a time for ControlPersist."""
MAX_LOG_BYTES = 2**20
PROXY_CONNECTS_WITHIN = 20
"""Those of clouds start slowly."""
_COMMAND_WITHIN = 30.0
_ENDS_WITHIN = 2.0
# If we die before we have written a line, nobody would answer its questions.
_END_UNLESS_RELEASED = 'exec 3<&0 </dev/null; { read -r line <&3 || kill 0; } & exec "$@" 3<&-'
_WOULD_ASK = re.compile(r"Server accepts key|Permission denied \(.*(password|keyboard-interactive)")
_LOOK_EVERY = 0.01


@dataclass(frozen=True, slots=True)
class LoginRules:
    may_ask: bool = False
    """For a password, a code or trust in a host's key."""
    accept_new_hosts: bool = False
    connect_within: int | None = None
    """Unless the user has set ConnectTimeout."""


class SharedLogin:
    """Every method raises HostError."""

    def __init__(
        self, target: SshTarget, before: Sequence[SshTarget] = (), beyond: Sequence[SshTarget] = ()
    ) -> None:
        """For a jump host, `before` lead to it in place of its own, and it leads to `beyond`."""
        if target in beyond or len(beyond) > MAX_JUMPS:
            raise HostError("ssh_config", f"ProxyJump leads in a circle, through {target.host}.")
        self.target, self.config = target, read_config(target)
        self._jumps, self._beyond = tuple(before) or self.config.jumps, (*beyond, target)
        identity = (sorted(self.config.options.items()), self._jumps, target.host_keys)
        self.folder = login_folder() / name_for(*identity)
        """It is emptied for each new login, so what callers put there lasts as long as one."""
        self._control = self.folder / "c"

    @property
    def address(self) -> tuple[object, ...]:
        """Logins that have the same one travel the same way."""
        config = self.config
        return config.hostname, config.port, self._jumps, config.options.get("proxycommand")

    def is_up(self) -> bool:
        return _listens(self._control)

    @contextlib.contextmanager
    def held(self, rules: LoginRules) -> Iterator[None]:
        """Logs in if need be. Within it, no other command sets this login up."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(locked(self.folder.with_suffix(".lock"), LOG_IN_WITHIN))
            except TimeoutError:
                raise HostError("ssh_failed", "Another command is still logging in.") from None
            if not self.is_up():
                self._log_in(rules)
            yield

    def forward(self, local: Path, remote: str) -> None:
        """sshd connects to the remote socket as the user. It is asked only once that is tried."""
        # The host has named it, and `ssh` would put in our own variables for ${NAME}.
        escaped = re.sub(r"[:\\[{]", r"\\\g<0>", literal(remote))
        done = _run(over_master(self._control, "-Oforward", f"-L{local}:{escaped}"))
        if done.returncode:
            raise HostError("ssh_failed", f"`ssh` cannot forward to {remote}.", done.stderr)

    def run(self, command: Sequence[str], data: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        return _run([*over_master(self._control), shlex.join(command)], data)

    def session(self, command: Sequence[str]) -> list[str]:
        """An `ssh` that runs it. Beyond the host's MaxSessions, that logs in by itself."""
        own = ["-S", literal(self._control), "-oControlMaster=no", "-oBatchMode=yes"]
        return ["ssh", *own, *self._key_options(), *self.config.arguments, shlex.join(command)]

    def trim_log(self) -> None:
        """The log tells why a login failed, but `ssh` goes on to add lines for each connection."""
        with contextlib.suppress(OSError):
            if (self.folder / "log").stat().st_size > MAX_LOG_BYTES:
                os.truncate(self.folder / "log", 0)

    def end(self) -> None:
        _end(self._control)

    def _log_in(self, rules: LoginRules) -> None:
        options = self._options(rules)
        if self._jumps:
            *before, last = self._jumps
            try:
                with (jump := SharedLogin(last, before, self._beyond)).held(rules):
                    options.append(through(jump._control, self.config))
            except HostError as error:
                message = f"The jump host {last.host} failed. {error.message}"
                raise HostError(error.code, message, error.output) from None
        end_last_line(self.config.known_hosts)
        try:
            self._start_master(options, rules)
        except HostError as error:
            if self._jumps and error.code == "no_route":  # `ssh` speaks of an UNKNOWN host.
                place = f"{self.config.hostname} port {self.config.port}"
                message = f"Nothing answers at {place} from the jump host {self._jumps[-1].host}."
                raise HostError(error.code, message, error.output) from None
            if TOO_MANY_KEYS.encode() not in error.output:
                raise
            # The SSH agent's keys go first, and the host hung up before the named ones.
            self._start_master([*options, "-oIdentitiesOnly=yes"], rules)

    def _options(self, rules: LoginRules) -> list[str]:
        own = self.config.options
        idle = own["controlpersist"] if own["controlpersist"].isdecimal() else IDLE_FOR
        options = [f"-oControlPersist={idle}", "-oStreamLocalBindUnlink=yes", *self._key_options()]
        if rules.accept_new_hosts:
            options.append("-oStrictHostKeyChecking=accept-new")
        within = rules.connect_within
        if "proxycommand" in own:
            # The time counts from before it starts, and it may have questions of its own.
            within = int(LOG_IN_WITHIN) if rules.may_ask and can_ask() else PROXY_CONNECTS_WITHIN
        if within and own["connecttimeout"] == "none":
            options.append(f"-oConnectTimeout={within}")
        return options

    def _key_options(self) -> list[str]:
        if not self.target.host_keys:
            return []
        files = f"{self.folder / 'keys'} {self.config.options['globalknownhostsfile']}"
        return [
            f"-oGlobalKnownHostsFile={files.removesuffix(' none')}",
            "-oStrictHostKeyChecking=yes",
        ]

    def _start_master(self, options: list[str], rules: LoginRules) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(0o700)
        (self.folder / "keys").write_text("".join(f"* {key}\n" for key in self.target.host_keys))
        (log := self.folder / "log").touch()
        prompter = TtyPrompter()
        may_ask = rules.may_ask and not self.config.batch
        on_terminal = may_ask and prompter.can_ask
        # As with `ssh` alone, the user's own program asks if it is preferred or the only way.
        prefers_own = os.environ.get("SSH_ASKPASS_REQUIRE") in ("prefer", "force")
        by_own = may_ask and "SSH_ASKPASS" in os.environ and (prefers_own or not on_terminal)
        askpass = Askpass(self.folder, Answers(prompter, rules.accept_new_hosts), on_terminal)
        # Only with -v does a master that persists keep its proxy command's standard error.
        command = ["ssh", "-v", "-N", "-M", "-S", literal(self._control), "-E", str(log)]
        # In batch mode it tries no empty password, which could get the account locked.
        is_batch = not (on_terminal or by_own)
        command.append(f"-oBatchMode={'yes' if is_batch else 'no'}")
        with contextlib.closing(askpass), (self.folder / "output").open("wb") as output:
            process = subprocess.Popen(
                [
                    "/bin/sh",
                    "-c",
                    _END_UNLESS_RELEASED,
                    "sh",
                    *command,
                    *options,
                    *self.config.arguments,
                ],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=None if by_own else askpass.environment,
                start_new_session=True,
            )
            _await_login(process, askpass, self.config.connect_within + LOG_IN_WITHIN)
        logged = log.read_text(errors="replace")
        if not self.is_up():
            raise _why_not(logged, (self.folder / "output").read_bytes(), is_batch)
        for line in added_host_keys(logged):
            prompter.remark(line)


def can_ask() -> bool:
    return "SSH_ASKPASS" in os.environ or TtyPrompter().can_ask


def end_all_logins() -> int:
    """Gives how many there were."""
    folder = login_folder()
    controls = list(filter(_listens, folder.glob("*/c")))
    for control in controls:
        _end(control)
    for path in folder.iterdir():
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        elif path.suffix != ".lock":
            path.unlink(missing_ok=True)
    return len(controls)


def _why_not(log: str, printed: bytes, is_batch: bool) -> HostError:
    error = diagnose(log, printed, [], "`connect --accept-new-host-keys`")
    message, last_lines = error.message, printed.decode(errors="replace").strip().splitlines()[-1:]
    if "UNKNOWN" in message and last_lines:
        message = f"The proxy command failed: {last_lines[0]}"
    elif error.code == "key_refused" and is_batch and _WOULD_ASK.search(log):
        message += (
            " Nothing could be asked here; load your key with `ssh-add`, or log in first with "
            "`nodeagentctl status` on a terminal."
        )
    return HostError(error.code, message, error.output)


def _listens(control: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(control)) == 0


def _end(control: Path) -> None:
    _run(over_master(control, "-Oexit"))
    give_up_at = time.monotonic() + _ENDS_WITHIN
    while _listens(control) and time.monotonic() < give_up_at:
        time.sleep(_LOOK_EVERY)


def _await_login(process: subprocess.Popen[bytes], askpass: Askpass, within: float) -> None:
    """The process ends when it has failed, or has left a master in the background."""
    try:
        asked_at = time.monotonic()
        while process.poll() is None:
            if askpass.answer_one():
                asked_at = time.monotonic()
            elif time.monotonic() > asked_at + within:
                raise HostError("ssh_failed", f"The login did not finish within {within:g} s.")
            time.sleep(_LOOK_EVERY)
    finally:
        assert process.stdin is not None
        with process, contextlib.suppress(ProcessLookupError, PermissionError, BrokenPipeError):
            if process.poll() == 0:
                process.stdin.write(b"\n")
            else:
                os.killpg(process.pid, signal.SIGKILL)


def _run(command: list[str], data: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(command, input=data, capture_output=True, timeout=_COMMAND_WITHIN)
    except subprocess.TimeoutExpired:
        message = (
            f"A command there did not end within {_COMMAND_WITHIN:g} s; a login script may hang."
        )
        raise HostError("ssh_lost", message) from None
