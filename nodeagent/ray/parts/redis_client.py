"""A connection to one of the Redis servers that hold Ray's state, and the keys that we add."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from redis.asyncio import Connection
from redis.exceptions import RedisError

from nodeagent.ray.config import RayCluster

USER = "nodeagent"
"""Ours. Redis's default user is Ray's, with a password for one start of the head."""
MARK = "nodeagent:mark"
"""`EPOCH TICK IP`. The primary advances it every second, so a copy's age can be told."""
LINEAGE = "nodeagent:lineage"
"""Random, and set once Ray has put its state here. A new one means that the old state is lost."""
Word = str | bytes | int


class NoAnswer(Exception):
    pass


@dataclass(frozen=True, slots=True, order=True)
class Freshness:
    epoch: int = 0
    tick: int = 0
    is_author: bool = False
    """It wrote the mark itself, so no replica with the same mark can be ahead of it."""
    offset: int = 0
    author: str = field(default="", compare=False)
    """The address of the primary that wrote the mark."""


class RedisClient:
    def __init__(self, cluster: RayCluster, ip: str, within: float = 2.0) -> None:
        self.ip, self.within = ip, within
        self._cluster = cluster
        self._connection: Connection | None = None

    async def __aenter__(self) -> "RedisClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._close()

    async def call(self, *words: Word) -> Any:
        return (await self.call_all([words]))[0]

    async def call_all(self, commands: list[tuple[Word, ...]]) -> list[Any]:
        try:
            async with asyncio.timeout(self.within):
                if self._connection is None:
                    port, password = self._cluster.redis_port, self._cluster.redis_password
                    # With a deadline of its own, the library may swallow a cancellation.
                    self._connection = Connection(
                        host=self.ip,
                        port=port,
                        username=USER,
                        password=password,
                        socket_timeout=None,
                        socket_connect_timeout=None,
                    )
                    await self._connection.connect()  # type: ignore[no-untyped-call]
                for words in commands:
                    await self._connection.send_command(*words)
                return [await self._connection.read_response() for _ in commands]
        except (RedisError, OSError) as error:
            await self._close()
            raise NoAnswer(str(error) or f"no answer within {self.within:g} s") from None

    async def replication(self) -> dict[str, str]:
        return await self._info("replication")

    async def version(self) -> tuple[int, ...]:
        """Without the patch level, which never changes a format."""
        return tuple(map(int, (await self._info("server"))["redis_version"].split(".")[:2]))

    async def _info(self, section: str) -> dict[str, str]:
        lines = (await self.call("INFO", section)).decode(errors="replace").splitlines()
        return dict(line.split(":", 1) for line in lines if ":" in line)

    async def freshness(self) -> Freshness:
        if (mark := await self.call("GET", MARK)) is None:
            return Freshness()
        epoch, tick, author = mark.decode().split()
        offset = (await self.replication())["master_repl_offset"]
        return Freshness(int(epoch), int(tick), author == self.ip, int(offset), author)

    async def _close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            try:
                async with asyncio.timeout(0.1):
                    await connection.disconnect()
            except (RedisError, OSError):
                return
