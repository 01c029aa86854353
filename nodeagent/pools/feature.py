"""Where pools join the agent."""

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from nodeagent.cluster.node import Node
from nodeagent.cluster.overview import Overview
from nodeagent.daemon.calls import Calls
from nodeagent.daemon.cluster import Cluster
from nodeagent.daemon.driver import Driver
from nodeagent.daemon.feature import Chore, Feature, FeatureContext, FeatureStatus
from nodeagent.errors import Reason
from nodeagent.pools.autoscaler import Autoscaler, Workload
from nodeagent.pools.commands import FLEET
from nodeagent.pools.plan import ScalePlan
from nodeagent.pools.planner import PoolPlanner, planner_of
from nodeagent.pools.status import POOLS, REMARKS, status_of
from nodeagent.pools.views import pool_views, remarks_on_ray


class PoolsFeature(Feature):
    PLANNER = PoolPlanner
    EMPTY_STATUS: ClassVar[Mapping[str, object]] = {"pools": []}

    def __init__(self, workload: Callable[[Driver, Calls], Workload]) -> None:
        self._workload = workload

    def join(self, context: FeatureContext) -> Sequence[Chore]:
        workload = self._workload(context.driver, context.cluster.calls)
        return [Autoscaler(context.driver, workload, context.background).run]

    def extend(self, overview: Overview, node: Node) -> None:
        state, planner = node.replica.state, planner_of(node)
        fleet = FLEET.of(state)
        plan = (
            planner.plan if planner else Reason("no_quorum", "nothing is switched without quorum")
        )
        POOLS.put(overview, pool_views(fleet, state, plan))
        if fleet.pools and isinstance(plan, ScalePlan):
            REMARKS.put(overview, tuple(remarks_on_ray(plan)))

    async def status(self, cluster: Cluster, overview: Overview, for_admin: bool) -> FeatureStatus:
        return status_of(overview, for_admin)
