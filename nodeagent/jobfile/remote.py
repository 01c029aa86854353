"""The paths in a job that comes from another machine, whose files the hosts do not have.

- `upload` and `env_file` are this machine's. Every other path is the hosts', and so is `~`.
- A path that plainly means this machine's file is refused. On a host it would find a stale copy,
  or become an empty folder.
"""

import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from nodeagent.jobfile.problems import InvalidJob, KeyProblem
from nodeagent.jobfile.shell import SYSTEM_FOLDERS, possible_paths
from nodeagent.model.launch import Launch
from nodeagent.values import BadValue

_DOT_COMMAND = re.compile(r"(^|[;&|(\n])\s*\.[ \t]")
"""The shell's short form of `source`, which is not the current folder."""


class HostAccount(Protocol):
    """The submitter's account on one host of the cluster. Each call may ask that host."""

    def node(self) -> str: ...

    def home(self) -> str | None: ...

    def lacks(self, path: str) -> bool: ...


@dataclass(frozen=True, slots=True)
class RemotePaths:
    account: HostAccount
    base: Path
    """The current folder, or the job file's."""
    environ: Mapping[str, str] = field(repr=False)
    upload_advice: str = "`upload: .`"
    hosts_files_advice: str | None = None
    """What says that the hosts' own files are meant. A job file has no such key."""
    means_hosts_files: bool = False

    def on_hosts(self, typed: str) -> str:
        """The absolute path of a working folder or of a volume's source. Raises BadValue."""
        if typed.partition("/")[0] == "~":
            path, here = self._in_hosts_home(typed), self._own_home + typed[1:]
        elif typed.startswith("~"):
            raise BadValue(f"{typed} is not in your own home; write its absolute path on the hosts")
        elif not typed.startswith("/"):
            raise BadValue(
                f"{typed} is on this machine, not on the hosts; send your folder along with "
                f"{self.upload_advice}, or give a path on the hosts, such as '~/data'"
            )
        else:
            path = here = posixpath.normpath(typed)
            if not self.means_hosts_files and self._is_own(path):
                instead = f"write '~{path.removeprefix(self._own_home) or '/'}' in quotes"
                remedy = instead if self._in_own_home(path) else self._for_hosts_files(None)
                raise BadValue(self._own_path(path, remedy))
        if not self.means_hosts_files and _has_content(here) and self.account.lacks(path):
            raise BadValue(
                f"{typed} is on this machine, but {self.account.node()} has no {path}; copy it to "
                f"the hosts or make it there, or send your folder along with {self.upload_advice}"
            )
        return path

    def settle_command(self, document: dict[str, object], typed: Launch, uploads: bool) -> None:
        """Raises InvalidJob if it names a file of this machine that the job would not get."""
        try:
            if typed.command and not self.means_hosts_files:
                self._refuse_own_files(typed, uploads)
            # No shell is there to expand it, as in '~/venv/bin/python'.
            if typed.command and typed.command[0].startswith("~/") and not typed.image:
                document["command"] = [self._in_hosts_home(typed.command[0]), *typed.command[1:]]
        except BadValue as error:
            raise InvalidJob([KeyProblem("command", error.message)]) from None

    def _refuse_own_files(self, typed: Launch, uploads: bool) -> None:
        words = (typed.entrypoint, *typed.command) if typed.entrypoint else typed.command
        words = tuple(_DOT_COMMAND.sub(r"\1", word) for word in words)
        for path in dict.fromkeys(possible_paths(words)):
            if path.startswith("/"):
                cause = self._absolute_problem(path, typed)
            elif uploads or typed.workdir or not os.path.exists(self.base / path):
                continue
            else:
                whose = "the image's" if typed.image else "the hosts'"
                cause = (
                    f"{path} is on this machine, and the job would not get it; add "
                    f"{self.upload_advice} to send the folder along, or for {whose} own files "
                    + self._for_hosts_files("name their folder in workdir")
                )
            if cause:
                raise BadValue(cause)

    def variables_with_own_paths(self, launch: Launch) -> list[str]:
        """As after `-e DATA=~/data`, where this machine's shell has put in its own home."""
        names = [
            name
            for name, value in launch.env.items()
            if any(map(self._in_own_home, value.split(":")))
        ]
        return names if names and self.account.lacks(self._own_home) else []

    def _absolute_problem(self, path: str, launch: Launch) -> str | None:
        if launch.image:
            given = [*(mount.target for mount in launch.mounts), launch.workdir or ""]
            is_own = os.path.exists(path) and not any(_within(path, it) for it in given)
            is_own = is_own and self._is_own(path)
        elif path == launch.command[0] and not path.endswith(".sh") and self._is_own_program(path):
            return (
                f"{path} is a program of this machine; name one that the hosts have, such as "
                "python3 or '~/venv/bin/python' in quotes, or use an image"
            )
        else:
            is_code = path.endswith((".py", ".sh")) and not path.startswith(SYSTEM_FOLDERS)
            is_own = (is_code and os.path.isfile(path)) or self._is_own(path)
        if not is_own:
            return None
        remedy = self._for_hosts_files("start it with ~/ in a command that is one string")
        if not launch.image and self._in_own_home(path) and self.account.lacks(self._own_home):
            remedy = f"write {self._in_hosts_home('~' + path.removeprefix(self._own_home))}"
        return self._own_path(path, remedy, " and name it by a relative path")

    def _own_path(self, path: str, remedy: str, also: str = "") -> str:
        return (
            f"{path} is on this machine, not on the hosts; send its folder along with "
            f"{self.upload_advice}{also}, or for the hosts' own {remedy}"
        )

    def _for_hosts_files(self, in_a_file: str | None) -> str:
        if self.hosts_files_advice:
            return f"add {self.hosts_files_advice}"
        return in_a_file or "move this file out of that folder"

    @property
    def _own_home(self) -> str:
        return (self.environ.get("HOME") or os.path.expanduser("~")).rstrip("/")

    def _in_own_home(self, path: str) -> bool:
        return _within(path, self._own_home)

    def _is_own(self, path: str) -> bool:
        if path.startswith(SYSTEM_FOLDERS) and not self._in_own_home(path):
            return False
        if not os.path.exists(path):
            return self._in_own_home(path) and self.account.lacks(self._own_home)
        base = os.path.realpath(self.base).rstrip("/")
        return self._in_own_home(path) or _within(os.path.realpath(path), base)

    def _is_own_program(self, path: str) -> bool:
        if path.startswith(("/bin/", "/usr/bin/")) or not os.path.exists(path):
            return False
        return self._is_own(path) or self.account.lacks(path)

    def _in_hosts_home(self, typed: str) -> str:
        if (home := self.account.home()) is None:
            raise BadValue(f"has ~, and you have no home on {self.account.node()}")
        return posixpath.normpath(home + typed[1:])


def _within(path: str, folder: str) -> bool:
    return bool(folder) and f"{path}/".startswith(f"{folder}/")


def _has_content(path: str) -> bool:
    try:
        with os.scandir(path) as entries:
            return any(entries)
    except OSError:
        # A file, or a folder that may not be listed, as macOS has it for Documents.
        return os.path.exists(path)
