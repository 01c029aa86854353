"""Amends the dashboard's Jobs API, so that it depends on no node that may be gone.

Jobs are started and stopped by this head's own agent, where Ray may pick a former head's. Logs are
read from the agent's files on the driver's host, or else from their copies.
"""

from __future__ import annotations

import asyncio
import functools
import importlib
import json
import os
import time
import urllib.parse
from collections.abc import AsyncIterator
from typing import Any

import aiohttp

AGENT_IS_UP_WITHIN = 60.0
_GCS_ANSWERS_WITHIN = 30.0
_CHUNK_BYTES = 64 * 1024
_ANSWERS_WITHIN = aiohttp.ClientTimeout(sock_connect=3.0, sock_read=30.0)

_kv: Any = importlib.import_module("ray.experimental.internal_kv")
_common: Any = importlib.import_module("ray.dashboard.modules.job.common")
_copies: Any = importlib.import_module("nodeagent_log_copies")
_logs: Any = importlib.import_module("nodeagent_job_logs")


def amend(job_head: Any) -> None:
    client_at = functools.lru_cache(None)(job_head.JobAgentSubmissionClient)
    chooser = "choose_agent" if hasattr(job_head.JobHead, "choose_agent") else "get_target_agent"
    rays_choice, began = getattr(job_head.JobHead, chooser), time.monotonic()

    async def own_agent(self: Any, *words: Any, **named: Any) -> Any:
        while (address := await _own_agents_address()) is None:
            if time.monotonic() > began + AGENT_IS_UP_WITHIN:
                return await rays_choice(self, *words, **named)
            await asyncio.sleep(0.2)
        return client_at(address)

    async def whole_log(agent: Any, job: str) -> Any:
        text = "".join([piece async for piece in _logs.read_log(_JobLog(agent, job), False)])
        return _common.JobLogsResponse(text.replace("\r\n", "\n").replace("\r", "\n"))

    def followed_log(agent: Any, job: str) -> Any:
        return _logs.read_log(_JobLog(agent, job), True)

    setattr(job_head.JobHead, chooser, own_agent)
    job_head.JobAgentSubmissionClient.get_job_logs_internal = whole_log
    job_head.JobAgentSubmissionClient.tail_job_logs = followed_log


async def _own_agents_address() -> str | None:
    loop, gcs = asyncio.get_running_loop(), _kv.internal_kv_get_gcs_client()
    word = await loop.run_in_executor(None, gcs.internal_kv_get, b"job-agent", b"nodeagent")
    start, _, address = (word or b"").decode().partition(" ")
    return address if start == os.environ["NODEAGENT_RAY_HEAD_START"] else None


class _JobLog:
    """What `nodeagent_job_logs.py` reads from."""

    def __init__(self, agent: Any, job: str) -> None:
        self._agent, self._job, self._gcs = agent, job, _kv.internal_kv_get_gcs_client()
        self._in_thread = functools.partial(asyncio.get_running_loop().run_in_executor, None)
        self.host = urllib.parse.urlsplit(agent._agent_address).hostname

    async def has_ended(self) -> bool:
        key = _common.JobInfoStorageClient.JOB_DATA_KEY.format(job_id=self._job).encode()
        info = await self._in_thread(self._gcs.internal_kv_get, key, b"job")
        return info is None or bool(_common.JobStatus(json.loads(info)["status"]).is_terminal())

    async def file_from(self, position: int) -> AsyncIterator[bytes]:
        name = urllib.parse.quote(_common.JOB_LOGS_PATH_TEMPLATE.format(submission_id=self._job))
        token: dict[str, str] = getattr(self._agent, "_get_headers", dict)()
        if token and not await self._agent_is_alive():
            raise OSError("its node has gone")
        headers = {**token, "Range": f"bytes={position}-", "Accept-Encoding": "identity"}
        url = f"{self._agent._agent_address}/logs/{name}"
        try:
            async with self._agent._session.get(
                url, headers=headers, timeout=_ANSWERS_WITHIN
            ) as reply:
                if reply.status == 206:
                    async for chunk in reply.content.iter_chunked(_CHUNK_BYTES):
                        yield chunk
                # That one says that the file has nothing new.
                elif reply.status != 416:
                    raise OSError(f"the agent answers {reply.status}")
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:  # noqa: UP041 - Python 3.8
            raise OSError(str(error)) from None

    async def _agent_is_alive(self) -> bool:
        """Once it is not, another user may listen on its port, and would be sent the token."""
        in_head = self._agent._agent_address == await _own_agents_address()
        nodes = await self._in_thread(self._gcs.get_all_node_info, _GCS_ANSWERS_WITHIN)
        alive = (node for node in nodes.values() if node.state == node.ALIVE)
        return any(
            (it.node_manager_address, it.is_head_node) == (self.host, in_head) for it in alive
        )

    async def copy_from(self, position: int) -> Any:
        return await self._in_thread(_copies.LogCopies(self._gcs).read, self._job, position)
