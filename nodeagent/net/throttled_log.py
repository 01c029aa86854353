"""Warnings that others can cause at will, and that therefore must not fill the journal."""

import structlog

from nodeagent import clock

QUIET_SECONDS = 60.0

log = structlog.get_logger()


class ThrottledLog:
    """Logs each event at most once a minute. Events are constants, which bounds the memory."""

    def __init__(self) -> None:
        self._quiet_until: dict[str, float] = {}
        self._unreported: dict[str, int] = {}

    def warn(self, event: str, **details: object) -> None:
        now = clock.now()
        if now < self._quiet_until.get(event, now):
            self._unreported[event] = self._unreported.get(event, 0) + 1
            return
        self._quiet_until[event] = now + QUIET_SECONDS
        if event in self._unreported:
            details["unreported"] = self._unreported.pop(event)
        log.warning(event, **details)
