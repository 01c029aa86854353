"""This node's keys, and its part in changing them. A key is on disk before it is used."""

import asyncio
import enum
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field, replace

import structlog

from nodeagent import clock
from nodeagent.daemon.calls import Calls, Service
from nodeagent.daemon.folder import Identity, StateFolder
from nodeagent.errors import Refusal
from nodeagent.net.keys import KEY_BYTES, KeyRing
from nodeagent.net.transport import Transport

# For this long a rotation keeps others out, should the agent that runs it die.
CLAIM_FOR = 60.0

log = structlog.get_logger()


class KeyStep(enum.StrEnum):
    ACCEPT = "accept"
    """The new key opens too."""
    ABANDON = "abandon"
    USE = "use"
    """The new key seals, and the old ones still open."""
    RETIRE = "retire"
    """Only the new key is left."""


@dataclass(frozen=True, slots=True)
class ChangeKey:
    step: KeyStep
    key: bytes = field(repr=False)
    serial: int = 0
    holders: tuple[str, ...] = ()
    """The nodes that have the new key. Connections with others end when the old one is retired."""


@dataclass(frozen=True, slots=True)
class KeyChanged:
    pass


KEY = Service("key", ChangeKey, KeyChanged)


class KeyStore:
    def __init__(
        self, name: str, folder: StateFolder, identity: Identity, transport: Transport, calls: Calls
    ) -> None:
        self._name, self._folder, self._identity = name, folder, identity
        self._transport = transport
        self._turn = asyncio.Lock()
        self._claim = (b"", 0.0)
        calls.serve(KEY, self._change)

    @property
    def ring(self) -> KeyRing:
        return self._identity.keys

    async def take(self, ring: KeyRing) -> None:
        """For a key that came by hand. Nothing that was opened under the old one stays open."""
        async with self._turn:
            await self._put(ring)
            self._transport.hang_up_on_all_but(())
            log.info("took a new key")

    async def close(self) -> None:
        """No write follows, so a node that leaves does not get its identity back."""
        await self._turn.acquire()

    async def _change(self, change: ChangeKey) -> AsyncGenerator[KeyChanged, None]:
        async with self._turn:
            key, ring, (claimed, until) = change.key, self.ring, self._claim
            others = tuple(old for old in ring.keys if old != key)
            if len(key) != KEY_BYTES or (claimed != key and clock.now() < until):
                message = f"{self._name} is in the middle of another rotation; try in a minute."
                raise Refusal("rotation_under_way", message)
            if change.step is KeyStep.ACCEPT:
                await self._put(replace(ring, keys=(*others, key)))
                self._claim = (key, clock.now() + CLAIM_FOR)
            elif change.step is KeyStep.ABANDON:
                self._claim = (b"", 0.0)
                if key in ring.keys[1:]:
                    await self._put(replace(ring, keys=others))
            elif key not in ring.keys:
                raise Refusal(
                    "rotation_under_way", f"{self._name} has since been given another key."
                )
            elif change.step is KeyStep.USE:
                await self._put(KeyRing((key, *others), change.serial))
            else:
                await self._put(KeyRing((key,), change.serial))
                self._claim = (b"", 0.0)
                self._transport.hang_up_on_all_but(change.holders)
                log.info("the key was rotated")
        yield KeyChanged()

    async def _put(self, ring: KeyRing) -> None:
        identity = replace(self._identity, keys=ring)
        try:
            await asyncio.to_thread(self._folder.write_identity, identity)
        except OSError as error:
            message = (
                f"{self._name} cannot store the key in {self._folder.path} ({error.strerror})."
            )
            raise Refusal("disk_fault", message) from None
        self._identity = identity
        self._transport.use_keys(ring)
