"""Amends the head's job agent, which starts plain jobs and watches them.

Drivers go to other hosts than the head's. A new head watches the old one's jobs from its start,
where Ray would wait for the next submission, and sees to those that were only half started.
"""

from __future__ import annotations

import asyncio
import importlib
import logging
import os
from typing import Any

TRIM_EVERY = 60.0
LOOK_EVERY = 1.0
_NEVER_STARTED = "The job never started, since Ray's head was lost meanwhile. Submit it again."

_log = logging.getLogger("ray.nodeagent")
_ray: Any = importlib.import_module("ray")
_strategies: Any = importlib.import_module("ray.util.scheduling_strategies")
_common: Any = importlib.import_module("ray.dashboard.modules.job.common")
_copies: Any = importlib.import_module("nodeagent_log_copies")
_placement: Any = importlib.import_module("nodeagent_driver_placement")
_supervisor: Any = importlib.import_module("nodeagent_job_supervisor")


def amend(job_agent: Any) -> None:
    for module in (_supervisor, _copies):
        _ray.cloudpickle.register_pickle_by_value(module)
    run = job_agent.JobAgent.run

    async def run_and_serve(self: Any, server: object) -> None:
        duties = (_announce, _resume_watching, _trim_copies, _point_to_forwarders)
        await asyncio.gather(run(self, server), *(_until_done(duty, self) for duty in duties))

    job_agent.JobManager = _amended_manager(job_agent.JobManager)
    job_agent.JobAgent.run = run_and_serve


def _amended_manager(rays_manager: Any) -> Any:
    class JobManager(rays_manager):  # type: ignore[misc]
        def __init__(self, *words: Any, **named: Any) -> None:
            super().__init__(*words, **named)
            self._supervisor_actor_cls = _PlacedSupervisor()
            _supervisor.outwait_outages(self._job_info_client, "get_info")

        async def submit_job(self, *words: Any, **named: Any) -> Any:
            self._supervisor_actor_cls.nodes = await _placement.answering(_ray.nodes())
            return await super().submit_job(*words, **named)

        async def _recover_running_jobs(self) -> None:
            try:
                for job, info in (await self._job_info_client.get_all_jobs()).items():
                    if info.status == _common.JobStatus.PENDING:
                        await self._finish_starting(job, info)
            finally:
                await super()._recover_running_jobs()

        async def _finish_starting(self, job: str, info: Any) -> None:
            if (supervisor := self._get_actor_for_job(job)) is not None:
                kinds = ("num_cpus", "num_gpus", "memory", "resources")
                asked = any(getattr(info, f"entrypoint_{kind}", None) for kind in kinds)
                supervisor.run.remote(resources_specified=asked)
            elif await self._job_info_client.get_status(job) == _common.JobStatus.PENDING:
                failed = _common.JobStatus.FAILED
                await self._job_info_client.put_status(job, failed, message=_NEVER_STARTED)

        async def delete_job(self, job_id: str) -> Any:
            deleted = await super().delete_job(job_id)
            copies = _copies.LogCopies(_ray._private.worker.global_worker.gcs_client)
            await _in_thread(copies.remove, job_id)
            return deleted

    return JobManager


class _PlacedSupervisor:
    """Stands in for the supervisor's actor class."""

    def __init__(self) -> None:
        self._actor_class = _ray.remote(_supervisor.JobSupervisor)
        self.nodes: list[Any] = []

    def options(self, **options: Any) -> Any:
        if os.environ.get("RAY_JOB_ALLOW_DRIVER_ON_WORKER_NODES") == "1":
            try:
                options.update(_placing(self.nodes, options))
            except Exception:  # noqa: BLE001 - the job runs all the same
                _log.exception("nodeagent leaves it to Ray where this job's driver runs")
        return self._actor_class.options(**options)


def _placing(nodes: list[Any], options: dict[str, Any]) -> dict[str, Any]:
    nodes = _placement.preferred_nodes(nodes, _ray.util.get_node_ip_address(), options)
    if not nodes:
        return {}
    label = next(it for it in ("ray.io/node-id", "ray.io/node_id") if it in nodes[0]["Labels"])
    wish = {label: _strategies.In(*(node["NodeID"] for node in nodes))}
    return {
        "scheduling_strategy": _strategies.NodeLabelSchedulingStrategy({}, soft=wish),
        # Ray places an actor that asks for nothing at random, whatever its strategy.
        "memory": options.get("memory") or 1,
    }


async def _until_done(duty: Any, agent: Any) -> None:
    """An error that got out would end the agent, and with it the head."""
    pause = LOOK_EVERY
    while True:
        try:
            await duty(agent, _ray._raylet.GcsClient(address=agent._dashboard_agent.gcs_address))
            return
        except Exception:  # noqa: BLE001 - none of this is Ray's public API
            _log.exception("nodeagent's %s failed, and is tried again", duty.__name__)
        await asyncio.sleep(pause)
        pause = min(2 * pause, TRIM_EVERY)


async def _announce(agent: Any, gcs: Any) -> None:
    """For `nodeagent_job_head.py`."""
    process = agent._dashboard_agent
    if port := getattr(process.http_server, "http_port", None):
        word = f"{os.environ['NODEAGENT_RAY_HEAD_START']} http://{process.ip}:{port}"
        await _in_thread(gcs.internal_kv_put, b"job-agent", word.encode(), True, b"nodeagent")


async def _resume_watching(agent: Any, gcs: Any) -> None:
    prefix = _common.JobInfoStorageClient.JOB_DATA_KEY_PREFIX.encode()
    if await _in_thread(gcs.internal_kv_keys, prefix, b"job"):
        handlers: Any = importlib.import_module("ray.dashboard.optional_utils")

        async def start_manager(agent: Any) -> None:
            agent.get_job_manager()

        failure = await handlers.init_ray_and_catch_exceptions()(start_manager)(agent)
        if failure is not None:
            raise ConnectionError(failure.text)


async def _trim_copies(agent: Any, gcs: Any) -> None:
    while True:
        await asyncio.sleep(TRIM_EVERY)
        await _in_thread(_copies.LogCopies(gcs).trim)


async def _point_to_forwarders(agent: Any, gcs: Any) -> None:
    """An old Ray's commands ask the GCS where the dashboard is, and must not be told the head."""
    while "NODEAGENT_RAY_TEMP_DIR" in os.environ:
        ours = await _in_thread(gcs.internal_kv_get, b"dashboard", b"nodeagent")
        rays = await _in_thread(gcs.internal_kv_get, b"dashboard", b"dashboard")
        if ours and rays and ours != rays:
            await _in_thread(gcs.internal_kv_put, b"dashboard", ours, True, b"dashboard")
        await asyncio.sleep(LOOK_EVERY)


async def _in_thread(function: Any, *words: Any) -> Any:
    return await asyncio.get_running_loop().run_in_executor(None, function, *words)
