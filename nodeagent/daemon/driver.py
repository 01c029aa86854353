"""Runs a node's steps on the event loop: one timer, two threads for the disk, and the links."""

import asyncio
import math
import secrets
import sqlite3
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor

import structlog

from nodeagent import clock
from nodeagent.background import Background
from nodeagent.cluster.messages import ENVELOPE, Answer, Envelope, Requestable
from nodeagent.cluster.node import Compaction, Node, Restoration, Step
from nodeagent.daemon.fence import Fence
from nodeagent.daemon.notifier import Notifier
from nodeagent.errors import Reason
from nodeagent.exec.reconciler import Action
from nodeagent.ledger.messages import InstallSnapshot, SnapshotPiece
from nodeagent.ledger.records import Snapshot, Stored, Write
from nodeagent.ledger.store import Store
from nodeagent.model.jobs import Erasure, Job
from nodeagent.net.address import Address
from nodeagent.net.transport import Transport

RETRY_WRITE_AFTER = 1.0
RETRY_SNAPSHOT_AFTER = 10.0

log = structlog.get_logger()


class Driver:
    def __init__(
        self,
        node: Node,
        store: Store,
        transport: Transport,
        address_of: Callable[[str], Address | None],
        fence: Fence,
        act: Callable[[Action], None],
        keep: Callable[[Stored], None],
        background: Background,
    ) -> None:
        """`keep` saves a ledger that a recovery does away with. It may block."""
        self.node = node
        self.changed, self.jobs_changed = Notifier(), Notifier()
        """`changed` fires when the leader, or what it says of the cluster or of us, changes."""
        self.on_step: Callable[[list[Job | Erasure]], None] = lambda for_history: None
        self.before_snapshot: Callable[[], Awaitable[None]] = lambda: asyncio.sleep(0)
        """Returns once all that `on_step` was given is on disk."""
        self._store, self._transport, self._address_of = store, transport, address_of
        self._fence, self._act, self._keep = fence, act, keep
        self._background = background.child()
        self._loop = asyncio.get_running_loop()
        self._disk = ThreadPoolExecutor(1, "ledger")
        self._snapshots = ThreadPoolExecutor(1, "snapshot")
        self._write_fault: Reason | None = None
        self._timer: asyncio.Handle | None = None
        self._timer_at = math.inf
        self._asking: dict[str, asyncio.Future[Answer]] = {}
        self._heard: object = None
        self._closed = False
        node.may_renew, fence.on_settled = fence.may_renew, self.poke
        transport.on_message = self._message
        transport.on_link_closed = self._link_closed

    @property
    def leader(self) -> str | None:
        return self.node.follower.leader(clock.now())

    @property
    def disk_fault(self) -> Reason | None:
        """Why this node cannot write its ledger."""
        if self._write_fault is None and self.node.raft.outbox.pace.is_stalled(clock.now()):
            name, path = self.node.follower.facts.name, self._store.path
            message = f"The disk of {name} has stalled in a write of {path}, so it cannot vote."
            return Reason("disk_stalled", message)
        return self._write_fault

    @property
    def short_of_room(self) -> bool:
        """Whether new jobs would take the room that is kept for ending them.

        It speaks of this node's disk and, while this node leads, of a majority of the voters'.
        """
        return self._store.short_of_room or bool(self.node.leader and not self.node.raft.has_room)

    async def pause_until_leading(self, seconds: float) -> None:
        """For a leader's chores, which need wake no other host."""
        await asyncio.sleep(seconds)
        while self.node.leader is None:
            await self.changed.wait()

    async def ask(self, command: Requestable) -> Answer:
        request = secrets.token_hex(8)
        self._asking[request] = self._loop.create_future()
        self.node.requests.add(request, command, clock.now())
        self.poke()
        try:
            return await self._asking[request]
        finally:
            del self._asking[request]

    def begin_generation(self, stored: Stored) -> None:
        self.node.begin_generation(stored, clock.now())
        self.poke()

    def poke(self) -> None:
        """Call it after handing the node an event. Events of one turn of the loop share a step."""
        self._arm(-math.inf)

    async def close(self) -> None:
        self._closed = True
        if self._timer is not None:
            self._timer.cancel()
        await self._fence.flush()
        await self._background.close()
        self._snapshots.shutdown(wait=False, cancel_futures=True)
        await self._loop.run_in_executor(self._disk, self._store.close)
        self._disk.shutdown(wait=False)

    def _message(self, sender: str, payload: bytes) -> None:
        self.node.receive(sender, ENVELOPE.decode(payload), clock.now())
        self.poke()

    def _link_closed(self, node: str) -> None:
        self.node.link_closed(node, clock.now())
        self.poke()

    def _arm(self, deadline: float) -> None:
        # A timer that is too early is left to fire, which is cheaper than moving it each time.
        if deadline >= self._timer_at or self._closed:
            return
        if self._timer is not None:
            self._timer.cancel()
        self._timer_at, delay = deadline, deadline - clock.now()
        soon = delay <= 0
        self._timer = (
            self._loop.call_soon(self._step) if soon else self._loop.call_later(delay, self._step)
        )

    def _step(self) -> None:
        self._timer, self._timer_at = None, math.inf
        try:
            self._carry_out(self.node.step(clock.now()))
            self._arm(self.node.next_deadline(clock.now()))
        except Exception as error:  # noqa: BLE001 - asyncio would only log it and go on
            self._closed = True
            self._background.on_failure(error)

    def _carry_out(self, step: Step) -> None:
        if step.write is not None:
            self._background.spawn(self._write(step.write, step.superseded))
        if step.lease is not None:
            self._fence.set(*step.lease)
        self._send(step.messages)
        for action in step.actions:
            self._act(action)
        for answer in step.answers:
            if (future := self._asking.get(answer.id)) and not future.done():
                future.set_result(answer)
        self.on_step(step.for_history)
        if step.compaction is not None:
            self._background.spawn(self._compact(step.compaction))
        if step.restoration is not None:
            self._background.spawn(self._restore(step.restoration))
        if step.changed_jobs:
            self.jobs_changed.notify()
        if (heard := self._summary()) != self._heard:
            self._heard = heard
            self.changed.notify()

    def _summary(self) -> object:
        beat = self.node.follower.beat
        if beat is None:
            return None
        summary = beat.summary
        told = (summary.voters, summary.lease, summary.hosts_version, summary.recovering)
        own = (beat.admitted, beat.refusal, beat.draining, self.node.may_stop)
        return (self.leader, told, summary.exposing_changes, own)

    def _send(self, messages: list[tuple[str, Envelope]]) -> None:
        bundles: dict[str, list[bytes]] = {}
        for to, envelope in messages:
            if isinstance(envelope.message, InstallSnapshot | SnapshotPiece):
                self._transport.send(to, self._address_of(to), ENVELOPE.encode(envelope), bulk=True)
            else:
                bundles.setdefault(to, []).append(ENVELOPE.encode(envelope))
        for to, payloads in bundles.items():
            self._transport.send(to, self._address_of(to), *payloads)

    async def _write(self, write: Write, superseded: Stored | None) -> None:
        if superseded is not None:
            await self._loop.run_in_executor(self._disk, self._keep, superseded)
        while True:
            try:
                await self._loop.run_in_executor(self._disk, self._store.write, write)
                break
            except (sqlite3.OperationalError, OSError) as error:
                if self._write_fault is None:
                    log.error("cannot write the ledger", error=str(error))
                name = self.node.follower.facts.name
                message = f"{name} cannot write {self._store.path} ({error}), so it cannot vote."
                self._write_fault = Reason("disk_fault", message)
                await asyncio.sleep(RETRY_WRITE_AFTER)
        self._write_fault = None
        self.node.raft.short_of_room = self._store.short_of_room
        self.node.write_done()
        self.poke()

    async def _compact(self, compaction: Compaction) -> None:
        def encode_and_prepare() -> Snapshot:
            snapshot = compaction.encode()
            self._store.prepare(snapshot)
            return snapshot

        await self.before_snapshot()
        try:
            snapshot = await self._loop.run_in_executor(self._snapshots, encode_and_prepare)
        except OSError as error:
            log.warning("cannot write a snapshot", error=str(error))
            await asyncio.sleep(RETRY_SNAPSHOT_AFTER)
            snapshot = None
        self.node.compacted(snapshot)
        self.poke()

    async def _restore(self, restoration: Restoration) -> None:
        self.node.restored(await self._loop.run_in_executor(self._snapshots, restoration.decode))
        self.poke()
