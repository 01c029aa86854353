"""Where Ray joins the agent."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

from nodeagent.cluster.messages import Condition
from nodeagent.cluster.overview import Overview
from nodeagent.daemon.cluster import Cluster
from nodeagent.daemon.feature import Chore, Feature, FeatureContext, FeatureStatus
from nodeagent.model.launch import Assignment
from nodeagent.ray.folder import RayFolder
from nodeagent.ray.host import RayHost, runnable
from nodeagent.ray.idle import release_idle_workers
from nodeagent.ray.leader import RayLeader
from nodeagent.ray.losses import watch_losses
from nodeagent.ray.queries import RAY, GetRay
from nodeagent.ray.status import status_of
from nodeagent.settings import Settings


class RayFeature(Feature):
    EMPTY_STATUS: ClassVar[Mapping[str, object]] = {"ray": None, "ray_clusters": []}

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def join(self, context: FeatureContext) -> Sequence[Chore]:
        self._host = host = RayHost(self._settings, context)
        leader = RayLeader(context.driver, context.cluster.calls, context.background)
        folder = RayFolder(self._settings.state_dir / "ray")
        return [
            host.serve_old_parts,
            host.keep_reviewing,
            leader.run,
            leader.editor.run,
            partial(watch_losses, context, folder),
            partial(release_idle_workers, context, folder),
        ]

    def complete(self, assignment: Assignment) -> Assignment | None:
        return runnable(assignment, self._settings)

    def describe(self, condition: Condition) -> Condition:
        progress = (*condition.progress, *self._host.old_progress.values())
        return replace(condition, head_rank=self._host.head_rank(), progress=progress)

    async def status(self, cluster: Cluster, overview: Overview, for_admin: bool) -> FeatureStatus:
        replies = None
        if overview.services and overview.leader:
            replies = await cluster.query_leader(RAY, GetRay(with_report=True))
        if replies and replies[0].report:
            return status_of(replies)
        return FeatureStatus(self.EMPTY_STATUS)
