"""Putting `file_mounts` in place on this host."""

import contextlib
import os
import posixpath
import stat
import subprocess
from functools import partial
from pathlib import Path

from nodeagent.exec.accounts import Account
from nodeagent.ray.config import NodeSetup, digest
from nodeagent.ray.folder import make_passable
from nodeagent.ray.parts import programs
from nodeagent.ray.parts.completed_steps import CompletedSteps, Validity
from nodeagent.ray.parts.context import PartContext, PartFailure
from nodeagent.ray.parts.login import Login

# As the user and over what is there, so that no file of the user's is removed or changes owner.
_MAKE_PARENT = 'mkdir -p -- "$(dirname -- "$1")"'
_PLACE_FOLDER = 'mkdir -p -m "$2" -- "$1" && tar -xmo --no-overwrite-dir -C "$1"'
# As with rsync, a link there gives way to the file, and what it leads to is left alone.
_PLACE_FILE = '{ [ ! -L "$1" ] || rm -- "$1"; } && umask 077 && cat > "$1" && chmod "$2" -- "$1"'


async def place_mounts(
    context: PartContext, wanted: NodeSetup, steps: CompletedSteps, login: Login
) -> dict[str, Path]:
    """Where each target is on this host."""
    places, boot = {}, context.boot_id
    for number, mount in enumerate(wanted.mounts):
        # This part's own folder is where the agent has unpacked the upload.
        source = Path(str(number)).absolute()
        # Root reads it. nodeagentctl sends what a link leads to, but anyone can make an upload.
        if login.owner and source.is_symlink():
            message = f"file_mounts: the upload has a link for {mount.target}; send the file itself"
            raise PartFailure("mount_failed", message)
        if not source.exists():
            continue
        target = mount.target
        if target.endswith("/") and not source.is_dir():
            target += os.path.basename(mount.source)
        if for_container := wanted.role.container is not None:
            place = _place_for_containers(context, target, source, login)
        else:
            place = Path(_below(login.home, target))
        places[target], key = place, ("mount", str(place))
        # A reboot may have emptied /tmp, but otherwise what people changed there stays.
        if steps.read((*key, "boot")) != boot and not os.path.exists(place):
            steps.clear(key)
        content = digest(wanted.upload, number)
        await steps.once(key, content, partial(_copy, context, source, place, login, for_container))
        steps.write((*key, "boot"), boot)
    return places


def path_of(target: str, home: str) -> str:
    """Of a mount in a container."""
    return posixpath.normpath("/" + _below(home, target).lstrip("/"))


def _below(home: str, target: str) -> str:
    return posixpath.join(home, "." if target == "~" else target.removeprefix("~/"))


def _place_for_containers(context: PartContext, target: str, source: Path, login: Login) -> Path:
    if login.owner:
        # Docker follows links as root, so the folder is root's and only the copy is the user's.
        key = digest(context.cluster.name, login.account.name, login.account.uid)
        make_passable(cluster := context.ray_folder.files / key)
        make_passable(folder := cluster / digest(target, source.is_dir()))
        return folder / "content"
    make_passable(cluster := context.ray_folder.files / digest(context.cluster.name))
    folder = cluster / digest(target, login.account.uid)
    folder.mkdir(mode=0o700, exist_ok=True)
    os.chown(folder, login.account.uid, login.account.gid)
    return folder / "content"


def _give_empty(place: Path, is_folder: bool, account: Account) -> None:
    with contextlib.suppress(FileExistsError):
        if is_folder:
            place.mkdir(0o700)
        else:
            place.touch(0o600, exist_ok=False)
    os.chown(place, account.uid, account.gid)


async def _copy(
    context: PartContext, source: Path, place: Path, login: Login, for_container: bool
) -> Validity:
    context.step("copying", "copying file_mounts")
    if source.is_dir():
        read, script = ["tar", "-c", "-C", str(source), "."], _PLACE_FOLDER
    else:
        read, script = ["cat", str(source)], _PLACE_FILE
    mode, words = stat.S_IMODE(source.stat().st_mode), ["sh", "-c", f"{_MAKE_PARENT} && {script}"]
    if for_container and login.owner:
        _give_empty(place, source.is_dir(), login.account)
        mode &= 0o700
    if for_container:
        write = login.command_in(place.parent, [*words, "sh", place.name, f"{mode:o}"])
    else:
        write = login.command([*words, "sh", str(place), f"{mode:o}"])
    (out, into), output = os.pipe(), programs.OutputPipe()
    try:
        async with programs.running(read, None, into, subprocess.DEVNULL):
            os.close(into)
            code = await programs.run(write, login.environment(), output, stdin=out)
    finally:
        os.close(out)
    if code:
        message = f"file_mounts: {login.account.name} cannot write {place}"
        raise PartFailure("mount_failed", message, output.tail())
    return Validity.FOR_GOOD
