"""The head's side of the lease.

- A renewal counts from when it was asked for, less a margin for clock drift and for the time that
  keepers and the kernel need to end what belongs to the head.
- Before it asks for a new tenure, the holder cuts its deadline to what that tenure would give. The
  driver puts `deadline` in force before it sends the messages of the same step.
"""

import math
import random

from nodeagent.election.lease import RENEW_EVERY, Lease, Mode, Renew, Renewed, Tenure

CLOCK_DRIFT = 0.02
FENCING_MARGIN = 0.25
MAX_UNANSWERED = 64


def usable(seconds: float) -> float:
    return seconds * (1 - CLOCK_DRIFT) - FENCING_MARGIN


class LeaseHolder:
    def __init__(self, me: str, rng: random.Random, inherited: tuple[int, float] | None) -> None:
        """`inherited` is the epoch and deadline that this host's previous agent left in force."""
        self._me, self._rng = me, rng
        self.epoch, self.deadline = inherited or (0, -math.inf)
        self._lease = Lease()
        self._mode = Mode.NORMAL
        self._tenure: Tenure | None = None
        self._asked_at: dict[int, float] = {}
        self._serial = 0
        self._renew_at = math.inf
        self.confirmed_mode: Mode | None = None

    def acting(self, now: float) -> int | None:
        """The epoch under which this host may act as head right now."""
        return self.epoch if now < self.deadline else None

    @property
    def named(self) -> bool:
        return self._lease.node == self._me

    def observe(self, lease: Lease, now: float) -> None:
        """Takes the lease as the newest leader shows it."""
        previous, self._lease = self._lease, lease
        tenure = self._tenure
        if (lease.epoch, lease.node) != (previous.epoch, previous.node):
            self._mode = Mode.NORMAL
        if not self.named:
            self._tenure, self._renew_at, self.confirmed_mode = None, math.inf, None
            if lease.epoch >= self.epoch:
                self.deadline = min(self.deadline, now)
        elif (
            tenure is None
            or tenure.epoch != lease.epoch
            or lease.token not in (tenure.previous, tenure.token)
        ):
            self._new_tenure(now)
        elif lease.token != previous.token:
            self.renew_now(now)

    def change_mode(self, mode: Mode, now: float) -> None:
        if self.named and self._mode not in (mode, Mode.RESIGNED):
            self._mode = mode
            self._new_tenure(now)

    def renew_now(self, now: float) -> None:
        if self._mode is not Mode.RESIGNED and self._tenure is not None:
            self._renew_at = now

    def _new_tenure(self, now: float) -> None:
        lease = self._lease
        keep = 0.0 if self._mode is Mode.RESIGNED else usable(lease.seconds)
        self.deadline = min(self.deadline, now + keep)
        token = self._rng.getrandbits(62) + 1
        self._tenure = Tenure(lease.epoch, lease.token, token, self._mode)
        self._asked_at.clear()
        # A resignation frees the lease at once, so the keepers get their time before it is sent.
        self._renew_at = now + 2 * FENCING_MARGIN if self._mode is Mode.RESIGNED else now
        self.confirmed_mode = None

    def next_deadline(self) -> float:
        return self._renew_at

    def advance(self, now: float) -> Renew | None:
        if self._tenure is None or now < self._renew_at:
            return None
        self._serial += 1
        self._asked_at[self._serial] = now
        self._asked_at.pop(self._serial - MAX_UNANSWERED, None)
        self._renew_at = now + RENEW_EVERY
        return Renew(self._tenure, self._serial)

    def receive(self, answer: Renewed, now: float) -> None:
        asked_at = self._asked_at.pop(answer.serial, None)
        if self._tenure is None or asked_at is None or answer.token != self._tenure.token:
            return
        deadline = asked_at + usable(answer.seconds)
        same_epoch = self.epoch == self._tenure.epoch
        self.deadline = max(self.deadline, deadline) if same_epoch else deadline
        self.epoch, self.confirmed_mode = self._tenure.epoch, self._tenure.mode
