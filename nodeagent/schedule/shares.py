"""Fair share. The owner with the smallest share goes first.

A share is in GPUs: those that the owner holds now, plus their part of everyone's recent use, taken
as that part of the cluster's GPUs. So a heavy user yields to a light one, and yet the light one
cannot take the whole cluster in the moment before their own use shows.
"""

from nodeagent.schedule.rooms import Rooms
from nodeagent.state.cluster_state import ClusterState

LEAST_USE = 60.0
"""Seconds of the whole cluster, added to everyone's use, so that a trifle counts as one."""
_STEPS = 2**20
"""Parts of a GPU. Sums of them are exact, so that equal shares compare as equal."""


class Shares:
    def __init__(self, state: ClusterState, rooms: Rooms) -> None:
        self._state, self._rooms = state, rooms
        self._past: dict[str, float] = {}
        self._gpus, self._counted_at = 0, -1

    @property
    def cluster_gpus(self) -> int:
        state = self._state
        if self._counted_at != state.hosts_version:
            self._gpus = sum(len(host.facts.resources.gpus) for host in state.members())
            self._counted_at = state.hosts_version
        return max(self._gpus, 1)

    def update(self, wall: float) -> None:
        state, gpus = self._state, self.cluster_gpus
        used = {
            owner: use.as_of(wall).gpu_seconds for owner, use in state.accounts.recent_use.items()
        }
        scale = _STEPS * gpus / (sum(used.values()) + LEAST_USE * gpus)
        self._past = {owner: round(seconds * scale) / _STEPS for owner, seconds in used.items()}

    def past(self, owner: str) -> float:
        return self._past.get(owner, 0.0)

    def of(self, owner: str, preemptible: bool = False) -> float:
        """Preemptible work is free of charge, and shares what is idle evenly."""
        if preemptible:
            return self._rooms.gpus_borrowed_by(owner)
        use = self._state.accounts.recent_use.get(owner)
        on_silent_hosts = self._state.gpus_held[owner] - use.gpus if use else 0
        return self._rooms.gpus_held_by(owner) - on_silent_hosts + self._past.get(owner, 0.0)
