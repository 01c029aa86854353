"""The launcher of a cloud's pools: the head's calls to the cloud, and its logins to instances.

What it does belongs to one head's time as the leader, and ends with that, child processes and all.
The audit decides. The next head's takes up whatever was left unfinished.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import structlog

from nodeagent import clock
from nodeagent.background import Background
from nodeagent.cloud.records import CloudError, CloudSpec, Instance, InstanceState
from nodeagent.daemon.driver import Driver
from nodeagent.errors import Reason, Refusal
from nodeagent.excerpt import short_lines
from nodeagent.exec.threads import Threads
from nodeagent.pools.audit import AuditFindings, CloudAudit, InstanceEnding
from nodeagent.pools.cloud_commands import SetInstance
from nodeagent.pools.commands import FLEET, Ran
from nodeagent.pools.launcher import Launcher, record
from nodeagent.pools.planner import PoolPlanner, planner_of
from nodeagent.pools.records import KEPT_LINES, Machine, PoolSpec, Power, Run
from nodeagent.ssh.errors import HostError

if TYPE_CHECKING:
    from nodeagent.cloud.account import CloudAccount

T = TypeVar("T")

LOOK_EVERY = 0.25
LIST_AGAIN_AFTER = 10.0
CALLS_AT_ONCE, JOINS_AT_ONCE = 64, 16
JOIN_WITHIN = 1500.0
"""Less than a start may take, so that the failure names its step."""
LONGEST_MESSAGE = 2000

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class HeadsAccess:
    """It imports what it needs when it needs it, since most agents have no cloud."""

    state_dir: Path
    token: Callable[[], Awaitable[str]]

    def account(self, spec: CloudSpec) -> "CloudAccount":
        from nodeagent.cloud.account import CloudAccount
        from nodeagent.cloud.libraries import HOST_FOLDER

        try:
            return CloudAccount(spec, HOST_FOLDER)
        except (ValueError, AttributeError):
            raise CloudError("bad_cloud_file", "The cloud's provider cannot be read.") from None

    async def join(self, spec: CloudSpec, instance: Instance, step: Callable[[str], None]) -> None:
        from nodeagent.cloud.joining import enrol

        await enrol(spec, instance, await self.token(), self.state_dir, JOIN_WITHIN, step)


class CloudLauncher(Launcher):
    def __init__(self, driver: Driver, access: HeadsAccess, background: Background) -> None:
        self._driver, self._access, self._background = driver, access, background
        self._tenure: _Tenure | None = None

    def is_ready(self) -> bool:
        """It begins to see to the cloud, if this node has just become its head."""
        node = self._driver.node
        planner, epoch = planner_of(node), node.holder.acting(clock.now())
        if self._tenure is not None and self._tenure.is_over():
            self._tenure = None
        if self._tenure is None and planner and epoch and FLEET.of(node.replica.state).cloud:
            tasks = self._background.child()
            self._tenure = _Tenure(self._driver, self._access, planner, epoch, tasks)
            self._background.spawn(self._tenure.run())
        return self._tenure is not None and self._tenure.is_acting()

    def start(self, pool: PoolSpec, machine: Machine) -> None:
        # A silent host has an instance already, and the audit has that joined again.
        has_host = self._driver.node.replica.state.host_named(machine.name) is not None
        if self._tenure is not None and not (machine.instance or has_host):
            self._tenure.launch(machine)

    def stop(self, pool: PoolSpec, machine: Machine) -> None:
        """The audit ends what it finds under that name, until it finds nothing."""


class _Tenure:
    def __init__(
        self,
        driver: Driver,
        access: HeadsAccess,
        planner: PoolPlanner,
        epoch: int,
        tasks: Background,
    ) -> None:
        self._driver, self._access, self._tasks = driver, access, tasks
        self._planner, self._epoch, self._report = planner, epoch, planner.cloud
        self._state = driver.node.replica.state
        self._audit = CloudAudit(self._state, driver.node.generation)
        self._threads = Threads("cloud", CALLS_AT_ONCE)
        self._accounts: list[tuple[CloudSpec, CloudAccount]] = []
        """The last is of the ledger's spec. An earlier one stays until its calls have ended."""
        self._opening, self._calls = asyncio.Lock(), Counter[int]()
        self._busy: Counter[str] = Counter()
        self._joins: dict[tuple[str, int], asyncio.Task[None]] = {}
        self._join_slots = asyncio.Semaphore(JOINS_AT_ONCE)
        self._condemned: set[str] = set()
        self._closed = False

    def is_over(self) -> bool:
        node, lease = self._driver.node, self._state.lease
        is_head = (lease.node, lease.epoch) == (node.id, self._epoch)
        return self._closed or not is_head or planner_of(node) is not self._planner

    def is_acting(self) -> bool:
        """A head that has stood still may take itself for the leader, but its lease has lapsed."""
        return not self.is_over() and self._driver.node.holder.acting(clock.now()) == self._epoch

    async def run(self) -> None:
        self._tasks.spawn(self._keep_auditing())
        try:
            while not self.is_over():
                self._tidy()
                await self._driver.changed.wait(LOOK_EVERY)
        finally:
            self._closed = True
            await self._tasks.close()
            self._threads.close()
            await asyncio.gather(*(asyncio.to_thread(it.close) for _, it in self._accounts))

    def _tidy(self) -> None:
        self._joins = {turn: task for turn, task in self._joins.items() if not task.done()}
        for (name, turn), task in self._joins.items():
            machine = self._machine(name)
            if machine is None or (machine.turn != turn and machine.power is not Power.ON):
                task.cancel()
        for spec, account in self._accounts[:-1]:
            if not self._calls[id(account)]:
                self._accounts.remove((spec, account))
                self._threads.start(account.close)

    def _machine(self, name: str) -> Machine | None:
        pool = FLEET.of(self._state).pool_of(name)
        return pool.machines[name] if pool else None

    @property
    def _spec(self) -> CloudSpec:
        spec = FLEET.of(self._state).cloud
        assert spec is not None
        return spec

    async def _call(self, work: Callable[["CloudAccount"], T]) -> T:
        async with self._opening:
            if not self._accounts or self._accounts[-1][0] != self._spec:
                spec = self._spec
                self._accounts.append((spec, await self._threads(self._access.account, spec)))
        account = self._accounts[-1][1]
        self._calls[id(account)] += 1
        try:
            return await self._threads(work, account)
        finally:
            self._calls -= Counter([id(account)])

    def _spawn_for(self, name: str, work: Coroutine[None, None, None]) -> None:
        """Until it is done, no listing counts for that name."""
        self._busy[name] += 1
        self._tasks.spawn(work).add_done_callback(lambda _: self._busy.subtract([name]))

    async def _keep_auditing(self) -> None:
        report = self._report
        while True:
            if not (self._audit.is_due(clock.now()) and self.is_acting()):
                await asyncio.sleep(LOOK_EVERY)
                continue
            self._audit.begin((+self._busy).keys(), began := clock.now())
            asked_at, spec = time.time(), self._spec
            try:
                listed = await self._call(lambda account: account.instances())
            except CloudError as error:
                if report.error is None:
                    log.warning("cannot list the cloud's instances", cause=error.message)
                    report.failing_since = asked_at
                report.error = Reason(error.code, error.message[:LONGEST_MESSAGE])
                await asyncio.sleep(LIST_AGAIN_AFTER)
                continue
            # A cloud that is slow to answer is asked less often.
            took, report.listed_at, report.error = clock.now() - began, asked_at, None
            if self.is_acting() and self._spec == spec:
                running = {each.id for each in listed if each.is_on}
                self._condemned &= running
                report.unended = {k: why for k, why in report.unended.items() if k in running}
                await self._act(self._audit.judge(listed, (+self._busy).keys()))
            await asyncio.sleep(took)

    async def _act(self, findings: AuditFindings) -> None:
        self._report.spared = findings.spared
        for machine in findings.launch:
            self.launch(machine)
        for machine, instance in findings.join:
            if (key := (machine.name, machine.turn)) not in self._joins:
                self._joins[key] = self._tasks.spawn(self._join(machine, instance))
        for ending in findings.end:
            self._spawn_for(ending.instance.host, self._end(ending))
        await asyncio.gather(*(record(self._driver, each) for each in findings.commands))

    def launch(self, machine: Machine) -> None:
        if self.is_acting() and FLEET.of(self._state).launching and not self._busy[machine.name]:
            self._spawn_for(machine.name, self._launch(machine))

    async def _launch(self, machine: Machine) -> None:
        name, launch = machine.name, self._audit.launch_id(machine)
        try:
            instance = await self._call(lambda account: account.start(name, launch))
        except CloudError as error:
            await self._failed(machine.name, machine.turn, error)
        else:
            log.info("launched an instance", host=name, instance=instance.id)
            await record(self._driver, SetInstance(name, machine.turn, instance.id))

    async def _join(self, machine: Machine, instance: Instance) -> None:
        with self._steps_of(machine.name) as step:
            try:
                step("waiting for other hosts to be installed")
                async with self._join_slots:
                    step("logging in")
                    await self._access.join(self._spec, instance, step)
            except Refusal as error:
                await self._failed(machine.name, machine.turn, error)
            else:
                await record(self._driver, Ran(machine.name, machine.turn, Run()))

    @contextlib.contextmanager
    def _steps_of(self, name: str) -> Iterator[Callable[[str], None]]:
        try:
            yield lambda step: self._report.steps.update({name: step})
        finally:
            self._report.steps.pop(name, None)

    async def _end(self, ending: InstanceEnding) -> None:
        instance = ending.instance
        if ending.stray is not None and instance.id not in self._condemned:
            if not await record(self._driver, ending.stray):
                return
            self._condemned.add(instance.id)
        if not self.is_acting():
            return
        try:
            await self._call(lambda account: account.stop([instance], ending.terminate))
        except CloudError as error:
            if ending.turn is None:
                self._report.unended[instance.id] = error.message[:LONGEST_MESSAGE]
            # EC2 stops no instance that is still pending, which is no news.
            elif instance.state is InstanceState.RUNNING:
                await self._failed(instance.host, ending.turn, error)

    async def _failed(self, name: str, turn: int, error: Refusal) -> None:
        output = short_lines(error.output)[-KEPT_LINES:] if isinstance(error, HostError) else ()
        run = Run(error.message[:LONGEST_MESSAGE], tuple(output), error.code)
        if (machine := self._machine(name)) is not None and machine.run != run:
            log.warning("the cloud's pool failed", host=name, cause=run.failure)
            await record(self._driver, Ran(name, turn, run))
