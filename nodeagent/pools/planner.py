"""What one leader knows of the pools beyond the ledger: its inventory, and its latest plan."""

from nodeagent.cluster.node import Node
from nodeagent.cluster.planner import CapacityPlanner
from nodeagent.cluster.term import Term
from nodeagent.errors import Reason
from nodeagent.pools.cloud_view import CloudReport
from nodeagent.pools.commands import FLEET
from nodeagent.pools.forecast import Forecast
from nodeagent.pools.inventory import Inventory
from nodeagent.pools.plan import ScalePlan
from nodeagent.schedule.scheduler import Scheduler
from nodeagent.state.fit import Need
from nodeagent.state.job_commands import Place


class PoolPlanner(CapacityPlanner):
    def __init__(self, term: Term, scheduler: Scheduler) -> None:
        self._state, self.inventory = term.state, Inventory(term, scheduler)
        self.plan: ScalePlan | Reason = Reason("planning", "the head is about to look at the pools")
        """The latest, or why there is none."""
        self.cloud, self.cloud_is_ready = CloudReport(), False
        self._forecast: Forecast | None = None

    def placed(self, place: Place) -> None:
        self.inventory.placed(place)

    def amend(self, need: Need, reason: Reason) -> Reason:
        return self.forecast().amend(need, reason) if FLEET.of(self._state).pools else reason

    def forecast(self) -> Forecast:
        """Kept while nothing that it rests on has changed, since every submission asks."""
        fleet = FLEET.of(self._state)
        if self._forecast is None or not self._forecast.rests_on(fleet, self.plan):
            self._forecast = Forecast(fleet, self._state, self.plan)
        return self._forecast


def planner_of(node: Node) -> PoolPlanner | None:
    """None unless the node leads."""
    planner = node.leader.planner if node.leader else None
    return planner if isinstance(planner, PoolPlanner) else None
