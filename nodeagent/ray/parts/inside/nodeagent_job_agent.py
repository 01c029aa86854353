"""Amends the head's job agent, which starts plain jobs and watches them.

Drivers go to other hosts than the head's. A new head watches the old one's jobs from its start,
where Ray would wait for the next submission, and starts those that were still pending.
"""

from __future__ import annotations

import asyncio
import contextvars
import importlib
import json
import logging
import os
from typing import Any

TRIM_EVERY = 60.0
LOOK_EVERY = 1.0
_LOOKS_FOR_AN_END = 100
_SPACE = b"nodeagent"
_DEMANDS = [f"entrypoint_{kind}" for kind in ("num_cpus", "num_gpus", "memory", "resources")]
_is_recorded = contextvars.ContextVar("is_recorded", default=False)
"""The job that is being submitted is a former head's."""

_log = logging.getLogger("ray.nodeagent")
_ray: Any = importlib.import_module("ray")
_strategies: Any = importlib.import_module("ray.util.scheduling_strategies")
_common: Any = importlib.import_module("ray.dashboard.modules.job.common")
_copies: Any = importlib.import_module("nodeagent_log_copies")
_leases: Any = importlib.import_module("nodeagent_stale_leases")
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
            put_info = self._job_info_client.put_info

            async def put_unless_recorded(*words: Any, **named: Any) -> Any:
                is_new = named.get("overwrite") is False
                return (is_new and _is_recorded.get()) or await put_info(*words, **named)

            self._job_info_client.put_info = put_unless_recorded

        async def submit_job(self, **job: Any) -> Any:
            self._supervisor_actor_cls.nodes = await _placement.answering(_ray.nodes())
            name = await super().submit_job(**job)
            # It is all that Ray's record of a job lacks.
            if selector := job.get("entrypoint_label_selector"):
                stored = json.dumps(selector).encode()
                await _in_thread(_gcs().internal_kv_put, _selector_key(name), stored, True, _SPACE)
            return name

        def stop_job(self, job_id: str) -> Any:
            # To a job that is pending, Ray only queues a call, which is lost with the head.
            if was_running := super().stop_job(job_id):
                _gcs().internal_kv_put(_stop_key(job_id), b"asked", True, _SPACE)
            return was_running

        async def delete_job(self, job_id: str) -> Any:
            deleted = await super().delete_job(job_id)
            await _in_thread(_copies.LogCopies(_gcs()).remove, job_id)
            for key in (_selector_key(job_id), _stop_key(job_id)):
                await _in_thread(_gcs().internal_kv_del, key, False, _SPACE)
            return deleted

        async def _recover_running_jobs(self) -> None:
            try:
                jobs = await self._job_info_client.get_all_jobs()
                pending = [name for name in jobs if jobs[name].status == _common.JobStatus.PENDING]
                await _withdraw_stale_leases([jobs[name] for name in pending])
                self._recover_running_jobs_event.set()
                for name in sorted(pending, key=lambda name: jobs[name].start_time or 0):
                    try:
                        await self._finish_starting(name, jobs[name])
                    except Exception:  # noqa: BLE001 - the others are started all the same
                        _log.exception("nodeagent cannot start the pending job %s", name)
            finally:
                await super()._recover_running_jobs()

        async def _finish_starting(self, name: str, info: Any) -> None:
            asked = {field: getattr(info, field) for field in _DEMANDS}
            stopped = await _in_thread(_gcs().internal_kv_get, _stop_key(name), _SPACE)
            if (supervisor := self._get_actor_for_job(name)) is not None:
                state = _ray._private.state.actors(supervisor._actor_id.hex())["State"]
                if state == "ALIVE" and not stopped:
                    supervisor.run.remote(resources_specified=any(asked.values()))
                    return
                # A GCS forgets that it was to create an actor, and its owner went with the head.
                _ray.kill(supervisor)
                for _ in range(_LOOKS_FOR_AN_END):
                    await asyncio.sleep(0.1)
                    if self._get_actor_for_job(name) is None:
                        break
            if await self._job_info_client.get_status(name) != _common.JobStatus.PENDING:
                return
            if stopped:
                await self._job_info_client.put_status(name, _common.JobStatus.STOPPED)
                return
            if stored := await _in_thread(_gcs().internal_kv_get, _selector_key(name), _SPACE):
                asked["entrypoint_label_selector"] = json.loads(stored)
            asked.update(
                {it: getattr(info, it) for it in ("entrypoint", "runtime_env", "metadata")}
            )
            _is_recorded.set(True)
            try:
                await self.submit_job(submission_id=name, **asked)
            finally:
                _is_recorded.set(False)

    return JobManager


async def _withdraw_stale_leases(jobs: list[Any]) -> None:
    if shapes := list(filter(None, map(_leases.shape_of, jobs))):
        nodes = await _placement.answering(_ray.nodes())
        calls = (_in_thread(_leases.withdraw, node, shapes) for node in nodes)
        for error in filter(None, await asyncio.gather(*calls, return_exceptions=True)):
            _log.warning("A raylet may keep resources for a former head's job: %r", error)


def _gcs() -> Any:
    return _ray._private.worker.global_worker.gcs_client


def _selector_key(job: str) -> bytes:
    return f"label-selector/{job}".encode()


def _stop_key(job: str) -> bytes:
    return f"stop/{job}".encode()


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
        # `nodeagent_stale_leases.py` relies on this byte too.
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
        await _in_thread(gcs.internal_kv_put, b"job-agent", word.encode(), True, _SPACE)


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
        ours = await _in_thread(gcs.internal_kv_get, b"dashboard", _SPACE)
        rays = await _in_thread(gcs.internal_kv_get, b"dashboard", b"dashboard")
        if ours and rays and ours != rays:
            await _in_thread(gcs.internal_kv_put, b"dashboard", ours, True, b"dashboard")
        await asyncio.sleep(LOOK_EVERY)


async def _in_thread(function: Any, *words: Any) -> Any:
    return await asyncio.get_running_loop().run_in_executor(None, function, *words)
