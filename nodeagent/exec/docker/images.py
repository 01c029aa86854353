"""Having an image on this host for a task: finding it, and pulling it through transient faults."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass

from nodeagent import clock
from nodeagent.errors import Reason, Refusal
from nodeagent.exec.docker.credentials import registry_of
from nodeagent.exec.docker.engine import Engine, EngineError, environment_of
from nodeagent.exec.docker.image_removal import ImageRemoval
from nodeagent.exec.docker.pull import Cause, PullProgress, cause_of, pull
from nodeagent.exec.docker.pulled_images import PulledImages
from nodeagent.exec.docker.references import is_reference
from nodeagent.exec.host import HostSettings
from nodeagent.model.launch import Pull
from nodeagent.model.reports import TOO_LITTLE_DISK

PATIENCE_SECONDS = 600.0
"""How long a registry's transient fault is waited out, with the task's GPUs idle."""
ROOM_PATIENCE_SECONDS = 30.0
"""How long the leader has to move a task whose image does not fit."""
RETRY_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 60.0


@dataclass(frozen=True, slots=True)
class Image:
    id: str
    user: str
    """Without a group. Empty if the image names none."""
    env: dict[str, str]
    program: str
    workdir: str
    volumes: tuple[str, ...]

    @property
    def is_for_root(self) -> bool:
        return self.user in ("", "0", "root")


class Images:
    def __init__(
        self,
        engine: Engine,
        host: HostSettings,
        starting: Callable[[], Collection[str]],
        claimed: Callable[[int], int],
    ) -> None:
        """`starting` gives the images that this host's starting tasks name."""
        self._engine, self._host, self._starting = engine, host.name, starting
        self._given: dict[str, set[str]] = {}
        """The ids that those tasks have got for each name, which may have moved on since."""
        self._pulled = PulledImages(engine, host.state_dir / "exec" / "pulled-images")
        self._removal = ImageRemoval(engine, self._pulled, self._wanted, claimed)

    def load(self) -> None:
        """Blocks."""
        self._pulled.load()

    async def keep_tidy(self) -> None:
        await self._removal.watch()

    def close(self) -> None:
        self._pulled.close()
        self._removal.close()

    def release(self) -> None:
        """Called when a task is no longer starting."""
        if self._given:
            starting = set(self._starting())
            self._given = {name: ids for name, ids in self._given.items() if name in starting}

    async def find(self, name: str) -> Image | None:
        """What it gives is not removed while the task is starting."""
        if not is_reference(name):
            message = f"{name[:200]!r} is not an image's name, so {self._host} cannot run it."
            raise Refusal("bad_image", message)
        removed = self._removal.removed
        try:
            entry = await self._engine.image(name)
        except EngineError as error:
            raise self._refusal(error, name, None) from error
        if entry is None:
            return None
        if entry["Id"] == self._removal.removing or removed != self._removal.removed:
            await asyncio.sleep(RETRY_SECONDS / 4)
            return await self.find(name)
        self._given.setdefault(name, set()).add(entry["Id"])
        self._pulled.mark_used(entry["Id"], time.time())
        config = entry.get("Config") or {}
        return Image(
            id=entry["Id"],
            user=(config.get("User") or "").partition(":")[0],
            env=environment_of(config),
            program=(config.get("Entrypoint") or config.get("Cmd") or [""])[0],
            workdir=config.get("WorkingDir") or "",
            volumes=tuple(config.get("Volumes") or ()),
        )

    async def ensure(
        self,
        name: str,
        policy: Pull,
        find_auth: Callable[[], Awaitable[str | None]],
        say: Callable[[Reason], None],
    ) -> Image:
        image = await self.find(name)
        if policy is Pull.ALWAYS or (image is None and policy is not Pull.NEVER):
            say(Reason("pulling", f"{self._host} is pulling {name}."))
            await self._pull_with_retries(name, await find_auth(), say)
            image = await self.find(name)
        if image is None:
            why = ", and the job does not allow a pull" if policy is Pull.NEVER else ""
            raise Refusal("image_missing", f"The image {name} is not on {self._host}{why}.")
        return image

    def _wanted(self) -> set[str]:
        return set(filter(is_reference, self._starting())).union(*self._given.values())

    async def _pull_with_retries(
        self, name: str, auth: str | None, say: Callable[[Reason], None]
    ) -> None:
        def report(progress: PullProgress) -> None:
            say(Reason("pulling", f"{self._host} is pulling {name}{progress}."))

        failures: dict[Cause, list[float]] = {cause: [] for cause in Cause}
        while True:
            progress, removed = PullProgress(), self._removal.removed
            try:
                async with self._pulled.pulling(name):
                    return await pull(self._engine, name, auth, progress, report)
            except EngineError as error:
                cause, refusal = cause_of(error.message, name), self._refusal(error, name, auth)
            times = failures[cause]
            times.append(clock.now())
            # Each further try may fetch the whole image again, so the steps double.
            step = 2 ** (len(times) - 1)
            if cause is Cause.NO_ROOM:
                await self._await_room(progress.total_bytes * step, removed, refusal, say)
            elif cause is Cause.TRANSIENT and times[-1] - times[0] < PATIENCE_SECONDS:
                say(Reason("pull_retrying", f"{refusal.message} It will try again."))
                # A gang's hosts all meet a rate limit at the same moment.
                pause = min(RETRY_SECONDS * step, _LONGEST_PAUSE_SECONDS)
                await asyncio.sleep(pause * random.uniform(0.5, 1.0))
            elif cause is Cause.OTHER and len(times) == 1:
                # An engine that is shutting down also fails its pulls. The next try tells.
                await asyncio.sleep(RETRY_SECONDS)
            else:
                raise refusal

    async def _await_room(
        self, size: int, removed: int, refusal: Refusal, say: Callable[[Reason], None]
    ) -> None:
        give_up_at = clock.now() + ROOM_PATIENCE_SECONDS
        # The engine clears away what it had fetched only after it has answered.
        await asyncio.sleep(RETRY_SECONDS)
        while not await self._removal.make_room(size, removed):
            if clock.now() >= give_up_at:
                raise refusal
            say(Reason(TOO_LITTLE_DISK, refusal.message))
            await asyncio.sleep(RETRY_SECONDS)
        say(Reason("pulling", f"{self._host} has removed unused images, and is pulling again."))

    def _refusal(self, error: EngineError, name: str, auth: str | None) -> Refusal:
        host, detail = self._host, " ".join(error.message.split()).rstrip(".")
        match cause_of(error.message, name):
            case Cause.BAD_NAME:
                message = f"{name} is not an image's name, so {host} cannot run it: {detail}."
                return Refusal("bad_image", message)
            case Cause.NO_ROOM:
                return Refusal(
                    "no_room",
                    f"{host} has no room for the image {name}, and no unused image of nodeagent's "
                    "to remove; `docker system df` there shows what takes the space.",
                )
            case Cause.MISSING:
                return Refusal(
                    "image_missing",
                    f"The image {name} is not on {host}, and its registry does not offer it: "
                    f"{detail}.",
                )
            case Cause.DENIED:
                return Refusal(
                    "pull_denied",
                    f"The registry refused {host} the image {name}, with "
                    f"{'the' if auth else 'no'} login stored there. If the name is right, run "
                    f"`docker login {registry_of(name)}` on {host}. Docker says: {detail}.",
                )
        return Refusal("pull_failed", f"{host} could not pull the image {name}: {detail}.")
