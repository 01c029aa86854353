"""Promises 1 to 5, judged from what users asked for and what really runs.

Each check runs at the only kind of event that could break it, so all hold at every instant.
"""

from collections import defaultdict

from nodeagent.model.spec import OnLost, Placement
from tests.sim.timeline import Violation


class Promises:
    def __init__(self, world):
        self._world, self._timeline = world, world.timeline
        self.running = []
        self.runs = defaultdict(list)
        """Every process that each job ever had."""
        self._last_head = (0, None)
        self.before_recovery = set()
        """Jobs whose later history a recovery may have lost."""
        self.unheard = set()
        """Hosts that a recovery may not have waited for."""

    def recovered(self):
        self.before_recovery = set(self._world.users.jobs)

    def lease_set(self, host):
        epoch = host.executor.head_epoch
        if epoch is None:
            return
        for other in self._world.hosts:
            if other is not host and other.executor.head_epoch is not None:
                raise Violation("promise 4", f"{host} and {other} both act as head")
        for process in self.running:
            if (
                process.assignment.epoch is not None
                and process.host is not host
                and not process.paused
            ):
                raise Violation("promise 4", f"{host} is head while {process} still runs")
        if (epoch, host) != self._last_head:
            if epoch <= self._last_head[0]:
                raise Violation("promise 4", f"{host} has epoch {epoch} after {self._last_head}")
            self._last_head = (epoch, host)
            self._timeline.note(host.name, "is head, epoch", epoch)
            self._world.tally["heads"] += 1
            self._world.faults.notice("became head", host)

    def ledger_changed(self, state):
        # A recovered ledger may hear of a GPU's new tenant before the end of its old one.
        for node in () if self.before_recovery else sorted(state.changed_tenants):
            gpus = [gpu for attempt in state.live_on(node).values() for gpu in attempt.report.gpus]
            if len(gpus) != len(set(gpus)):
                raise Violation("promise 5", f"the ledger gives out a GPU of {node} twice")
        state.changed_tenants.clear()

    def process_started(self, process):
        key, job = process.key, self._world.users.jobs[process.key.job]
        self._timeline.note(process.host.name, "runs", key)
        if job.refused:
            raise Violation("refused", f"{key} runs, though its request was answered {job.refused}")
        for other in self.running:
            if not set(other.assignment.gpus).isdisjoint(process.assignment.gpus):
                raise Violation("promise 5", f"{process} shares a GPU with {other}")
        earlier = [other for other in self.runs[key.job] if other.key.rank == key.rank]
        for other in earlier:
            if other.key == key and not self._is_unheard(job, other):
                raise Violation("promise 3", f"{process} has been started before")
            # The attempt that was given up may be the one that starts last.
            older = other if other.key.number < key.number else process
            if other.running and not other.paused and not self.may_overlap(job, older):
                raise Violation("promise 3", f"{process} runs beside {other}")
        if job.id in self.before_recovery:
            self._check_is_not_done(job, process, earlier)
        else:
            self._check_is_due(job, process, earlier)
        self._world.sharing.process_started(process)
        self.running.append(process)
        self.runs[key.job].append(process)
        self._world.tally["processes"] += 1
        self._world.faults.notice("started a task", process.host)

    def process_paused(self, process, paused):
        key, job = process.key, self._world.users.jobs[process.key.job]
        self._timeline.note(process.host.name, "pauses" if paused else "resumes", key)
        self._world.tally["pauses" if paused else "resumptions"] += 1
        process.paused = paused
        if paused and not self._was_cut_off(job, process.host):
            raise Violation("promise 1", f"{process} is paused, though most hosts answer")
        for other in () if paused else self.runs[key.job]:
            if other.key.rank == key.rank and other.key.number > key.number:
                raise Violation("promise 3", f"{process} goes on after {other} began")
        if not paused:
            self._world.sharing.process_resumed(process)

    def head_paused(self, process, paused):
        self._timeline.note(process.host.name, "pauses" if paused else "resumes", process.key)
        self._world.tally["pauses of a head" if paused else "resumptions of a head"] += 1
        process.paused = paused
        if not paused and self._last_head != (process.assignment.epoch, process.host):
            raise Violation("promise 4", f"{process} goes on after {self._last_head} was head")

    def _was_cut_off(self, job, host):
        """Whether it can have been: by its own links, or by the loss of most other hosts."""
        hosts, network = self._world.hosts, self._world.network
        disturbed = [each for each in hosts if network.was_disturbed(each, job.submitted_at)]
        return host in disturbed or len(disturbed) >= 2

    def process_told_to_stop(self, process):
        job = self._world.users.jobs[process.key.job]
        # A ledger from before a host joined gives out an every-node service's ranks anew. One from
        # before a drain has the rank that an exposed service's copy had until it moved.
        has_new_ranks = job.spec.placement is Placement.EVERY_NODE or job.spec.launch.expose
        reranked = job.id in self.before_recovery and has_new_ranks
        # It may also have lost the success of a job that this one came after.
        doomed = job.id in self.before_recovery and job.spec.after
        self._world.sharing.process_told_to_stop(process)
        cancelled = job.cancelled or process.key.rank in job.cancelled_tasks
        if not (cancelled or reranked or doomed or self._may_move(job, process)):
            raise Violation("promise 1", f"{process} is stopped by no rule and no person")

    def process_ended(self, process):
        self._timeline.note(process.host.name, "ends", process.key, "with", process.exit_code)
        process.running = False
        self.running.remove(process)

    def _is_unheard(self, job, process):
        host = process.host
        gone = host in self.unheard or host.retired or len(host.ids) > 1
        return gone and job.id in self.before_recovery

    def _check_is_not_done(self, job, process, earlier):
        if job.spec.service or job.spec.gang or self._may_move(job, process):
            return
        for other in earlier:
            excused = self._is_unheard(job, other) or self._may_move(job, other)
            if other.exit_code == 0 and not (excused or self.may_have_lost(job, other.host)):
                raise Violation("runs once", f"{process} runs after {other} is done")

    def _check_is_due(self, job, process, earlier):
        """A task runs once, and again only for a retry, a move or a loss that is replaced."""
        if job.spec.service:
            return
        counted = [
            other
            for other in earlier
            if other.key.number < process.key.number
            and not self._may_move(job, other)
            and not (job.spec.replaces_lost and self.may_have_lost(job, other.host))
        ]
        done = any(
            other.exit_code == 0 and not self.may_have_lost(job, other.host) for other in counted
        )
        failures = len(counted)
        if job.spec.gang:
            stayed = (other for other in earlier if not self._world.sharing.gave_way(other))
            numbers = {other.key.number for other in stayed}
            runs = (other for other in self.runs[job.id] if other.key.number in numbers)
            failures = len({other.key.number for other in runs if other.failed})
            excused = self.gang_was_disturbed(job)
            done = not excused and (done or failures < len(numbers))
            failures *= not excused
        if done or failures > job.spec.retries:
            raise Violation("runs once", f"{process} runs again, and no rule says so")

    def may_have_lost(self, job, host):
        """Whether the host may have lost a task of this job, or its result."""
        if job.spec.placement is Placement.HEAD:
            return True
        # Until the ledger knows of a wipe or an end, it may still place tasks under the old id.
        return host.retired or len(host.ids) > 1 or host.lost_tasks_at >= job.submitted_at

    def _was_silent(self, job, host):
        """Unless its owner said that silence is enough, a host whose kernel answers is not lost."""
        out_of_reach = self._world.network.was_disturbed(host, job.submitted_at)
        if job.spec.on_lost is not OnLost.REPLACE and not out_of_reach:
            return False
        return self._world.silences.lasted(host, job.spec.patience, job.submitted_at)

    def _was_drained(self, job, host):
        evicting = self._world.users.drains.get(host)
        return evicting is not None and (evicting or job.spec.service)

    def _may_replace(self, job, process):
        if not job.spec.replaces_lost or job.spec.placement is not Placement.ANY:
            return False
        return self._was_silent(job, process.host)

    def may_overlap(self, job, process):
        agreed = job.spec.service or job.spec.on_lost is OnLost.REPLACE
        return agreed and self._may_replace(job, process)

    def _may_move(self, job, process):
        if job.updated or self._was_drained(job, process.host) or self._may_replace(job, process):
            return True
        # A task that has succeeded before the order came must not run again, if that is heard of.
        is_done = process.exit_code == 0 and not self.may_have_lost(job, process.host)
        if self._world.sharing.gave_way(process) and (job.spec.gang or not is_done):
            return True
        if job.spec.placement is Placement.HEAD:
            moving = self._world.users.head_moves or self._world.users.drains
            deposed = process.host.executor.head_epoch != process.assignment.epoch
            # Keepers hold their lease through a wipe, but the new id is not the head.
            return bool(moving) or deposed or process.node != process.host.disk.node
        if job.spec.gang:
            gang = (run for run in self.runs[job.id] if run.key.number == process.key.number)
            return any(run.failed for run in gang) or self.gang_was_disturbed(job)
        return False

    def gang_was_disturbed(self, job):
        """The ledger says only where its tasks were placed, since some may never have started."""
        if job.id in self.before_recovery:
            return True
        tasks = self._world.history.replica.state.jobs[job.id].tasks
        hosts = (self._world.host_of[attempt.node] for task in tasks for attempt in task.attempts)
        return any(
            self.may_have_lost(job, host)
            or self._was_silent(job, host)
            or self._was_drained(job, host)
            for host in hosts
        )
