"""Having every host measure itself and its paths, and measure again what failed."""

import asyncio
import random
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from nodeagent.daemon.calls import Calls
from nodeagent.doctor.paths import LONGEST_PAUSE
from nodeagent.doctor.records import EXAMINE, Checkup, Examine, PeerPath
from nodeagent.errors import Refusal
from nodeagent.net.address import Address

EXAMINE_WITHIN = 30.0
ASK_ONE_EVERY = 0.02
# A host that is first examined in the second round has its failures confirmed in the third.
MAX_ROUNDS = 3
ALL_PATHS_UP_TO = 20
NEIGHBOURS = (-2, -1, 1, 2)

Addresses = dict[str, Address]
Checkups = dict[str, Checkup | str]
"""Each host's checkup, or why there is none."""
Failures = Counter[tuple[str, str | None]]
"""By host and peer. With no peer, it is the host's examination that failed."""


def choose_paths(
    asker: str, nodes: Iterable[str], peers: Addresses, all_paths: bool
) -> dict[str, Addresses]:
    """Whom each node is to try. The paths among `peers` come in pairs, one for each direction.

    All paths grow with the square of the hosts. So in a large cluster a host tries only the asker
    and its neighbours on a ring, which is shuffled so that another run tries other paths.
    """
    if all_paths or len(peers) <= ALL_PATHS_UP_TO:
        return dict.fromkeys(nodes, peers)
    ring = [peer for peer in peers if peer != asker]
    random.shuffle(ring)
    chosen = {node: {asker: peers[asker]} for node in nodes} | {asker: peers}
    for place, node in enumerate(ring):
        near = (ring[(place + step) % len(ring)] for step in NEIGHBOURS)
        chosen[node] |= {peer: peers[peer] for peer in near}
    return chosen


async def survey(calls: Calls, chosen: Mapping[str, Addresses]) -> Checkups:
    """A busy moment looks like a firewall, so a failure counts only if it comes twice."""
    answers: Checkups = {}
    questions, failures = dict(chosen), Failures()
    for _ in range(MAX_ROUNDS):
        for node, new in (await _examine_each(calls, questions)).items():
            if isinstance(new, str):
                failures[node, None] += 1
            else:
                failures.update((node, path.peer) for path in new.paths if not _is_sound(path))
                if isinstance(old := answers.get(node), Checkup):
                    paths = {path.peer: path for path in (*old.paths, *new.paths)}
                    new = replace(new, paths=tuple(paths.values()))
            answers[node] = new
        questions = _doubts(chosen, answers, failures)
    return answers


def known_up(answers: Checkups) -> set[str]:
    """The hosts that gave a checkup, and those that one of them has reached."""
    checkups = {node: each for node, each in answers.items() if isinstance(each, Checkup)}
    paths = (path for each in checkups.values() for path in each.paths)
    return {*checkups, *(path.peer for path in paths if path.tcp or path.udp)}


def _doubts(
    chosen: Mapping[str, Addresses], answers: Checkups, failures: Failures
) -> dict[str, Addresses]:
    """What has failed just once, among hosts that are up."""
    up, doubts = known_up(answers), {}
    for node, answer in answers.items():
        if isinstance(answer, str):
            if node in up and failures[node, None] == 1:
                doubts[node] = chosen[node]
        elif peers := [
            path.peer
            for path in answer.paths
            if not _is_sound(path) and path.peer in up and failures[node, path.peer] == 1
        ]:
            doubts[node] = {peer: chosen[node][peer] for peer in peers}
    return doubts


def _is_sound(path: PeerPath) -> bool:
    return path.large_tcp and path.large_udp


async def _examine_each(calls: Calls, questions: Mapping[str, Addresses]) -> Checkups:
    async def examine(turn: int, node: str) -> Checkup | str:
        await asyncio.sleep(turn * ASK_ONE_EVERY)
        try:
            async with asyncio.timeout(EXAMINE_WITHIN + LONGEST_PAUSE * len(questions[node])):
                return (await calls.gather(node, EXAMINE, Examine(questions[node])))[0]
        except Refusal as refusal:
            return refusal.message
        except TimeoutError:
            return "Its examination did not end in time."

    answers = await asyncio.gather(*(examine(*each) for each in enumerate(questions)))
    return dict(zip(questions, answers, strict=True))
