"""The Docker engine: requests to it, and whether it is there.

An engine that cannot be reached raises EngineDown, which is never a job's failure. One that answers
with an error raises EngineError.
"""

import asyncio
import base64
import contextlib
import json
import os
import socket
import struct
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import aiohttp

from nodeagent.errors import Reason
from nodeagent.exec.docker.activation import STOPPED, Activation
from nodeagent.exec.host import HostSettings
from nodeagent.exec.racing import first_of
from nodeagent.exec.threads import Threads

OLDEST_API = (1, 40)
"""Docker 19.03, the first with GPU requests."""
PREFERRED_API = (1, 44)
"""The newest that these requests were written for. Where it is gone, the oldest left is used."""
ANSWER_SECONDS = 60.0
PING_SECONDS = 2.0
PING_ANSWER_SECONDS = 10.0
EARLIEST_EVENT_NS = 10**9
"""For all the events that the engine remembers. It takes 0 for no time at all."""
_RECONNECT_SECONDS = 0.5
_REMEMBERED_EVENTS = 256
_CREDENTIALS = struct.Struct("iII")
_CONTAINERD_DOWN = (
    "transport is closing",
    "code = Unavailable",
    "containerd.sock",
    "is shutting down",
)


class EngineDown(Exception):
    pass


class EngineError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.message = message


class NoSuchObject(EngineError):
    """The engine has no such image, container, volume or file."""


def error_message(body: bytes | str) -> str:
    try:
        return str(json.loads(body)["message"]).strip()
    except (ValueError, KeyError, TypeError):
        return (body.decode(errors="replace") if isinstance(body, bytes) else body).strip()


def _decoded(data: bytes) -> Any:
    try:
        return json.loads(data) if data else None
    except ValueError as error:
        raise EngineDown("its answer was cut short") from error


def parse_time(text: str) -> float | None:
    """None for Go's zero time, which the engine gives for what has not happened."""
    return None if text.startswith("0001-") else datetime.fromisoformat(text).timestamp()


def environment_of(config: Any) -> dict[str, str]:
    """Of an image's or a container's `Config`."""
    variables = (variable.partition("=") for variable in config.get("Env") or ())
    return {name: value for name, _, value in variables}


def listener_pid(path: str) -> int:
    """Of the process that listens on a socket. 0 if it is outside our pid namespace."""
    with socket.socket(socket.AF_UNIX) as link:
        link.setblocking(False)
        link.connect(path)
        packed = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(packed)[0])


def choose_api(newest: str, oldest: str) -> tuple[int, ...]:
    most, least = (tuple(map(int, version.split("."))) for version in (newest, oldest))
    return max(min(most, PREFERRED_API), least)


@contextlib.contextmanager
def reaching_engine() -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        raise EngineDown("it does not answer") from error
    except OSError as error:
        raise EngineDown(os.strerror(error.errno) if error.errno else str(error)) from error
    except (aiohttp.ClientError, EOFError) as error:
        raise EngineDown("it closed the connection") from error


async def read_some(body: aiohttp.StreamReader) -> bytes:
    """Empty at the end."""
    with reaching_engine():
        return await body.readany()


class Engine:
    def __init__(
        self,
        host: HostSettings,
        on_reached: Callable[[], Awaitable[None]],
        on_change: Callable[[], None],
    ) -> None:
        self.socket = str(host.docker_socket or "")
        self.version = ""
        self.info: Any = {}
        """What `docker info` showed when the engine was last reached or reloaded."""
        self.live_restore = True
        self.restarts = 0
        """How often the engine was seen to exit."""
        self.tried = asyncio.Event()
        self._host = host.name
        self._on_reached = on_reached
        self._on_change = on_change
        self._session: aiohttp.ClientSession | None = None
        self._activation = Activation(self.socket)
        self._systemd = Threads("exec-activation", 1)
        self.fault: Reason | None = self._diagnose("it has not answered yet")

    @property
    def absent(self) -> bool:
        return self.fault is not None and self.fault.code == "no_docker"

    @property
    def data_folder(self) -> Path:
        return Path(self.info.get("DockerRootDir") or "/")

    @property
    def remapped_root(self) -> int | None:
        """The uid that root has in the engine's images, if it has `userns-remap`."""
        # Such an engine's data folder is named UID.GID.
        uid = self.data_folder.stem
        shifts = "name=userns" in (self.info.get("SecurityOptions") or ())
        return int(uid) if shifts and uid.isdecimal() else None

    @property
    def notices(self) -> tuple[Reason, ...]:
        if self.live_restore:
            return ()
        message = (
            f"Docker on {self._host} has live-restore off, so restarting or upgrading it ends its "
            'containers. Set "live-restore": true in /etc/docker/daemon.json.'
        )
        return (Reason("docker_live_restore_off", message),)

    async def watch(self) -> None:
        while self.socket:
            try:
                # A request that is bound to fail costs an idle host thirty times as much.
                if not self.absent or os.path.exists(self.socket):
                    await self._stay_connected()
                detail = "it has stopped"
            except (EngineDown, EngineError, OSError) as error:
                detail = str(error)
            self._set_fault(self._diagnose(detail))
            await asyncio.sleep(PING_SECONDS if self.absent else _RECONNECT_SECONDS)
        self.tried.set()

    async def call(
        self,
        method: str,
        path: str,
        query: dict[str, str] | None = None,
        body: object = None,
        seconds: float | None = ANSWER_SECONDS,
    ) -> Any:
        """The decoded answer, or None if it is empty."""
        return _decoded(await self._fetch(method, self._versioned(path), seconds, query, body))

    async def describe(self, seconds: float | None = ANSWER_SECONDS) -> Any:
        """What `docker info` shows. In the newest API, since ours leaves out containerd."""
        return _decoded(await self._fetch("GET", "/info", seconds)) or {}

    async def find(self, path: str) -> Any:
        """The description of an image, container or volume, or None if there is no such."""
        with contextlib.suppress(NoSuchObject):
            return await self.call("GET", path)

    async def container(self, name: str) -> Any:
        return await self.call("GET", f"/containers/{name}/json")

    async def act(self, container: str, action: str, query: dict[str, str] | None = None) -> None:
        """Stops, kills or awaits a container that may have ended or gone already."""
        try:
            await self.call("POST", f"/containers/{container}/{action}", query, seconds=None)
        except EngineError as error:
            if error.status not in (404, 409):
                raise

    async def image(self, name: str) -> Any:
        return await self.find(f"/images/{name}/json")

    async def image_id(self, name: str) -> str | None:
        """None also for a name that the engine refuses."""
        with contextlib.suppress(EngineError):
            if entry := await self.image(name):
                return str(entry["Id"])
        return None

    async def events_after(self, moment_ns: int, filters: dict[str, list[str]]) -> list[Any]:
        """Of the latest events, which are all that the engine remembers."""
        now_ns = time.time_ns()
        # The clock may have been set back.
        since_ns = min(moment_ns, now_ns)
        since, until = (f"{ns // 10**9}.{ns % 10**9:09}" for ns in (since_ns, now_ns))
        query = {"since": since, "until": until, "filters": json.dumps(filters)}
        data = await self._fetch("GET", self._versioned("/events"), ANSWER_SECONDS, query)
        events = filter(None, map(_decoded, data.splitlines()))
        return [event for event in events if event["timeNano"] > since_ns]

    @contextlib.asynccontextmanager
    async def stream(
        self, method: str, path: str, query: dict[str, str], headers: dict[str, str] | None = None
    ) -> AsyncIterator[aiohttp.StreamReader]:
        """Read it with `read_some`."""
        async with self._open(method, self._versioned(path), query, headers=headers) as response:
            yield response.content

    async def pack(self, container: str, path: str, enough: int) -> bytes | None:
        """The start of a tar archive of the path, or None if it is missing."""
        route, packed = f"/containers/{container}/archive", bytearray()
        with contextlib.suppress(NoSuchObject):
            async with self.stream("GET", route, {"path": path}) as body:
                while len(packed) <= enough and (chunk := await read_some(body)):
                    packed += chunk
            return bytes(packed)
        return None

    async def unpack(self, container: str, folder: str, tar: AsyncIterator[bytes]) -> None:
        """Docker does this as root, with the container's volumes mounted."""
        route = self._versioned(f"/containers/{container}/archive")
        query = {"path": folder, "noOverwriteDirNonDir": "true"}
        async with self._open("PUT", route, query, data=tar):
            return

    async def path_status(self, container: str, path: str) -> Any:
        """Docker's lstat() of it, or None if it is missing. `linkTarget` is a resolved path."""
        route = self._versioned(f"/containers/{container}/archive")
        with contextlib.suppress(NoSuchObject), reaching_engine():
            async with (
                asyncio.timeout(ANSWER_SECONDS),
                self._open("HEAD", route, {"path": path}) as answer,
            ):
                return json.loads(base64.b64decode(answer.headers["X-Docker-Container-Path-Stat"]))

    async def has_restarted_since_start_of(self, container: str) -> bool:
        """The engine keeps its latest events in memory only. False where that cannot tell."""
        events = await self.events_after(EARLIEST_EVENT_NS, {})
        started = any(it["Action"] == "start" and it["Actor"]["ID"] == container for it in events)
        return len(events) < _REMEMBERED_EVENTS and not started

    async def close(self) -> None:
        if self._session:
            await self._session.close()
        self._systemd.close()

    async def connect(self) -> None:
        """Comes before any request, unless `watch` runs."""
        data = await self._fetch("GET", "/version", PING_ANSWER_SECONDS)
        try:
            versions = json.loads(data)
            api = choose_api(versions["ApiVersion"], versions.get("MinAPIVersion") or "1.0")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise EngineDown("it does not speak Docker's API") from error
        if api < OLDEST_API:
            raise EngineDown("it is older than Docker 19.03")
        self.version = ".".join(map(str, api))
        await self._read_info(ANSWER_SECONDS)

    async def _stay_connected(self) -> None:
        """Returns or raises when the engine has gone."""
        await self.connect()
        # This stream stays open for as long as the engine's process lives.
        async with self.stream("GET", "/events", {"filters": '{"type":["daemon"]}'}) as events:
            await first_of(self._await_exit(events), self._ping())

    async def _await_exit(self, events: aiohttp.StreamReader) -> None:
        with contextlib.suppress(EngineDown):
            while await read_some(events):
                # Its configuration was reloaded, which can turn live-restore on.
                await self._read_info(None)
        self.restarts += 1

    async def _read_info(self, seconds: float | None) -> None:
        self.info = await self.describe(seconds)
        self.live_restore = bool(self.info.get("LiveRestoreEnabled"))

    async def _refuse_if_stopped(self) -> None:
        if not self._activation.is_harmless() and await self._systemd(self._activation.is_stopped):
            raise EngineDown(STOPPED)

    async def _ping(self) -> None:
        announced = False
        while True:
            try:
                await self._fetch("GET", "/_ping", PING_ANSWER_SECONDS)
                if not announced:
                    await self._on_reached()
                announced = True
                self._set_fault(None)
            except (EngineDown, EngineError, OSError) as error:
                announced = False
                self._set_fault(self._diagnose(str(error)))
            await asyncio.sleep(PING_SECONDS)

    def _diagnose(self, detail: str) -> Reason:
        host, path = self._host, self.socket
        if not path:
            return Reason("no_docker", f"Docker is not in use on {host}.")
        # An engine removes its socket while it restarts.
        if not self.version and not os.path.exists(path):
            return Reason("no_docker", f"{host} has no Docker engine at {path}.")
        if not self.version and not os.access(path, os.W_OK):
            return Reason("no_docker", f"The agent on {host} is not allowed to use {path}.")
        return Reason("docker_down", f"Docker on {host} is down: {detail}.")

    def _set_fault(self, fault: Reason | None) -> None:
        # Resources are kept in the ledger, so one outage keeps its first words.
        old_code, new_code = (each.code if each else None for each in (self.fault, fault))
        if not self.tried.is_set() or new_code != old_code:
            self.fault = fault
            self._on_change()
        self.tried.set()

    def _versioned(self, path: str) -> str:
        if not self.version:
            raise EngineDown("it has not answered yet")
        return f"/v{self.version}{path}"

    async def _fetch(
        self,
        method: str,
        path: str,
        seconds: float | None,
        query: dict[str, str] | None = None,
        body: object = None,
    ) -> bytes:
        with reaching_engine():
            async with asyncio.timeout(seconds), self._open(method, path, query, body) as answer:
                return await answer.read()

    @contextlib.asynccontextmanager
    async def _open(
        self,
        method: str,
        path: str,
        query: dict[str, str] | None,
        body: object = None,
        headers: dict[str, str] | None = None,
        data: AsyncIterator[bytes] | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        await self._refuse_if_stopped()
        if self._session is None:
            # An engine that is shutting down still answers on old connections, about the very
            # containers that it is killing. It accepts no new ones.
            connector = aiohttp.UnixConnector(self.socket, force_close=True, limit=0)
            self._session = aiohttp.ClientSession(
                connector=connector, timeout=aiohttp.ClientTimeout()
            )
        with reaching_engine():
            response = await self._session.request(
                method,
                f"http://docker{path}",
                params=query,
                json=body,
                data=data,
                headers=headers,
                allow_redirects=False,
            )
        try:
            if response.status >= 300 and response.status != 304:
                with reaching_engine():
                    message = error_message(await response.read())
                if response.status >= 500 and any(sign in message for sign in _CONTAINERD_DOWN):
                    raise EngineDown(message)
                kind = NoSuchObject if response.status == 404 else EngineError
                raise kind(response.status, message)
            yield response
        finally:
            response.close()
