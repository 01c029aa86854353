"""The file's `ssh_user`, and the shell that Ray's launcher would give that user."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nodeagent.exec.accounts import Account, process_account
from nodeagent.exec.progress import PROGRESS_VARIABLE
from nodeagent.model.launch import Owner
from nodeagent.ray.config import VARIABLE

# This part's PYTHONPATH leads to nodeagent's libraries, which would hide the user's.
_THIS_PARTS_OWN = (VARIABLE, PROGRESS_VARIABLE, "PYTHONPATH")


def shell(command: str, python_path: str | None = None) -> list[str]:
    """`python_path` is added after ~/.bashrc, where people often replace PYTHONPATH."""
    exports = "OMP_NUM_THREADS=1 PYTHONWARNINGS=ignore"
    if python_path is not None:
        exports += f' PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{shlex.quote(python_path)}'
    script = f"[ ! -e ~/.bashrc ] || source ~/.bashrc; export {exports} && ( {command}\n)"
    return ["bash", "--login", "-c", "-i", script]


@dataclass(frozen=True, slots=True)
class Login:
    account: Account

    @classmethod
    def of(cls, user: str | None, owner: Owner | None = None) -> "Login":
        """With an `owner`, it is that user's own."""
        owner = owner or Owner("root", os.geteuid(), os.getegid(), admin=True)
        return cls(
            process_account(owner, user if owner.admin else None, os.environ["NODEAGENT_NODE"])
        )

    @property
    def home(self) -> str:
        return self.account.home or "/"

    def with_group(self, gid: int) -> "Login":
        return Login(replace(self.account, groups=(*self.account.groups, gid)))

    def environment(self) -> dict[str, str]:
        kept = (name for name in os.environ if not name.startswith(_THIS_PARTS_OWN))
        name = self.account.name
        own = {"HOME": self.home, "USER": name, "LOGNAME": name, "SHELL": "/bin/bash"}
        return {name: os.environ[name] for name in kept} | own

    def command(self, words: Sequence[str]) -> list[str]:
        """Runs `words` as the user, in the home folder."""
        account, at_home = self.account, ["env", f"--chdir={self.home}", "--", *words]
        if os.geteuid():
            return at_home
        groups = ",".join(map(str, sorted({account.gid, *account.groups})))
        ids = (f"--reuid={account.uid}", f"--regid={account.gid}", f"--groups={groups}")
        return ["setpriv", *ids, *at_home]
