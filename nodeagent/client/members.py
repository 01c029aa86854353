"""Which cluster an agent is in, and the hosts that it knows there."""

from dataclasses import dataclass
from typing import Any, Self

from nodeagent.wording import listed


@dataclass(frozen=True, slots=True)
class ClusterHost:
    id: str
    name: str
    ip: str
    up: bool


@dataclass(frozen=True, slots=True)
class ClusterMembers:
    node: str
    """The host whose view this is."""
    cluster: str | None
    cluster_id: str | None
    """None also from an agent that has no /v1/members."""
    quorum: bool
    nodes: tuple[ClusterHost, ...]

    @classmethod
    def from_json(cls, answer: Any) -> Self:
        nodes = tuple(ClusterHost(n["id"], n["name"], n["ip"], n["up"]) for n in answer["nodes"])
        return cls(answer["node"], answer["cluster"], answer["cluster_id"], answer["quorum"], nodes)

    @classmethod
    def from_status(cls, status: Any) -> Self:
        nodes = tuple(
            ClusterHost(
                "", n["name"], n["address"].rpartition(":")[0].strip("[]"), n["state"] == "alive"
            )
            for n in status["nodes"]
            if n["state"] != "left"
        )
        return cls(status["node"], status["cluster"], None, status["quorum"], nodes)

    def is_of(self, other: "ClusterMembers") -> bool:
        """Names are no proof, as most clusters are called `default`. A shared host is."""
        if self.cluster_id and other.cluster_id:
            return self.cluster_id == other.cluster_id
        ours, theirs = ({(n.name, n.ip) for n in each.nodes} for each in (self, other))
        is_founder_of_another = len(ours) == 1 < len(theirs)
        return self.cluster == other.cluster and bool(ours & theirs) and not is_founder_of_another

    def __str__(self) -> str:
        return f"{self.cluster} ({listed((node.name for node in self.nodes), 3)})"
