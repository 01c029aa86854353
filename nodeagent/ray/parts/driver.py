"""The job of `ray submit`. It stands in for a driver that runs beside this host's worker."""

import asyncio
import contextlib
import os
import shutil
import signal
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from functools import partial
from typing import BinaryIO

from nodeagent.errors import Refusal
from nodeagent.ray.attachment import ATTACH
from nodeagent.ray.config import UPLOAD_VARIABLE, RayCluster
from nodeagent.ray.parts.driver_socket import request
from nodeagent.ray.parts.local_worker import NO_WORKER, LocalWorker, job_variables
from nodeagent.ray.parts.shell_job import hold


async def drive(cluster: RayCluster, command: Sequence[str]) -> int:
    if tuple(command) == ATTACH:
        return hold()
    try:
        return await _run(LocalWorker(cluster, partial(print, flush=True)), command)
    except Refusal as refusal:
        print(f"nodeagent: {refusal.message}", flush=True)
        return NO_WORKER


async def _run(worker: LocalWorker, command: Sequence[str]) -> int:
    loop, (out, into) = asyncio.get_running_loop(), os.pipe()
    link = await worker.connect(out, sys.stdout.fileno())
    os.close(out)
    pipe = open(into, "wb")  # noqa: SIM115 - closing it is what stops the driver
    with contextlib.suppress(BrokenPipeError):
        _send(command, pipe)
    loop.add_signal_handler(signal.SIGTERM, pipe.close)
    with link, contextlib.suppress(OSError):
        if code := await loop.sock_recv(link, 1):
            return code[0]
    raise worker.stopped("driver")


def _send(command: Sequence[str], pipe: BinaryIO) -> None:
    with tempfile.TemporaryFile() as packed:
        if UPLOAD_VARIABLE in os.environ:
            with tarfile.open(fileobj=packed, mode="w") as tar:
                for name in os.listdir():
                    tar.add(name, filter=_unless_ignore_file)
        pipe.write(request(command, job_variables(), packed.tell()))
        packed.seek(0)
        shutil.copyfileobj(packed, pipe)
    pipe.flush()


def _unless_ignore_file(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """Ray would apply it again, and keep from its workers what git tracks in spite of it."""
    return None if os.path.basename(member.name) == ".gitignore" else member
