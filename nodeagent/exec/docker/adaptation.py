"""Deciding what an image needs to run as a job's owner, as it would under `docker run`.

The home is the one that `docker run` would give the image's own user, since that is where the
image keeps its tools, and where its makers tell people to mount their caches.
"""

import grp
import re
from pathlib import PurePosixPath

from nodeagent.exec.accounts import Account
from nodeagent.exec.docker import request
from nodeagent.exec.docker.image_files import GROUP, PASSWD, ImageFiles
from nodeagent.exec.docker.images import Image
from nodeagent.exec.docker.layer import Layer
from nodeagent.model.launch import Launch

_DOCKERS_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_NO_HOME = ("/", "/nonexistent")
_NAME = re.compile(r"[A-Za-z_][^:,\s]*")


def is_needed(image: Image, launch: Launch, account: Account) -> bool:
    """With `user`, and for root in an image made for root, Docker's own way is right."""
    return not launch.user and not (account.uid == 0 and image.is_for_root)


async def adapt(
    layer: Layer,
    image: Image,
    launch: Launch,
    account: Account,
    own_env: dict[str, str],
    groups: dict[int, str],
) -> dict[str, str]:
    """Fills in the layer. Gives defaults for `own_env`, which is what the host and the job set."""
    passwd = await _content(layer.files, PASSWD)
    users_home, shell = _home_and_shell(image, passwd)
    if not account.uid:
        return {"HOME": users_home} if users_home and "HOME" not in image.env else {}
    if not layer.mounts.allows_unpacking:
        return {} if "HOME" in image.env else {"HOME": "/tmp"}
    env = {"HOME": _default_home(image, users_home, account)}
    home = own_env.get("HOME") or env["HOME"]
    # pip installs commands there when it cannot write beside Python.
    search_path = image.env.get("PATH", _DOCKERS_PATH)
    if (own_programs := f"{home}/.local/bin") not in search_path.split(":"):
        env["PATH"] = f"{search_path}:{own_programs}"

    # A look-up takes the first line that fits, so the image's users and groups can all stay.
    name, listed_home = (re.sub("[:\n]", "_", field) for field in (account.name, home))
    own_user = f"{name}:x:{account.uid}:{account.gid}::{listed_home}:{shell}\n"
    own_groups = "".join(f"{group}:x:{gid}:\n" for gid, group in groups.items())
    layer.set_in_etc(PASSWD, _encoded(own_user) + passwd)
    layer.set_in_etc(GROUP, _encoded(own_groups) + await _content(layer.files, GROUP))

    for folder in dict.fromkeys((users_home, env["HOME"], home)):
        if folder and folder.startswith("/"):
            await layer.give_home(folder)
    working_folder = request.working_folder(launch) or image.workdir
    for folder in (working_folder, *image.volumes):
        await layer.give_tree(folder)
    await layer.give_above_mounts()
    await layer.give_programs(own_env.get("PATH", search_path), image.program)
    # Elsewhere than in the working folder, a checkpoint would be saved and then go unseen.
    if not working_folder.strip("/"):
        layer.open_top()
    return env


async def home_in(files: ImageFiles, image: Image, account: Account) -> str:
    """The one that `adapt` gives, unless the host or the job sets HOME."""
    return _default_home(image, _home_and_shell(image, await _content(files, PASSWD))[0], account)


def _default_home(image: Image, users_home: str | None, account: Account) -> str:
    return image.env.get("HOME") or users_home or f"/home/{account.name}"


def group_names(account: Account) -> dict[int, str]:
    """Blocks, and belongs in `Lookups`."""
    names = {}
    for gid in (account.gid, *account.groups):
        try:
            name = grp.getgrgid(gid).gr_name
        except KeyError:
            name = account.name if gid == account.gid else ""
        # Docker would take a name that is a number for another group.
        names[gid] = name if _NAME.fullmatch(name) else f"group{gid}"
    return names


def _home_and_shell(image: Image, passwd: bytes) -> tuple[str | None, str]:
    """Of the image's own user."""
    name = "0" if image.is_for_root else image.user
    for line in passwd.decode(errors="replace").splitlines():
        fields = line.split(":")
        if len(fields) == 7 and name == fields[2 if name.isdecimal() else 0]:
            home, shell = fields[5:]
            usable = home.startswith("/") and home not in _NO_HOME
            return home if usable else None, shell if shell.endswith("sh") else "/bin/sh"
    return "/root" if image.is_for_root else None, "/bin/sh"


async def _content(files: ImageFiles, path: PurePosixPath) -> bytes:
    file = await files.read(path)
    return file.content if file else b""


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
