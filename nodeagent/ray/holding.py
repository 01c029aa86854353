"""On what terms a cluster's workers hold their GPUs, as the scheduler and its users are told."""

from nodeagent.errors import Reason
from nodeagent.model.jobs import Holding, OnDemand
from nodeagent.pools.records import RayTerms
from nodeagent.ray.config import Part
from nodeagent.ray.plan import TypeTerms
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
        return _on_demand(terms.workers, terms.least, idle_timeout(terms))
    if not terms.workers:
        return Holding("the worker on its head_ip keeps them even when idle")
    return Holding(
        f"min_workers below {len(terms.workers)} in its file would let idle workers give them back"
    )


def holding_of_type(node_type: TypeTerms) -> Holding:
    if node_type.leads:
        return Holding("the workers beside its head and its standbys keep them even when idle")
    if node_type.least < node_type.most:
        return _on_demand((), node_type.least, node_type.idle_timeout)
    return Holding(f"all of its workers of the type {node_type.name} are within min_workers")


def _on_demand(hosts: tuple[str, ...], least: int, wait: float) -> Holding:
    """No `hosts` stands for all of the service's."""
    rule = f"workers above its min_workers give them back when idle for {format_duration(wait)}"
    return Holding(rule, OnDemand(hosts, least, IDLE))
