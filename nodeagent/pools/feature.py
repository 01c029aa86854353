"""Where pools join the agent."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from nodeagent.cluster.node import Node
from nodeagent.cluster.overview import Overview
from nodeagent.daemon.calls import Calls
from nodeagent.daemon.cluster import Cluster
from nodeagent.daemon.driver import Driver
from nodeagent.daemon.feature import Chore, Feature, FeatureContext, FeatureStatus
from nodeagent.errors import Reason
from nodeagent.pools.autoscaler import Autoscaler, Workload
from nodeagent.pools.cloud_launcher import CloudLauncher, HeadsAccess
from nodeagent.pools.cloud_view import CloudReport, cloud_view
from nodeagent.pools.commands import FLEET
from nodeagent.pools.hosts import within_reach
from nodeagent.pools.plan import ScalePlan
from nodeagent.pools.planner import PoolPlanner, planner_of
from nodeagent.pools.shell_launcher import ShellLauncher
from nodeagent.pools.status import CLOUD, POOLS, REMARKS, status_of
from nodeagent.pools.views import pool_views, remarks_on_ray
from nodeagent.settings import Settings

_NOT_HEAD = Reason("no_head", "the cloud is not called until the head leads")


class PoolsFeature(Feature):
    PLANNER = PoolPlanner
    EMPTY_STATUS: ClassVar[Mapping[str, object]] = {"pools": [], "cloud": None}

    def __init__(self, settings: Settings, workload: Callable[[Driver, Calls], Workload]) -> None:
        self._state_dir, self._workload = settings.state_dir, workload

    def join(self, context: FeatureContext) -> Sequence[Chore]:
        driver, background = context.driver, context.background
        workload = self._workload(driver, context.cluster.calls)
        cloud = CloudLauncher(driver, HeadsAccess(self._state_dir, context.token), background)
        return [Autoscaler(driver, workload, ShellLauncher(driver, background), cloud).run]

    def extend(self, overview: Overview, node: Node) -> None:
        state, planner = node.replica.state, planner_of(node)
        fleet = FLEET.of(state)
        plan = (
            planner.plan if planner else Reason("no_quorum", "nothing is switched without quorum")
        )
        report = planner.cloud if planner else CloudReport()
        views = pool_views(fleet, state, plan, report.steps)
        if planner and not planner.cloud_is_ready and isinstance(plan, ScalePlan):
            views = tuple(replace(it, reason=_NOT_HEAD) if it.node_type else it for it in views)
        POOLS.put(overview, views)
        CLOUD.put(overview, cloud_view(fleet, report))
        if fleet.pools and isinstance(plan, ScalePlan):
            more_names = within_reach(fleet, state) != fleet
            REMARKS.put(overview, tuple(remarks_on_ray(plan, more_names)))

    async def status(self, cluster: Cluster, overview: Overview, for_admin: bool) -> FeatureStatus:
        return status_of(overview, for_admin)
