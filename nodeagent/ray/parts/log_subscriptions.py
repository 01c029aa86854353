"""Subscribes this host's drivers to their workers' output again, at each new GCS.

A driver subscribes once and then only polls, and a GCS keeps no subscription in Redis. The request
passes through the forwarder, which keeps it. So it does not matter how the driver was started.

A subscription is renewed when the head ends its connection, so that the new GCS has it before
the first output arrives, and again when the driver polls on another connection.
"""

import asyncio
import contextlib
import re
from collections.abc import Iterator
from typing import NoReturn

from nodeagent.forwarding.streams import Connect, Tap
from nodeagent.ray.parts.grpc_call import call

KEPT = 4096
_ON_ONE_CONNECTION = 64
_TRY_AGAIN_AFTER = 0.05
_SERVICES = ("ObservabilityPubSubService", "InternalPubSubGcsService")
"""Newer releases of Ray have the first, and older ones the second."""
_MESSAGE = re.compile(
    rb"""
    \x0a\x1c (?<= \x00{4} . \x0a\x1c ) (.{28})  # a short gRPC message, and the subscriber's id
    ( \x12\x04 \x08[\x06-\x08] \x22\x00         # subscribe to logs or errors, whose numbers vary
      (?: \x1a\x1c .{28} )?                     # the driver's id
    )?
    """,
    re.DOTALL | re.VERBOSE,
)
_LONGEST_MESSAGE = 71


class LogSubscriptions:
    def __init__(self) -> None:
        self._requests: dict[bytes, bytes] = {}
        """By subscriber, with the one last heard at the end."""
        self._lapsed: set[bytes] = set()
        self._any_lapsed = asyncio.Event()

    @contextlib.contextmanager
    def overhearing(self, from_head: asyncio.StreamReader) -> Iterator[Tap]:
        """For one connection. The tap takes what is sent to the GCS."""
        subscribers, before = set[bytes](), b""

        def tap(chunk: bytes) -> None:
            nonlocal before
            sent = before + chunk
            before = sent[-_LONGEST_MESSAGE:]
            for message in _MESSAGE.finditer(sent):
                self._heard(message[1], message[0] if message[2] else None, subscribers)

        try:
            yield tap
        finally:
            if from_head.at_eof() or from_head.exception():
                self._lapse(subscribers)

    def _heard(self, subscriber: bytes, request: bytes | None, here: set[bytes]) -> None:
        # One connection must not push out the others' subscriptions.
        if subscriber not in self._requests and len(here) >= _ON_ONE_CONNECTION:
            return
        known = self._requests.pop(subscriber, None)
        if latest := request or known:
            self._requests[subscriber] = latest
            if request is None and subscriber not in here:
                self._lapse({subscriber})
            if len(here) < _ON_ONE_CONNECTION:
                here.add(subscriber)
        if len(self._requests) > KEPT:
            self._lapsed.discard(oldest := next(iter(self._requests)))
            del self._requests[oldest]

    def _lapse(self, subscribers: set[bytes]) -> None:
        self._lapsed |= subscribers & self._requests.keys()
        self._any_lapsed.set()

    async def keep_renewing(self, connect: Connect, token: str) -> NoReturn:
        while True:
            await self._any_lapsed.wait()
            self._any_lapsed.clear()
            while self._lapsed:
                subscriber = self._lapsed.pop()
                try:
                    await _subscribe(connect, token, self._requests[subscriber])
                except (OSError, EOFError):
                    self._lapse({subscriber})
                    await asyncio.sleep(_TRY_AGAIN_AFTER)


async def _subscribe(connect: Connect, token: str, request: bytes) -> None:
    for service in _SERVICES:
        async with connect() as gcs:
            if await call(gcs, f"/ray.rpc.{service}/GcsSubscriberCommandBatch", token, request):
                return
