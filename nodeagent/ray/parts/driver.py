"""The job of `ray submit`. It stands in for a driver that runs beside this host's worker."""

import asyncio
import contextlib
import os
import shutil
import signal
import socket
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from nodeagent import clock
from nodeagent.ray.config import FOLDER_VARIABLE, UPLOAD_VARIABLE, VARIABLE, RayCluster
from nodeagent.ray.folder import RayFolder
from nodeagent.ray.parts.driver_socket import connect, request

WORKER_IS_UP_WITHIN = 300.0
_NO_DRIVER = 125


async def drive(cluster: RayCluster, command: Sequence[str]) -> int:
    loop, (out, into) = asyncio.get_running_loop(), os.pipe()
    if (worker := await _connect(cluster, out)) is None:
        return _give_up("Ray's worker on this host is not up")
    os.close(out)
    pipe = open(into, "wb")  # noqa: SIM115 - closing it is what stops the driver
    with contextlib.suppress(BrokenPipeError):
        _send(command, pipe)
    loop.add_signal_handler(signal.SIGTERM, pipe.close)
    with worker, contextlib.suppress(OSError):
        if code := await loop.sock_recv(worker, 1):
            return code[0]
    return _give_up("Ray's worker on this host stopped, and the driver with it")


async def _connect(cluster: RayCluster, stdin: int) -> socket.socket | None:
    folder = RayFolder(Path(os.environ[FOLDER_VARIABLE])).cluster(cluster.instance)
    give_up_at, said = clock.now() + WORKER_IS_UP_WITHIN, False
    while clock.now() < give_up_at:
        if worker := connect(folder, cluster.token, stdin, sys.stdout.fileno()):
            return worker
        if not said:
            print("nodeagent: waiting for Ray's worker on this host", flush=True)
            said = True
        await asyncio.sleep(0.5)
    return None


def _send(command: Sequence[str], pipe: BinaryIO) -> None:
    prefix = f"{VARIABLE}_ENV_"
    env = {n.removeprefix(prefix): value for n, value in os.environ.items() if n.startswith(prefix)}
    env |= {name: os.environ[name] for name in ("NODEAGENT_JOB_ID", "NODEAGENT_NODE")}
    with tempfile.TemporaryFile() as packed:
        if UPLOAD_VARIABLE in os.environ:
            with tarfile.open(fileobj=packed, mode="w") as tar:
                for name in os.listdir():
                    tar.add(name, filter=_unless_ignore_file)
        pipe.write(request(command, env, packed.tell()))
        packed.seek(0)
        shutil.copyfileobj(packed, pipe)
    pipe.flush()


def _unless_ignore_file(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """Ray would apply it again, and keep from its workers what git tracks in spite of it."""
    return None if os.path.basename(member.name) == ".gitignore" else member


def _give_up(cause: str) -> int:
    print(f"nodeagent: {cause}; `nodeagentctl ray status` says why.", flush=True)
    return _NO_DRIVER
