"""Listening on a set of ports that changes, of which any may be taken by something else."""

import asyncio
import os
import resource
from collections.abc import Container, Mapping

from nodeagent.forwarding.streams import ConnectionHandler

BACKLOG = 1024


class ListeningPorts:
    def __init__(self) -> None:
        self._servers: dict[tuple[str, int], asyncio.Server] = {}

    async def keep(
        self, wanted: Mapping[tuple[str, int], ConnectionHandler], shared: Container[int] = ()
    ) -> dict[tuple[str, int], OSError]:
        """Gives those that did not open, which the next call tries again.

        An address that is open keeps its handler. A `shared` port has SO_REUSEPORT.
        """
        for address in self._servers.keys() - wanted.keys():
            self._servers.pop(address).close()
        failures = {}
        for address in sorted(wanted.keys() - self._servers.keys()):
            try:
                self._servers[address] = await asyncio.start_server(
                    wanted[address], *address, backlog=BACKLOG, reuse_port=address[1] in shared
                )
            except OSError as error:
                failures[address] = error
        return failures

    def close(self) -> None:
        while self._servers:
            self._servers.popitem()[1].close()


def cause_of(error: OSError) -> str:
    """Without the address that asyncio adds."""
    return os.strerror(error.errno) if error.errno else str(error)


def allow_most_connections() -> int:
    """Raises this process's limit of open files as far as it goes, and gives it."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return most
