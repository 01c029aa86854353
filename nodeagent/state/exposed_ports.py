"""Who may expose which port, and where that port is open.

An exposed port is taken on every host, so it has one holder. A service holds the ports of all its
versions until its update is over, and none once it is cancelled.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from nodeagent.errors import Reason, Refusal
from nodeagent.model.jobs import Job, ServiceController
from nodeagent.model.launch import Launch
from nodeagent.model.reports import PortFault
from nodeagent.net.address import Address
from nodeagent.state.cluster_state import ClusterState

RAY_PORTS = (range(6379, 6384), range(8265, 8266), range(10001, 10002), range(31000, 32280))
"""Those that a Ray cluster gets unless its file asks for others, also one that comes later."""


@dataclass(frozen=True, slots=True)
class ExposedView:
    port: int
    task_port: int
    addresses: tuple[str, ...]
    """Of the hosts that answer, and are not known to lack the port."""
    faults: dict[str, Reason]
    """By the host's name."""


def exposed_views(
    state: ClusterState, job: Job, faults_of: Callable[[str], tuple[PortFault, ...]]
) -> tuple[ExposedView, ...]:
    views = []
    for exposed in job.spec.launch.expose:
        addresses, faults, port = [], {}, exposed.port
        hosts = state.members() if job.cancelled is None and not job.ended else ()
        for host in sorted((it for it in hosts if not it.silent), key=lambda it: it.name):
            closed = {each.port: each.reason for each in faults_of(host.id)}
            if host.facts.level < 2:
                message = f"The agent on {host.name} is too old to open port {port}; upgrade it."
                closed[port] = Reason("agent_too_old", message)
            if fault := closed.get(port) or closed.get(host.facts.proxy_port):
                faults[host.name] = fault
            if port not in closed:
                addresses.append(str(Address(host.facts.ip, port)))
        views.append(ExposedView(port, exposed.task_port, tuple(addresses), faults))
    return tuple(views)


def require_free(state: ClusterState, launch: Launch, job: str) -> None:
    """`job` is the id that the service has, or is to have."""
    for exposed in launch.expose:
        if holder := next(_holders(state, exposed.port, job), None):
            message = f"Port {exposed.port} cannot be exposed, since {holder}; choose another."
            raise Refusal("port_in_use", message)
    own = _listened_on(launch)
    for service in state.exposing.values() if own else ():
        if service.cancelled is None and (clash := own & service.exposed_ports):
            raise Refusal(
                "port_in_use",
                f"The service could not listen on port {min(clash)}, since {_title(service)} "
                "exposes that on every host; choose another.",
            )


def _holders(state: ClusterState, port: int, job: str) -> Iterator[str]:
    for service in state.services.values():
        if service.id == job or service.cancelled is not None:
            continue
        specs = (service.spec, *service.earlier.values())
        if port in service.exposed_ports:
            yield f"{_title(service)} exposes it"
        elif any(port in _listened_on(spec.launch) for spec in specs):
            yield f"{_title(service)} listens on it"
    for host in state.members():
        if port in (host.facts.port, host.facts.proxy_port):
            yield f"nodeagent itself uses it on {host.name}"
    for record in state.extensions.values():
        if isinstance(record, ServiceController) and (whole := record.holder_of(port)):
            yield f"{whole} uses it"
    if any(port in span for span in RAY_PORTS):
        yield "it is kept for Ray"


def _listened_on(launch: Launch) -> set[int]:
    """The TCP ports of its host that a task is known to need."""
    if launch.network_mode != "host":
        return {each.host_port for each in launch.ports if each.protocol == "tcp"}
    return {each.task_port for each in launch.expose}


def _title(service: Job) -> str:
    name = f"{service.spec.name} ({service.id})" if service.spec.name else service.id
    return f"{service.owner.name}'s service {name}"
