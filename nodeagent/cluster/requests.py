"""Carrying a user's request to whoever leads, through elections, for a bounded time.

A request keeps its id on every try, and the ledger applies an id once. One that was ever sent may
have been appended, so its end is `outcome_unknown` and never a failure. While a leader is heard, it
is a slow disk that holds the answer up, so the request waits for longer.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from nodeagent.cluster.messages import COMMAND, Answer, Message, Request, Requestable
from nodeagent.errors import Reason
from nodeagent.state.command import Command, Outcome

GIVE_UP_AFTER = 10.0
# nodeagentctl waits 45 s for an answer.
GIVE_UP_ON_A_LEADER_AFTER = 40.0
RESEND_AFTER = 0.5

NEVER_SENT = Reason("no_quorum", "No leader could be reached.")
UNANSWERED = Reason("outcome_unknown", "The leader did not answer.")


@dataclass(slots=True)
class _Open:
    request: Request
    give_up_at: float
    give_up_on_leader_at: float
    sent_to: tuple[str, int] | None = None
    resend_at: float = math.inf


class Requests:
    def __init__(self, send: Callable[[str, Message], None]) -> None:
        self._send = send
        self._open: dict[str, _Open] = {}
        self.answers: list[Answer] = []

    def add(self, request_id: str, command: Requestable, now: float) -> None:
        level = command.level() if isinstance(command, Command) else 1
        request = Request(request_id, level, COMMAND.encode(command))
        self._open[request_id] = _Open(
            request, now + GIVE_UP_AFTER, now + GIVE_UP_ON_A_LEADER_AFTER
        )

    def receive(self, answer: Answer) -> None:
        if self._open.pop(answer.id, None) is not None:
            self.answers.append(answer)

    def begin_generation(self) -> None:
        """The new ledger may not know that a request was carried out, and would do so again."""
        for item in list(self._open.values()):
            if item.sent_to is not None:
                self.receive(Answer(item.request.id, Outcome(refusal=UNANSWERED)))

    def next_deadline(self) -> float:
        deadline = math.inf
        for item in self._open.values():
            deadline = min(deadline, item.give_up_at, item.resend_at)
        return deadline

    def work(self, leader: str | None, term: int, now: float) -> None:
        for item in list(self._open.values()):
            if now >= item.give_up_at and leader is not None:
                item.give_up_at = min(now + RESEND_AFTER, item.give_up_on_leader_at)
            if now >= item.give_up_at:
                reason = NEVER_SENT if item.sent_to is None else UNANSWERED
                self.receive(Answer(item.request.id, Outcome(refusal=reason)))
            elif now >= item.resend_at or (leader is not None and item.sent_to != (leader, term)):
                item.resend_at = now + RESEND_AFTER
                if leader is not None:
                    item.sent_to = (leader, term)
                    self._send(leader, item.request)
