"""Whether a silent host is lost, or only its agent is away.

- The leader names the silent hosts that matter, and every node tries their ports each second. A
  connection that is accepted or refused is a sign of life, and so is one that comes from there.
- A host is lost only if no node has had such a sign for a job's `lost_after`.
- A task that must not run twice also needs most hosts to have had none during one stretch of time,
  longer than its permit (`exec/keeper/permit.py`). Its host then cannot have reached half of them,
  so the task is paused, and stays so until a leader says that it was not replaced.
"""

import math
from collections.abc import Iterable, Set
from dataclasses import dataclass

from nodeagent.election.holder import CLOCK_DRIFT

PROBE_EVERY = 1.0
STALLED_AFTER = 3.0
FRESH_FOR = 2.5
PAUSE_MARGIN = 1.5
"""For a probe that is under way when a permit ends, and for finding the task's processes."""
NOTICED_WITHIN = 7.0
"""From a host's last word to the first finding that counts."""


@dataclass(frozen=True, slots=True)
class Suspect:
    node: str
    ip: str
    port: int


@dataclass(frozen=True, slots=True)
class Unreached:
    """For this long, the sender has looked for a sign of that host and had none."""

    node: str
    seconds: float
    answered: bool = False
    """That time began with a sign of it, and not merely when the sender began to look."""


@dataclass(frozen=True, slots=True)
class Findings:
    """Answers a beat that names suspects."""

    term: int
    beat_sent_at: float
    unreached: tuple[Unreached, ...]


@dataclass(slots=True)
class _Watch:
    since: float
    probed_at: float = -math.inf
    answered: bool = False


class HostProbes:
    """A node's side. Its driver tries each of `suspects`, and says what it sees."""

    def __init__(self) -> None:
        self._watches: dict[Suspect, _Watch] = {}

    @property
    def suspects(self) -> list[Suspect]:
        return list(self._watches)

    def watch(self, suspects: Iterable[Suspect], now: float) -> None:
        self._watches = {each: self._watches.get(each) or _Watch(now) for each in suspects}

    def heard_from(self, ip: str, now: float) -> None:
        for suspect, watch in self._watches.items():
            if suspect.ip == ip:
                watch.since, watch.answered = now, True

    def probed(self, suspect: Suspect, answered: bool, now: float) -> None:
        if (watch := self._watches.get(suspect)) is None:
            return
        # While this node stood still, its kernel may have answered the suspect unseen.
        if answered or now - max(watch.since, watch.probed_at) > STALLED_AFTER:
            watch.since, watch.answered = now, answered
        watch.probed_at = now

    def unreached(self, now: float) -> tuple[Unreached, ...]:
        return tuple(
            Unreached(suspect.node, now - watch.since, watch.answered)
            for suspect, watch in self._watches.items()
            if now - watch.probed_at <= STALLED_AFTER
        )


@dataclass(frozen=True, slots=True)
class _Stretch:
    """On the leader's clock, and no longer than it can have been."""

    start: float
    end: float
    answered: bool


class Evidence:
    """The leader's side: the latest finding of each node about each suspect."""

    def __init__(self) -> None:
        self._stretches: dict[str, dict[str, _Stretch]] = {}
        self.suspects: tuple[Suspect, ...] = ()

    def suspect(self, suspects: Iterable[Suspect]) -> None:
        self.suspects = tuple(suspects)
        self._stretches = {each.node: self._stretches.get(each.node, {}) for each in self.suspects}

    def take(self, observer: str, findings: Findings, now: float) -> None:
        for each in findings.unreached:
            if (stretches := self._stretches.get(each.node)) is None:
                continue
            if observer not in stretches or stretches[observer].end <= findings.beat_sent_at:
                start = now - each.seconds * (1 - CLOCK_DRIFT)
                stretches[observer] = _Stretch(start, findings.beat_sent_at, each.answered)

    def is_up(self, node: str, within: float, now: float) -> bool:
        stretches = self._stretches.get(node, {}).values()
        return any(each.answered and now - each.start < within for each in stretches)

    def is_lost(self, node: str, leader: str, patience: float, now: float) -> bool:
        looked_for = max(patience - NOTICED_WITHIN, PROBE_EVERY)
        if self.is_up(node, max(patience, FRESH_FOR + looked_for), now):
            return False
        return leader in self._observers(node, looked_for, now)

    def is_paused(
        self, node: str, peers: Set[str], permit: float, silent_for: float, now: float
    ) -> bool:
        """`peers` holds the hosts that the task's keeper tries, and its own."""
        seconds = permit * (1 + CLOCK_DRIFT) + PAUSE_MARGIN
        observers = self._observers(node, seconds, now) & peers
        return silent_for >= FRESH_FOR + seconds and 2 * len(observers) > len(peers)

    def _observers(self, node: str, seconds: float, now: float) -> set[str]:
        end = now - FRESH_FOR
        return {
            observer
            for observer, stretch in self._stretches.get(node, {}).items()
            if stretch.start <= end - seconds and stretch.end >= end
        }
