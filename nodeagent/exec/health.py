"""Whether a service is ready, and whether it still is well."""

import asyncio
import contextlib
import math
import os
import re
from collections.abc import Awaitable, Callable, Mapping
from urllib.parse import quote

from nodeagent import clock
from nodeagent.errors import Reason, Refusal
from nodeagent.exec.endpoints import CopyEndpoint
from nodeagent.exec.session import Session
from nodeagent.model.launch import HealthCheck, Launch

READY_AFTER_SECONDS = 5.0
"""For a service with no check."""
_FIRST_PAUSE_SECONDS = 0.1
_PORTS_EVERY_SECONDS = 0.25
_OUTPUT_BYTES = 400
_SHORTEST_HIDDEN = 4
"""Hiding every `1` or `on` would leave nothing to read."""

OpenExec = Callable[
    [tuple[str, ...], tuple[int, int] | None, bool, dict[str, str]], Awaitable[Session]
]


async def await_ports(
    launch: Launch,
    host: str,
    started: float,
    find: Callable[[], Awaitable[tuple[CopyEndpoint, ...]]],
    on_not_ready: Callable[[Reason], None],
) -> tuple[CopyEndpoint, ...] | Reason:
    """Or why the service must stop. With no health check, it may take as long as it likes."""
    check, pause = launch.health, _FIRST_PAUSE_SECONDS / 2
    patience = check.start_period + (check.failures - 1) * check.interval if check else math.inf
    while True:
        try:
            return await find()
        except Refusal as refusal:
            if refusal.code == "not_ready" and clock.now() - started >= patience:
                return Reason("unhealthy", f"The health check on {host} failed: {refusal.message}.")
            on_not_ready(Reason("not_ready", f"is not ready on {host}: {refusal.message}"))
        await asyncio.sleep(pause := min(1.5 * pause, _PORTS_EVERY_SECONDS))


async def watch(
    launch: Launch,
    endpoints: tuple[CopyEndpoint, ...],
    host: str,
    started: float,
    ready: bool,
    open_exec: OpenExec,
    on_ready: Callable[[], Awaitable[None]],
    on_not_ready: Callable[[Reason], None],
) -> Reason | None:
    """Returns why the service must stop, or None when there is nothing more to watch."""
    check = launch.health
    if check is None:
        if not ready:
            await asyncio.sleep(started + READY_AFTER_SECONDS - clock.now())
            await on_ready()
        return None
    failures, pause = 0, _FIRST_PAUSE_SECONDS
    while True:
        counts = ready or clock.now() - started >= check.start_period
        try:
            complaint = await _probe(check, launch, endpoints, open_exec)
        except Refusal:
            # The check could not be made, as when Docker is down. That is not the service's fault.
            await asyncio.sleep(max(check.interval, _FIRST_PAUSE_SECONDS))
            continue
        if complaint is not None and not ready:
            message = f"has yet to pass its health check on {host}: {complaint}"
            on_not_ready(Reason("not_ready", message))
        if complaint is None:
            failures = 0
            if not ready:
                ready = counts = True
                await on_ready()
        elif counts:
            failures += 1
            if failures >= check.failures:
                times = "once" if failures == 1 else f"{failures} times in a row"
                return Reason(
                    "unhealthy", f"The health check on {host} failed {times}: {complaint}"
                )
        # While failures are free, looking sooner shortens a rolling update.
        pause = check.interval if counts else min(1.5 * pause, check.interval)
        await asyncio.sleep(pause)


async def _probe(
    check: HealthCheck, launch: Launch, endpoints: tuple[CopyEndpoint, ...], open_exec: OpenExec
) -> str | None:
    """What is wrong, if anything."""
    if check.command:
        return await _run(check, await open_exec(check.command, None, False, {}), launch.env)
    addresses, port = ["127.0.0.1", "::1"], check.port or 0
    is_published = any(port in (it.host_port, it.container_port) for it in launch.ports)
    for endpoint in () if is_published else endpoints:
        if endpoint.exposed.task_port == port or launch.network_mode != "host":
            addresses = [endpoint.ip]
    for published in launch.ports:
        if published.protocol == "tcp" and check.port in (
            published.host_port,
            published.container_port,
        ):
            port = published.host_port
            if published.host_address not in ("", "0.0.0.0", "::"):
                addresses = [published.host_address]
            if published.host_port == check.port:
                break
    try:
        async with asyncio.timeout(check.timeout):
            return await _ask(addresses, port, check.path)
    except TimeoutError:
        return f"port {port} did not answer within {check.timeout:g} s."
    except OSError as error:
        return f"port {port}: {os.strerror(error.errno) if error.errno else error}."
    except (ValueError, OverflowError):
        return f"port {port} did not answer in HTTP."


async def _run(check: HealthCheck, session: Session, env: Mapping[str, str]) -> str | None:
    values = [value.encode(errors="replace") for value in env.values()]
    # Enough to hold the whole of a value that reaches into the part that is shown.
    output, kept = b"", _OUTPUT_BYTES + max(map(len, values), default=0)
    try:
        async with asyncio.timeout(check.timeout):
            while chunk := await session.read():
                output = (output + chunk[1])[-kept:]
            code = await session.wait()
        if code == 0:
            return None
        complaint = f"it exited with {code}"
    except TimeoutError:
        complaint = f"it did not end within {check.timeout:g} s"
    finally:
        await session.close()
    said = _end_of(output, values)
    return f"{complaint} and said: {said}" if said else f"{complaint}."


def _end_of(output: bytes, values: list[bytes]) -> str:
    """Everyone can read a job's reason, and a failing curl may well quote its token."""
    for value in sorted(values, key=len, reverse=True):
        if len(value) >= _SHORTEST_HIDDEN:
            output = output.replace(value, bytes(len(value)))
    shown = re.sub(b"\0+", b"***", output[-_OUTPUT_BYTES:])
    return " ".join(shown.decode(errors="replace").split())


async def _ask(addresses: list[str], port: int, path: str | None) -> str | None:
    reader, writer = await _connect(addresses, port)
    try:
        if path is None:
            return None
        target = quote("/" + path.removeprefix("/"), safe="/?&=%:+,;@")
        head = f"GET {target} HTTP/1.1\r\nHost: localhost:{port}\r\nConnection: close\r\n\r\n"
        writer.write(head.encode())
        version, code, *_ = (await reader.readline()).split()
        if not version.startswith(b"HTTP/"):
            raise ValueError(version)
        # Hanging up on a server that is still writing fills its log with broken pipes.
        with contextlib.suppress(TimeoutError, OSError):
            async with asyncio.timeout(_FIRST_PAUSE_SECONDS):
                while await reader.read(64 * 1024):
                    pass
        return None if int(code) < 400 else f"GET {target} on port {port} gave status {int(code)}."
    finally:
        writer.close()


async def _connect(
    addresses: list[str], port: int
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    errors = []
    for address in addresses:
        try:
            return await asyncio.open_connection(address, port)
        except OSError as error:
            errors.append(error)
    raise errors[0]
