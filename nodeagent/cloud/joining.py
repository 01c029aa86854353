"""How the head joins an instance that it has launched: in a child process, which logs in to it.

The token and the private key reach the child on its standard input, and the instance gets the token
over the login. The child ends when that input is closed, and so with the agent.
"""

import asyncio
import base64
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from nodeagent.cloud.records import CloudSpec, Instance
from nodeagent.codec import Codec
from nodeagent.own_python import own_python
from nodeagent.ssh.errors import HostError
from nodeagent.values import format_duration

_LONGEST_LINE = 2**20


@dataclass(frozen=True, slots=True)
class JoinOrder:
    spec: CloudSpec
    instance: Instance
    token: str = field(repr=False)
    folder: str
    within: float


@dataclass(frozen=True, slots=True)
class JoinNews:
    """A step that begins or, with a code, the failure that ends them."""

    text: str
    code: str | None = None
    output: bytes = b""


ORDER: Codec[JoinOrder] = Codec(JoinOrder)
NEWS: Codec[JoinNews] = Codec(JoinNews)


async def enrol(
    spec: CloudSpec,
    instance: Instance,
    token: str,
    state_dir: Path,
    within: float,
    on_step: Callable[[str], None] = lambda step: None,
) -> None:
    """Returns once the instance's agent has joined. Raises HostError, which names the step."""
    order = JoinOrder(spec, instance, token, str(state_dir / "cloud"), within)
    pipe, step = asyncio.subprocess.PIPE, "logging in"
    command = (*own_python(), "-m", f"{__package__}.joiner")
    try:
        child = await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, limit=_LONGEST_LINE
        )
    except OSError as error:
        raise HostError("join_failed", f"{step}: {error}") from None
    assert child.stdin is not None and child.stdout is not None
    try:
        child.stdin.write(base64.b64encode(ORDER.encode(order)) + b"\n")
        async with asyncio.timeout(within):
            async for line in child.stdout:
                news = NEWS.decode(base64.b64decode(line))
                if news.code is not None:
                    raise HostError(news.code, f"{step}: {news.text}", news.output)
                on_step(step := news.text)
            if code := await child.wait():
                raise HostError("join_failed", f"{step}: The process for it exited with {code}.")
    except TimeoutError:
        message = f"{step}: It had not joined after {format_duration(within)}."
        raise HostError("join_timed_out", message) from None
    finally:
        child.stdin.close()
        with contextlib.suppress(ProcessLookupError):
            child.kill()
        await child.wait()
