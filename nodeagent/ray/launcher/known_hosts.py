"""Whether a host is who it says it is: known_hosts, as `ssh` reads and writes it."""

import base64
import contextlib
import hmac
import os
import shlex
import threading
from dataclasses import dataclass, field
from pathlib import Path

import asyncssh
from asyncssh import SSHKey

from nodeagent.ctl.progress import ProgressDisplay
from nodeagent.ray.launcher.config import Destination
from nodeagent.ray.launcher.fault import HostFault
from nodeagent.ray.launcher.questions import Questions

_ALGORITHMS = (
    *("ssh-ed25519", "ecdsa-sha2-nistp256", "ecdsa-sha2-nistp384", "ecdsa-sha2-nistp521"),
    *("rsa-sha2-512", "rsa-sha2-256"),
)


@dataclass(slots=True)
class Known:
    """What the files say about one host."""

    keys: list[SSHKey] = field(default_factory=list)
    without_port: list[SSHKey] = field(default_factory=list)
    """These vouch for a host on another port, but say nothing against it."""
    authorities: list[SSHKey] = field(default_factory=list)
    revoked: list[SSHKey] = field(default_factory=list)
    file: Path | None = None

    def trusts(self, key: SSHKey) -> bool:
        return key in (self.keys or self.without_port) and key not in self.revoked

    def algorithms(self) -> list[str]:
        """A host has several keys, and should show one that we can check."""
        held = {
            name.decode() for key in self.keys + self.without_port for name in key.sig_algorithms
        }
        certified = [f"{name}-cert-v01@openssh.com" for name in _ALGORITHMS if self.authorities]
        return certified + sorted(_ALGORITHMS, key=lambda name: name not in held)


class KnownHosts:
    def __init__(self, accept_new: bool, questions: Questions, board: ProgressDisplay) -> None:
        self._accept_new, self._questions, self._board = accept_new, questions, board
        self._lock = threading.Lock()
        self._files: dict[Path, asyncssh.SSHKnownHosts] = {}
        self._accepted: dict[str, SSHKey] = {}

    def about(self, destination: Destination) -> Known:
        known, name = Known(), destination.known_as
        with self._lock:
            for path in destination.known_hosts:
                if path not in self._files:
                    self._files[path] = _read(path)
                keys, authorities, revoked, *_ = self._files[path].match(name, "", None)
                known.file = known.file or (path if keys else None)
                known.keys += keys
                known.authorities += authorities
                known.revoked += revoked
                if name.startswith("["):
                    keys, authorities, revoked, *_ = self._files[path].match(
                        destination.hostname.lower(), "", None
                    )
                    known.without_port += keys
                    known.authorities += authorities
                    known.revoked += revoked
            if name in self._accepted:
                known.keys.append(self._accepted[name])
        return known

    def admit(self, destination: Destination, key: SSHKey) -> None:
        """Makes an unknown key trusted, if the user wants that. Raises HostFault otherwise."""
        known, name = self.about(destination), destination.known_as
        shown = f"{key.get_algorithm()} {key.get_fingerprint()}"
        if known.trusts(key):
            return
        if known.keys:
            file = shlex.quote(str(known.file or "known_hosts"))
            raise HostFault(
                "host_key_changed",
                f"Its host key has changed, to {shown}, so it may be another machine. If it was "
                f"reinstalled, run `ssh-keygen -f {file} -R {shlex.quote(name)}`.",
            )
        if not (self._accept_new or destination.strictness == "accept-new"):
            if destination.strictness != "ask" or destination.batch or not self._questions.possible:
                raise HostFault(
                    "host_key_unknown",
                    f"Its host key, {shown}, is not known; check it by connecting once with "
                    "`ssh`, or use --accept-new-host-keys.",
                )
            self._ask(name, shown)
        with self._lock:
            if name not in self._accepted:
                self._accepted[name] = key
                self._record(destination, key, shown)

    def _ask(self, name: str, shown: str) -> None:
        with self._questions.turn():
            answer = "yes" if self._accept_new else None
            while answer not in ("yes", "all", "no", "n", ""):
                answer = self._questions.ask(
                    f"{name} is not known yet. Its host key is {shown}.",
                    "Trust it? Type yes, no, or all for every new host: ",
                )
                answer = answer.strip().lower()
            self._accept_new |= answer == "all"
        if answer not in ("yes", "all"):
            raise HostFault("host_key_unknown", "You did not accept its host key.")

    def _record(self, destination: Destination, key: SSHKey, shown: str) -> None:
        name, path = destination.known_as, (*destination.known_hosts, Path(os.devnull))[0]
        if path == Path(os.devnull):
            return
        entry = _hashed(name) if destination.hash_known_hosts else name
        line = b" ".join([entry.encode(), *key.export_public_key().split()[:2]]) + b"\n"
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with path.open("a+b") as file:
                file.seek(max(file.tell() - 1, 0))
                file.write(line if file.read(1) in (b"", b"\n") else b"\n" + line)
        except OSError as error:
            self._board.remark(f"Warning: cannot add {name} to {path}: {error.strerror}.")
        else:
            self._board.remark(f"Added {name} ({shown}) to {path}.")


def _read(path: Path) -> asyncssh.SSHKnownHosts:
    known = asyncssh.import_known_hosts("")
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        return known
    except OSError as error:
        raise HostFault("ssh_config", f"Cannot read {path}: {error.strerror}.") from None
    for line in text.splitlines():
        # `ssh` skips a line that it cannot read, where asyncssh would give up on the file.
        with contextlib.suppress(ValueError):
            known.load(_tidy(line))
    return known


def _tidy(line: str) -> str:
    """Unlike `ssh`, asyncssh minds capitals in a name, and a comment that is not ASCII."""
    words = line.split()
    marker = [words.pop(0)] if line.lstrip().startswith("@") else []
    names, kind, key = words[:3]
    return " ".join([*marker, names if names.startswith("|") else names.lower(), kind, key])


def _hashed(name: str) -> str:
    salt = os.urandom(20)
    parts = (salt, hmac.digest(salt, name.encode(), "sha1"))
    return "|1|" + "|".join(base64.b64encode(part).decode() for part in parts)
