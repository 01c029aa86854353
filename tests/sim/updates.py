"""An update of a service with `expose` costs no ready copy while there is room for one more.

Each such service has a task port of its own. So if it needs no GPUs, any host without a copy has
room for it, as long as that is not draining and the leader hears from it.
"""

from nodeagent.model.spec import OnLost
from nodeagent.state.update_commands import StopFirst
from tests.sim.silences import SHORTEST_PATIENCE
from tests.sim.timeline import Violation


class Updates:
    def __init__(self, world):
        self._world, self._tally = world, world.tally
        self._before = {}
        self._room = {}
        """For each successor that waits: since when, and the hosts that had room all along."""

    def committed(self, record):
        state = self._world.history.replica.state
        for job in state.exposing.values():
            before = self._before.get(job.id)
            is_known = before is not None and job.id not in self._world.promises.before_recovery
            if is_known and job is not before and job.spec.on_lost is not OnLost.WAIT:
                self._judge(before, job, record.command)
        self._before = dict(state.exposing)
        self._room = {
            (job.id, task.rank): self._room_so_far(state, job, task)
            for job in state.exposing.values()
            for task in job.tasks
            if task.replaces is not None and task.current is None and not job.spec.gpus
        }

    def _room_so_far(self, state, job, task):
        taken = {attempt.node for attempt in job.live_attempts()}
        free = {host.id for host in state.members() if host.in_service} - taken
        since, hosts = self._room.get((job.id, task.rank), (self._world.timeline.now, free))
        return since, hosts & free

    def _judge(self, before, job, command):
        ready = [task.current for task in before.tasks if task.ready]
        stops = {stop.code for it in ready if (stop := job.attempt(it.key).stop)}
        if isinstance(command, StopFirst):
            self._tally["old copies stopped first"] += bool(stops)
            self._check_had_no_room(job, command.key.rank)
        elif stops & {"updated", "retired"}:
            left = sum(task.ready for task in job.tasks)
            self._tally["new copies started first"] += left == len(ready)
            if left < min(len(ready), job.spec.replicas):
                raise Violation("no gap", f"{job.id} is down to {left} ready copies by {command}")

    def _check_had_no_room(self, job, rank):
        since, nodes = self._room.get((job.id, rank), (0.0, ()))
        for host in (self._world.host_of[node] for node in sorted(nodes)):
            if not self._world.silences.lasted(host, SHORTEST_PATIENCE, since):
                raise Violation("no gap", f"{job.id} stops a copy first, though {host} has room")
