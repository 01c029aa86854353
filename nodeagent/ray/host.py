"""This agent and the Ray parts on its host: it tells them who is head, and passes on their word."""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, replace
from pathlib import Path

import structlog

import nodeagent
from nodeagent import clock
from nodeagent.daemon import machine
from nodeagent.daemon.calls import Service
from nodeagent.daemon.cluster import Cluster
from nodeagent.daemon.driver import Driver
from nodeagent.errors import Refusal
from nodeagent.model.launch import Assignment, AttemptKey
from nodeagent.model.reports import Phase, Progress
from nodeagent.pools.commands import FLEET
from nodeagent.ray import orders
from nodeagent.ray.folder import Board, Outlook, RayFolder
from nodeagent.ray.leading import RAY, GetRay
from nodeagent.ray.load import Load
from nodeagent.ray.orders import Part
from nodeagent.ray.scaling import LOAD, RELEASE, GetLoad, Release, Released
from nodeagent.ray.sweep import sweep
from nodeagent.settings import Settings

LOOK_EVERY = 0.25
REVIEW_EVERY = 5.0
NUDGED_WITHIN = 3.0
LOAD_GOOD_FOR = 15.0

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Nothing:
    pass


NUDGE = Service("ray.nudge", Nothing, Nothing)
"""Has this host's failed parts try again now."""
SWEEP = Service("ray.sweep", Nothing, Nothing)
"""Answers once nothing of a cluster that was taken down is left on this host."""


def runnable(assignment: Assignment, settings: Settings) -> Assignment | None:
    """A part runs on the agent's own Python and code, and as its user unless it is a driver."""
    launch = assignment.launch
    if (told := orders.orders_of(launch)) is None:
        return None
    program = (sys.executable, "-P", "-m", "nodeagent.ray.parts")
    env = {
        orders.FOLDER_VARIABLE: str(settings.state_dir.resolve() / "ray"),
        orders.BOOT_VARIABLE: machine.boot_id(settings),
        orders.DOCKER_VARIABLE: str(settings.docker_socket or ""),
        orders.HOST_ENV_VARIABLE: ",".join(settings.env),
        "PYTHONPATH": str(Path(nodeagent.__file__).parents[1]),
    }
    if launch.upload:
        env[orders.UPLOAD_VARIABLE] = launch.upload
    if serves_host := assignment.owner.admin and told.part is not Part.DRIVER:
        launch = replace(launch, user=str(os.geteuid()))
    launch = replace(launch, command=(*program, *launch.command[len(orders.COMMAND) :]))
    return replace(assignment, launch=launch, env=assignment.env | env, serves_host=serves_host)


class RayHost:
    def __init__(self, settings: Settings, driver: Driver, cluster: Cluster) -> None:
        self._settings, self._driver, self._cluster = settings, driver, cluster
        calls = cluster.calls
        self._folder = RayFolder(settings.state_dir / "ray")
        self._boot_id = machine.boot_id(settings)
        self._told = self._folder.outlook()
        self._standby_ips = self._told.standby_ips
        self._boards: dict[tuple[str, Part], Board] = {}
        self._sweeping = asyncio.Lock()
        calls.serve(NUDGE, self._nudge)
        calls.serve(SWEEP, self._sweep)
        calls.serve(LOAD, self._load)
        calls.serve(RELEASE, self._release)

    @property
    def progress(self) -> tuple[Progress, ...]:
        return tuple(board.progress for board in self._boards.values())

    @property
    def head_rank(self) -> tuple[int, ...]:
        """A standby beats any other host, one that is set up beats one that is not, and then the
        freshest copy of Ray's state wins."""
        boards = {part: board for (_, part), board in self._boards.items()}
        if Part.REDIS not in boards:
            return ()
        set_up = Part.STANDBY in boards and boards[Part.STANDBY].progress.ready
        return (int(set_up), *boards[Part.REDIS].freshness)

    async def attend(self, on_change: Callable[[], None]) -> None:
        while True:
            attempts = self._driver.node.follower.reconciler.attempts
            live = {key for key, report in attempts.items() if report.phase is not Phase.ENDED}
            boards, in_use = dict[tuple[str, Part], Board](), False
            if live:
                try:
                    boards, in_use = await asyncio.to_thread(self._exchange, self._outlook(), live)
                except OSError as error:
                    log.warning("cannot tell Ray's parts who is head", error=str(error))
                    await asyncio.sleep(REVIEW_EVERY)
            if boards != self._boards:
                self._boards = boards
                on_change()
            await self._driver.changed.wait(LOOK_EVERY if in_use else 1.0)

    def _exchange(
        self, outlook: Outlook, live: set[AttemptKey]
    ) -> tuple[dict[tuple[str, Part], Board], bool]:
        instances = self._folder.instances()
        if instances and outlook != self._told:
            self._folder.write_outlook(outlook)
            self._told = outlook
        boards = {
            (instance, part): board
            for instance in instances
            for part in Part
            if (board := self._folder.board(instance, part)) and board.progress.key in live
        }
        return boards, bool(instances)

    def _outlook(self) -> Outlook:
        node, overview = self._driver.node, self._cluster.peers.last_overview
        facts, lease, beat = node.follower.facts, node.follower.summary.lease, node.follower.beat
        outlook = replace(
            self._told,
            node=facts.name,
            ip=facts.ip,
            boot_id=self._boot_id,
            draining=beat.draining if beat else None,
            standby_ips=self._standby_ips,
            acting=False,
            has_pools=bool(FLEET.of(node.replica.state).pools),
        )
        address = self._cluster.peers.address_of(lease.node) if lease.node else None
        if address is None:
            # An agent that has only just started knows of no head, and must not cut off a good one.
            return outlook
        head = overview.host(lease.node)
        return replace(
            outlook,
            epoch=lease.epoch,
            head=head.name if head else address.host,
            head_ip=address.host,
            acting=node.holder.acting(clock.now()) == lease.epoch,
        )

    async def keep_tidy(self) -> None:
        said = ""
        while True:
            try:
                await self._review()
            except Refusal as refusal:
                if refusal.message != said:
                    log.warning("cannot clear up after Ray", cause=(said := refusal.message))
            await asyncio.sleep(REVIEW_EVERY if self._standby_ips or not self._boards else 1.0)

    async def _review(self) -> None:
        async with self._sweeping:
            instances = await asyncio.to_thread(self._folder.instances)
            parts = {part for _, part in self._boards}
            unused = set(instances) - {instance for instance, _ in self._boards}
            if not (unused or Part.REDIS in parts):
                return
            if not (replies := await self._cluster.query_leader(RAY, GetRay())):
                return
            ray, facts = replies[0], self._driver.node.follower.facts
            self._standby_ips = ray.standby_ips
            if any(facts.id in service.nodes for service in ray.services if service.cancelled):
                return
            if ray.cluster and {facts.name, facts.ip} & set(ray.hosts_of(Part.FORWARDER)):
                unused.discard(ray.cluster.instance)
            for instance in unused:
                await asyncio.to_thread(sweep, self._folder, instance, self._settings.docker_socket)

    async def _sweep(self, _: Nothing) -> AsyncGenerator[Nothing, None]:
        while await asyncio.to_thread(self._folder.instances):
            await self._review()
            await asyncio.sleep(LOOK_EVERY)
        yield Nothing()

    async def _load(self, question: GetLoad) -> AsyncGenerator[Load, None]:
        load = None
        if (question.instance, Part.HEAD) in self._boards:
            load = await asyncio.to_thread(self._folder.load, question.instance)
        fresh = load is not None and 0 <= clock.now() - load.at < LOAD_GOOD_FOR
        yield load if load and fresh else Load(unknown="Ray's head has yet to report its load")

    async def _release(self, question: Release) -> AsyncGenerator[Released, None]:
        from nodeagent.ray.parts.release import release

        # With no worker here, Ray's word that it has one is merely old.
        running = (question.instance, Part.WORKER) in self._boards
        home = self._folder.of(question.instance)
        yield Released(not running or await release(home, question.token))

    async def _nudge(self, _: Nothing) -> AsyncGenerator[Nothing, None]:
        failed = {place: b.progress for place, b in self._boards.items() if b.progress.failed}
        for place in failed:
            with contextlib.suppress(OSError):
                await asyncio.to_thread(self._folder.nudge(*place).touch)
        await self._driver.changed.until(
            lambda: not set(failed.values()) & set(self.progress), NUDGED_WITHIN
        )
        yield Nothing()
