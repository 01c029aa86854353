"""`key rotate`: every host accepts the new key, then every host uses it, then the old one goes.

- A step begins only when the last is done everywhere, so any two hosts can talk at any moment,
  also if the rotation stops half-way.
- Only a host that the leader misses is left behind. One that is up and fails stops the rotation.
"""

import asyncio
import time
from dataclasses import dataclass, replace

from nodeagent import clock
from nodeagent.cluster.overview import Overview
from nodeagent.daemon.key_store import KEY, ChangeKey, KeyStep
from nodeagent.daemon.queries import OVERVIEW, GetOverview
from nodeagent.daemon.seat import Seat
from nodeagent.daemon.status import why_no_quorum
from nodeagent.errors import Refusal
from nodeagent.net.streams import LinkError
from nodeagent.state.replica import Rotated

# Long enough for the leader to miss a host that has only just gone.
STEP_WITHIN = 10.0
RETRY_AFTER = 0.5


@dataclass(frozen=True, slots=True)
class Rotation:
    rotated: list[str]
    missed: list[str]
    """Locked out."""
    unconfirmed: list[str]
    """They have the new key, but may still accept the old one."""


async def rotate(seat: Seat) -> Rotation:
    ring = seat.keys.ring.successor(time.time())
    change = ChangeKey(KeyStep.ACCEPT, ring.primary, ring.serial)
    nodes: set[str] = set()
    try:
        nodes = set(_members(await _overview(seat)))
        holders = await _everywhere(seat, nodes, change)
    except Refusal as refusal:
        await seat.calls.ask_each(nodes, KEY, replace(change, step=KeyStep.ABANDON))
        raise Refusal(refusal.code, f"{refusal.message} The key was not changed.") from None
    try:
        holders = await _everywhere(seat, holders, replace(change, step=KeyStep.USE))
        overview = await _overview(seat, with_pools=True)
    except Refusal as refusal:
        rest = "Both keys work for now; run `nodeagentctl key rotate` again in a minute."
        raise Refusal(refusal.code, f"{refusal.message} {rest}") from None
    retire = replace(change, step=KeyStep.RETIRE, holders=tuple(sorted(holders)))
    _, failures = await seat.calls.ask_each(holders, KEY, retire)
    names = _members(overview)
    rotated = sorted(name for node, name in names.items() if node in holders)
    pooled = (machine.name for pool in overview.pools for machine in pool.machines)
    missed = sorted({*names.values(), *pooled}.difference(rotated))
    await seat.driver.ask(Rotated(tuple(missed)))
    return Rotation(rotated, missed, sorted(map(seat.host_name, failures)))


async def rotate_by_hand(seat: Seat) -> Rotation:
    """Only this host gets the key, so it never travels under the old one."""
    await seat.keys.take(seat.keys.ring.successor(time.time()))
    # Gossip may know of a newcomer before the overview does.
    nodes = {*_members(seat.directory.overview), *seat.peers_up()} - {seat.id}
    return Rotation([seat.settings.name], sorted(set(map(seat.host_name, nodes))), [])


def _members(overview: Overview) -> dict[str, str]:
    return {view.host.id: view.host.name for view in overview.hosts if not view.host.left}


async def _overview(seat: Seat, with_pools: bool = False) -> Overview:
    if replies := await seat.reader.from_leader(OVERVIEW, GetOverview(with_work=with_pools)):
        return replies[0]
    raise Refusal("no_quorum", f"{await why_no_quorum(seat)}.")


async def _everywhere(seat: Seat, nodes: set[str], change: ChangeKey) -> set[str]:
    """Returns those that did it. The rest are off."""
    done: set[str] = set()
    give_up_at = clock.now() + STEP_WITHIN
    while True:
        replies, failures = await seat.calls.ask_each(nodes - done, KEY, change)
        done |= replies.keys()
        for failure in failures.values():
            if not isinstance(failure, LinkError):
                raise failure
        hosts = [view.host for view in (await _overview(seat)).hosts] if failures else []
        up = [host for host in hosts if host.id in failures and not (host.silent or host.left)]
        if not up:
            return done
        if clock.now() >= give_up_at:
            cause = failures[up[0].id].message
            raise Refusal("unreachable", f"{up[0].name} is up, but did not take the key. {cause}")
        await asyncio.sleep(RETRY_AFTER)
