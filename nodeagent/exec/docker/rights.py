"""What Docker would do as root for a container whose owner is no admin, apart from its volumes.

Docker lets anyone run an image that it has. So each that a user pulled with a login of their own
has a folder, named by its id, with a file for each user whom its registry has let in. Anyone else
must pull it again, so that the registry decides.
"""

import contextlib
import os
from dataclasses import replace
from pathlib import Path

from nodeagent.errors import Refusal
from nodeagent.exec.accounts import Account
from nodeagent.exec.docker import request
from nodeagent.exec.docker.credentials import registry_auth
from nodeagent.exec.docker.images import Image, Images
from nodeagent.exec.docker.task import ContainerTask
from nodeagent.files import sync_folder
from nodeagent.model.launch import Launch, Pull

_LOWEST_PORT = Path("/proc/sys/net/ipv4/ip_unprivileged_port_start")


def check_options(launch: Launch, host: str) -> None:
    for name in request.NVIDIA_EXTRAS:
        if name in launch.env:
            raise Refusal(
                "bad_env",
                f"Only an admin may set {name}, for which NVIDIA's runtime on {host} "
                "adds devices as root; it can go in that host's `env` setting.",
            )
    if launch.ports:
        port, lowest = min(p.host_port for p in launch.ports), int(_LOWEST_PORT.read_text())
        if port < lowest:
            raise Refusal(
                "port_not_allowed",
                f"Only an admin may publish port {port} on {host}; use one from {lowest} up.",
            )


async def ensure_image(task: ContainerTask, images: Images, account: Account) -> Image:
    """An admin may run any that the host has."""
    context, name, policy = task.context, task.launch.image or "", task.launch.pull
    private, own_login = context.host.state_dir / "exec" / "private-images", False

    async def auth_of(account: Account) -> str | None:
        return await context.lookups.patiently(task.waiting, registry_auth, name, account)

    async def find_auth() -> str | None:
        nonlocal own_login
        auth = await auth_of(account)
        # With no home to look in, what is found is the agent's own login.
        own_login = bool(auth) and auth != await auth_of(replace(account, home=None))
        return auth

    if task.assignment.owner.admin:
        return await images.ensure(name, policy, lambda: auth_of(account), task.waiting)
    before = await images.find(name)
    if before and not await context.disk(_admits, private / before.id, account.uid):
        if policy is Pull.NEVER:
            raise Refusal(
                "pull_denied",
                f"The image {name} came to {task.host} with another user's login, so this "
                "job must be allowed to pull it.",
            )
        policy = Pull.ALWAYS
    elif before and policy is not Pull.ALWAYS:
        return before
    image = await images.ensure(name, policy, find_auth, task.waiting)
    becomes_private = own_login and image != before
    await context.disk.finish(_admit, private / image.id, account.uid, becomes_private)
    return image


def _admits(folder: Path, uid: int) -> bool:
    try:
        return str(uid) in os.listdir(folder)
    except FileNotFoundError:
        return True


def _admit(folder: Path, uid: int, becomes_private: bool) -> None:
    if becomes_private:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        sync_folder(folder.parent)
    with contextlib.suppress(FileNotFoundError):
        (folder / str(uid)).touch(0o600)
