"""The leader's contact with each node. Every timer starts afresh with a new leader."""

import math
from dataclasses import dataclass, field

from nodeagent.cluster.messages import Report
from nodeagent.errors import Reason
from nodeagent.model.launch import AttemptKey
from nodeagent.model.reports import AttemptReport

BEAT_EVERY = 1.0
ANSWERS_WITHIN = 2.5 * BEAT_EVERY
SILENT_AFTER = 5.0


@dataclass(slots=True)
class Contact:
    node: str
    met_at: float
    heard_at: float = -math.inf
    channel: int = 1
    session: int | None = None
    report: Report | None = None
    attempts: dict[AttemptKey, AttemptReport] = field(default_factory=dict)
    declined: bool = False
    """It let an offer lapse or turned one down, and gets no more until it is heard again."""
    refusal: Reason | None = None
    told_at: dict[tuple[str, AttemptKey], float] = field(default_factory=dict)
    ticket: int = 0
    """The latest of its tickets that came before a majority last took us for their leader."""
    _unconfirmed: tuple[int, int] | None = None

    def take_ticket(self, ticket: int, current_round: int) -> None:
        if self._unconfirmed is None:
            self._unconfirmed = (ticket, current_round)

    def confirm_ticket(self, confirmed_round: int) -> None:
        """A deposed leader must not vouch for attempts that its successor may have replaced."""
        if self._unconfirmed is not None and self._unconfirmed[1] < confirmed_round:
            self.ticket, self._unconfirmed = self._unconfirmed[0], None

    def silent_for(self, now: float) -> float:
        return now - max(self.heard_at, self.met_at)

    def answers(self, now: float) -> bool:
        return self.report is not None and now - self.heard_at < ANSWERS_WITHIN

    def available(self, now: float) -> bool:
        return self.report is not None and self.answers(now) and not self.report.condition.stopping

    def hear(self, now: float) -> None:
        self.heard_at, self.declined = now, False

    def take(self, report: Report) -> bool:
        """Accepts reports only in the order in which they were made, also across restarts."""
        if report.channel != self.channel:
            return False
        if self.session not in (None, report.session):
            self.channel, self.session, self.report = self.channel + 1, None, None
            self.told_at.clear()
            return False
        if self.report is not None and report.serial < self.report.serial:
            return False
        self.session, self.report = report.session, report
        self.attempts = {attempt.key: attempt for attempt in report.attempts}
        return True
