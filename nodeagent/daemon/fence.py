"""Putting the lease in force on this host: for the keepers of head jobs, and for the address.

The keepers read it from a file, which has a thread of its own so that a frozen disk stops nothing
else. Only the newest deadline is written.
"""

import asyncio
import math
from collections.abc import Callable

from nodeagent import clock
from nodeagent.background import Background
from nodeagent.election.address import HeadAddress
from nodeagent.errors import Reason
from nodeagent.exec.executor import Executor
from nodeagent.exec.threads import Threads
from nodeagent.settings import Settings

# The kernel removes the old head's address up to half a second late.
ADDRESS_AFTER = 1.0
FROZEN_AFTER = 3.0


class Fence:
    def __init__(self, settings: Settings, executor: Executor, background: Background) -> None:
        self._executor, self._background = executor, background
        self.on_settled: Callable[[], None] = lambda: None
        self._address = None
        if settings.head_address is not None:
            self._address = HeadAddress(settings.head_address, settings.head_interface, background)
        self._address_from = -math.inf
        self._shortenings = 0
        self._thread = Threads("lease", 1)
        self._lease: tuple[int, float] | None = None
        self._writing: asyncio.Task[None] | None = None
        self._write_began_at = math.inf
        self._cuts = self._cuts_written = 0

    @property
    def fault(self) -> Reason | None:
        return self._address.fault if self._address else None

    @property
    def has_address(self) -> bool:
        return self._address is not None

    def may_renew(self) -> bool:
        """Not while the address or a head job may still outlive a deadline that has been cut.

        Nor while the file cannot be written. The keepers have then ended the head jobs, and another
        host should have the lease.
        """
        frozen = clock.now() - self._write_began_at > FROZEN_AFTER
        return not (self._shortenings or self._cuts > self._cuts_written or frozen)

    def set(self, epoch: int, deadline: float) -> None:
        old_epoch, old_deadline = self._lease or self._executor.lease or (0, math.inf)
        self._lease = (epoch, deadline)
        if deadline < old_deadline:
            self._cuts += 1
        if self._writing is None:
            self._writing = self._background.spawn(self._write())
        if self._address is None:
            return
        now = clock.now()
        if epoch != old_epoch:
            self._address_from = now + ADDRESS_AFTER
        self._address.hold(deadline if now >= self._address_from else now)
        if deadline < old_deadline < math.inf:
            self._shortenings += 1
            self._background.spawn(self._settle(self._address))

    async def flush(self) -> None:
        """So that an extension is in the file before the agent exits."""
        if self._writing is not None:
            await asyncio.wait([self._writing], timeout=FROZEN_AFTER)

    async def _write(self) -> None:
        written = None
        while (lease := self._lease) is not None and lease is not written:
            self._write_began_at, cuts = clock.now(), self._cuts
            await self._thread(self._executor.set_lease, *lease)
            withheld = not self.may_renew()
            self._write_began_at, self._cuts_written, written = math.inf, cuts, lease
            if withheld:
                self.on_settled()
        self._writing = None

    async def _settle(self, address: HeadAddress) -> None:
        await address.settle()
        self._shortenings -= 1
        self.on_settled()
