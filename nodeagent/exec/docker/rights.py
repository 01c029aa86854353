"""What Docker would do as root for a container whose owner is no admin, apart from its volumes.

An image that came with a colleague's login is pulled again, so that its registry decides.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from nodeagent.errors import Reason, Refusal
from nodeagent.exec.accounts import Account
from nodeagent.exec.context import ExecContext
from nodeagent.exec.docker import request
from nodeagent.exec.docker.credentials import registry_auth
from nodeagent.exec.docker.images import Image
from nodeagent.exec.docker.private_images import PrivateImages
from nodeagent.model.launch import Launch, Pull

_LOWEST_PORT = Path("/proc/sys/net/ipv4/ip_unprivileged_port_start")


class OwnersRights:
    def __init__(
        self, context: ExecContext, account: Account, waiting: Callable[[Reason | None], None]
    ) -> None:
        self._context, self._account = context, account
        self._host, self._waiting = context.host.name, waiting

    def check_options(self, launch: Launch) -> None:
        for name in request.NVIDIA_EXTRAS:
            if name in launch.env:
                raise Refusal(
                    "bad_env",
                    f"Only an admin may set {name}, for which NVIDIA's runtime on {self._host} "
                    "adds devices as root; it can go in that host's `env` setting.",
                )
        if launch.ports:
            port, lowest = min(p.host_port for p in launch.ports), int(_LOWEST_PORT.read_text())
            if port < lowest:
                raise Refusal(
                    "port_not_allowed",
                    f"Only an admin may publish port {port} on {self._host}; "
                    f"use one from {lowest} up.",
                )

    async def ensure_image(self, launch: Launch) -> Image:
        context, uid = self._context, self._account.uid
        name, policy = launch.image or "", launch.pull
        private, own_login = PrivateImages(context.host.state_dir), False

        async def auth_of(account: Account) -> str | None:
            return await context.lookups.patiently(self._waiting, registry_auth, name, account)

        async def find_auth() -> str | None:
            nonlocal own_login
            auth = await auth_of(self._account)
            # With no home to look in, what is found is the agent's own login.
            own_login = bool(auth) and auth != await auth_of(replace(self._account, home=None))
            return auth

        before = await context.images.find(name)
        if before and not await context.disk(private.allows, before.id, uid):
            if policy is Pull.NEVER:
                raise Refusal(
                    "pull_denied",
                    f"The image {name} came to {self._host} with another user's login, so this "
                    "job must be allowed to pull it.",
                )
            policy = Pull.ALWAYS
        elif before and policy is not Pull.ALWAYS:
            return before
        image = await context.images.ensure(name, policy, find_auth, self._waiting)
        if own_login and image != before:
            await context.disk.finish(private.restrict, image.id)
        await context.disk.finish(private.admit, image.id, uid)
        return image
