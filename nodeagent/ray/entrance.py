"""Which host's forwarder takes a connection that comes through the agents."""

from collections.abc import Sequence

from nodeagent.errors import Refusal
from nodeagent.model.hosts import Host
from nodeagent.model.launch import AttemptKey
from nodeagent.ray.config import Part
from nodeagent.ray.queries import Ray
from nodeagent.ray.report import RayReport

_LEVEL = 2


def entrance(
    ray: Ray, report: RayReport, hosts: Sequence[Host], own_node: str, for_client: bool
) -> tuple[str, AttemptKey]:
    """The node, and its forwarder's attempt.

    This host's comes first, since the connection is lost with this host anyway. But a session of
    Ray Client lives where it enters, and can be taken up again, so it keeps off the head's host.
    """
    ready = {each.host for each in report.of(Part.FORWARDER) if each.ready}
    heads = {each.host for each in report.of(Part.HEAD)}
    attempts = {
        node: key
        for service in ray.services
        if service.part is Part.FORWARDER and not service.cancelled
        for node, key in zip(service.nodes, service.attempts, strict=False)
    }
    able = [h for h in hosts if h.name in ready and h.id in attempts and h.facts.level >= _LEVEL]
    if able:
        best = min(
            able, key=lambda h: (not for_client and h.id != own_node, h.name in heads, h.name)
        )
        return best.id, attempts[best.id]
    if ready and any(host.facts.level < _LEVEL for host in hosts):
        message = "Some agents are too old to carry Ray's ports to another machine; upgrade them."
        raise Refusal("agent_too_old", message)
    remedy = f"`nodeagentctl ray status --cluster {report.name}` says why"
    raise Refusal("not_running", f"No host of {report.name} has Ray's ports open; {remedy}.")
