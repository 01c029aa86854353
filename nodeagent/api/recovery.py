"""Routes that back a cluster up and recover it."""

import asyncio
import contextlib
import sqlite3
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator
from pathlib import Path
from typing import IO

from aiohttp import web

from nodeagent.api import shapes
from nodeagent.api.routes import Route
from nodeagent.api.streaming import streamed
from nodeagent.background import Background
from nodeagent.daemon import backup_file
from nodeagent.daemon.cluster import Cluster
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.daemon.history.copying import export
from nodeagent.daemon.recovery import plan_recovery, recover
from nodeagent.daemon.recovery_service import BACKUP, GetBackup
from nodeagent.errors import Refusal
from nodeagent.history.records import Rows
from nodeagent.history.store import path_in
from nodeagent.model.permissions import admins


class RecoveryRoutes:
    def __init__(self, enrolment: Enrolment, background: Background) -> None:
        self._enrolment, self._background = enrolment, background
        self._recovering = asyncio.Lock()

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/v1/backup", admins("make a backup"), self._backup),
            Route("POST", "/v1/recover", admins("recover a cluster"), self._recover),
        ]

    async def _backup(self, request: web.Request) -> web.StreamResponse:
        cluster = self._enrolment.services().cluster
        ledger = [piece.data for piece in await cluster.query(BACKUP, GetBackup())]
        headers = {"Nodeagent-Quorum": "false" if cluster.leader is None else "true"}
        return await streamed(request, backup_file.write(ledger, _history(cluster)), headers)

    async def _recover(self, request: web.Request) -> web.Response:
        state_dir, confirmed = self._enrolment.settings.state_dir, request.query.get("confirm")
        async with _spooled(request, state_dir) as file:
            backup = await asyncio.to_thread(backup_file.read_ledger, file) if file else None

            async def work() -> web.Response:
                async with self._recovering:
                    plan = await plan_recovery(self._enrolment, backup)
                    if confirmed not in (None, plan.id):
                        raise Refusal(
                            "plan_changed",
                            "Hosts have come or gone since the plan was made, so nothing was "
                            "changed; run `nodeagentctl recover` again.",
                        )
                    if confirmed is not None:
                        if file and backup:
                            await _restore_history(file, path_in(state_dir, backup.cluster_id))
                        await recover(self._enrolment, plan, backup)
                    return web.json_response(shapes.recovery(plan, done=confirmed is not None))

            return await self._background.see_through(work())


def _history(cluster: Cluster) -> AsyncGenerator[Rows, None]:
    keeping = {cluster.node_id, *cluster.peers.with_history()}
    holders = [node for node in cluster.peers.voters if node in keeping] or [cluster.node_id]
    return export(cluster.calls, sorted(holders, key=lambda node: node != cluster.leader))


@contextlib.asynccontextmanager
async def _spooled(request: web.Request, folder: Path) -> AsyncIterator[IO[bytes] | None]:
    """The body in a file, since a history is larger than the agent's memory."""
    if not request.can_read_body:
        yield None
        return
    with contextlib.ExitStack() as closing:
        try:
            file = await asyncio.to_thread(lambda: tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
            closing.enter_context(file)
            async for piece in request.content.iter_any():
                await asyncio.to_thread(file.write, piece)
            await asyncio.to_thread(file.flush)
        except ConnectionError:
            raise
        except OSError as error:
            message = f"Cannot hold the backup in {folder} ({error.strerror})."
            raise Refusal("disk_fault", message) from None
        yield file if file.tell() else None


async def _restore_history(file: IO[bytes], path: Path) -> None:
    try:
        await asyncio.to_thread(backup_file.restore_history, file, path)
    except (OSError, ValueError, sqlite3.Error) as error:
        message = f"Cannot restore the finished jobs to {path} ({error}), so nothing was recovered."
        raise Refusal("disk_fault", message) from None
