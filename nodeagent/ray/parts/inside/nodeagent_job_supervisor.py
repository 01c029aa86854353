"""The actor that runs a plain job's driver: Ray's own, made to outlast a change of head.

The head sends this module's code with the actor, so it needs nothing of ours on the worker.
"""

from __future__ import annotations

import asyncio
import importlib
import inspect
import os
from typing import Any

COPY_EVERY = 2.0
_ray: Any = importlib.import_module("ray")
_RaysSupervisor: Any = importlib.import_module(
    "ray.dashboard.modules.job.job_supervisor"
).JobSupervisor
_LogCopies: Any = importlib.import_module("nodeagent_log_copies").LogCopies
_SET_WITHOUT_RESOURCES = "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"


def outwait_outages(storage: Any, *methods: str) -> None:
    """Ray gives the GCS 30 s, and then fails the job or leaves it running for ever."""

    def patient(method: Any) -> Any:
        async def call(*words: Any, **named: Any) -> Any:
            while True:
                try:
                    return await method(*words, **named)
                except (_ray.exceptions.RayError, ConnectionError):
                    await asyncio.sleep(1.0)

        return call

    for name in methods:
        setattr(storage, name, patient(getattr(storage, name)))


class JobSupervisor(_RaysSupervisor):  # type: ignore[misc]
    def __init__(self, *words: Any, **named: Any) -> None:
        given = inspect.signature(super().__init__).bind(*words, **named)
        gcs = _ray._private.worker.global_worker.gcs_client
        if "gcs_address" in given.arguments:
            # An older Ray gives the head's own. The worker's leads to every head.
            given.arguments["gcs_address"] = gcs.address
        super().__init__(*given.args, **given.kwargs)
        outwait_outages(self._job_info_client, "get_info", "put_info")
        self._log_copies, self._has_run = _LogCopies(gcs), False

    async def run(self, resources_specified: bool = False, **named: Any) -> None:
        """A new head calls it too, since the old one may not have come to that."""
        if self._has_run:
            return
        self._has_run, ended = True, asyncio.Event()
        copying = asyncio.ensure_future(self._keep_copying_log(ended))
        put_status = self._job_info_client.put_status

        async def put_after_log(job: str, status: Any, *words: Any, **named: Any) -> None:
            if status.is_terminal():
                # This waits for a head.
                await self._job_info_client.get_info(job)
                ended.set()
                await asyncio.wait([copying])
            await put_status(job, status, *words, **named)

        self._job_info_client.put_status = put_after_log
        resources_specified = resources_specified or _SET_WITHOUT_RESOURCES not in os.environ
        await super().run(resources_specified=resources_specified, **named)

    async def _keep_copying_log(self, ended: asyncio.Event) -> None:
        loop, ending = asyncio.get_running_loop(), asyncio.ensure_future(ended.wait())
        path, copied, is_last = self._log_client.get_log_file_path(self._job_id), 0, False
        while not is_last:
            await asyncio.wait([ending], timeout=COPY_EVERY)
            is_last = ending.done()
            try:
                size = os.path.getsize(path)
                if is_last or size != copied:
                    update = self._log_copies.update
                    await loop.run_in_executor(None, update, self._job_id, path, is_last)
                    copied = size
            except (_ray.exceptions.RayError, OSError) as error:
                self._logger.debug("The log was not copied this time: %r", error)
