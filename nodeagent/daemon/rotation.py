"""`key rotate`: every host accepts the new key, then every host uses it, then the old one goes.

- A step begins only when the last is done everywhere, so any two hosts can talk at any moment,
  also if the rotation stops half-way.
- Only a host that the leader misses is left behind. One that is up and fails stops the rotation.
"""

import asyncio
import contextlib
import time
from dataclasses import dataclass, replace

from nodeagent import clock
from nodeagent.cluster.overview import Overview
from nodeagent.daemon.cluster import Cluster
from nodeagent.daemon.key_store import KEY, ChangeKey, KeyStep
from nodeagent.daemon.services import Services
from nodeagent.errors import Refusal
from nodeagent.net.streams import LinkError
from nodeagent.state.cluster_commands import Rotated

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


async def rotate(services: Services) -> Rotation:
    cluster, ring = services.cluster, services.keys.ring.successor(time.time())
    change = ChangeKey(KeyStep.ACCEPT, ring.primary, ring.serial)
    nodes: set[str] = set()
    try:
        nodes = {host.id for host in (await _overview(cluster)).members}
        holders = await _everywhere(cluster, nodes, change)
    except Refusal as refusal:
        await cluster.calls.ask_each(nodes, KEY, replace(change, step=KeyStep.ABANDON))
        raise Refusal(refusal.code, f"{refusal.message} The key was not changed.") from None
    try:
        holders = await _everywhere(cluster, holders, replace(change, step=KeyStep.USE))
        overview = await _overview(cluster)
        shares = (await services.status.read()).features
    except Refusal as refusal:
        rest = "Both keys work for now; run `nodeagentctl key rotate` again in a minute."
        raise Refusal(refusal.code, f"{refusal.message} {rest}") from None
    retire = replace(change, step=KeyStep.RETIRE, holders=tuple(sorted(holders)))
    _, failures = await cluster.calls.ask_each(holders, KEY, retire)
    rotated = sorted(host.name for host in overview.members if host.id in holders)
    switchable = {name for share in shares for name in share.switchable}
    everyone = switchable.union(host.name for host in overview.members)
    missed = sorted(everyone.difference(rotated))
    with contextlib.suppress(Refusal):  # Only the event would be missing.
        await cluster.submit(Rotated(tuple(missed)))
    return Rotation(rotated, missed, sorted(map(cluster.peers.name_of, failures)))


async def rotate_by_hand(services: Services) -> Rotation:
    """Only this host gets the key, so it never travels under the old one."""
    cluster, keys = services.cluster, services.keys
    await keys.take(keys.ring.successor(time.time()))
    # Gossip may know of a newcomer before the overview does.
    others = {host.id for host in cluster.peers.hosts() if host.id != cluster.node_id}
    others.update(cluster.peers.up())
    return Rotation([cluster.facts.name], sorted(set(map(cluster.peers.name_of, others))), [])


async def _overview(cluster: Cluster) -> Overview:
    if overview := await cluster.overview(with_work=False):
        return overview
    raise Refusal("no_quorum", f"{await cluster.why_no_quorum()}.")


async def _everywhere(cluster: Cluster, nodes: set[str], change: ChangeKey) -> set[str]:
    """Returns those that did it. The rest are off."""
    done: set[str] = set()
    give_up_at = clock.now() + STEP_WITHIN
    while True:
        replies, failures = await cluster.calls.ask_each(nodes - done, KEY, change)
        done |= replies.keys()
        for failure in failures.values():
            if not isinstance(failure, LinkError):
                raise failure
        hosts = (await _overview(cluster)).members if failures else []
        up = [host for host in hosts if host.id in failures and not host.silent]
        if not up:
            return done
        if clock.now() >= give_up_at:
            cause = failures[up[0].id].message
            raise Refusal("unreachable", f"{up[0].name} is up, but did not take the key. {cause}")
        await asyncio.sleep(RETRY_AFTER)
