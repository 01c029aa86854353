"""This agent and the Ray parts on its host: it starts them, answers for them and clears up."""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncGenerator
from dataclasses import replace
from pathlib import Path

import structlog

import nodeagent
from nodeagent import clock
from nodeagent.daemon import machine
from nodeagent.daemon.feature import FeatureContext
from nodeagent.errors import Refusal
from nodeagent.exec.progress import read_json, write_json
from nodeagent.model.launch import Assignment, AttemptKey
from nodeagent.model.reports import Progress
from nodeagent.pools.commands import FLEET
from nodeagent.ray import config, legacy, queries
from nodeagent.ray.config import Part, PartConfig
from nodeagent.ray.folder import RayFolder, StandbyFacts
from nodeagent.ray.load import LOAD_FILE, Load
from nodeagent.ray.queries import Empty, GetLoad, GetRay, Release, Released
from nodeagent.ray.sweep import sweep
from nodeagent.settings import Settings

LOOK_EVERY = 0.25
REVIEW_EVERY = 5.0
RETRIED_WITHIN = 5.0
LOAD_GOOD_FOR = 15.0

log = structlog.get_logger()


def runnable(assignment: Assignment, settings: Settings) -> Assignment | None:
    """A part runs on the agent's own Python and code, and as its user unless it is a driver."""
    launch = assignment.launch
    if (told := config.config_of(launch)) is None:
        return None
    program = (sys.executable, "-P", "-m", "nodeagent.ray.parts")
    env = {
        config.FOLDER_VARIABLE: str(settings.state_dir.resolve() / "ray"),
        config.BOOT_VARIABLE: machine.boot_id(settings),
        config.DOCKER_VARIABLE: str(settings.docker_socket or ""),
        config.HOST_ENV_VARIABLE: ",".join(settings.env),
        "PYTHONPATH": str(Path(nodeagent.__file__).parents[1]),
    }
    if launch.upload:
        env[config.UPLOAD_VARIABLE] = launch.upload
    if serves_host := assignment.owner.admin and told.part is not Part.DRIVER:
        launch = replace(launch, user=str(os.geteuid()))
    launch = replace(launch, command=(*program, *launch.command[len(config.COMMAND) :]))
    return replace(assignment, launch=launch, env=assignment.env | env, serves_host=serves_host)


class RayHost:
    def __init__(self, settings: Settings, context: FeatureContext) -> None:
        self._context, self._cluster, self._executor = context, context.cluster, context.executor
        self._folder = RayFolder(settings.state_dir / "ray")
        self._docker_socket = settings.docker_socket
        self.old_progress: dict[AttemptKey, Progress] = {}
        self._sweeping = asyncio.Lock()
        context.cluster.calls.serve(queries.RETRY, self._retry)
        context.cluster.calls.serve(queries.SWEEP, self._sweep)
        context.cluster.calls.serve(queries.LOAD, self._load)
        context.cluster.calls.serve(queries.RELEASE, self._release)

    def _parts(self) -> list[tuple[PartConfig, Assignment]]:
        """Those that run here, without drivers."""
        tasks = (it for it in self._executor.processes() if config.FOLDER_VARIABLE in it.env)
        parts = (
            (config.unpack(it.launch.env[config.VARIABLE]), it) for it in tasks if it.owner.admin
        )
        return [(told, task) for told, task in parts if told.part is not Part.DRIVER]

    def _runs(self, instance: str, part: Part) -> bool:
        return any((it.cluster.instance, it.part) == (instance, part) for it, _ in self._parts())

    def _progress(self, task: Assignment) -> Progress | None:
        return self._executor.progress.latest.get(task.key) or self.old_progress.get(task.key)

    def head_rank(self) -> tuple[int, ...]:
        """A standby beats any other host, one that is set up beats one that is not, and then the
        freshest copy of Ray's state wins."""
        progress = {told.part: self._progress(task) for told, task in self._parts()}
        if (redis := progress.get(Part.REDIS)) is None:
            return ()
        standby = progress.get(Part.STANDBY)
        return (int(standby is not None and standby.ready), *redis.freshness)

    async def serve_old_parts(self) -> None:
        """Returns when there are none, since no new one ever starts."""
        old_parts = legacy.OldParts(self._folder)
        while any(map(legacy.is_old, self._executor.assignments)):
            parts = [(told, task) for told, task in self._parts() if legacy.is_old(task)]
            notice = self._executor.progress.notice
            found = await asyncio.to_thread(old_parts.translate, parts, notice)
            for progress in filter(legacy.lacks_its_files, found):
                self._executor.stop(progress.key)
            if found != list(self.old_progress.values()):
                self.old_progress = {progress.key: progress for progress in found}
                self._context.report_now()
            await self._cluster.next_change(LOOK_EVERY)
        self.old_progress = {}

    async def keep_reviewing(self) -> None:
        complaint, reviewed, due_at = "", set[AttemptKey](), 0.0
        while True:
            parts = {task.key for _, task in self._parts()}
            if parts != reviewed or clock.now() >= due_at:
                reviewed, due_at = parts, clock.now() + REVIEW_EVERY
                try:
                    await self._review()
                except (Refusal, OSError) as error:
                    if str(error) != complaint:
                        log.warning("cannot look after Ray here", cause=(complaint := str(error)))
            await asyncio.sleep(1.0)

    async def _review(self) -> None:
        """Tells a standby's parts of the other standbys, and removes what is no longer used."""
        async with self._sweeping:
            instances = await asyncio.to_thread(self._folder.instances)
            parts = [told for told, _ in self._parts()]
            unused = set(instances) - {told.cluster.instance for told in parts}
            standing_by = {told.cluster.instance for told in parts if told.part is Part.REDIS}
            if not (unused or standing_by):
                return
            if not (replies := await self._cluster.query_leader(queries.RAY, GetRay())):
                return
            ray, me = replies[0], self._cluster.facts
            has_pools = bool(FLEET.of(self._context.driver.node.replica.state).pools)
            for instance in standing_by:
                await asyncio.to_thread(
                    self._tell, instance, StandbyFacts(ray.standby_ips, has_pools)
                )
            if any(me.id in service.nodes for service in ray.services if service.cancelled):
                return
            if ray.cluster and {me.name, me.ip} & set(ray.hosts_of(Part.FORWARDER)):
                unused.discard(ray.cluster.instance)
            for instance in unused:
                await asyncio.to_thread(sweep, self._folder.cluster(instance), self._docker_socket)

    def _tell(self, instance: str, facts: StandbyFacts) -> None:
        folder = self._folder.make(instance)
        if folder.facts() != facts:
            write_json(folder.facts_file, facts)

    async def _sweep(self, _: Empty) -> AsyncGenerator[Empty, None]:
        while await asyncio.to_thread(self._folder.instances):
            await self._review()
            await asyncio.sleep(LOOK_EVERY)
        yield Empty()

    async def _load(self, question: GetLoad) -> AsyncGenerator[Load, None]:
        load = None
        if self._runs(question.instance, Part.HEAD):
            path = self._folder.cluster(question.instance).load_file
            load = await asyncio.to_thread(read_json, path, LOAD_FILE)
        fresh = load is not None and 0 <= clock.now() - load.at < LOAD_GOOD_FOR
        yield load if load and fresh else Load(unknown="Ray's head has yet to report its load")

    async def _release(self, question: Release) -> AsyncGenerator[Released, None]:
        from nodeagent.ray.parts.driver_socket import release_if_idle

        # With no worker here, Ray's word that it has one is merely old.
        running = self._runs(question.instance, Part.WORKER)
        folder = self._folder.cluster(question.instance)
        yield Released(not running or await release_if_idle(folder, question.token))

    async def _retry(self, _: Empty) -> AsyncGenerator[Empty, None]:
        failures = []
        for told, task in self._parts():
            if (progress := self._progress(task)) and progress.failed:
                failures.append((task, progress))
                request = self._folder.cluster(told.cluster.instance).retry_request(told.part)
                with contextlib.suppress(OSError):
                    await asyncio.to_thread(request.touch)
                    await self._executor.end_back_off(task.key)
        await self._cluster.watch(
            lambda: all(self._progress(task) != old for task, old in failures), RETRIED_WITHIN
        )
        yield Empty()
