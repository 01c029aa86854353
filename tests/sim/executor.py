"""A host's executor and keepers, and the processes that really run there.

- An attempt is recorded a little after it is ordered, and launched after that. Both need the agent.
- A process outlives the agent and dies with the host. A head job dies at the lease's deadline.
- A head job that stops gently stands for Ray's head. It is paused at the deadline, goes on under a
  lease of the same epoch, and is killed by a stop while it is paused.
- At a stop or its time limit a process gets a signal, and may leave, linger or ignore it. Its
  keeper kills it when its grace is over, with no agent needed.
- One that may be replaced starts only under a permit, and does nothing while it is paused.
- The stamp is stored only by a settlement, just before the records go.
- A settled attempt is forgotten at once, so that only the stamp keeps it from starting again.
"""

import math
from dataclasses import dataclass, replace

from nodeagent.errors import Reason
from nodeagent.exec.reconciler import Settle, Start
from nodeagent.model.launch import Assignment, Launch, Stamp
from nodeagent.model.reports import AttemptReport, Ending, Phase
from tests.sim.pauser import LOOK_EVERY, Pauser

KEEPER_LOOKS_EVERY = 0.05
SLOWEST_START = 5.0
LONGEST_GRACE_IGNORED = 2.0
STOPPED, KILLED = 143, 137
_NO_PERMIT = (-math.inf, ())
_STOPPED = Reason("stopped", "it was stopped")
_TIMED_OUT = Reason("timeout", "it ran past its time limit")
_GONE = Reason("host_lost", "the host rebooted, or its lease ended")


def program(seconds, failing=0.0, **keys):
    """A command that runs for about `seconds`, and then fails with probability `failing`."""
    return Launch(("work", str(seconds), str(failing)), **keys)


@dataclass(eq=False)
class Process:
    assignment: Assignment
    host: object
    node: str
    """The id that its host had when it began."""
    running: bool = True
    paused: bool = False
    exit_code: int | None = None
    """None for one that died with its host or its lease, and STOPPED after any signal."""
    signalled_for: Reason | None = None

    def __repr__(self):
        return f"{self.key} on {self.host}"

    @property
    def key(self):
        return self.assignment.key

    @property
    def timed_out(self):
        return self.signalled_for is _TIMED_OUT

    @property
    def failed(self):
        return self.exit_code == 1 or self.timed_out


@dataclass(eq=False)
class _Record:
    report: AttemptReport
    assignment: Assignment | None
    durable: bool = False
    stopping: bool = False
    end_told: bool = False
    process: Process | None = None
    pauser: Pauser | None = None


class Executor:
    def __init__(self, host, world):
        self._host, self._world = host, world
        self._timeline, self._rng = world.timeline, world.rng
        self.records = {}
        self.settled = {}
        """Results, which are looked at only after a recovery."""
        self.stamp = Stamp()
        self.lease = None
        """What keepers hold to, also once a wipe has taken the file."""
        self.lease_file = None
        self.permit_file = _NO_PERMIT
        self._unfound = {}
        self._stops_before_survey = []
        self.surveyed = True

    @property
    def head_epoch(self):
        """The epoch under which this host acts as head at this instant."""
        acting = self.lease is not None and self._host.clock.now() < self.lease[1]
        return self.lease[0] if acting else None

    # What the agent calls.

    def recover(self):
        self._stops_before_survey = []
        self.records = {key: record for key, record in self.records.items() if record.durable}
        return self.stamp, [record.report for record in self.records.values()]

    def resume(self):
        for record in self.records.values():
            if record.report.phase is Phase.STARTING:
                self._host.agent.later(self._host.disk_delay(), self._launch, record)
        if not self.surveyed:
            self._host.agent.later(self._rng.uniform(0, 5), self._survey)

    def act(self, action):
        if isinstance(action, Start):
            key, gpus = action.assignment.key, action.assignment.gpus
            if key not in self.records:
                self._world.reservations.ordered(key)
                told = replace(action.assignment, serves_host=action.assignment.launch.stop_gently)
                self._admit(_Record(AttemptReport(key, Phase.STARTING, gpus), told))
        elif isinstance(action, Settle):
            self._host.agent.later(self._host.disk_delay(), self._store_stamp, action)
        else:
            self._stop(action.key)

    def set_lease(self, epoch, deadline):
        self.lease = self.lease_file = (epoch, deadline)
        self._world.promises.lease_set(self._host)
        if self._head_jobs():
            self._timeline.after(self._rng.random() * KEEPER_LOOKS_EVERY, self._enforce_lease)
            self._watch_lease()

    # What befalls the host.

    def lose_power(self):
        self.permit_file = _NO_PERMIT
        self.lease = self.lease_file = None
        for record in (*self.records.values(), *self._unfound.values()):
            if record.durable:
                self._end(record, Ending.LOST)

    def wipe(self, slow_survey):
        """Only what still runs can be found again."""
        known = self.records | self._unfound
        running = {key: r for key, r in known.items() if r.report.phase is Phase.RUNNING}
        self.records, self._unfound = ({}, running) if slow_survey else (running, {})
        self.settled, self.permit_file = {}, _NO_PERMIT
        self.stamp, self.lease_file, self.surveyed = Stamp(), None, not slow_survey

    # Attempts.

    def _survey(self):
        found, self._unfound, self.surveyed = self._unfound, {}, True
        self.records |= found
        for record in found.values():
            self._tell(record)
        self._host.agent.describe()
        for key in self._stops_before_survey:
            self._stop(key)

    def _admit(self, record):
        self.records[record.report.key] = record
        self._host.agent.later(self._host.disk_delay(), self._recorded, record)

    def _recorded(self, record):
        record.durable = True
        self._host.agent.later(self.start_up_seconds(record), self._launch, record)

    def start_up_seconds(self, record):
        pull = self._rng.uniform(0, 2) if self._rng.random() < 0.1 else 0.01
        if self._rng.random() < self._world.scenario.slow_starts and not record.stopping:
            pull = self._rng.uniform(2, SLOWEST_START)
        return pull

    def _launch(self, record):
        assignment = record.assignment
        if record.stopping:
            self._end(record, Ending.NOT_STARTED)
            return
        if assignment.epoch not in (None, self.head_epoch):
            self._end(record, Ending.LOST)
            return
        if assignment.pause is not None:
            record.pauser = Pauser(assignment, self._host, self._world)
            if not record.pauser.is_permitted():
                self._host.agent.later(LOOK_EVERY, self._launch, record)
                return
        record.process = Process(assignment, self._host, self._host.disk.node)
        self._world.promises.process_started(record.process)
        wall = self._host.clock.wall()
        record.report = replace(record.report, phase=Phase.RUNNING, started_at=wall)
        record.report = replace(record.report, outlasts_lease=assignment.outlasts_lease)
        self._tell(record)
        if record.pauser is not None:
            record.pauser.watch(record.process, lambda: self._end(record, Ending.EXITED, KILLED))
        seconds, failing = map(float, assignment.launch.command[1:])
        if seconds < math.inf:
            code = int(self._rng.random() < failing)
            seconds *= self._rng.uniform(0.8, 1.2)
            self._timeline.after(seconds, self._exit, record, code)
        if (limit := assignment.launch.timeout) is not None:
            self._after_on_own_clock(limit, self._signal, record, _TIMED_OUT)
        if assignment.service:
            self._timeline.after(self._rng.uniform(0, 0.5), self._become_ready, record)
        if assignment.epoch is not None:
            self._watch_lease()

    def _become_ready(self, record):
        if record.report.phase is Phase.RUNNING:
            record.report = replace(record.report, ready=True)
            self._tell(record)

    def _stop(self, key):
        if key not in self.records:
            if self.surveyed:
                self._admit(_Record(AttemptReport(key, Phase.STARTING), None, stopping=True))
            else:
                self._stops_before_survey.append(key)
            return
        record = self.records[key]
        record.stopping = True
        if record.report.phase is Phase.RUNNING:
            self._world.promises.process_told_to_stop(record.process)
            delay = self._host.disk_delay()
            self._host.agent.later(delay, self._signal, record, _STOPPED)
            if record.assignment.outlasts_lease and record.process.paused:
                self._host.agent.later(delay, self._end, record, Ending.EXITED, KILLED)
            if record.pauser is not None:
                record.pauser.stopped_at = min(record.pauser.stopped_at, self._timeline.now)
        elif record.durable:
            self._host.agent.later(self._host.disk_delay(), self._launch, record)

    def _signal(self, record, reason):
        process, launch = record.process, record.assignment.launch
        if not process.running or process.signalled_for is not None:
            return
        process.signalled_for = reason
        self._world.tally["time limits reached"] += process.timed_out
        self._after_on_own_clock(launch.stop_grace, self._kill, record)
        if launch.stop_grace > LONGEST_GRACE_IGNORED or self._rng.random() < 0.7:
            lingering = self._rng.choice((0.01, 0.1, 2.0)) * self._rng.random()
            # One that saves its work may well exit with 0.
            self._timeline.after(lingering, self._exit, record, self._rng.choice((0, STOPPED)))

    def _kill(self, record):
        self._world.tally["kills after the grace"] += record.process.running
        self._end(record, Ending.EXITED, KILLED)

    def _after_on_own_clock(self, seconds, *action):
        clock = self._host.clock
        self._timeline.at(clock.when(clock.now() + seconds), *action)

    def _exit(self, record, code):
        if record.process.running and record.process.paused:
            self._timeline.after(LOOK_EVERY, self._exit, record, code)
        else:
            self._end(record, Ending.EXITED, code)

    def _end(self, record, ending, code=None):
        if record.report.phase is Phase.ENDED:
            return
        reason = {Ending.LOST: _GONE, Ending.NOT_STARTED: _STOPPED}.get(ending)
        if (process := record.process) is not None:
            process.exit_code = code
            if ending is Ending.EXITED and process.signalled_for is not None:
                reason, process.exit_code = process.signalled_for, STOPPED
                ending = Ending.KILLED if process.timed_out else ending
            self._world.promises.process_ended(process)
        record.report = replace(
            record.report,
            phase=Phase.ENDED,
            ending=ending,
            exit_code=code,
            reason=reason,
            ended_at=self._host.clock.wall(),
        )
        self._tell(record)

    def _tell(self, record):
        agent = self._host.agent
        if agent is not None and self.records.get(record.report.key) is record:
            agent.post(self._deliver, record, record.report)

    def _deliver(self, record, report):
        """Phases only move forward, though at a thaw an end can overtake a report that waits."""
        if report.phase is Phase.ENDED or not record.end_told:
            record.end_told = report.phase is Phase.ENDED
            self._host.agent.observe(report)

    def _store_stamp(self, settle):
        self.stamp = max(self.stamp, settle.stamp)
        self._host.agent.later(self._host.disk_delay(), self._drop, settle.keys)

    def _drop(self, keys):
        for key in keys:
            if key in self.records and self.records[key].report.phase is Phase.ENDED:
                self.settled[key] = self.records.pop(key).report
        self._world.faults.notice("settled", self._host)

    # Keepers of head jobs.

    def _head_jobs(self):
        records = (*self.records.values(), *self._unfound.values())
        running = (record for record in records if record.report.phase is Phase.RUNNING)
        return [record for record in running if record.assignment.epoch is not None]

    def _watch_lease(self):
        if self.head_epoch is not None:
            self._timeline.at(self._host.clock.when(self.lease[1]), self._enforce_lease)

    def _enforce_lease(self):
        for record in self._head_jobs():
            assignment, lapsed = record.assignment, record.assignment.epoch != self.head_epoch
            pauses = assignment.outlasts_lease and self.lease[0] == assignment.epoch
            if pauses and not record.stopping:
                if lapsed != record.process.paused:
                    self._world.promises.head_paused(record.process, lapsed)
            elif lapsed:
                self._end(record, Ending.LOST)
