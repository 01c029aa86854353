"""Which failures are tried again, with hosts whose answers are scripted."""

import asyncio

from nodeagent.doctor.records import Checkup, PeerPath
from nodeagent.doctor.survey import survey
from nodeagent.errors import Refusal

REFUSES, FAILS, PASSES = "refuses", "fails", "passes"


class Scripted:
    """Each host does the next thing in its script, and passes once that has run out."""

    def __init__(self, scripts):
        self.scripts = {node: list(script) for node, script in scripts.items()}

    async def gather(self, node, service, question):
        step = self.scripts[node].pop(0) if self.scripts[node] else PASSES
        if step == REFUSES:
            raise Refusal("too_busy", "Not now.")
        times = {"tcp": 0.001, "udp": 0.001, "large_tcp": True, "large_udp": True}
        paths = (PeerPath(peer, **(times if step == PASSES else {})) for peer in question.peers)
        return [Checkup(node, "1", paths=tuple(paths))]


def outcome(*script):
    chosen = {"a": {"b": None}, "b": {"a": None}}
    answer = asyncio.run(survey(Scripted({"a": script, "b": ()}), chosen))["a"]
    return REFUSES if isinstance(answer, str) else PASSES if answer.paths[0].tcp else FAILS


def test_a_path_is_blamed_only_for_two_failures():
    assert outcome(FAILS) == outcome(REFUSES, FAILS) == PASSES
    assert outcome(FAILS, FAILS) == outcome(REFUSES, FAILS, FAILS) == FAILS


def test_a_failure_that_cannot_be_confirmed_leaves_the_host_unexamined():
    assert outcome(FAILS, REFUSES, REFUSES) == outcome(REFUSES, REFUSES) == REFUSES
