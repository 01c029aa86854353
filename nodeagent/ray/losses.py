"""Watching for lost hosts, on each host that has or may get a Ray head.

A standby watches too, so that the time of a takeover counts as time of silence.
"""

import asyncio
import contextlib

from nodeagent import clock
from nodeagent.cluster.reachability import Suspect
from nodeagent.daemon.feature import FeatureContext
from nodeagent.exec.racing import first_of
from nodeagent.ray.config import Part
from nodeagent.ray.folder import RayFolder
from nodeagent.ray.loss_notice import post_losses
from nodeagent.ray.lost_hosts import LossWatch

_ROUND = 1.0
_ASK_EVERY = 5.0
_CLOSED_PORT = 0


async def watch_losses(context: FeatureContext, folder: RayFolder) -> None:
    async def until_standing_by(wanted: bool) -> None:
        while await asyncio.to_thread(_stands_by, folder) != wanted:
            await asyncio.sleep(_ASK_EVERY)

    while True:
        await until_standing_by(True)
        await first_of(_watch(context, folder), until_standing_by(False))


def _stands_by(folder: RayFolder) -> bool:
    with contextlib.suppress(OSError):
        clusters = map(folder.cluster, folder.instances())
        return any(each.progress_file(Part.STANDBY).exists() for each in clusters)
    return False


async def _watch(context: FeatureContext, folder: RayFolder) -> None:
    watch, lost = LossWatch(), tuple[str, ...]()

    async def probe(suspect: Suspect) -> None:
        # A frozen agent's backlog fills, and a firewall may drop what goes to a closed port.
        ip = suspect.ip
        answered = await _answers(ip, _CLOSED_PORT) or await _answers(ip, suspect.port)
        watch.probed(suspect, answered, clock.now())

    while True:
        watch.observe(context.cluster.peers.members.values(), clock.now())
        pause = _ROUND if watch.suspects else _ROUND / 2
        await asyncio.gather(asyncio.sleep(pause), *map(probe, watch.suspects))
        was_lost, lost = lost, watch.lost(now := clock.now())
        if lost or was_lost:
            with contextlib.suppress(OSError):
                await asyncio.to_thread(post_losses, folder, lost, now)


async def _answers(ip: str, port: int) -> bool:
    try:
        async with asyncio.timeout(_ROUND / 2):
            _, writer = await asyncio.open_connection(ip, port)
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    writer.close()
    return True
