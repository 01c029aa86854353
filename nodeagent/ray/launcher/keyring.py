"""The user's SSH keys: in files, encrypted or not, and in the SSH agent. None is sent away."""

import contextlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import asyncssh
from asyncssh import SSHKeyPair

from nodeagent.ray.launcher.config import Destination
from nodeagent.ray.launcher.loop import Loop
from nodeagent.ray.launcher.questions import Questions
from nodeagent.wording import count, listed

PASSPHRASE_TRIES = 3
_AGENT_ANSWERS_WITHIN = 10.0


@dataclass(slots=True)
class _KeyFile:
    path: Path
    certificates: tuple[Path, ...]
    pairs: Sequence[SSHKeyPair] = ()
    public: bytes | None = None
    locked: bool = False
    asked: bool = False
    fault: str | None = None

    def load(self, passphrase: str | None = None) -> None:
        certificates = [str(path) for path in self.certificates if path.exists()]
        try:
            self.pairs = asyncssh.load_keypairs([str(self.path)], passphrase, certificates)
            self.locked, self.fault = False, None
        except OSError as error:
            self.fault = f"{self.path} cannot be read ({error.strerror})"
        except ValueError as error:
            self.locked |= "passphrase" in str(error).lower()
            self.fault = f"{self.path} is not a usable private key ({error})"
            if self.locked:
                self.fault = f"{self.path} is encrypted, so load it with `ssh-add`"
            if "requires bcrypt" in str(error):
                self.locked = False  # No passphrase will do.
                self.fault += ", or install Python's bcrypt here"


@dataclass(slots=True)
class Offer:
    pairs: list[SSHKeyPair] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    def describe(self) -> str:
        tried = f"tried {listed(self.sources)}" if self.sources else "there is no key to try"
        return "; ".join([tried, *self.faults])


class Keyring:
    def __init__(self, loop: Loop, questions: Questions) -> None:
        self._loop, self._questions = loop, questions
        self._lock = threading.Lock()
        self._files: dict[tuple[Path, tuple[Path, ...]], _KeyFile] = {}
        self._agents: dict[str, Sequence[SSHKeyPair]] = {}

    def offer(self, destination: Destination) -> Offer:
        """Named keys go first, since a host hangs up after a few wrong ones."""
        offer, held = Offer(), list(self._agent_keys(destination.agent))
        for file in self._files_of(destination):
            twins = [pair for pair in held if pair.key_public_data == file.public]
            held = [pair for pair in held if pair not in twins]
            if pairs := [*file.pairs] or twins:
                offer.pairs += pairs
                offer.sources.append(str(file.path))
            elif file.fault:
                offer.faults.append(file.fault)
        if held and not destination.identities_only:
            offer.pairs += held
            offer.sources.append(f"{count(len(held), 'key')} of the SSH agent")
        return offer

    def unlock(self, destination: Destination, refused: Offer) -> bool:
        """Whether there is now more to offer. Each passphrase is asked for once for all hosts."""
        if destination.batch or not self._questions.possible:
            return False
        for file in self._files_of(destination):
            if str(file.path) in refused.sources:
                continue
            if file.locked:
                with self._questions.turn():
                    self._ask(file)
            if file.pairs:
                return True
        return False

    def _ask(self, file: _KeyFile) -> None:
        for _ in range(0 if file.asked else PASSPHRASE_TRIES):
            passphrase = self._questions.ask(f"Passphrase for {file.path}: ", secret=True)
            if passphrase:
                file.load(passphrase)
            if not (passphrase and file.locked):
                break
        file.asked = True

    def _files_of(self, destination: Destination) -> list[_KeyFile]:
        keys = [(path, destination.certificates) for path in dict.fromkeys(destination.identities)]
        with self._lock:
            for key in keys:
                if key not in self._files and _is_there(key[0]):
                    self._files[key] = file = _KeyFile(*key, public=_public_half(key[0]))
                    file.load()
            return [self._files[key] for key in keys if key in self._files]

    def _agent_keys(self, path: str | None) -> Sequence[SSHKeyPair]:
        if path is None:
            return ()
        with self._lock:
            if path not in self._agents:
                self._agents[path] = ()
                # As with `ssh`, an agent that has gone is no agent.
                with contextlib.suppress(OSError, ValueError, asyncssh.Error):
                    keys = asyncssh.SSHAgentClient(path).get_keys()
                    self._agents[path] = self._loop.wait(keys, _AGENT_ANSWERS_WITHIN)
            return self._agents[path]


def _is_there(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:
        return True


def _public_half(path: Path) -> bytes | None:
    for candidate in (f"{path}.pub", str(path)):
        with contextlib.suppress(OSError, ValueError):
            return asyncssh.read_public_key(candidate).public_data
    return None
