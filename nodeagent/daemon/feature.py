"""All that the agent asks of a feature. The core imports none: `nodeagent.features` lists them."""

from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from nodeagent.background import Background
from nodeagent.cluster.messages import Condition
from nodeagent.cluster.node import Node
from nodeagent.cluster.overview import Overview, Problem
from nodeagent.cluster.planner import CapacityPlanner
from nodeagent.daemon.cluster import Cluster
from nodeagent.daemon.driver import Driver
from nodeagent.daemon.uploads import Uploads
from nodeagent.exec.executor import Executor
from nodeagent.model.launch import Assignment
from nodeagent.net.transport import Transport

Chore = Callable[[], Coroutine[None, None, None]]
"""Runs in the background for as long as this host is in the cluster."""


@dataclass(frozen=True, slots=True)
class FeatureContext:
    cluster: Cluster
    driver: Driver
    """For what a feature does as the leader, or with this node's own copy of the ledger."""
    executor: Executor
    uploads: Uploads
    transport: Transport
    background: Background
    report_now: Callable[[], None]
    """Call it when `Feature.describe` has something new to say."""
    token: Callable[[], Awaitable[str]]
    """Makes a join token, with the key of that moment."""


class Gauge(NamedTuple):
    name: str
    help: str
    value: float
    labels: Mapping[str, str] = {}


@dataclass(frozen=True, slots=True)
class FeatureStatus:
    """A feature's share in `status`, and in what is made from that. Hosts go by name."""

    json: Mapping[str, object] = field(default_factory=dict)
    node_json: Callable[[str], Mapping[str, object]] = lambda host: {}
    problems: Sequence[Problem] = ()
    warnings: Sequence[Problem] = ()
    gauges: Sequence[Gauge] = ()
    retiring: frozenset[str] = frozenset()
    """Hosts that are being switched off, so that their silence is no news."""
    switchable: Mapping[str, str] = field(default_factory=dict)
    """Hosts that it switches on and off, each with what to tell who asks for it while it is off."""
    standbys: Sequence[str] | None = None
    """The only hosts that could take over from the head now, if it needs certain ones."""
    why_not_head: Callable[[str], str | None] = lambda host: None


class Feature:
    """Each method does nothing, until a feature overrides it."""

    PLANNER: ClassVar[type[CapacityPlanner] | None] = None
    EMPTY_STATUS: ClassVar[Mapping[str, object]] = {}
    """Its keys in the JSON of `status`, as they are while it has nothing to show."""

    def join(self, context: FeatureContext) -> Sequence[Chore]:
        """This host is now in a cluster. It is the moment to serve other agents' calls."""
        return ()

    def complete(self, assignment: Assignment) -> Assignment | None:
        """A task of the feature's own, with what only this host can fill in."""
        return None

    def describe(self, condition: Condition) -> Condition:
        """Adds to what this host tells the leader."""
        return condition

    def extend(self, overview: Overview, node: Node) -> None:
        """Puts its `Extension` into an overview that this node has made."""

    async def status(self, cluster: Cluster, overview: Overview, for_admin: bool) -> FeatureStatus:
        return FeatureStatus()
