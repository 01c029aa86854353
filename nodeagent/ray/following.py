"""Which hosts stand by for a cluster that follows the head.

It stands by on the head's host and wherever the lease is likely to go next. Those may be few, lost
or drained, and its file may name none of them. So its own hosts make up the number of copies of
Ray's state, when the file is applied and whenever one goes missing later.
"""

from collections.abc import Collection, Sequence

from nodeagent.model.hosts import Host

COPIES = 3


def follower_standbys(
    had: Sequence[str], likely: Sequence[str], own: Sequence[str], up: Collection[str], copies: int
) -> tuple[str, ...]:
    """`likely` begins with the head's host. `up` are the hosts that can keep a copy now."""

    def topped_up(chosen: list[str], spare: Sequence[str]) -> list[str]:
        others = [name for name in spare if name not in chosen]
        missing = max(0, copies - sum(name in up for name in chosen))
        chosen = chosen + [name for name in others if name in up][:missing]
        return chosen + [name for name in others if name not in up][: max(0, copies - len(chosen))]

    # A former standby is let go only where enough others already have the state.
    kept = topped_up([name for name in had if name in (*likely, *own)], had)
    shared = dict.fromkeys((*(name for name in had if name in kept), *likely))
    return tuple(topped_up(list(shared), own))


def replacement(
    standbys: Collection[str], own: Collection[str], hosts: Sequence[Host], pooled: Collection[str]
) -> Host | None:
    """For a copy that is missing. Never a pool's host, which would then stay switched on."""
    up = [host for host in hosts if host.in_service]
    if sum(host.allowed_by(standbys) for host in up) >= COPIES:
        return None
    fit = (host for host in up if host.facts.head_priority and host.name not in pooled)
    spare = (host for host in fit if host.allowed_by(own) and not host.allowed_by(standbys))
    return min(spare, key=lambda host: host.name, default=None)
