"""Two owners who never let the queue run dry, and a third whose large jobs must get through.

The crowd comes once among the faults, and again for a rush when all is calm and the queue is empty.
The rush has no end until the third owner's jobs have started, and no job may wait long in it.
"""

from nodeagent.model.launch import Owner
from nodeagent.model.spec import JobSpec
from nodeagent.model.task import Stage
from tests.sim.executor import program
from tests.sim.network import Weather
from tests.sim.timeline import Violation
from tests.sim.users import OWNERS

LOOK_EVERY = 0.5
LONGEST_WAIT = 60.0
"""In a rush, where no task lasts for more than 7.5 s."""
PATIENT, _BOB = OWNERS
_CROWD = (_BOB, Owner("cat", 1002, 1002))
STREAMS = ("short", "short", "unlimited", "wide", "preemptible", "preemptible", "preemptible gang")
"""Besides `small`, which every crowd has."""


class Crowd:
    def __init__(self, world):
        self._world, self._timeline, self._rng = world, world.timeline, world.rng
        self._jobs, self._latest, self._large = [], {}, None

    def keep_coming(self, until):
        if not self._world.scenario.streams:
            return
        if self._timeline.now >= until:
            self._leave()
            return
        self._top_up()
        if self._timeline.now > 1.5 and not self._waits(self._large):
            self._large = self._submit(self._large_job(), PATIENT)
        self._timeline.after(LOOK_EVERY, self.keep_coming, until)

    def rush(self):
        world = self._world
        self._timeline.note("RUSH")
        # An order that is overtaken is ignored until it is repeated, which is a fault's delay.
        world.network.weather = Weather(in_order=True)
        for host in world.hosts:
            host.clock.wall_error = 0.0
        self._jobs, self._latest = [], {}
        world.reservations.watching = True
        self._run(2)
        specs = [self._large_job()]
        if "wide" in world.scenario.streams:
            specs.append(JobSpec(program(0.3), gpus=1))
        wanted = [self._submit(spec, PATIENT) for spec in specs]
        while not all(world.promises.runs[job.id] for job in wanted):
            self._run(1)
        world.reservations.watching = False
        world.tally["rushes"] += 1
        self._leave()

    def _run(self, looks):
        for _ in range(looks):
            self._top_up()
            self._timeline.run(LOOK_EVERY)
        for job in self._jobs:
            is_overdue = self._timeline.now - job.submitted_at > LONGEST_WAIT
            if is_overdue and not (job.spec.preemptible or self._has_begun(job)):
                raise Violation("starvation", f"{job.id} has waited for {LONGEST_WAIT:g} s")

    def _has_begun(self, job):
        return (
            len({run.key.rank for run in self._world.promises.runs[job.id]}) == job.spec.task_count
        )

    def _leave(self):
        unfinished = self._world.history.replica.state.unfinished
        for job in self._jobs:
            if job.id in unfinished and job.owner is not PATIENT:
                self._world.users.cancel(job)

    def _top_up(self):
        """Each stream has a job waiting, and `small` has two, so that every gap finds a taker."""
        for kind in dict.fromkeys(self._world.scenario.streams):
            waiting = self._latest[kind] = list(filter(self._waits, self._latest.get(kind, ())))
            if len(waiting) < 1 + (kind == "small"):
                waiting.append(self._submit(self._job_of(kind), self._rng.choice(_CROWD)))

    def _waits(self, submission):
        if submission is None:
            return False
        if job := self._world.history.replica.state.jobs.get(submission.id):
            return job.tasks.count(Stage.WAITING) > 0
        return self._timeline.now - submission.submitted_at < 2 * LOOK_EVERY

    def _submit(self, spec, owner):
        self._jobs.append(job := self._world.users.submit(spec, owner=owner))
        return job

    def _job_of(self, kind):
        choice = self._rng.choice
        grace = choice((0.1, 0.5))
        if kind == "short":
            return JobSpec(program(choice((0.7, 9)), timeout=1.0, stop_grace=grace), gpus=1)
        if kind == "unlimited":
            return JobSpec(program(2.0, stop_grace=grace), gpus=1)
        if kind.startswith("preemptible"):
            nodes = min(2, len(self._gpus())) if kind.endswith("gang") else None
            return JobSpec(program(3.0, stop_grace=grace), gpus=1, nodes=nodes, preemptible=True)
        seconds, limit = choice(((1.5, 7.0), (9.0, 2.0), (9.0, 7.0), (9.0, 7.0)))
        launch = program(seconds, timeout=limit, stop_grace=grace)
        return JobSpec(launch, gpus=2) if kind == "wide" else JobSpec(launch, gpus=1, array=2)

    def _large_job(self):
        """It needs all GPUs of the smallest of its hosts."""
        gpus = sorted(self._gpus(), reverse=True)
        nodes = self._rng.randint(1, min(len(gpus), 3))
        launch = program(0.3, timeout=1.0, stop_grace=0.1)
        return JobSpec(launch, gpus=gpus[nodes - 1], nodes=nodes if nodes > 1 else None)

    def _gpus(self):
        return [len(host.gpus) for host in self._world.hosts if not host.retired]
