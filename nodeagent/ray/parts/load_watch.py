"""Reading Ray's load beside its head, for as long as pools or idle workers follow it."""

import asyncio
import contextlib
import subprocess
from dataclasses import replace
from typing import NoReturn

from nodeagent import clock
from nodeagent.excerpt import LINE_CHARACTERS
from nodeagent.exec.progress import decode_json, write_json
from nodeagent.exec.racing import first_of
from nodeagent.ray.load import LOAD_FILE, Load, LoadSmoother
from nodeagent.ray.parts import programs
from nodeagent.ray.parts.container import ContainerSandbox
from nodeagent.ray.parts.context import PartContext
from nodeagent.ray.parts.driver_socket import request_pipe
from nodeagent.ray.parts.sandbox import Sandbox

TRY_AGAIN_AFTER = 10.0
_MAX_LINE_BYTES = 16 * 2**20


async def watch_load(context: PartContext, sandbox: Sandbox, python: str) -> NoReturn:
    async def until_wanted(wanted: bool) -> None:
        while context.folder.facts().load_wanted != wanted:
            await asyncio.sleep(1.0)

    while True:
        await until_wanted(True)
        await first_of(_read(context, sandbox, python), until_wanted(False))


async def _read(context: PartContext, sandbox: Sandbox, python: str) -> None:
    def tell(load: Load) -> None:
        with contextlib.suppress(OSError):
            write_json(context.folder.load_file, replace(load, at=clock.now()))

    entry, smoother, said, unread = sandbox.entry_point(python), LoadSmoother(), b"", b""
    with request_pipe([python, f"{sandbox.shared}/load.py"], {}) as stdin:
        pipes = (subprocess.PIPE, subprocess.STDOUT, stdin)
        async with programs.running(entry.words, entry.env, *pipes) as process:
            assert process.stdout is not None
            while data := await process.stdout.read(2**16):
                *lines, unread = (unread[-_MAX_LINE_BYTES:] + data).split(b"\n")
                for line in filter(None, lines):
                    if load := decode_json(line, LOAD_FILE):
                        tell(smoother.smoothed(load))
                    else:
                        said = line
    cause = said.decode(errors="replace")[:LINE_CHARACTERS] or "it said nothing"
    tell(Load(unknown=f"the program that reads Ray's load ended: {cause}"))
    await asyncio.sleep(TRY_AGAIN_AFTER)
    while isinstance(sandbox, ContainerSandbox) and await sandbox.engine_is_stopped():
        await asyncio.sleep(TRY_AGAIN_AFTER)
