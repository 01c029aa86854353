"""Runs the membership rules on a transport, a timer and a file.

A reliable message travels on a stream that lasts for it and its answer, so that gossip leaves no
connections behind.
"""

import asyncio
import contextlib
import math
import random
from collections.abc import Callable, Sequence
from pathlib import Path

from nodeagent import clock
from nodeagent.background import Background
from nodeagent.codec import Malformed
from nodeagent.errors import Refusal
from nodeagent.gossip.members import Member
from nodeagent.gossip.membership import Membership
from nodeagent.gossip.messages import MESSAGES, Changed, Effect, Exchange, GossipMessage, is_answer
from nodeagent.gossip.peers import FORMAT_VERSION, SavedPeers, load_peers, save_peers
from nodeagent.net.address import Address
from nodeagent.net.streams import LinkError, Stream
from nodeagent.net.throttled_log import ThrottledLog
from nodeagent.net.transport import Transport

SERVICE = "gossip"
JOIN_SECONDS = 5.0
JOIN_ANSWER_SECONDS = 12.0
"""For a host that has taken the connection. It may be letting a hundred others in."""
JOIN_RETRY_SECONDS = 0.25
CALL_SECONDS = 4.0
LEAVE_SECONDS = 0.5
SAVE_SECONDS = 1.0
MAX_CALLS = 64


class Gossip:
    def __init__(
        self,
        transport: Transport,
        me: Member,
        peers_file: Path,
        background: Background,
        on_change: Callable[[Member], None],
    ) -> None:
        self._saved = SavedPeers(FORMAT_VERSION)
        self.membership = Membership(me, (), random.Random(), clock.now(), ())
        """`start` replaces it with one that knows the saved peers."""
        self._transport = transport
        self._peers_file = peers_file
        self._background = background.child()
        self._on_change = on_change
        self._warnings = ThrottledLog()
        self._calls: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._unsaved = asyncio.Event()
        self._writing: asyncio.Future[None] | None = None
        self._running = False

    async def start(self) -> None:
        self._saved = saved = await asyncio.to_thread(load_peers, self._peers_file)
        self.membership = Membership(
            self.membership.me, saved.members, random.Random(), clock.now(), saved.forgotten
        )
        self._running = True
        self._transport.on_datagram = self._datagram
        self._transport.serve(SERVICE, self._serve)
        self._background.spawn(self._keep_saving())
        self._perform(self.membership.advance(clock.now()))

    async def join(self, addresses: Sequence[Address]) -> None:
        """Exchanges lists with the first address that answers, and saves the result."""
        failures = {
            address: LinkError("unreachable", f"Cannot reach {address} (no answer in time).")
            for address in addresses
        }
        attempts = self._background.child()
        pending = {attempts.spawn(self._join_through(address, failures)) for address in failures}
        joined = False
        try:
            while pending and not joined:
                done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                joined = any(attempt.result() for attempt in done)
        finally:
            await attempts.close()
        if not joined:
            raise _join_refusal(failures)
        await self._save()

    def move(self, address: Address) -> None:
        self._perform(self.membership.move(address, clock.now()))

    def introduce(self, member: Member) -> None:
        self._perform(self.membership.introduce(member, clock.now()))

    def vouch(self, members: Sequence[Member]) -> None:
        self._perform(self.membership.vouch(members, clock.now()))

    def forget(self, node_id: str) -> None:
        self.membership.forget(node_id)
        self._unsaved.set()

    async def leave(self) -> None:
        earlier = set(self._calls)
        self._perform(self.membership.leave(clock.now()))
        if farewells := self._calls - earlier:
            await asyncio.wait(farewells, timeout=LEAVE_SECONDS)

    async def close(self) -> None:
        was_running, self._running = self._running, False
        if self._timer is not None:
            self._timer.cancel()
        await self._background.close()
        if was_running:
            await self._save()

    def _perform(self, effects: list[Effect], answers: list[GossipMessage] | None = None) -> None:
        for effect in effects:
            if isinstance(effect, Changed):
                self._unsaved.set()
                self._on_change(effect.member)
            elif not self._running:
                continue
            elif not effect.reliable:
                self._transport.send_datagram(effect.address, MESSAGES.encode(effect.message))
            elif answers is not None and is_answer(effect.message):
                answers.append(effect.message)
            elif len(self._calls) < MAX_CALLS:
                call = self._background.spawn(self._call(effect.address, effect.message))
                self._calls.add(call)
                call.add_done_callback(self._calls.discard)
        self._arm()

    def _arm(self) -> None:
        deadline = self.membership.next_deadline()
        if deadline == self._timer_at or not self._running:
            return
        if self._timer is not None:
            self._timer.cancel()
        self._timer_at = deadline
        if deadline < math.inf:
            self._timer = asyncio.get_running_loop().call_later(deadline - clock.now(), self._tick)

    def _tick(self) -> None:
        self._timer_at = math.inf
        try:
            self._perform(self.membership.advance(clock.now()))
        except Exception as error:  # noqa: BLE001 - asyncio would only log it and go on
            self._background.on_failure(error)

    def _datagram(self, payload: bytes, source: Address) -> None:
        self._receive(MESSAGES.decode(payload))

    def _receive(self, message: GossipMessage) -> list[GossipMessage]:
        """Returns the reliable answers, which belong on the stream that the message came by."""
        answers: list[GossipMessage] = []
        if self._running:
            self._perform(self.membership.receive(message, clock.now()), answers)
        return answers

    async def _serve(self, stream: Stream) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CALL_SECONDS):
                if (frame := await stream.receive()) is not None:
                    for answer in self._receive(MESSAGES.decode(frame)):
                        await stream.send(MESSAGES.encode(answer))

    async def _ask(
        self, address: Address, message: GossipMessage, seconds: float
    ) -> GossipMessage | None:
        async with (
            asyncio.timeout(seconds),
            await self._transport.open_stream(address, SERVICE, hello_seconds=seconds) as stream,
        ):
            await stream.send(MESSAGES.encode(message))
            frame = await stream.receive()
        return None if frame is None else MESSAGES.decode(frame)

    async def _call(self, address: Address, message: GossipMessage) -> None:
        try:
            answer = await self._ask(address, message, CALL_SECONDS)
        except (LinkError, TimeoutError):
            return  # Silence is what the rules measure.
        except Malformed as error:
            self._warnings.warn("dropped malformed gossip", peer=str(address), error=str(error))
            return
        if answer is not None:
            self._receive(answer)

    async def _join_through(self, address: Address, failures: dict[Address, LinkError]) -> bool:
        """Keeps trying, since the agent there may be starting at this very moment."""
        give_up_at = clock.now() + JOIN_SECONDS
        while clock.now() < give_up_at:
            try:
                answer = await self._ask(address, self.membership.exchange(), JOIN_ANSWER_SECONDS)
            except TimeoutError:
                break
            except LinkError as error:
                failures[address] = error
                if error.code == "wrong_key":
                    return False
            except Malformed:
                failures[address] = _no_use(address, "gave an answer that this release cannot read")
                return False
            else:
                if not isinstance(answer, Exchange):
                    failures[address] = _no_use(address, "is stopping")
                elif answer.introduction.id == self.membership.me.id:
                    failures[address] = _no_use(address, "is this node itself, or a clone of it")
                    return False
                else:
                    self._receive(answer)
                    return True
            await asyncio.sleep(JOIN_RETRY_SECONDS)
        return False

    async def _keep_saving(self) -> None:
        while True:
            await self._unsaved.wait()
            self._unsaved.clear()
            await self._save()
            await asyncio.sleep(SAVE_SECONDS)

    async def _save(self) -> None:
        # A thread outlives a cancelled caller, and two writers would share one draft file.
        while self._writing is not None and not self._writing.done():
            await asyncio.wait([self._writing])
        # States and incarnations are left out: they are void after a restart, and change often.
        members = tuple(
            Member(node_id, member.name, member.address)
            for node_id, member in sorted(self.membership.members.items())
            if node_id != self.membership.me.id
        )
        peers = SavedPeers(FORMAT_VERSION, members, self.membership.forgotten)
        if peers == self._saved:
            return
        self._writing = asyncio.get_running_loop().run_in_executor(
            None, save_peers, self._peers_file, peers
        )
        try:
            await asyncio.shield(self._writing)
        except OSError as error:
            self._warnings.warn("cannot save peers", path=str(self._peers_file), error=str(error))
            self._unsaved.set()
        else:
            self._saved = peers


def _no_use(address: Address, problem: str) -> LinkError:
    return LinkError("unreachable", f"The agent at {address} {problem}.")


def _join_refusal(failures: dict[Address, LinkError]) -> Refusal:
    if not failures:
        return Refusal("unreachable", "There is no address to join; get a new join token.")
    for address, error in failures.items():
        if error.code == "wrong_key":
            return Refusal(
                "wrong_key",
                f"The agent at {address} does not accept this token's key, so the token is old or "
                "from another cluster; get a new one from a host that is in the cluster.",
            )
    causes = "; ".join(e.message[0].lower() + e.message[1:].rstrip(".") for e in failures.values())
    ports = " and ".join(map(str, sorted({address.port for address in failures})))
    return Refusal(
        "unreachable",
        f"Could not join: {causes}; check that nodeagent is running there and that port {ports} "
        "is open for TCP and UDP.",
    )
