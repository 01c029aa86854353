"""Where exposed ports join the agent."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from nodeagent.cluster.messages import Condition
from nodeagent.daemon.feature import Chore, Feature, FeatureContext
from nodeagent.expose.queries import ROUTES, answer_routes
from nodeagent.expose.supervisor import ProxySupervisor
from nodeagent.settings import Settings


class ExposeFeature(Feature):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def join(self, context: FeatureContext) -> Sequence[Chore]:
        context.cluster.calls.serve(ROUTES, partial(answer_routes, context.driver))
        self._supervisor = ProxySupervisor(self._settings.state_dir.resolve() / "proxy", context)
        return [self._supervisor.run]

    def describe(self, condition: Condition) -> Condition:
        faults = self._supervisor.faults
        notices = (*condition.notices, *dict.fromkeys(fault.reason for fault in faults))
        return replace(condition, notices=notices, port_faults=faults)
