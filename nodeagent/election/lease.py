"""The head's lease as the ledger records it, and the messages that keep it alive.

- Each grant has a higher epoch, and confers nothing until its holder's first renewal.
- The holder renews under a tenure: a random token that it has put on record by compare-and-swap.
  Each agent process takes a new one, and so does each change of mode. So a late message from an
  earlier process can neither end nor shorten a lease that a later one relies on.
"""

import enum
from dataclasses import dataclass, replace

DEFAULT_LEASE = 3.0
RENEW_EVERY = 0.25
EXTENSION = 15.0


class Mode(enum.StrEnum):
    NORMAL = "normal"
    EXTENDED = "extended"
    """The agent is restarting, and the lease lasts long enough for it to come back."""
    RESIGNED = "resigned"


@dataclass(frozen=True, slots=True)
class Grant:
    """Names the head of `epoch`. With no node, it records that the last lease has run out."""

    epoch: int
    node: str | None


@dataclass(frozen=True, slots=True)
class Tenure:
    epoch: int
    previous: int
    token: int
    mode: Mode = Mode.NORMAL


@dataclass(frozen=True, slots=True)
class Move:
    """Asks the head to resign in good order, in favour of `heir` or else of the best candidate."""

    heir: str | None = None


@dataclass(frozen=True, slots=True)
class Lease:
    seconds: float = DEFAULT_LEASE
    epoch: int = 0
    node: str | None = None
    token: int = 0
    """0 until the holder has answered its grant."""
    extended: bool = False
    move: Move | None = None

    @property
    def duration(self) -> float:
        return self.seconds + EXTENSION if self.extended else self.seconds

    def after(self, command: Grant | Tenure | Move) -> "Lease":
        if isinstance(command, Move):
            return self if self.node in (None, command.heir) else replace(self, move=command)
        if isinstance(command, Grant):
            if command.epoch != self.epoch + 1:
                return self
            return Lease(self.seconds, command.epoch if command.node else self.epoch, command.node)
        if self.node is None or (command.epoch, command.previous) != (self.epoch, self.token):
            return self
        if command.mode is Mode.RESIGNED:
            return Lease(self.seconds, self.epoch, move=self.move)
        return replace(self, token=command.token, extended=command.mode is Mode.EXTENDED)


@dataclass(frozen=True, slots=True)
class Renew:
    """Puts the tenure on record if it is not yet, and otherwise renews it."""

    tenure: Tenure
    serial: int


@dataclass(frozen=True, slots=True)
class Renewed:
    token: int
    serial: int
    seconds: float
