"""Sealed datagrams that are delivered at most once, with no help from a clock.

- A datagram is a version byte, a random salt, and a header and payload under ChaCha20-Poly1305.
  The key is derived from the cluster key, the cluster id and the salt, so it seals only once.
- A sender numbers its datagrams within a run. The receiver gives each run a random ticket, and
  keeps with it a window of the numbers that it has seen.
- A datagram without the right ticket is not delivered. It is answered with the ticket, and the
  sender repeats it once. That costs a round trip on first contact.
- So a recording is worthless at its receiver, at any other host, and after the receiver has
  restarted or dropped the window: a window and its ticket are forgotten together.
"""

import os
import struct
from collections import OrderedDict
from dataclasses import dataclass
from typing import TypeVar

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from nodeagent.codec import Malformed
from nodeagent.net.address import Address
from nodeagent.net.keys import KeyRing, derive

_VERSION = b"\x01"
_SALT_BYTES = 16
_TAG_BYTES = 16
_NONCE = bytes(12)
# Whether it grants a ticket, the run, the ticket, and the number. A grant echoes run and number.
_HEADER = struct.Struct("!?8s8sQ")
_NO_TICKET = bytes(8)
_OVERHEAD = len(_VERSION) + _SALT_BYTES + _HEADER.size + _TAG_BYTES

MAX_DATAGRAM = 1200
MAX_PAYLOAD = MAX_DATAGRAM - _OVERHEAD
MAX_PEERS = 4096
MAX_REPEATABLE = 256
WINDOW = 1024

K = TypeVar("K")
V = TypeVar("V")


@dataclass(frozen=True, slots=True)
class Opened:
    payload: bytes | None = None
    answer: tuple[Address, bytes] | None = None
    """A datagram to send in consequence, and where."""


@dataclass(slots=True)
class _Window:
    ticket: bytes
    highest: int = 0
    seen: int = 0
    """Bit n is set if the number `highest - n` has been seen."""

    def admit(self, number: int) -> bool:
        if number > self.highest:
            self.seen = (self.seen << min(number - self.highest, WINDOW)) % (1 << WINDOW)
            self.highest = number
        age = self.highest - number
        if age >= WINDOW or self.seen & (1 << age):
            return False
        self.seen |= 1 << age
        return True


class Sealer:
    """One run's end of every exchange of datagrams. It does no I/O."""

    def __init__(self, cluster_id: str, keys: KeyRing) -> None:
        self._cluster_id = cluster_id
        self._run = os.urandom(8)
        self._number = 0
        self._tickets: OrderedDict[Address, bytes] = OrderedDict()
        self._windows: OrderedDict[bytes, _Window] = OrderedDict()
        self._repeatable: OrderedDict[int, tuple[Address, bytes]] = OrderedDict()
        self.use_keys(keys)

    def use_keys(self, keys: KeyRing) -> None:
        self._keys = [derive(key, b"datagrams " + self._cluster_id.encode()) for key in keys.keys]

    def seal(self, address: Address, payload: bytes) -> bytes:
        if len(payload) > MAX_PAYLOAD:
            raise ValueError(f"a datagram holds {MAX_PAYLOAD} bytes, not {len(payload)}")
        self._number += 1
        _keep(self._repeatable, self._number, (address, payload), MAX_REPEATABLE)
        ticket = self._tickets.get(address, _NO_TICKET)
        return self._encrypt(_HEADER.pack(False, self._run, ticket, self._number) + payload)

    def open(self, datagram: bytes, source: Address) -> Opened:
        """Raises Malformed unless a holder of one of this cluster's keys sealed it."""
        plain = self._decrypt(datagram)
        is_grant, run, ticket, number = _HEADER.unpack_from(plain)
        if is_grant:
            return self._take_ticket(ticket, number) if run == self._run else Opened()
        window = self._windows.get(run) or _Window(os.urandom(8))
        _keep(self._windows, run, window, MAX_PEERS)
        if ticket != window.ticket:
            grant = self._encrypt(_HEADER.pack(True, run, window.ticket, number))
            return Opened(answer=(source, grant))
        return Opened(plain[_HEADER.size :]) if window.admit(number) else Opened()

    def _take_ticket(self, ticket: bytes, number: int) -> Opened:
        if number not in self._repeatable:
            return Opened()
        address, payload = self._repeatable.pop(number)
        _keep(self._tickets, address, ticket, MAX_PEERS)
        # It keeps its number, so the window drops it should the first copy have got through.
        repeat = self._encrypt(_HEADER.pack(False, self._run, ticket, number) + payload)
        return Opened(answer=(address, repeat))

    def _encrypt(self, plain: bytes) -> bytes:
        salt = os.urandom(_SALT_BYTES)
        cipher = ChaCha20Poly1305(derive(self._keys[0], salt))
        return _VERSION + salt + cipher.encrypt(_NONCE, plain, _VERSION)

    def _decrypt(self, datagram: bytes) -> bytes:
        if not _OVERHEAD <= len(datagram) <= MAX_DATAGRAM or datagram[:1] != _VERSION:
            raise Malformed("not a datagram of a known version")
        salt, sealed = datagram[1 : 1 + _SALT_BYTES], datagram[1 + _SALT_BYTES :]
        for key in self._keys:
            try:
                return ChaCha20Poly1305(derive(key, salt)).decrypt(_NONCE, sealed, _VERSION)
            except InvalidTag:
                continue
        raise Malformed("not sealed with this cluster's key")


def _keep(recent: OrderedDict[K, V], key: K, value: V, limit: int) -> None:
    recent[key] = value
    recent.move_to_end(key)
    if len(recent) > limit:
        recent.popitem(last=False)
