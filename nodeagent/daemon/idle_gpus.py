"""Hands the executor's probes to the watch on idle GPUs, and says which tasks have an excuse."""

import random
import time
from collections.abc import Callable

from nodeagent import clock
from nodeagent.exec.attempt import LocalAttempt
from nodeagent.exec.executor import Executor
from nodeagent.exec.idle_gpus import IdleWatch
from nodeagent.exec.stalls.watch import StallWatch
from nodeagent.model.idle_gpus import GpuReading
from nodeagent.model.launch import Assignment


class GpuReader:
    def __init__(
        self, executor: Executor, stalls: StallWatch, may_be_paused: Callable[[Assignment], bool]
    ) -> None:
        self._executor, self._stalls, self._may_be_paused = executor, stalls, may_be_paused
        self.watch = IdleWatch(random.Random())

    def read(self, closely: bool) -> tuple[GpuReading, ...]:
        executor, now = self._executor, clock.now()
        running = [each for each in executor.running_attempts() if each.report.gpus]
        excused = {each.report.key for each in running if self._is_excused(each)}
        reports = (each.report for each in running)
        self.watch.look(reports, excused, executor.gpu_use, executor.gpu_use_at, now, time.time())
        if self.watch.wants_probe(closely, now):
            executor.probe_gpus_soon()
        return self.watch.readings

    def _is_excused(self, attempt: LocalAttempt) -> bool:
        """Whether it may be the host that keeps it from working."""
        resources, task = self._executor.resources, attempt.assignment
        faults = [gpu.fault for gpu in resources.gpus if gpu.uuid in task.gpus]
        faults += [resources.gpu_fault, resources.network_fault, self._executor.disk_fault]
        faults += [resources.docker_fault] if task.launch.image else []
        quiet = (each for each in self._stalls.quiet or () if each.key == task.key)
        is_blocked = any(process.blocked_in for each in quiet for process in each.processes)
        return any(faults) or is_blocked or self._may_be_paused(task)
