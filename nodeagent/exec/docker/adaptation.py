"""Deciding what an image needs to run as a job's owner, as it would under `docker run`."""

from dataclasses import dataclass, field
from pathlib import PurePosixPath

from nodeagent.exec.accounts import Account
from nodeagent.exec.docker import identity, request
from nodeagent.exec.docker.engine import Engine
from nodeagent.exec.docker.image_files import GROUP, PASSWD, ImageFiles, config_of
from nodeagent.exec.docker.images import Image
from nodeagent.exec.docker.layer import Layer
from nodeagent.exec.docker.mount_table import MountTable
from nodeagent.model.launch import Launch

_DOCKERS_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass(frozen=True, slots=True)
class Adaptation:
    env: dict[str, str] = field(default_factory=dict)
    """Defaults, which the host and the job override."""
    layer: Layer | None = None


async def is_needed(engine: Engine, image: Image, launch: Launch, account: Account) -> bool:
    """With `user`, and for root in an image made for root, Docker's own way is right."""
    if launch.user:
        return False
    return account.uid != 0 or not identity.is_root(await config_of(engine, image.id))


async def adapt(
    files: ImageFiles,
    image: Image,
    launch: Launch,
    account: Account,
    mounts: MountTable,
    own_env: dict[str, str],
    group_names: dict[int, str],
) -> Adaptation:
    """`own_env` is what the host and the job set."""
    config, layer = await files.config(), Layer(files, mounts)
    passwd = await _content(files, PASSWD)
    user = identity.image_user(config, passwd)
    if not account.uid:
        env = {"HOME": user.home} if user.home and "HOME" not in image.variables else {}
        return Adaptation(env)
    if not mounts.allows_unpacking:
        return Adaptation({} if "HOME" in image.variables else {"HOME": "/tmp"})
    env = {"HOME": config.env.get("HOME") or user.home or f"/home/{account.name}"}
    home = own_env.get("HOME") or env["HOME"]
    # pip installs commands there when it cannot write beside Python.
    search_path = config.env.get("PATH", _DOCKERS_PATH)
    if (own_programs := f"{home}/.local/bin") not in search_path.split(":"):
        env["PATH"] = f"{search_path}:{own_programs}"
    layer.set_in_etc(PASSWD, identity.passwd_with(account, home, user.shell, passwd))
    layer.set_in_etc(GROUP, identity.group_with(group_names, await _content(files, GROUP)))

    for folder in dict.fromkeys((user.home, env["HOME"], home)):
        if folder and folder.startswith("/"):
            await layer.give_home(folder)
    working_folder = request.working_folder(launch) or image.workdir
    for folder in (working_folder, *image.volumes):
        await layer.give_tree(folder)
    await layer.give_above_mounts()
    await layer.give_programs(own_env.get("PATH", search_path), config.program)
    # Elsewhere than in the working folder, a checkpoint would be saved and then go unseen.
    if not working_folder.strip("/"):
        layer.open_top()
    return Adaptation(env, layer)


async def _content(files: ImageFiles, path: PurePosixPath) -> bytes:
    file = await files.read(path)
    return file.content if file else b""
