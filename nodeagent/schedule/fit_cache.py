"""Which hosts a need fits on, remembered so that asking again looks only at hosts that changed."""

from collections.abc import Mapping, Set
from dataclasses import dataclass

from nodeagent.state.fit import Need, Room, obstacle


@dataclass(slots=True)
class Budget:
    """The looks, at a host or at a line, that a pass has left."""

    left: int = 0


class FitCache:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.version = 0
        # In order of change, each with the version that it made. None is a host that has gone.
        self._rooms: dict[str, tuple[int, Room | None]] = {}
        self._answers: dict[Need, tuple[int, dict[str, Room]]] = {}

    def __len__(self) -> int:
        return len(self._answers)

    def put(self, node: str, room: Room | None) -> bool:
        """Returns whether that is a change."""
        if self._rooms.get(node, (0, None))[1] == room:
            return False
        self.version += 1
        self._rooms.pop(node, None)
        self._rooms[node] = (self.version, room)
        return True

    def fitting(self, need: Need) -> Mapping[str, Room]:
        seen, fits = self._answers.get(need) or self._first_answer(need)
        if seen != self.version:
            for node, (version, room) in reversed(self._rooms.items()):
                if version <= seen:
                    break
                self._budget.left -= 1
                if room is None or obstacle(need, room):
                    fits.pop(node, None)
                else:
                    fits[node] = room
            self._answers[need] = (self.version, fits)
        return fits

    def _first_answer(self, need: Need) -> tuple[int, dict[str, Room]]:
        # The plain need passes over MIG instances, so its answer is no start for one that does not.
        plain = Need(gpus=need.gpus)
        if need == plain or need.takes_several_mig:
            return 0, {}
        # Few hosts of a busy cluster have the GPUs free, and all needs share that much of the work.
        rooms = self.fitting(plain)
        self._budget.left -= len(rooms)
        fits = {node: room for node, room in rooms.items() if not obstacle(need, room)}
        return self._answers.setdefault(need, (self.version, fits))

    def keep_only(self, needs: Set[Need]) -> None:
        self._answers = {need: known for need, known in self._answers.items() if need in needs}
