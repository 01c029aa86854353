"""What this host starts and stops. It decides, and the executor does it.

- Orders with an older stamp than one already seen are ignored.
- An attempt starts at most once. Its record is dropped only when the ledger has its end, and the
  stamp that says so is stored first, so no late order can start it again.
- Only a stop order stops an attempt. Silence never does.
- An attempt waits here while another still has one of its GPUs, and a head job until this host
  holds its lease.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from nodeagent.model.launch import Assignment, AttemptKey, Stamp
from nodeagent.model.reports import AttemptReport, Phase


@dataclass(frozen=True, slots=True)
class Orders:
    """Where what the host last reported differs from what the ledger wants of it."""

    stamp: Stamp
    start: tuple[Assignment, ...] = ()
    stop: tuple[AttemptKey, ...] = ()
    settle: tuple[AttemptKey, ...] = ()
    """Ended attempts whose results the ledger has."""


@dataclass(frozen=True, slots=True)
class Start:
    assignment: Assignment


@dataclass(frozen=True, slots=True)
class StopTask:
    key: AttemptKey


@dataclass(frozen=True, slots=True)
class Settle:
    keys: tuple[AttemptKey, ...]
    stamp: Stamp


Action = Start | StopTask | Settle


class Reconciler:
    def __init__(self, stamp: Stamp, found: Iterable[AttemptReport]) -> None:
        self.stamp = stamp
        self.attempts = {report.key: report for report in found}
        self._stopping: set[AttemptKey] = set()
        self._just_settled: set[AttemptKey] = set()

    def held_gpus(self) -> set[str]:
        live = (report for report in self.attempts.values() if report.phase is not Phase.ENDED)
        return {gpu for report in live for gpu in report.gpus}

    def may_claim(self, gpus: tuple[str, ...]) -> bool:
        return not gpus or self.held_gpus().isdisjoint(gpus)

    def observe(self, report: AttemptReport) -> None:
        self.attempts[report.key] = report

    def obey(self, orders: Orders, head_epoch: int | None) -> list[Action]:
        """A start that must wait is left alone, and the leader orders it again."""
        if self._is_stale(orders.stamp):
            return []
        if orders.stamp != self.stamp:
            self._just_settled.clear()
        self.stamp = orders.stamp
        actions: list[Action] = []
        for key in orders.stop:
            # A stop and a settlement can share a stamp, which then cannot put them in order.
            if key in self._just_settled:
                continue
            known = self.attempts.setdefault(key, AttemptReport(key, Phase.STARTING))
            if known.phase is not Phase.ENDED and key not in self._stopping:
                self._stopping.add(key)
                actions.append(StopTask(key))
        for assignment in orders.start:
            key, gpus = assignment.key, assignment.gpus
            if key in self.attempts or assignment.epoch not in (None, head_epoch):
                continue
            if self.may_claim(gpus):
                self.attempts[key] = AttemptReport(key, Phase.STARTING, gpus)
                actions.append(Start(assignment))
        ended = (self.attempts[key] for key in orders.settle if key in self.attempts)
        if settled := tuple(report.key for report in ended if report.phase is Phase.ENDED):
            for key in settled:
                del self.attempts[key]
                self._stopping.discard(key)
            self._just_settled.update(settled)
            actions.append(Settle(settled, orders.stamp))
        return actions

    def _is_stale(self, stamp: Stamp) -> bool:
        return stamp < self.stamp
