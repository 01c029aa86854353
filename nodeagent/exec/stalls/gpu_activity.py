"""What a task's GPUs say of it, from one probe to the next.

A GPU that waits in a collective is in full use, draws little more than idle power, and draws it
steadily. That is called spinning. Whatever else is not idle counts as work.
"""

from collections import Counter
from collections.abc import Collection, Sequence

from nodeagent.exec.nvidia_smi import pid_in
from nodeagent.model.reports import GpuUse

FULL_USE_PERCENT = 98
# As shares of the GPU's power limit.
IDLE_POWER = 0.2
MOST_SPINNING_POWER = 0.35
WORKING_POWER = 0.6
"""Counts even with no use. A small card's idle power may be half of its limit."""
STEADY_WITHIN = 0.02
FALLEN_TO = 2 / 3
"""Of the most that it has drawn under this task."""


class GpuActivity:
    def __init__(self, gpus: Sequence[str]) -> None:
        self.gpus = gpus
        self.spinning: tuple[str, ...] = ()
        self.idle: tuple[str, ...] = ()
        self.progress = False
        """The last probe showed work that cannot have been spinning."""
        self._last: dict[str, GpuUse] = {}
        self._peak_watts: Counter[str] = Counter()

    def take(self, uses: Collection[GpuUse]) -> bool:
        """Whether this probe shows work."""
        before, now = self._last, {use.uuid: use for use in uses if use.uuid in self.gpus}
        self._last = now
        self.spinning = tuple(gpu for gpu, use in now.items() if _spins(use, before.get(gpu)))
        self.idle = tuple(gpu for gpu, use in now.items() if use.percent == 0)
        for gpu, use in now.items():
            self._peak_watts[gpu] = max(self._peak_watts[gpu], use.watts or 0)
        used = [use for gpu, use in now.items() if use.percent and gpu not in self.spinning]
        self.progress = any(
            (use in used and (_power(use) or (use.percent or 0) < FULL_USE_PERCENT))
            or _power(use) >= WORKING_POWER
            or (use.memory_mib or 0) > (before.get(gpu, use).memory_mib or 0)
            for gpu, use in now.items()
        )
        return self.progress or bool(used)

    @property
    def unreadable(self) -> bool:
        """As with MIG, or when nvidia-smi does not answer."""
        return any(gpu not in self._last or self._last[gpu].percent is None for gpu in self.gpus)

    @property
    def at_idle_power(self) -> bool:
        """Whether the spinning ones draw too little to be taken for a small model's."""
        return all(
            _power(use) <= IDLE_POWER or (use.watts or 0) <= FALLEN_TO * self._peak_watts[use.uuid]
            for use in map(self._last.__getitem__, self.spinning)
        )

    def waiters(self, pids: Collection[int], busy: Collection[int]) -> set[int]:
        """The task's processes that wait for a spinning GPU, for which CUDA spins a CPU too."""
        on = {gpu: _pids_on(use).intersection(pids) for gpu, use in self._last.items()}
        if not any(on.values()):
            # nvidia-smi numbers them as another namespace does.
            all_spin = len(busy) <= len(self.spinning) == len(self.gpus)
            return set(busy) if all_spin else set()
        # Ranks often open a context on a neighbour's GPU too. Its own rank is on the fewest.
        spread = Counter(pid for each in on.values() for pid in each)
        own = (sorted(on[gpu], key=lambda it: (spread[it], it))[:1] for gpu in self.spinning)
        return {pid for each in own for pid in each}


def _spins(use: GpuUse, before: GpuUse | None) -> bool:
    if not _may_spin(use):
        return False
    if before is None or not _may_spin(before):
        return True
    return abs(_power(use) - _power(before)) <= STEADY_WITHIN


def _may_spin(use: GpuUse) -> bool:
    return (use.percent or 0) >= FULL_USE_PERCENT and 0 < _power(use) <= MOST_SPINNING_POWER


def _power(use: GpuUse) -> float:
    return use.watts / use.limit_watts if use.watts and use.limit_watts else 0.0


def _pids_on(use: GpuUse) -> set[int]:
    return set(filter(None, map(pid_in, use.computing)))
