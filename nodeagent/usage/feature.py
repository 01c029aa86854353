"""Where `usage` joins the agent."""

from collections.abc import Iterator, Sequence
from functools import partial

from nodeagent.cluster.node import Node
from nodeagent.cluster.overview import Overview, Problem
from nodeagent.codec import Extension
from nodeagent.daemon.cluster import Cluster
from nodeagent.daemon.feature import Chore, Feature, FeatureContext, FeatureStatus, Gauge
from nodeagent.model.idle_gpus import GPUS_IDLE
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.idle_commands import idle_sentence
from nodeagent.usage.figures import OwnerMetrics, metrics
from nodeagent.usage.queries import USAGE, answer_usage
from nodeagent.wording import count

MOST_WARNINGS = 10
OWNER_METRICS = {
    "cluster_owner_gpus": "GPUs that the owner's tasks hold.",
    "cluster_owner_jobs_waiting": "The owner's unfinished jobs that have no task on a host.",
    "cluster_owner_gpu_seconds_total": "GPU time that the owner has held.",
    "cluster_owner_idle_gpu_seconds_total": "The owner's GPU time that was read as idle.",
    "cluster_owner_lost_gpu_seconds_total": "The owner's GPU time in attempts that a fault ended.",
}
OWNERS: Extension[tuple[OwnerMetrics, ...]] = Extension(
    Overview, "owners", tuple[OwnerMetrics, ...], ()
)
IDLE_WARNINGS: Extension[tuple[Problem, ...]] = Extension(
    Overview, "idle_warnings", tuple[Problem, ...], ()
)


class UsageFeature(Feature):
    def join(self, context: FeatureContext) -> Sequence[Chore]:
        context.cluster.calls.serve(USAGE, partial(answer_usage, context.driver))
        return ()

    def extend(self, overview: Overview, node: Node) -> None:
        OWNERS.put(overview, metrics(node.replica.state))
        IDLE_WARNINGS.put(overview, idle_warnings(node.replica.state))

    async def status(self, cluster: Cluster, overview: Overview, for_admin: bool) -> FeatureStatus:
        gauges = [it for each in OWNERS.of(overview) for it in _gauges(each, overview.level)]
        return FeatureStatus(warnings=IDLE_WARNINGS.of(overview), gauges=gauges)


def idle_warnings(state: ClusterState) -> tuple[Problem, ...]:
    """One for each job, and the longest idle first."""
    live = (each for node in state.hosts for each in state.live_on(node).values())
    noted = [(each.idle, each) for each in live if each.idle and not (each.stop or each.abandoned)]
    warnings: dict[str, Problem] = {}
    for notice, attempt in sorted(noted, key=lambda each: (each[0].since, each[1].key)):
        if (job := attempt.key.job) not in warnings:
            text = idle_sentence(state.jobs[job], attempt.key.rank, notice.reason)
            warnings[job] = Problem(GPUS_IDLE, f"{text}.", notice.since, attempt.host)
    shown = list(warnings.values())[:MOST_WARNINGS]
    if more := len(warnings) - len(shown):
        text = f"`nodeagentctl jobs` shows {count(more, 'more job')} with idle GPUs."
        shown.append(Problem(GPUS_IDLE, text))
    return tuple(shown)


def _gauges(of: OwnerMetrics, level: int) -> Iterator[Gauge]:
    ever = of.ever
    counters = (ever.held, ever.idle, ever.lost) if level >= 2 else (None, None, None)
    values = (of.gpus, of.waiting_jobs, *counters)
    for (name, text), value in zip(OWNER_METRICS.items(), values, strict=True):
        if value is not None:
            yield Gauge(name, text, value, {"owner": ever.owner})
