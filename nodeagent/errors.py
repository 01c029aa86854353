"""Failures and waits in the form that people read: a stable code and a sentence."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Reason:
    code: str
    message: str


class Refusal(Exception):
    """An expected failure. It is shown as its message alone, never as a traceback."""

    def __init__(self, code: str, message: str, **details: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.details = details

    def __reduce__(self) -> tuple[object, ...]:
        """So that a pool of processes can hand one back to the program that uses the client."""
        return Refusal, (self.code, self.message), {"details": self.details}

    @property
    def reason(self) -> Reason:
        return Reason(self.code, self.message)


def newer_format(what: object, found: int, known: int) -> Refusal:
    return Refusal(
        "newer_format",
        f"{what} has format {found}, and this nodeagent reads up to {known}; "
        "install the newer nodeagent again.",
    )
