"""Which host's cluster the others join, decided from what is known of the hosts so far.

1. A cluster that already runs this Ray cluster is the one.
2. Otherwise the hosts get a moment to say whether they are in a cluster. One that is slow is not
   waited for, unless it is the head's, or so many are slow that a second cluster might be founded.
3. Then it is the head's cluster, or else the one that holds most of the hosts. Unless it is the
   head's, a cluster that runs another Ray cluster is someone else's.
4. With none, the head's host founds one, or the first good host if the head's is failing or slow.
"""

from collections.abc import Sequence
from dataclasses import dataclass

WAIT_FOR_HOSTS = 3.0
WAIT_FOR_HEAD = 30.0


@dataclass(frozen=True, slots=True)
class HostObservation:
    host: str
    failed: bool = False
    is_fresh: bool = False
    """It had no nodeagent, and so is in no cluster."""
    node: str | None = None
    """Its name, once its agent has answered."""
    peers: frozenset[str] = frozenset()
    """The nodes of its cluster, itself among them. Empty when it is in none."""
    rays: tuple[str, ...] = ()
    """The names of the Ray clusters that run there."""


def choose_seed(
    name: str, hosts: Sequence[HostObservation], waited: float
) -> HostObservation | None:
    """The head's host comes first. `waited` counts from when the first agent answered."""
    head = hosts[0]
    answering = [host for host in hosts if host.node and not host.failed]
    if ours := [host for host in answering if name in host.rays]:
        return ours[0]
    members = [host for host in answering if host.peers and (host is head or not host.rays)]
    unanswered = [host for host in hosts if not (host.failed or host.is_fresh or host.node)]
    head_is_late = not (head.failed or head.node) and waited < WAIT_FOR_HEAD
    if unanswered and (waited < WAIT_FOR_HOSTS or (head in unanswered and head_is_late)):
        return None
    if head in members:
        return head
    if members:
        nodes = {host.node for host in members}
        return max(members, key=lambda host: len(host.peers & nodes))
    if head_is_late or len(unanswered) * 2 >= len(hosts):
        return None
    return next((host for host in answering if not host.peers), None)
