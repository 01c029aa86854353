"""Who a task runs as on this host, and what that user finds at a path.

These may ask a directory server or a file server, so they block, and belong in `Lookups`.
"""

import grp
import os
import pwd
import re
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nodeagent import clock
from nodeagent.errors import Refusal
from nodeagent.exec.lookups import MOST_OUTPUT_BYTES, run_child
from nodeagent.model.launch import Owner

ETC = Path("/etc")
OUTAGE_SECONDS = 120.0
"""How long a host with a directory of users waits for it to know a task's owner."""


@dataclass(frozen=True, slots=True)
class Account:
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...] = ()
    home: str | None = None
    shell: str = "/bin/sh"


def owner_account(owner: Owner, host: str) -> Account:
    """Its home is not looked at, and may not exist."""
    if os.geteuid():
        return _own_account(owner, host)
    if account := _by_name(owner.name):
        return account
    if uses_directory():
        return _await_directory(owner, host)
    if other := _by_uid(owner.uid):
        raise Refusal(
            "unknown_user",
            f"There is no user {owner.name} on {host}, and uid {owner.uid} belongs to {other.name} "
            "there. Create the user on that host.",
        )
    return Account(owner.name, owner.uid, owner.gid, (owner.gid,))


def uses_directory() -> bool:
    """If so, an unknown user may be an outage: NSS gives the same answer for both."""
    try:
        switch = (ETC / "nsswitch.conf").read_text(errors="replace")
    except OSError:
        return False
    sources = set(" ".join(re.findall(r"^\s*passwd:([^#\n]*)", switch, re.MULTILINE)).split())
    # Some distributions list sss whether or not it is set up.
    has_sssd = "sss" in sources and os.path.exists(ETC / "sssd/sssd.conf")
    return has_sssd or not sources.isdisjoint({"ldap", "nis", "winbind"})


def _await_directory(owner: Owner, host: str) -> Account:
    """Under a bare uid the task would lack its groups and its home."""
    give_up_at = clock.now() + OUTAGE_SECONDS
    while clock.now() < give_up_at:
        time.sleep(0.5)
        if account := _by_name(owner.name):
            return account
    raise Refusal(
        "unknown_user",
        f"The directory of users that {host} asks is down, or does not know {owner.name}.",
    )


def process_account(owner: Owner, user: str | None, host: str) -> Account:
    """`user` is USER[:GROUP], each a name or a number. A home that does not exist is None."""
    account = owner_account(owner, host) if user is None else _named_account(owner, user, host)
    has_home = account.home and is_folder(account.home, account)
    return account if has_home else replace(account, home=None)


def is_folder(path: str, account: Account) -> bool:
    return _passes("-d", path, account)


def exists(path: str, account: Account) -> bool:
    return _passes("-e", path, account)


def user_name(uid: int) -> str:
    """Empty if it has none."""
    return account.name if (account := _by_uid(uid)) else ""


def same_user(name: str, uid: int, gid: int) -> tuple[int, int]:
    """The ids here for another host's user. They are the agent's if that uid is someone else."""
    if account := _by_name(name):
        return account.uid, account.gid
    return (os.geteuid(), os.getegid()) if _by_uid(uid) else (uid, gid)


def is_user(name: str) -> bool:
    return _by_name(name) is not None


def _passes(test: str, path: str, account: Account) -> bool:
    command = ["/bin/sh", "-c", f'test {test} "$0"', path]
    return "\0" not in path and not run_child(path, command, rights_of(account) | {"env": {}})[0]


def read_file(path: str, account: Account | None) -> bytes | None:
    """The start of a regular file, if the account, or else this process, may read it."""
    script = f'test -f "$0" && exec head -c {MOST_OUTPUT_BYTES} -- "$0"'
    code, data = run_child(path, ["/bin/sh", "-c", script, path], rights_of(account) | {"env": {}})
    return None if code else data


def rights_of(account: Account | None) -> dict[str, Any]:
    """Popen's options for a child that is to have the account's rights."""
    if account is None or account.uid == os.geteuid():
        return {}
    return {"user": account.uid, "group": account.gid, "extra_groups": account.groups}


def _named_account(owner: Owner, user: str, host: str) -> Account:
    name, _, group = user.partition(":")
    account = _by_name(name)
    if account is None and (uid := _number(name)) is not None:
        account = _by_uid(uid) or Account(name, uid, uid, (uid,))
    if account is None:
        raise Refusal("unknown_user", f"There is no user {name} on {host}.")
    if group:
        gid = _group_id(group, host)
        account = replace(account, gid=gid, groups=(gid,))
    if os.geteuid() or not owner.admin:
        allowed = owner_account(owner, host)
        if account.uid != allowed.uid or account.gid not in (allowed.gid, *allowed.groups):
            raise Refusal(
                "user_not_allowed",
                f"This job cannot run as {user} on {host}: that needs an admin's job and an agent "
                "that runs as root.",
            )
    return account


def numeric_user(user: str) -> tuple[int, int] | None:
    """The uid and gid that a container's USER[:GROUP] means, where its image is not needed."""
    name, _, group = user.partition(":")
    uid = 0 if name == "root" else _number(name)
    return None if uid is None else (uid, _number(group) or 0)


def own_home() -> str | None:
    account = _by_uid(os.geteuid())
    return os.environ.get("HOME") or (account.home if account else None)


def _own_account(owner: Owner, host: str) -> Account:
    uid = os.geteuid()
    known = _by_uid(uid) or Account(str(uid), uid, os.getegid())
    if not owner.admin and owner.name != known.name:
        raise Refusal(
            "agent_not_root",
            f"The agent on {host} runs as {known.name}, so it cannot run a job as {owner.name}. "
            "Run that agent as root.",
        )
    return replace(known, gid=os.getegid(), groups=tuple(os.getgroups()))


def _number(text: str) -> int | None:
    fits = text.isascii() and text.isdigit() and len(text) <= 10 and int(text) < 2**32 - 1
    return int(text) if fits else None


def _group_id(group: str, host: str) -> int:
    if (gid := _number(group)) is not None:
        return gid
    try:
        return grp.getgrnam(group).gr_gid
    except (KeyError, ValueError):
        raise Refusal("unknown_user", f"There is no group {group} on {host}.") from None


def _by_name(name: str) -> Account | None:
    try:
        return _account(pwd.getpwnam(name))
    except (KeyError, ValueError):
        return None


def _by_uid(uid: int) -> Account | None:
    try:
        return _account(pwd.getpwuid(uid))
    except KeyError:
        return None


def _account(entry: pwd.struct_passwd) -> Account:
    groups = tuple(os.getgrouplist(entry.pw_name, entry.pw_gid))
    home, shell = entry.pw_dir or None, entry.pw_shell or "/bin/sh"
    return Account(entry.pw_name, entry.pw_uid, entry.pw_gid, groups, home, shell)
