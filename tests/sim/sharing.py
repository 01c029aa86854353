"""Preemption, holds, conditions and limits, judged from what users asked for and what really runs.

The ledger is asked only for the order of its entries, and for how a job ended, which `verdict`
checks. A job from before a recovery is left out, since the entries about it may be lost.
"""

from collections import defaultdict

from nodeagent.model.task import BACKFILL_MISSED, PREEMPTED, Stage
from nodeagent.state.cancellations import CancelTasks
from nodeagent.state.job_commands import Evict, Place
from nodeagent.state.queue_commands import HoldJob, ReleaseJob
from tests.sim.timeline import Violation
from tests.sim.users import TIME_POLICY


class Sharing:
    def __init__(self, world):
        self._world, self._tally = world, world.tally
        self._requests = set()
        self._held = set()
        self._cancelled = defaultdict(set)
        self._in_ledger = set()
        self._barred = {}
        """Attempts that were placed when they must not be, each with the rule against it."""
        self._evicted = {}
        """Why each start of a task, or of a whole gang, was told to make room."""
        self._followers = defaultdict(list)
        """For each job, the processes of the jobs that came after it."""
        self._doomed = set()

    # The ledger's entries.

    def committed(self, record):
        command, replica = record.command, self._world.history.replica
        if isinstance(command, Place):
            self._placed([allocation.key for allocation in command.allocations])
        elif isinstance(command, Evict) and command.reason.code in (PREEMPTED, BACKFILL_MISSED):
            self._evict(command.key, command.reason.code)
        elif record.request is not None and record.request not in self._requests:
            self._requests.add(record.request)
            if replica.outcomes[record.request].refusal is None:
                self._granted(command)
        if not (replica.state.dependents.notices or replica.state.recovery):
            self._check_doomed_are_cancelled(replica.state)

    def _granted(self, command):
        if isinstance(command, HoldJob):
            self._held.add(command.job)
            self._tally["holds"] += 1
        elif isinstance(command, ReleaseJob):
            self._held.discard(command.job)
        elif isinstance(command, CancelTasks):
            self._cancelled[command.job].update(*(each.indexes for each in command.tasks))
            self._tally["tasks cancelled alone"] += 1

    def _placed(self, keys):
        """Such an entry may be void. It counts only if a process comes of it."""
        for key in (key for key in keys if key not in self._in_ledger):
            job = self._world.history.replica.state.jobs.get(key.job)
            if job is not None and job.has_placed(key):
                self._in_ledger.add(key)
            if key.job in self._held:
                self._barred[key] = "hold"
            elif key.rank in self._cancelled[key.job]:
                self._barred[key] = "cancelled task"
            else:
                self._barred.pop(key, None)

    def _evict(self, key, code):
        job = self._world.history.replica.state.jobs[key.job]
        # An order that came too late has changed nothing.
        if (attempt := job.attempt(key)) is not None and attempt.stop is not None:
            self._tally["backfills called off"] += code == BACKFILL_MISSED
            self._evicted.setdefault(self._start_of(key), code)

    def _start_of(self, key):
        is_gang = self._world.users.jobs[key.job].spec.gang
        return (key.job, None if is_gang else key.rank, key.number)

    def _check_doomed_are_cancelled(self, state):
        for job in state.unfinished.values():
            waits = job.spec.after and job.cancelled is None
            if waits and self._is_judged(job.id) and self.is_doomed(job):
                raise Violation("doomed", f"{job.id} waits for what can never be")

    def is_doomed(self, job):
        """Whether a job of its `after` can no longer succeed."""
        for other in map(self._world.history.replica.state.jobs.get, job.spec.after):
            if (
                other is None
                or other.cancelled
                or (other.ended and other.tasks.count(Stage.FAILED))
            ):
                self._tally["jobs whose condition failed"] += job.id not in self._doomed
                self._doomed.add(job.id)
                return True
        return False

    # Processes.

    def gave_way(self, process):
        return self._start_of(process.key) in self._evicted

    def process_told_to_stop(self, process):
        spec = self._world.users.jobs[process.key.job].spec
        code = self._evicted.get(self._start_of(process.key))
        if code == PREEMPTED:
            if not spec.preemptible:
                raise Violation("preemption", f"{process} is stopped for room, and may not be")
            self._tally["preemptions"] += 1
            self._tally["preemptions under faults"] += self._world.faults.active
            self._tally["preemptions in a gang"] += (spec.nodes or 1) > 1
        elif code == BACKFILL_MISSED:
            if process.assignment.launch.timeout is None:
                raise Violation("preemption", f"{process} has no time limit, and is called off")
            self._tally["backfills called off as they began"] += 1

    def process_started(self, process):
        key, job = process.key, self._world.users.jobs[process.key.job]
        self._check_time_limit(job, process)
        if key.rank not in job.indexes and job.spec.is_array:
            raise Violation("array", f"{process} has an index that was not asked for")
        if not self._is_judged(job.id):
            return
        if rule := self._barred.get(key):
            raise Violation(rule, f"{process} was placed against its owner's or an admin's word")
        for other in (*job.spec.after, *job.spec.after_any):
            if self._is_judged(other):
                self._check_is_over(self._world.users.jobs[other], job, process)
        self.process_resumed(process)
        earlier = (run for run in self._world.promises.runs[job.id] if run.key.rank == key.rank)
        self._tally["starts after giving way"] += any(map(self.gave_way, earlier))

    def process_resumed(self, process):
        job, promises = self._world.users.jobs[process.key.job], self._world.promises
        if not self._is_judged(job.id):
            return
        for follower in self._followers[job.id]:
            raise Violation("dependency", f"{process} runs, and {follower} was to come after it")
        if (limit := job.spec.array_limit) is not None:
            at_work = [process, *(run for run in promises.runs[job.id] if _is_at_work(run))]
            ranks = {run.key.rank for run in at_work if not promises.may_overlap(job, run)}
            if len(ranks) > limit:
                raise Violation("array", f"{at_work} run at once, and the limit is {limit}")
            self._tally["arrays at their limit"] += len(ranks) == limit

    def _is_judged(self, job_id):
        return job_id not in self._world.promises.before_recovery

    def _check_time_limit(self, job, process):
        asked, given = job.spec.launch.timeout, process.assignment.launch.timeout
        by_policy = asked is None and not job.spec.service
        if given != asked and not (by_policy and any(given in it for it in TIME_POLICY.values())):
            raise Violation("time limit", f"{process} has {given}, and its owner wrote {asked}")
        self._tally["time limits by policy"] += given != asked

    def _check_is_over(self, earlier, job, process):
        runs = self._world.promises.runs[earlier.id]
        if running := next(filter(_is_at_work, runs), None):
            raise Violation("dependency", f"{process} begins while {running} still runs")
        done = {run.key.rank for run in runs if run.exit_code == 0}
        ranks = range(earlier.spec.nodes) if earlier.spec.gang else earlier.indexes
        if earlier.id in job.spec.after and not done.issuperset(ranks):
            raise Violation("dependency", f"{process} begins, and {earlier.id} has not succeeded")
        self._followers[earlier.id].append(process)
        self._tally["starts after another job"] += 1


def _is_at_work(process):
    return process.running and not process.paused
