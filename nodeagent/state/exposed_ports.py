"""Who may expose which port. An exposed port is taken on every host, so it has one holder.

A service holds the ports of all its versions until its update is over, and none once cancelled.
"""

from collections.abc import Iterator

from nodeagent.errors import Refusal
from nodeagent.model.jobs import Job, ServiceController
from nodeagent.model.launch import Launch
from nodeagent.state.cluster_state import ClusterState

RAY_PORTS = (range(6379, 6384), range(8265, 8266), range(10001, 10002), range(31000, 32280))
"""Those that a Ray cluster gets unless its file asks for others, also one that comes later."""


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
