"""The work that runs, and keeps being submitted, while the faults strike."""

import contextlib
import itertools
import random
import threading
import time
from pathlib import Path

from nodeagent.client.connection import route
from nodeagent.errors import Refusal
from tests.system.chaos.checker import GANG, GANG_SIZE, HEAD, RETRIED, SERVICE, STEADY

SCRIPT = Path(__file__).with_name("job.bash")
SUBMITTERS = 3
REPLICAS = 2
LOST_AFTER = 15
FOR_EVER = 10**9
_NOTHING_CHANGED = ("no_quorum", "no_cluster", "queue_full")


def uptime():
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Load:
    def __init__(self, agents, folder, story, seed):
        self._agents, self._folder, self._story = agents, folder, story
        self._numbers, self._stop = itertools.count(), threading.Event()
        self._closing = folder.with_name("closing")
        self._threads = [
            threading.Thread(target=submit, args=[random.Random(f"{seed}/{number}")])
            for number, submit in enumerate([self._submit_short] * SUBMITTERS + [self._submit_long])
        ]

    def _job(self, tag, *pace, **keys):
        words = (SCRIPT, self._folder, tag, *pace)
        return {"name": tag, "command": ["bash", *map(str, words)], **keys}

    def start(self):
        steady = self._job(STEADY, FOR_EVER, 1, service=True, placement="every-node", gpus=1)
        head = self._job(HEAD, FOR_EVER, 0.02, service=True, placement="head")
        keys = {"service": True, "replicas": REPLICAS, "lost_after": f"{LOST_AFTER}s"}
        # A task that starts on every host at once can leave this machine too busy for a request.
        for service in (head, self._job(SERVICE, FOR_EVER, 1, **keys), steady):
            self._agents[0].client.post(route("jobs"), service)
        for thread in self._threads:
            thread.start()

    def stop(self):
        self._stop.set()
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join()
        self._closing.touch()

    def note_states(self, agent):
        """Often, since the ledger's history is bounded. True once every job has ended."""
        jobs = [job for job in agent.jobs() if not job["service"]]
        self._story.states |= {job["name"]: (job["state"], job["tasks"][0]["node"]) for job in jobs}
        return all(job["ended_at"] for job in jobs)

    def _submit_short(self, chance):
        while not self._stop.wait(chance.uniform(0.5, 2.5)):
            tag, beats = f"job{next(self._numbers)}", chance.randrange(1, 12)
            self._submit(self._job(tag, beats, 0.25, gpus=chance.randrange(3)), chance)

    def _submit_long(self, chance):
        """Of 10 to 60 s, so that some outlast a fault and others finish during it."""
        for kind in itertools.cycle((GANG, RETRIED, RETRIED, RETRIED)):
            keys = {"nodes": GANG_SIZE} if kind == GANG else {"gpus": chance.randrange(2)}
            keys |= {"retries": 2, "lost_after": f"{LOST_AFTER}s"}
            tag, beats = f"{kind}{next(self._numbers)}", chance.randrange(40, 240)
            self._submit(self._job(tag, beats, 0.25, self._closing, **keys), chance)
            if self._stop.wait(chance.uniform(3, 8)):
                return

    def _submit(self, job, chance):
        """As a careful program would: an unknown outcome is asked about again, elsewhere."""
        tag = job["name"]
        for attempt in range(3):
            with contextlib.suppress(OSError):
                try:
                    chance.choice(self._agents).client.post(route("jobs"), job, key=tag)
                    self._story.accepted.add(tag)
                    return
                except Refusal as refusal:
                    if attempt == 0 and refusal.code in _NOTHING_CHANGED:
                        self._story.refused.add(tag)
                        return
