"""Putting `file_mounts` in place on this host."""

import os
import stat
import subprocess
from functools import partial
from pathlib import Path

from nodeagent.ray.folder import make_passable
from nodeagent.ray.orders import Recipe, digest
from nodeagent.ray.parts import programs
from nodeagent.ray.parts.login import Login
from nodeagent.ray.parts.marks import Done, Marks
from nodeagent.ray.parts.post import Failure, Post

# As the user and over what is there, so that no file of the user's is removed or changes owner.
_MAKE_PARENT = 'mkdir -p -- "$(dirname -- "$1")"'
_PLACE_FOLDER = 'mkdir -p -m "$2" -- "$1" && tar -xmo --no-overwrite-dir -C "$1"'
# As with rsync, a link there gives way to the file, and what it leads to is left alone.
_PLACE_FILE = '{ [ ! -L "$1" ] || rm -- "$1"; } && umask 077 && cat > "$1" && chmod "$2" -- "$1"'


async def place_mounts(post: Post, recipe: Recipe, marks: Marks, login: Login) -> dict[str, Path]:
    """Where each target is on this host."""
    places, boot = {}, (await post.outlook()).boot_id
    for number, mount in enumerate(recipe.mounts):
        # This part's own folder is where the agent has unpacked the upload.
        if not (source := Path(str(number)).absolute()).exists():
            continue
        target = mount.target
        if target.endswith("/") and not source.is_dir():
            target += os.path.basename(mount.source)
        if recipe.role.container:
            place = _place_for_containers(post, target, login)
        else:
            place = Path(login.home, "." if target == "~" else target.removeprefix("~/"))
        places[target], slot = place, ("mount", str(place))
        # A reboot may have emptied /tmp, but otherwise what people changed there stays.
        if marks.read((*slot, "boot")) != boot and not os.path.exists(place):
            marks.clear(slot)
        content = digest(recipe.upload, number)
        await marks.once(slot, content, partial(_copy, post, source, place, login))
        marks.write((*slot, "boot"), boot)
    return places


def _place_for_containers(post: Post, target: str, login: Login) -> Path:
    make_passable(cluster := post.folder.files / digest(post.cluster.name))
    folder = cluster / digest(target, login.account.uid)
    folder.mkdir(mode=0o700, exist_ok=True)
    os.chown(folder, login.account.uid, login.account.gid)
    return folder / "content"


async def _copy(post: Post, source: Path, place: Path, login: Login) -> Done:
    post.step("copying", "copying file_mounts")
    if source.is_dir():
        read, script = ["tar", "-c", "-C", str(source), "."], _PLACE_FOLDER
    else:
        read, script = ["cat", str(source)], _PLACE_FILE
    mode = f"{stat.S_IMODE(source.stat().st_mode):o}"
    write = login.command(["sh", "-c", f"{_MAKE_PARENT} && {script}", "sh", str(place), mode])
    (out, into), output = os.pipe(), programs.Output()
    try:
        async with programs.running(read, None, into, subprocess.DEVNULL):
            os.close(into)
            code = await programs.run(write, login.environment(), output, stdin=out)
    finally:
        os.close(out)
    if code:
        message = f"file_mounts: {login.account.name} cannot write {place}"
        raise Failure("mount_failed", message, output.tail())
    return Done.FOR_GOOD
