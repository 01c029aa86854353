"""An attempt as a copy of a service: when it is ready, and when callers are sent to it.

- Readiness is stored with the endpoints, so that the next agent offers the copy at once.
- Withdrawal is not stored. The next agent is told again to stop the copy, and drains it again.
"""

import asyncio
from collections.abc import Awaitable, Callable

import structlog

from nodeagent.errors import Reason
from nodeagent.exec import health
from nodeagent.exec.context import ExecContext
from nodeagent.exec.endpoints import ENDPOINTS, CopyEndpoint, ports_to_serve
from nodeagent.exec.folder import name_of
from nodeagent.exec.keeper.records import replace_file
from nodeagent.exec.racing import first_of
from nodeagent.exec.store import Unsettled

DRAIN_SECONDS = 30.0
"""How long a stop waits for the requests under way on exposed ports, or `stop_grace` if longer."""
HEAD_DRAIN_SECONDS = 5.0
"""For a head job, which a move of the head waits for."""

log = structlog.get_logger()


class ServiceCopy:
    def __init__(self, stored: Unsettled, context: ExecContext) -> None:
        self._assignment, self._context = stored.record.assignment, context
        self.was_ready = stored.ready
        self.endpoints = stored.endpoints
        self.is_withdrawn = False

    async def watch(
        self,
        started: float,
        find_endpoints: Callable[[], Awaitable[tuple[CopyEndpoint, ...]]],
        open_exec: health.OpenExec,
        on_ready: Callable[[], None],
        on_not_ready: Callable[[Reason], None],
    ) -> Reason | None:
        """Returns why the copy must stop, or None when there is nothing more to watch."""
        launch, host = self._assignment.launch, self._context.host.name

        async def become_ready() -> None:
            await self._store_readiness()
            self.was_ready = True
            on_ready()

        if ports_to_serve(self._assignment) and not self.endpoints:
            found = await health.await_ports(launch, host, started, find_endpoints, on_not_ready)
            if isinstance(found, Reason):
                return found
            self.endpoints = found
            if self.was_ready or launch.health is None:
                await become_ready()
        return await health.watch(
            launch,
            self.endpoints,
            host,
            started,
            self.was_ready,
            open_exec,
            become_ready,
            on_not_ready,
        )

    async def drain(self, ended: asyncio.Event) -> None:
        """For a withdrawn copy. Returns when no request is under way, or the time is up."""
        if self._assignment.epoch is not None:
            longest = HEAD_DRAIN_SECONDS
        elif self._assignment.preemptible:
            longest = DRAIN_SECONDS  # Its stop_grace is capped, since another job may be waiting.
        else:
            longest = max(DRAIN_SECONDS, self._assignment.launch.stop_grace)
        if drain := self._context.drain:
            await first_of(drain(self._assignment.key), ended.wait(), asyncio.sleep(longest))

    def announce_change(self) -> None:
        if self.endpoints and self._context.on_copies_changed:
            self._context.on_copies_changed()

    async def _store_readiness(self) -> None:
        name = name_of(self._assignment.key)
        path = self._context.store.folder(name).path / "ready"
        content = ENDPOINTS.encode(self.endpoints) if self.endpoints else b""
        try:
            await self._context.disk(replace_file, str(path), content)
        except OSError as error:
            log.warning("readiness_not_recorded", attempt=name, error=str(error))
