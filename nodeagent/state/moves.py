"""Which hosts have results to be moved, and where moved results may be.

- A host that will be switched off for good is marked when it is given a user's task. It is not
  stopped until a look that began after its last task has found nothing on it.
- A custodian is recorded before anything is sent to it, so no result is where nobody looks.
"""

from dataclasses import dataclass, replace

from nodeagent.errors import Refusal
from nodeagent.model.jobs import Job
from nodeagent.model.moves import Unmoved
from nodeagent.model.permissions import admins
from nodeagent.model.spec import Placement
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.command import Command

MOST_LOSSES = 1000
"""So many of the nodes that went away with results are remembered."""
MOVE_RESULTS = admins("move results")


def leaves_results(state: ClusterState, job: Job) -> bool:
    """What runs on every host, or is part of Ray, keeps none of them on."""
    spec = job.spec
    everywhere = spec.placement is Placement.EVERY_NODE
    # A part of a Ray cluster that has been dropped has no controller any more.
    is_ours = spec.launch.command[:1] == ("nodeagent",)
    return not (spec.service and (everywhere or is_ours or state.controller_of(job.id)))


def mark(state: ClusterState, node: str) -> None:
    """Notes that it may hold results, if it is a host that must give them up."""
    if (host := state.hosts.get(node)) is None or not state.gives_up_results(host.name):
        return
    unmoved = dict(state.moves.unmoved)
    if node not in unmoved:
        for oldest in [each for each in unmoved if each not in state.hosts][:-MOST_LOSSES]:
            del unmoved[oldest]
    marks = state.moves.marks + 1
    unmoved[node] = Unmoved(state.keeps_disk(host.name), marks)
    state.moves = replace(state.moves, unmoved=unmoved, marks=marks)


def unmark(state: ClusterState, node: str) -> None:
    unmoved = {other: each for other, each in state.moves.unmoved.items() if other != node}
    state.moves = replace(state.moves, unmoved=unmoved)


@dataclass(frozen=True, slots=True)
class AddCustodian(Command):
    LEVEL = 2
    PERMISSION = MOVE_RESULTS
    host: str
    custodian: str

    def apply(self, state: ClusterState, at: float) -> None:
        custodian = state.host_named(self.custodian)
        if custodian is None or state.is_retiring(self.custodian):
            raise Refusal("outdated", f"{self.custodian} is being switched off.")
        custodians = {self.host: (), **state.moves.custodians}
        # What the host was keeping for others moves with its own.
        for name, known in custodians.items():
            if self.host in (name, *known) and self.custodian not in (name, *known):
                custodians[name] = (*known, self.custodian)
        state.moves = replace(state.moves, custodians=custodians)
        mark(state, custodian.id)


@dataclass(frozen=True, slots=True)
class Emptied(Command):
    """A look has found no results on a node that had no user's task when the look began."""

    LEVEL = 2
    PERMISSION = MOVE_RESULTS
    node: str
    mark: int

    def apply(self, state: ClusterState, at: float) -> None:
        if (unmoved := state.moves.unmoved.get(self.node)) and unmoved.mark == self.mark:
            unmark(state, self.node)
