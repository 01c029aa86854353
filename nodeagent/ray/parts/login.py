"""The file's `ssh_user`, and the shell that Ray's launcher would give that user."""

import contextlib
import functools
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nodeagent.exec.accounts import Account, process_account
from nodeagent.exec.keeper import syscalls
from nodeagent.exec.progress import PROGRESS_VARIABLE
from nodeagent.model.launch import Owner
from nodeagent.ray.config import VARIABLE

# This part's PYTHONPATH leads to nodeagent's libraries, which would hide the user's.
_THIS_PARTS_OWN = (VARIABLE, PROGRESS_VARIABLE, "PYTHONPATH")
OWN_PROGRAMS_VARIABLE = "NODEAGENT_USER_BIN"
"""Where pip puts commands in a container whose user is not the image's."""
_KEYCTL_JOIN_SESSION_KEYRING = 1


def shell(command: str, python_path: str | None = None) -> list[str]:
    """`python_path` is added after ~/.bashrc, where people often replace PYTHONPATH."""
    exports = "OMP_NUM_THREADS=1 PYTHONWARNINGS=ignore"
    # /etc/profile replaces the container's PATH, and not every user's profile adds pip's folder.
    exports += f' PATH="$PATH:${{{OWN_PROGRAMS_VARIABLE}:-$HOME/.local/bin}}"'
    if python_path is not None:
        exports += f' PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{shlex.quote(python_path)}'
    script = f"[ ! -e ~/.bashrc ] || source ~/.bashrc; export {exports} && ( {command}\n)"
    return ["bash", "--login", "-c", "-i", script]


@dataclass(frozen=True, slots=True)
class Login:
    account: Account
    owner: Owner | None = None
    """Set if the cluster is an ordinary user's, and so held to the rights of that user's jobs."""

    @classmethod
    def of(cls, user: str | None, owner: Owner | None = None) -> "Login":
        """With an `owner`, it is that user's own."""
        host = os.environ["NODEAGENT_NODE"]
        if owner is None:
            agent = Owner("root", os.geteuid(), os.getegid(), admin=True)
            return cls(process_account(agent, user, host))
        _leave_roots_keyring()
        return cls(process_account(owner, None, host), owner)

    @property
    def home(self) -> str:
        return self.account.home or "/"

    def with_group(self, gid: int) -> "Login":
        assert self.owner is None
        return Login(replace(self.account, groups=(*self.account.groups, gid)))

    def environment(self) -> dict[str, str]:
        kept = (name for name in os.environ if not name.startswith(_THIS_PARTS_OWN))
        name = self.account.name
        own = {"HOME": self.home, "USER": name, "LOGNAME": name, "SHELL": "/bin/bash"}
        return {name: os.environ[name] for name in kept} | own

    def command(self, words: Sequence[str]) -> list[str]:
        """Runs `words` as the user, in the home folder."""
        return [*self._become(), "env", f"--chdir={self.home}", "--", *words]

    def command_in(self, folder: Path, words: Sequence[str]) -> list[str]:
        """For a folder of ours. It is entered first, since the way there may be closed to users."""
        return ["env", f"--chdir={folder}", "--", *self._become(), *words]

    def _become(self) -> list[str]:
        if os.geteuid():
            return []
        account = self.account
        groups = ",".join(map(str, sorted({account.gid, *account.groups})))
        ids = (f"--reuid={account.uid}", f"--regid={account.gid}", f"--groups={groups}")
        return ["setpriv", *ids]


@functools.cache
def _leave_roots_keyring() -> None:
    """A keeper links root's keys into it, and a child would possess them under any uid."""
    # Where the kernel has no keyrings for us, there is none to leave.
    with contextlib.suppress(OSError):
        syscalls.call("keyctl", _KEYCTL_JOIN_SESSION_KEYRING, 0)
