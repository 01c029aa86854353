"""When a head that is alive should still make way, because Ray's head cannot run on it.

- A host that is no standby makes way for any standby.
- One on which the head keeps failing makes way for a standby that is set up. Each is tried once,
  since a fault in the file would otherwise send the head round for ever.
"""

from collections.abc import Set

from nodeagent.ray.config import Part
from nodeagent.ray.report import RayReport

FAILING_FOR = 15.0


class HeadFailover:
    def __init__(self) -> None:
        self._failing: tuple[str, float] | None = None
        self._tried: set[str] = set()

    def successor(self, report: RayReport, head: str, eligible: Set[str], now: float) -> str | None:
        if report.head is not None:
            self._failing = None
            self._tried.clear()
            return None
        copies = {each.host for each in report.of(Part.REDIS) if each.reason.code in _HAS_REDIS}
        others = [each for each in report.of(Part.STANDBY) if each.host in eligible - {head}]
        fit = [each.host for each in others if each.ready and each.host in copies]
        if all(each.host != head for each in report.of(Part.STANDBY)):
            up = (each.host for each in others if each.reason.code not in _ABSENT)
            return next(iter(fit), None) or next(up, None)
        if not any(each.failed for each in report.of(Part.HEAD)):
            self._failing = None
            return None
        if self._failing is None or self._failing[0] != head:
            self._failing = (head, now)
        if now - self._failing[1] < FAILING_FOR:
            return None
        self._tried.add(head)
        return next((host for host in fit if host not in self._tried), None)


_HAS_REDIS = ("ready", "waiting_for_head")
_ABSENT = ("host_silent", "draining", "not_joined")
