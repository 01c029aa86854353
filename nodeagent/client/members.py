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
        nodes = tuple(
            ClusterHost(str(node["id"]), str(node["name"]), str(node["ip"]), bool(node["up"]))
            for node in answer["nodes"]
        )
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

    def is_of(self, known: "ClusterMembers") -> bool:
        """Without ids, a name is no proof, as most clusters are called `default`.

        Nor is the host that answers, which may have moved, so some other must be in both.
        """
        if self.cluster_id and known.cluster_id:
            return self.cluster_id == known.cluster_id
        others = [node for node in known.nodes if node.name != self.node] or known.nodes
        here = {(node.name, node.ip) for node in self.nodes}
        return self.cluster == known.cluster and any((it.name, it.ip) in here for it in others)

    def __str__(self) -> str:
        return f"{self.cluster} ({listed((node.name for node in self.nodes), 3)})"
