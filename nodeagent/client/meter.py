"""Hearing how far a transfer has come."""


class TransferMeter:
    """This one shows nothing."""

    is_shown = False
    """Whether a total is worth some work."""

    def show(self, done: int, total: int | None) -> None:
        """In bytes. `done` goes back if the transfer has to."""

    def clear(self) -> None:
        """The transfer has ended, or something else is about to be said."""


NO_METER = TransferMeter()
