"""The distribution's Redis, started with our settings."""

import asyncio
import contextlib
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NoReturn

from nodeagent.ray.config import RayCluster
from nodeagent.ray.parts import programs
from nodeagent.ray.parts.context import PartFailure, TransientFailure
from nodeagent.ray.parts.login import Login
from nodeagent.ray.parts.redis_client import USER

REPLICAS_USER = "follow"
"""Off until a primary has the freshest state, since an empty one would empty its replicas."""
_DAMAGED = re.compile(r"Bad file format|Unrecoverable error|Short read|Error reading the RDB")
_STOP_WITHIN = 3.0


class RedisServer:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        output: programs.OutputPipe,
        data: Path,
        port: int,
    ) -> None:
        self._process, self._output, self._data, self._port = process, output, data, port

    async def ended(self) -> NoReturn:
        code = await self._process.wait()
        tail = self._output.tail()
        if any("Address already in use" in line for line in tail):
            remedy = "free it, or set ports_from under nodeagent: in the file"
            raise PartFailure("port_in_use", f"Redis's port {self._port} is in use; {remedy}")
        if code > 0 and any(map(_DAMAGED.search, tail)):
            aside = self._data.with_name("redis.damaged")
            shutil.rmtree(aside, ignore_errors=True)
            self._data.rename(aside)
            raise TransientFailure(
                "redis_damaged", f"Redis's files are damaged, and now in {aside}", tail
            )
        raise TransientFailure("redis_ended", "Redis ended", tail)


@contextlib.asynccontextmanager
async def running_redis(cluster: RayCluster, ip: str, home: Path) -> AsyncIterator[RedisServer]:
    # In Debian the two are one program, and only the second comes without a service on 6379.
    program = shutil.which("redis-server") or shutil.which("redis-check-rdb")
    if program is None:
        raise PartFailure("no_redis", "Redis is not installed; run `apt install redis-tools` there")
    # A user's Ray can reach its Redis, which must not be a way into other clusters' files.
    login, data = Login.of(None if os.geteuid() else "nobody", cluster.owner), home / "redis"
    data.mkdir(mode=0o700, exist_ok=True)
    os.chown(data, login.account.uid, login.account.gid)
    start = ["bash", "--norc", "-c", f'exec -a redis-server {shlex.quote(program)} "$0"']
    banner = await programs.ask([*start, "--version"], None, "no_redis", "Redis does not run")
    found = re.search(r" v=(\d+)\.(\d+)", banner)
    if (version := tuple(map(int, found.groups())) if found else ()) < (6, 0):
        raise PartFailure("no_redis", f"Ray needs Redis 6.0 or later, and found {banner.strip()}")
    output = programs.OutputPipe()
    words = login.command_in(data, [*start, "-"])
    async with programs.running(
        words, login.environment(), output.sink, output.sink, subprocess.PIPE
    ) as process:
        os.close(output.sink)
        assert process.stdin is not None
        process.stdin.write(_settings(cluster, ip, version).encode())
        process.stdin.close()
        try:
            yield RedisServer(process, output, data, cluster.redis_port)
        finally:
            with contextlib.suppress(ProcessLookupError, TimeoutError):
                process.terminate()
                async with asyncio.timeout(_STOP_WITHIN):
                    await process.wait()


def _settings(cluster: RayCluster, ip: str, version: tuple[int, ...]) -> str:
    """Given on standard input, so that the password is in no file and no command line."""
    password = cluster.redis_password
    # Before 6.2 every user has every channel, and there is no word for that.
    everything = "~* &* +@all" if version >= (6, 2) else "~* +@all"
    return f"""
        bind {ip}
        port {cluster.redis_port}
        user default off resetpass {everything} -@admin
        user {USER} on >{password} {everything}
        user {REPLICAS_USER} off >{password} +psync +replconf +ping
        masteruser {REPLICAS_USER}
        masterauth {password}
        save ""
        appendonly yes
        # A stalling disk must not stall Ray. The replicas are what survives a power cut.
        appendfsync no
        repl-diskless-sync yes
        repl-diskless-sync-delay 0
        repl-backlog-size 16mb
        repl-ping-replica-period 1
        repl-timeout 20
        # The GCS never reconnects, and packages of runtime environments are single values.
        timeout 0
        proto-max-bulk-len 1gb
        client-query-buffer-limit 2gb
        client-output-buffer-limit replica 2gb 1gb 120
        loglevel warning
    """
