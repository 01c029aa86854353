"""What a leader tells, and asks of, whatever can add hosts to the cluster."""

from nodeagent.cluster.term import Term
from nodeagent.errors import Reason
from nodeagent.schedule.scheduler import Scheduler
from nodeagent.state.fit import Need
from nodeagent.state.job_commands import Place


class CapacityPlanner:
    """One lives for one term. This one can add no host."""

    def __init__(self, term: Term, scheduler: Scheduler) -> None:
        pass

    def placed(self, place: Place) -> None:
        pass

    def amend(self, need: Need, reason: Reason) -> Reason:
        """`reason` is the scheduler's, which knows only the hosts that are in the cluster now."""
        return reason
