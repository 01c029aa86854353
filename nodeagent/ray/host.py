"""This agent and the Ray parts on its host: it starts them, answers for them and clears up."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path

import structlog

import nodeagent
from nodeagent import clock
from nodeagent.daemon import machine
from nodeagent.daemon.feature import FeatureContext
from nodeagent.errors import Refusal
from nodeagent.exec.progress import write_json
from nodeagent.model.launch import Assignment, AttemptKey
from nodeagent.model.reports import Progress
from nodeagent.own_python import own_python
from nodeagent.pools.commands import FLEET
from nodeagent.ray import config, legacy, queries
from nodeagent.ray.commands import SetScriptPorts
from nodeagent.ray.config import Part, PartConfig, RayCluster
from nodeagent.ray.edits.host import UpdateService
from nodeagent.ray.edits.queries import WORK
from nodeagent.ray.edits.work_service import list_work
from nodeagent.ray.folder import RayFolder, StandbyFacts
from nodeagent.ray.load_service import LoadService
from nodeagent.ray.plan import Ports
from nodeagent.ray.ports import differ
from nodeagent.ray.queries import Empty, GetRay, Instances
from nodeagent.ray.sweep import sweep
from nodeagent.settings import Settings

LOOK_EVERY = 0.25
REVIEW_EVERY = 5.0
RETRIED_WITHIN = 5.0

log = structlog.get_logger()


def runnable(assignment: Assignment, settings: Settings) -> Assignment | None:
    """A part runs on the agent's own Python and code, and as its user unless it is a driver."""
    launch = assignment.launch
    if (told := config.config_of(launch)) is None:
        return None
    program = (*own_python(), "-m", "nodeagent.ray.parts")
    env = {
        config.FOLDER_VARIABLE: str(settings.state_dir.resolve() / "ray"),
        config.BOOT_VARIABLE: machine.boot_id(settings),
        config.DOCKER_VARIABLE: str(settings.docker_socket or ""),
        config.HOST_ENV_VARIABLE: ",".join(settings.env),
        "PYTHONPATH": str(Path(nodeagent.__file__).parents[1]),
    }
    if told.part is Part.DRIVER:
        env["NODEAGENT_SOCKET"] = str(settings.socket.absolute())
    if launch.upload:
        env[config.UPLOAD_VARIABLE] = launch.upload
    if (
        serves_host := (assignment.owner.admin or assignment.controlled)
        and told.part is not Part.DRIVER
    ):
        launch = replace(launch, user=str(os.geteuid()))
    launch = replace(launch, command=(*program, *launch.command[len(config.COMMAND) :]))
    return replace(assignment, launch=launch, env=assignment.env | env, serves_host=serves_host)


class RayHost:
    def __init__(self, settings: Settings, context: FeatureContext) -> None:
        self._context, self._cluster, self._executor = context, context.cluster, context.executor
        self._folder = RayFolder(settings.state_dir / "ray")
        self._docker_socket = settings.docker_socket
        self.old_progress: dict[AttemptKey, Progress] = {}
        self._ports_told: dict[str, Ports] = {}
        self._sweeping = asyncio.Lock()
        context.cluster.calls.serve(queries.RETRY, self._retry)
        context.cluster.calls.serve(queries.SWEEP, self._sweep)
        LoadService(context.cluster.calls, self._folder, self._runs)
        UpdateService(context, self._folder, self._parts)
        context.cluster.calls.serve(WORK, partial(list_work, self._folder))

    def _parts(self) -> list[tuple[PartConfig, Assignment]]:
        """Those that run here, without drivers."""
        tasks = (it for it in self._executor.processes() if config.FOLDER_VARIABLE in it.env)
        parts = (
            (config.unpack(it.launch.env[config.VARIABLE]), it)
            for it in tasks
            if it.owner.admin or it.serves_host
        )
        return [(told, task) for told, task in parts if told.part is not Part.DRIVER]

    def _runs(self, instance: str, part: Part) -> bool:
        return any((it.cluster.instance, it.part) == (instance, part) for it, _ in self._parts())

    def _progress(self, task: Assignment) -> Progress | None:
        return self._executor.progress.latest.get(task.key) or self.old_progress.get(task.key)

    def _is_ready(self, task: Assignment | None) -> bool:
        progress = self._progress(task) if task else None
        return progress is not None and progress.ready

    def head_rank(self) -> tuple[int, ...]:
        """A standby beats any other host, one that is set up beats one that is not, and then the
        freshest copy of Ray's state wins. Users' clusters only break a tie among the admins'."""
        parts = {(it.cluster.instance, it.part): (it, task) for it, task in self._parts()}
        admins, users = [], []
        for (instance, part), (told, task) in parts.items():
            if part is Part.REDIS and (redis := self._progress(task)):
                _, standby = parts.get((instance, Part.STANDBY), (None, None))
                ready = int(self._is_ready(standby))
                if told.cluster.owner:
                    users.append(ready)
                else:
                    admins.append((ready, *redis.freshness))
        rank = tuple(map(sum, zip_longest(*admins, fillvalue=0)))
        if not users:
            return rank
        # A Redis that is starting has yet to tell its epoch and its tick.
        ready, epoch, tick, *_ = (*(rank or (-1,)), 0, 0)
        return ready, epoch, tick, sum(users)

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
        complaint, reviewed, due_at = "", set[tuple[AttemptKey, bool]](), 0.0
        while True:
            # A head that is ready has said which ports its script asks for.
            parts = {
                (task.key, told.part is Part.HEAD and self._is_ready(task))
                for told, task in self._parts()
            }
            if parts != reviewed or clock.now() >= due_at:
                reviewed, due_at = parts, clock.now() + REVIEW_EVERY
                try:
                    await self._review(Instances())
                except (Refusal, OSError) as error:
                    if str(error) != complaint:
                        log.warning("cannot look after Ray here", cause=(complaint := str(error)))
            await asyncio.sleep(1.0)

    async def _review(self, swept: Instances) -> None:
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
            me = self._cluster.facts
            has_pools = bool(FLEET.of(self._context.driver.node.replica.state).pools)
            for ray in replies:
                stopping = (it for it in ray.services if it.cancelled and me.id in it.nodes)
                # A leader of the last release does not say whose they are.
                unused -= {
                    each
                    for it in stopping
                    for each in ([it.instance] if it.instance else instances)
                }
                if ray.cluster and ray.cluster.instance in standing_by:
                    facts = StandbyFacts(
                        ray.standby_ips,
                        has_pools or bool(ray.terms and ray.terms.is_elastic),
                        ray.absent_ips,
                    )
                    await asyncio.to_thread(self._tell, ray.cluster.instance, facts)
                if ray.cluster and self._runs(ray.cluster.instance, Part.HEAD):
                    await self._pass_on_ports(ray.cluster, ray.script_ports or ray.cluster.ports)
                if ray.cluster and {me.name, me.ip} & set(ray.hosts_of(Part.FORWARDER)):
                    unused.discard(ray.cluster.instance)
            for instance in filter(swept.covers, unused):
                await asyncio.to_thread(sweep, self._folder.cluster(instance), self._docker_socket)

    async def _pass_on_ports(self, cluster: RayCluster, known: Ports) -> None:
        head = await asyncio.to_thread(self._folder.cluster(cluster.instance).progress, Part.HEAD)
        asked = head.started_with if head and head.ready else None
        if asked and differ(asked, known) and self._ports_told.get(cluster.instance) != asked:
            try:
                await self._cluster.submit(SetScriptPorts(cluster.name, asked))
            except Refusal as refusal:
                if refusal.code != "port_not_allowed":
                    return
                log.warning("a Ray script's ports are ignored", cause=refusal.message)
            self._ports_told[cluster.instance] = asked

    def _tell(self, instance: str, facts: StandbyFacts) -> None:
        folder = self._folder.make(instance)
        if folder.facts() != facts:
            write_json(folder.facts_file, facts)

    async def _sweep(self, question: Instances) -> AsyncGenerator[Empty, None]:
        while any(map(question.covers, await asyncio.to_thread(self._folder.instances))):
            await self._review(question)
            await asyncio.sleep(LOOK_EVERY)
        yield Empty()

    async def _retry(self, question: Instances) -> AsyncGenerator[Empty, None]:
        failures = []
        for told, task in self._parts():
            progress = self._progress(task)
            if progress and progress.failed and question.covers(told.cluster.instance):
                failures.append((task, progress))
                request = self._folder.cluster(told.cluster.instance).retry_request(told.part)
                with contextlib.suppress(OSError):
                    await asyncio.to_thread(request.touch)
                    await self._executor.end_back_off(task.key)
        await self._cluster.watch(
            lambda: all(self._progress(task) != old for task, old in failures), RETRIED_WITHIN
        )
        yield Empty()
