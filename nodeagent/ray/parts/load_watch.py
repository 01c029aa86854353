"""Reading Ray's load beside its head, for as long as the cluster has pools."""

import asyncio
import contextlib
import json
import os
import subprocess
from dataclasses import replace
from typing import NoReturn

import msgpack

from nodeagent import clock
from nodeagent.excerpt import LINE_CHARACTERS
from nodeagent.exec.racing import first_of
from nodeagent.ray.folder import LOAD
from nodeagent.ray.load import Load, Steadier
from nodeagent.ray.parts import programs
from nodeagent.ray.parts.container import ContainerSandbox
from nodeagent.ray.parts.door import beside, request
from nodeagent.ray.parts.post import Post
from nodeagent.ray.parts.sandbox import Sandbox

TRY_AGAIN_AFTER = 10.0
_MAX_LINE_BYTES = 16 * 2**20


async def watch_load(post: Post, sandbox: Sandbox, python: str) -> NoReturn:
    async def wanted(is_so: bool) -> None:
        while post.folder.outlook().has_pools != is_so:
            await asyncio.sleep(1.0)

    while True:
        await wanted(True)
        await first_of(_read(post, sandbox, python), wanted(False))


async def _read(post: Post, sandbox: Sandbox, python: str) -> None:
    def tell(load: Load) -> None:
        with contextlib.suppress(OSError):
            post.folder.write_load(post.cluster.instance, replace(load, at=clock.now()))

    call, steadier, said, unread = beside(sandbox, python), Steadier(), b"", b""
    out, into = os.pipe()
    try:
        os.write(into, request([python, f"{sandbox.shared}/load.py"], {}))
        pipes = (subprocess.PIPE, subprocess.STDOUT, out)
        async with programs.running(call.words, call.env, *pipes) as process:
            assert process.stdout is not None
            while data := await process.stdout.read(2**16):
                *lines, unread = (unread[-_MAX_LINE_BYTES:] + data).split(b"\n")
                for line in filter(None, lines):
                    try:
                        tell(steadier.steadied(LOAD.decode(msgpack.packb(json.loads(line)))))
                    except (ValueError, OverflowError):
                        said = line
    finally:
        os.close(out)
        os.close(into)
    cause = said.decode(errors="replace")[:LINE_CHARACTERS] or "it said nothing"
    tell(Load(unknown=f"the program that reads Ray's load ended: {cause}"))
    await asyncio.sleep(TRY_AGAIN_AFTER)
    while isinstance(sandbox, ContainerSandbox) and await sandbox.engine_is_stopped():
        await asyncio.sleep(TRY_AGAIN_AFTER)
