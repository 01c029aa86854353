"""Founding, joining, rejoining and leaving a cluster. One of these happens at a time."""

import asyncio
import contextlib
import secrets
import sqlite3
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import structlog

from nodeagent.background import Background
from nodeagent.daemon import machine
from nodeagent.daemon.cluster import Cluster
from nodeagent.daemon.feature import Feature
from nodeagent.daemon.folder import FORMAT, Identity, StateFolder
from nodeagent.daemon.overview_cache import OverviewCache
from nodeagent.daemon.runtime import Runtime
from nodeagent.daemon.services import Services
from nodeagent.daemon.worker import Worker
from nodeagent.election.lease import Mode
from nodeagent.errors import Refusal
from nodeagent.exec.lookups import Lookups
from nodeagent.exec.threads import Threads
from nodeagent.gossip.driver import SERVICE as GOSSIP
from nodeagent.gossip.peers import load_peers
from nodeagent.ledger.records import Stored, Write, founding
from nodeagent.ledger.store import Store
from nodeagent.net.address import Address, own_addresses, route_source
from nodeagent.net.keys import KeyRing
from nodeagent.net.streams import LinkError
from nodeagent.net.token import JoinToken
from nodeagent.net.transport import Port, Transport
from nodeagent.settings import Settings
from nodeagent.state.cluster_commands import Found
from nodeagent.state.replica import RECORD, Record
from nodeagent.textfile import BadText, read_text

ADMISSION_WITHIN = 15.0
LEAVE_WITHIN = 15.0
VOTERS_WITHIN = 5.0
READ_TOKEN_FILE_EVERY = 2.0

log = structlog.get_logger()


class Enrolment:
    def __init__(
        self,
        settings: Settings,
        folder: StateFolder,
        port: Port,
        worker: Worker,
        features: Sequence[Feature],
        background: Background,
    ) -> None:
        self.settings, self._folder, self._port = settings, folder, port
        self._worker, self.features, self._background = worker, features, background
        self._turn = asyncio.Lock()
        self.runtime: Runtime | None = None
        self.token_file_fault: str | None = None

    @property
    def joined(self) -> bool:
        return self.runtime is not None

    @property
    def lookups(self) -> Lookups:
        return self._worker.executor.lookups

    def services(self) -> Services:
        return self.require_runtime().services

    def require_runtime(self) -> Runtime:
        if self.runtime is None:
            raise Refusal("no_cluster", self.no_cluster())
        return self.runtime

    def no_cluster(self) -> str:
        remedy = "run `nodeagentctl init` to found one, or `nodeagentctl join TOKEN`"
        return f"{self.settings.name} is in no cluster; {remedy}."

    async def rejoin(self, identity: Identity) -> None:
        def open_ledger() -> tuple[Store, Stored]:
            store = Store(self._folder.ledger)
            try:
                return store, store.load()
            except Refusal:
                store.close()
                raise

        peers = [member.address for member in load_peers(self._folder.peers).members]
        try:
            ledger = await asyncio.to_thread(open_ledger)
        except Refusal as refusal:
            if refusal.code != "damaged_ledger":
                raise
            voters = set(OverviewCache(self._folder.overview).overview.voters)
            # Of two hosts only one votes, and the other has no copy.
            if not peers or (len(peers) == 1 and voters == {identity.node_id}):
                raise Refusal(
                    refusal.code,
                    f"{refusal.message} No other host is known to rebuild it from; run `nodeagent "
                    "reset`, start the agent, and `join`, `recover --from BACKUP` or `init`. "
                    "Running jobs go on.",
                ) from None
            log.error("rejoining as a new node", reason=refusal.message)
            identity = replace(identity, node_id=secrets.token_hex(8))
            ledger = await asyncio.to_thread(self._replace_ledger, identity)
        self.runtime = await self._start(identity, ledger, peers)

    def _replace_ledger(self, identity: Identity) -> tuple[Store, Stored]:
        """The new id is stored first, so that the old one never meets an empty ledger."""
        try:
            self._folder.write_identity(identity)
            Store.set_aside(self._folder.ledger)
            store = Store.create(self._folder.ledger)
        except (OSError, sqlite3.Error) as error:
            raise Refusal("disk_fault", f"Cannot write in {self._folder.path} ({error}).") from None
        return store, store.load()

    async def found(self, name: str, lease_seconds: float) -> bool:
        """False if this node is already in a cluster."""
        async with self._turn:
            if self.runtime is not None:
                return False
            identity = self._identity(secrets.token_hex(8), KeyRing.generate())
            command = RECORD.encode(Record(Found(name, lease_seconds), time.time()))
            self.runtime = runtime = await self._begin(
                identity, founding(identity.node_id, command), ()
            )
            log.info("founded the cluster", cluster=name)
        await self._admission(runtime)
        if self.settings.head_priority:
            await runtime.cluster.watch(lambda: runtime.cluster.acting_epoch is not None, 5.0)
        return True

    async def restore(self, cluster_id: str, ledger_for: Callable[[str], Stored]) -> Runtime:
        """Founds the cluster anew, with a new key and a ledger made for this node's id."""
        async with self._turn:
            if self.runtime is not None:
                raise Refusal("other_cluster", f"{self.settings.name} has just joined a cluster.")
            identity = self._identity(cluster_id, KeyRing.generate().successor(time.time()))
            stored = await asyncio.to_thread(ledger_for, identity.node_id)
            self.runtime = await self._begin(identity, stored.in_place_of_all(), ())
            return self.runtime

    async def join(self, token: JoinToken) -> bool:
        """False if this node is already in that cluster, and has that key or a later one."""
        async with self._turn:
            if (runtime := self.runtime) is None:
                await self._enter(token)
                return True
            if runtime.cluster.id != token.cluster_id:
                raise Refusal(
                    "other_cluster",
                    f"{self.settings.name} is already in another cluster; "
                    "run `nodeagentctl leave` first or, if that cluster is gone, stop the "
                    "agent and run `nodeagent reset`.",
                )
            if later_key := token.serial > runtime.services.keys.ring.serial:
                await self._take_key(runtime, token)
            elif runtime.cluster.leader is None:
                await runtime.gossip.join(token.addresses)
            await self._admission(runtime)
            return later_key

    async def _enter(self, token: JoinToken) -> None:
        identity = self._identity(token.cluster_id, KeyRing((token.key,), token.serial))
        self.runtime = runtime = await self._begin(identity, None, token.addresses)
        try:
            await self._admission(runtime)
        except Refusal as refusal:
            if refusal.code != "no_quorum":
                await self._withdraw(runtime, left=False)
            raise
        # One voter becomes three by way of two, and two bear no failure, not even a restart.
        if len(runtime.cluster.peers.up()) >= 2:
            await runtime.driver.changed.until(
                lambda: len(runtime.cluster.summary.voters) >= 3, VOTERS_WITHIN, notified=True
            )
        log.info("joined the cluster")

    async def _take_key(self, runtime: Runtime, token: JoinToken) -> None:
        ring = KeyRing((token.key,), token.serial)
        await self._try_key(runtime.cluster, ring, token.addresses)
        await runtime.services.keys.take(ring)
        await runtime.gossip.join(token.addresses)

    async def _try_key(self, cluster: Cluster, ring: KeyRing, addresses: Sequence[Address]) -> None:
        """A member gives up its key only for one that works."""
        trial = Transport(self._port, cluster.id, cluster.node_id, ring, self._background)
        failures = []
        try:
            for address in addresses:
                try:
                    async with await trial.open_stream(address, GOSSIP):
                        return
                except LinkError as error:
                    failures.append(error)
        finally:
            await trial.close()
        code = failures[0].code if failures else "unreachable"
        cause = failures[0].message if failures else "The token has no address."
        raise Refusal(code, f"{cause} {self.settings.name} keeps its key; get a new token.")

    async def leave(self) -> None:
        """Call it once the ledger has recorded that this node leaves."""
        async with self._turn:
            if (runtime := self.runtime) is None:
                return
            await runtime.hand_over(Mode.RESIGNED)
            cluster, me = runtime.cluster, runtime.cluster.node_id
            if not await cluster.watch(lambda: me not in cluster.summary.voters, LEAVE_WITHIN):
                raise Refusal(
                    "still_voting",
                    f"{self.settings.name} takes no more work, but its vote has yet to move to "
                    "another host; run `nodeagentctl leave` again.",
                )
            await self._withdraw(runtime, left=True)
            log.info("left the cluster")

    async def close(self) -> None:
        if self.runtime is not None:
            await self.runtime.close()

    async def token(self) -> str:
        return await self.require_runtime().token()

    async def follow_token_file(self, path: Path) -> None:
        """Never returns, since the file, the cluster or a new key may come at any time."""
        with contextlib.closing(Threads("token-file", 1)) as reading:
            while True:
                try:
                    await self._use_token(JoinToken.parse(await reading(read_text, path)))
                    self.token_file_fault = None
                except (Refusal, BadText) as error:
                    cause = error.at(path) if isinstance(error, BadText) else error.message
                    fault = f"Cannot join with the token in {path}. {cause}"
                    # A member needs no token, and people remove the file once it has served.
                    needed = self.runtime is None or self.runtime.meets_other_keys
                    if needed and fault != self.token_file_fault:
                        log.warning("cannot join from the token file", reason=cause)
                    self.token_file_fault = fault if needed else None
                await asyncio.sleep(READ_TOKEN_FILE_EVERY)

    async def _use_token(self, token: JoinToken) -> None:
        """Unlike `join`, it does not bring back a host that has left."""
        async with self._turn:
            if (runtime := self.runtime) is None:
                if not await asyncio.to_thread(lambda: self._folder.has_left):
                    await self._enter(token)
            elif token.cluster_id != runtime.cluster.id:
                raise Refusal("other_cluster", "It is for another cluster.")
            elif token.serial > runtime.services.keys.ring.serial:
                await self._take_key(runtime, token)
            elif runtime.meets_other_keys:
                message = f"It has no later key than {self.settings.name}; put a new token there."
                raise Refusal("wrong_key", message)

    def _identity(self, cluster_id: str, keys: KeyRing) -> Identity:
        fingerprint = machine.fingerprints(self.settings)[0]
        return Identity(FORMAT, cluster_id, secrets.token_hex(8), keys, fingerprint)

    async def _begin(
        self, identity: Identity, first: Write | None, peers: Sequence[Address]
    ) -> Runtime:
        def create_ledger() -> tuple[Store, Stored]:
            self._folder.clear()
            store = Store.create(self._folder.ledger)
            if first is not None:
                store.write(first)
            self._folder.write_identity(identity)
            return store, store.load()

        try:
            await self._worker.start_afresh()
            ledger = await asyncio.to_thread(create_ledger)
        except (OSError, sqlite3.Error) as error:
            raise Refusal("disk_fault", f"Cannot write in {self._folder.path} ({error}).") from None
        runtime = await self._start(identity, ledger, peers)
        if peers:
            try:
                await runtime.gossip.join(peers)
            except BaseException:
                await self._withdraw(runtime, left=False)
                raise
        return runtime

    async def _start(
        self, identity: Identity, ledger: tuple[Store, Stored], peers: Sequence[Address]
    ) -> Runtime:
        bind = self._port.address
        address = self.settings.advertise or (route_source(bind, peers) if peers else None)
        if address is None and peers:
            # The network is not up yet, and the last address is a better guess than loopback.
            known = OverviewCache(self._folder.overview).overview.host(identity.node_id)
            address = Address(known.facts.ip, bind.port) if known else None
        address = address or (await asyncio.to_thread(own_addresses, bind, peers))[0]
        runtime = Runtime(
            self.settings, self._folder, identity, ledger, self._port, address,
            self._worker, self.features, self._background,
        )  # fmt: skip
        await runtime.start()
        return runtime

    async def _admission(self, runtime: Runtime) -> None:
        def decided() -> bool:
            return bool(runtime.cluster.admitted or runtime.cluster.refusal)

        if not await runtime.driver.changed.until(decided, ADMISSION_WITHIN, notified=True):
            raise Refusal(
                "no_quorum",
                f"{self.settings.name} has the cluster's key, but no leader has admitted it yet; "
                "that happens by itself once the cluster has quorum and can reach "
                f"{runtime.address}. If the hosts that it knows are lost first, run "
                "`nodeagentctl join` again with a new token.",
            )
        if refusal := runtime.cluster.refusal:
            raise Refusal(refusal.code, refusal.message)

    async def _withdraw(self, runtime: Runtime, left: bool) -> None:
        self.runtime = None
        await runtime.gossip.leave()
        await runtime.close()
        try:
            await asyncio.to_thread(self._folder.clear, left)
        except OSError as error:
            raise Refusal(
                "disk_fault",
                f"{self.settings.name} is out of the cluster, but cannot clear {self._folder.path} "
                f"({error.strerror}); mend that, and run `nodeagent reset`.",
            ) from None
