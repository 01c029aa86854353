"""Asking the ledger for a change, and saying truthfully what became of it."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from nodeagent.background import Background
from nodeagent.cluster.messages import Answer, Wish
from nodeagent.cluster.requests import NEVER_SENT, UNANSWERED
from nodeagent.daemon.seat import Seat
from nodeagent.daemon.status import why_no_answer, why_no_quorum
from nodeagent.errors import Refusal
from nodeagent.state.commands import Submit

T = TypeVar("T")


async def to_the_end(background: Background, work: Coroutine[Any, Any, T]) -> T:
    """Goes on if the caller hangs up, for a change whose half is worse than its whole."""

    async def outcome() -> tuple[T] | Refusal:
        try:
            return (await work,)
        except Refusal as refusal:
            return refusal

    result = await asyncio.shield(background.spawn(outcome()))
    if isinstance(result, Refusal):
        raise result
    value: T = result[0]
    return value


async def ask(seat: Seat, command: Wish) -> Answer:
    answer = await seat.driver.ask(command)
    refusal = answer.outcome.refusal
    if refusal is None:
        return answer
    if refusal not in (NEVER_SENT, UNANSWERED):
        raise Refusal(refusal.code, refusal.message)
    cause = await (why_no_quorum(seat) if seat.driver.leader is None else why_no_answer(seat))
    if refusal == NEVER_SENT:
        fate = "the job was not taken" if isinstance(command, Submit) else "nothing was changed"
        raise Refusal(refusal.code, f"{cause}; {fate}.")
    if isinstance(command, Submit):
        fate = (
            f"the job may still have been taken, as {command.job}, so look before you run it again"
        )
        raise Refusal(refusal.code, f"{cause}; {fate}.", job=command.job)
    raise Refusal(refusal.code, f"{cause}; the change may still take effect.")
