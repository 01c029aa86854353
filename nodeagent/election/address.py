"""The address that follows the head.

It is only ever added with a lifetime of the lease's whole seconds left, so the kernel removes it
when the agent is frozen or dead. The kernel can be up to a second late, and a successor must wait
that long before it adds its own.

It is a /32 behind the interface's own addresses. So it brings no route, is not chosen as a source,
and is not the primary address of a subnet, whose removal would take the secondaries along.
"""

import asyncio
import math
import socket
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Address, IPv4Interface
from typing import TYPE_CHECKING

from nodeagent import clock
from nodeagent.background import Background
from nodeagent.election import arp
from nodeagent.errors import Reason, Refusal

if TYPE_CHECKING:
    from nodeagent.election.netlink import Assigned, Netlink

ANNOUNCEMENTS = 5
"""One with each of the first refreshes, since any may be lost."""
REANNOUNCE_S = 10.0
"""For neighbours that were cut off when the address moved."""
OVERRUN_S = 0.05
"""A refresh that may outlast the deadline by more than this is done again."""


def parse_head_address(text: str) -> IPv4Address:
    """A prefix length is allowed and ignored."""
    try:
        address = IPv4Interface(text).ip
    except ValueError:
        raise Refusal(
            "head_address_invalid", f"the head address {text!r} is not an IPv4 address"
        ) from None
    if address.is_multicast or address.is_loopback or address.is_unspecified or address.is_reserved:
        raise Refusal(
            "head_address_invalid", f"the head address {text} is not one that others could reach"
        )
    return address


class HeadAddress:
    def __init__(self, cidr_or_ip: str, interface: str | None, background: Background) -> None:
        self.fault: Reason | None = None
        self._background = background
        # Its own thread keeps changes in order, and out of the queue behind slow disk work.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="head-address")
        self._following: asyncio.Task[None] | None = None
        self._stale = False
        self._kernel: _KernelAddress | None = None
        try:
            self._kernel = _KernelAddress(parse_head_address(cidr_or_ip), interface)
        except Refusal as refusal:
            self.fault = refusal.reason

    def hold(self, deadline: float) -> None:
        """Keeps the address until `deadline` on `clock.now()`, which may be sooner than before."""
        if self._kernel is None:
            return
        self._kernel.deadline = deadline
        self._stale = True
        if self._following is None or self._following.done():
            self._following = self._background.spawn(self._follow())

    async def settle(self) -> None:
        """Returns once the kernel has the last deadline, or `fault` says why it has not."""
        if self._kernel is not None:
            loop = asyncio.get_running_loop()
            self.fault = await loop.run_in_executor(self._thread, self._kernel.apply)

    async def release(self) -> None:
        """Removes the address, also one that an earlier agent left. `hold` may follow."""
        if self._kernel is not None:
            self._kernel.deadline = None
            await self.settle()

    async def _follow(self) -> None:
        while self._stale:
            self._stale = False
            await self.settle()


class _KernelAddress:
    """The blocking half. Only `deadline` is touched from outside its thread."""

    def __init__(self, address: IPv4Address, interface: str | None) -> None:
        self.deadline: float | None = None
        self._address = address
        self._interface = interface
        self._netlink: Netlink | None = None
        self._added_to: int | None = None
        self._announced = 0
        self._announced_at = -math.inf

    def apply(self) -> Reason | None:
        try:
            if self._netlink is None:
                from nodeagent.election import netlink  # pyroute2 costs 100 ms and 9 MB

                self._netlink = netlink.Netlink()
            self._apply(self._netlink)
        except Refusal as refusal:
            return refusal.reason
        except PermissionError:
            return Reason(
                "head_address_not_permitted",
                f"the agent may not add and announce the head address {self._address}; "
                "run it as root",
            )
        except OSError as error:
            self._close()
            return Reason(
                "head_address_failed", f"cannot set up the head address {self._address}: {error}"
            )
        finally:
            if self.deadline is None:
                self._close()
        return None

    def _apply(self, netlink: "Netlink") -> None:
        assigned = netlink.addresses()
        ours = [entry for entry in assigned if self._is_ours(entry, assigned)]
        index = None
        try:
            if self._seconds_left() >= 1:
                index = self._choose_interface([each for each in assigned if each not in ours])
        finally:
            # It comes first on its interface once the host's own address has been added anew.
            first = next((each for each in assigned if each.index == index), None)
            misplaced = [each for each in ours if each.index != index or each is first]
            for entry in misplaced:
                netlink.remove(entry.index, self._address)
            if misplaced == ours:
                self._added_to, self._announced = None, 0
        if index is not None and self._refresh(netlink, index):
            self._announce(index)

    def _is_ours(self, entry: "Assigned", assigned: list["Assigned"]) -> bool:
        if entry.address != IPv4Interface(self._address):
            return False
        # An earlier agent's expires and is not alone. A lone /32 may be the host's own, from DHCP.
        alone = sum(each.index == entry.index for each in assigned) <= 1
        return entry.index == self._added_to or (entry.seconds_left is not None and not alone)

    def _choose_interface(self, own: list["Assigned"]) -> int:
        if any(entry.address.ip == self._address for entry in own):
            raise Refusal(
                "head_address_in_use",
                f"{self._address} is one of this host's own addresses; "
                "the head address must be one that no host has",
            )
        if self._interface is None:
            fitting = [entry for entry in own if self._address in entry.address.network]
            problem = "no interface is on its subnet; choose another address, or name an interface"
        else:
            names = dict(socket.if_nameindex())
            fitting = [entry for entry in own if names.get(entry.index) == self._interface]
            problem = f"there is no interface {self._interface} with an IPv4 address of its own"
        if not fitting:
            raise Refusal(
                "head_address_no_interface",
                f"cannot add the head address {self._address}: {problem}",
            )
        return max(fitting, key=lambda entry: entry.address.network.prefixlen).index

    def _refresh(self, netlink: "Netlink", index: int) -> bool:
        """Whether the address is there afterwards."""
        while (lifetime_s := math.floor(self._seconds_left())) >= 1:
            netlink.put(index, self._address, lifetime_s)
            self._added_to = index
            # The kernel counts from when it got the message, however long this thread stalled.
            if lifetime_s <= self._seconds_left() + OVERRUN_S:
                return self._verify(netlink, index, lifetime_s)
        netlink.remove(index, self._address)
        return False

    def _verify(self, netlink: "Netlink", index: int, lifetime_s: int) -> bool:
        for entry in netlink.addresses():
            if (entry.index, entry.address) != (index, IPv4Interface(self._address)):
                continue
            if entry.seconds_left is not None and entry.seconds_left <= lifetime_s:
                return True
            netlink.remove(index, self._address)
            raise Refusal(
                "head_address_no_lifetime",
                f"the head address {self._address} did not get its lifetime and could outlast the "
                "lease, so it was removed; check the versions of pyroute2 and the kernel",
            )
        return False

    def _announce(self, index: int) -> None:
        due = self._announced < ANNOUNCEMENTS or clock.now() >= self._announced_at + REANNOUNCE_S
        if due and self._seconds_left() > 0:
            arp.announce(socket.if_indextoname(index), self._address)
            self._announced += 1
            self._announced_at = clock.now()

    def _seconds_left(self) -> float:
        deadline = self.deadline
        return 0.0 if deadline is None else max(0.0, deadline - clock.now())

    def _close(self) -> None:
        if self._netlink is not None:
            self._netlink.close()
            self._netlink = None
