"""Whether this host has what a process inherits from its submitter. These calls block."""

import hashlib
import os
from typing import NamedTuple

from nodeagent.errors import Refusal
from nodeagent.exec.accounts import Account, read_file, rights_of
from nodeagent.exec.lookups import run_child
from nodeagent.model.launch import NamedPath


class _Status(NamedTuple):
    inode: int
    changed_at: int


def require_programs(programs: tuple[str, ...], account: Account, host: str) -> None:
    """Without one, the search of PATH would go on and find another of its name."""
    for path in programs:
        if not _stat(path, account):
            raise Refusal(
                "no_environment",
                f"{host} has no {path}, which the job was submitted with. Install it there or on "
                "shared storage, or use --image. With --no-inherit the host's own programs run.",
            )


def working_folder(
    folder: str, named: tuple[NamedPath, ...], account: Account, host: str
) -> str | None:
    """None if the host lacks it, and the command names nothing in it."""
    path = folder or account.home
    if path and _stat(f"{path}/.", account):
        return path
    if any(not os.path.isabs(each.path) for each in named):
        raise _unfit(f"{host} has no folder {path or '~'} that {account.name} may enter")
    return None


def require_named(named: tuple[NamedPath, ...], folder: str, account: Account, host: str) -> None:
    for each in named:
        path = os.path.join(folder, each.path)
        if not (found := _stat(path, account)):
            raise _unfit(f"{host} has no {path}")
        if not each.digest or _digest(path, account) == each.digest:
            continue
        # On shared storage it has been edited since, and the job runs what is newest. Inode numbers
        # alone would not tell: they are the same on hosts that were cloned from one image.
        beside = _stat(os.path.dirname(path), account)
        if not (
            beside and beside.inode == each.folder_inode and found.changed_at > each.changed_at
        ):
            raise _unfit(f"{path} on {host} is not the file that you submitted")


def _unfit(fact: str) -> Refusal:
    advice = "Add `--upload .` to send your folder along, or --no-inherit to use the host's files."
    return Refusal("no_workdir", f"{fact}. {advice}")


def _digest(path: str, account: Account) -> str:
    return hashlib.sha256(read_file(path, account) or b"").hexdigest()


def _stat(path: str, account: Account) -> _Status | None:
    command = ["/bin/sh", "-c", 'exec stat -L -c "%i %.9Z" -- "$0"', path]
    code, output = run_child(path.removesuffix("/."), command, rights_of(account) | {"env": {}})
    return None if code else _Status(*map(int, output.replace(b".", b"").split()))
