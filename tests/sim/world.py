"""A cluster with its users, its faults and its judges, and the run of one seed."""

import contextlib
import random
import traceback
from collections import Counter
from dataclasses import dataclass
from unittest import mock

from nodeagent.ledger.records import founding
from nodeagent.state.cluster_commands import Found
from nodeagent.state.replica import RECORD, Record
from tests.sim import progress
from tests.sim.crowd import Crowd
from tests.sim.disaster import Disaster
from tests.sim.faults import Faults
from tests.sim.history import History
from tests.sim.host import Host
from tests.sim.network import Network
from tests.sim.promises import Promises
from tests.sim.reservations import Reservations
from tests.sim.scenario import Scenario
from tests.sim.sharing import Sharing
from tests.sim.silences import Silences
from tests.sim.timeline import Timeline, Violation
from tests.sim.updates import Updates
from tests.sim.users import Users


class World:
    def __init__(self, scenario, rng, trace=None):
        self.scenario, self.rng, self.timeline = scenario, rng, Timeline(trace)
        self.tally = Counter()
        self.hosts, self.host_of, self.disks = [], {}, {}
        self.network = Network(self.timeline, rng)
        self.history, self.silences = History(self), Silences(self)
        self.promises, self.users, self.faults = Promises(self), Users(self), Faults(self)
        self.sharing, self.reservations, self.crowd = Sharing(self), Reservations(self), Crowd(self)
        self.updates = Updates(self)
        for number, joins_at in enumerate(scenario.joins_at):
            host = Host(number, scenario.gpus[number], scenario.head_priorities[number], self)
            self.hosts.append(host)
            self.timeline.at(joins_at, host.start_agent)
        self.host_at = {host.address: host for host in self.hosts}
        founder = self.hosts[0]
        founder.disk.joined = True
        record = Record(Found("sim", scenario.lease_seconds), founder.clock.wall())
        founder.disk.write(founding(founder.disk.node, RECORD.encode(record)))

    def play(self, recover=False):
        disaster = Disaster(self) if recover else None
        self.timeline.note("scenario", self.scenario)
        self.faults.begin()
        self.users.keep_busy(until=self.scenario.seconds)
        self.crowd.keep_coming(until=self.scenario.seconds)
        self.timeline.run(self.scenario.seconds)
        self.timeline.note("CALM")
        self.faults.end()
        if disaster is not None:
            disaster.strike()
        progress.demand(self)


@dataclass(frozen=True)
class Result:
    seed: int
    rule: str | None
    """The rule that was violated, or `crash`."""
    failure: str
    tally: Counter
    digest: str
    """Equal for equal runs."""

    @property
    def complaint(self):
        replay = f"python -m tests.sim --seed {self.seed} --trace"
        return f"seed {self.seed} failed {self.failure}\n  replay it with: {replay}"


def simulate(seed, trace=None, recover=False, hosts=None):
    rng = random.Random(seed)
    world = World(Scenario.draw(rng, hosts), rng, trace)
    rule, failure = None, ""
    with contextlib.ExitStack() as patches:
        for name, value in world.scenario.bounds.items():
            patches.enter_context(mock.patch(name, value))
        try:
            world.play(recover)
        except Violation as violation:
            rule, failure = violation.rule, str(violation)
        except Exception:  # noqa: BLE001 - a crash of the core is a finding, and needs its seed
            rule, failure = "crash", traceback.format_exc(limit=-5)
    timeline = world.timeline
    world.tally.update({"events": timeline.events, "simulated seconds": round(timeline.now)})
    digest = f"{timeline.events}-{world.history.checksum:08x}-{rng.getrandbits(32):08x}"
    return Result(seed, rule, rule and f"at {timeline.now:.4f} s, {failure}", world.tally, digest)
