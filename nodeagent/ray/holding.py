"""On what terms a cluster's workers hold their GPUs, as the scheduler and its users are told."""

from nodeagent.errors import Reason
from nodeagent.model.jobs import Holding, OnDemand
from nodeagent.pools.records import RayTerms
from nodeagent.ray.config import Part
from nodeagent.values import format_duration

IDLE = Reason("idle", "has given its GPUs back, and starts when Ray has work for it")
DEFAULT_IDLE_TIMEOUT = 300.0
"""Ray's own."""


def idle_timeout(terms: RayTerms) -> float:
    return DEFAULT_IDLE_TIMEOUT if terms.idle_timeout is None else terms.idle_timeout


def holding_under(terms: RayTerms | None, part: Part) -> Holding:
    if terms is None or part is not Part.WORKER:
        return Holding()
    if terms.is_elastic:
        wait = format_duration(idle_timeout(terms))
        rule = f"workers above its min_workers give them back when idle for {wait}"
        return Holding(rule, OnDemand(terms.workers, terms.least, IDLE))
    if not terms.workers:
        return Holding("the worker on its head_ip keeps them even when idle")
    return Holding(
        f"min_workers below {len(terms.workers)} in its file would let idle workers give them back"
    )
