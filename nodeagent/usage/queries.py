"""The question that `usage` asks of the ledger, and how a voter answers it."""

import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from nodeagent import clock
from nodeagent.cluster.freshness import known_until
from nodeagent.daemon.calls import Service
from nodeagent.daemon.cluster import Cluster
from nodeagent.daemon.driver import Driver
from nodeagent.daemon.queries import LedgerQuery
from nodeagent.errors import Refusal
from nodeagent.net.streams import LinkError
from nodeagent.usage import figures
from nodeagent.usage.figures import OwnerUsage, UsageSeries

_NOT_YET = (
    "GPU time is counted once every agent is upgraded; `nodeagentctl status` names those that "
    "are not."
)


@dataclass(frozen=True, slots=True)
class GetUsage(LedgerQuery):
    since: float = 0.0
    ago: float | None = None
    """In place of `since`, so that the asking host's clock does not matter."""
    as_series: bool = False


@dataclass(frozen=True, slots=True)
class UsageAnswer:
    counted_since: float
    as_of: float | None = None
    """None while the leader vouches for it. Otherwise the count ends then."""
    owners: tuple[OwnerUsage, ...] = ()
    series: UsageSeries | None = None


USAGE = Service("usage", GetUsage, UsageAnswer)


async def ask_usage(cluster: Cluster, query: GetUsage) -> UsageAnswer:
    try:
        (answer,) = await cluster.query(USAGE, query)
    except LinkError:
        overview = await cluster.overview(with_work=False) or cluster.peers.last_overview
        if overview.level < 2:
            raise Refusal("agent_too_old", _NOT_YET) from None
        raise
    return answer


async def answer_usage(driver: Driver, query: GetUsage) -> AsyncGenerator[UsageAnswer, None]:
    node = query.answerer(driver.node)
    state, now = node.replica.state, time.time()
    if (began_at := state.accounts.began_at) is None:
        raise Refusal("agent_too_old", _NOT_YET)
    since = query.since if query.ago is None else now - query.ago
    as_of = known_until(node, clock.now(), now)
    if query.as_series:
        yield UsageAnswer(began_at, as_of, series=figures.series(state, since, as_of or now))
    else:
        unrecorded = node.leader.idle.meter.unrecorded() if node.leader else {}
        owners = figures.totals(state.accounts, unrecorded, since, as_of or now)
        yield UsageAnswer(began_at, as_of, owners)
