"""The running work that an edit would end."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterable, Sequence

from nodeagent.daemon.calls import Calls
from nodeagent.errors import Refusal
from nodeagent.ray.config import ENDS_WORK, Part, config_of
from nodeagent.ray.edits.queries import WORK, GetWork, RayWork
from nodeagent.ray.reconcile import Reconciliation
from nodeagent.ray.record import Consent
from nodeagent.ray.report import RayReport
from nodeagent.state.cluster_state import ClusterState
from nodeagent.wording import listed

LISTED_WITHIN = 15.0
"""For each of two hosts. nodeagentctl waits 45 s for an answer."""
MOST_NAMED = 20


async def require_consent(
    state: ClusterState,
    calls: Calls,
    change: Reconciliation,
    report: RayReport,
    consent: Consent,
    why: str = "",
) -> None:
    """Unless no work would end. `why` is what a trial has found, where the files do not show it."""
    hosts = [state.hosts[node] for node in sorted(change.stopped_workers())]
    head, workers = change.stops_head(), listed(sorted(host.name for host in hosts), 8)
    stopped = " and ".join([f"Ray's worker on {workers}"] * bool(hosts) + ["Ray's head"] * head)
    question = f"This change stops {stopped}{why}. That would end:"
    up = [each.host for each in report.of(Part.WORKER) if each.ready]
    # A worker whose agent is away may well be at work.
    may_work = up or any(host.silent for host in hosts) or (head and report.head)
    if consent.to_all or question in consent.stops or not (stopped and may_work):
        return
    work = [
        f"job {key.job}, a driver on {host.name}"
        for host in hosts
        for key in state.live_on(host.id)
        if (config := config_of(state.jobs[key.job].spec.launch))
        if (config.part, config.cluster.instance) == (Part.DRIVER, change.cluster.instance)
    ]
    asked = [host.id for host in map(state.host_named, up) if host and report.head]
    in_ray = await _ask(calls, asked, GetWork(change.cluster.instance, change.cluster.token))
    # Nothing runs in a head that is down.
    if in_ray is None and (hosts or report.head):
        work.append("whatever Ray is running, which it could not list")
    work += ended(in_ray or (), {host.facts.ip for host in hosts}, head)
    if work:
        raise Refusal(ENDS_WORK, "\n  ".join([question, *_in_brief(work)]))


def ended(work: Iterable[RayWork], worker_ips: set[str], head: bool) -> list[str]:
    return [
        each.what
        for each in work
        if (head if each.on_head else each.ip in worker_ips) or (each.has_tasks and worker_ips)
    ]


async def _ask(calls: Calls, nodes: Sequence[str], question: GetWork) -> list[RayWork] | None:
    for node in nodes[:2]:
        with contextlib.suppress(Refusal, TimeoutError):
            async with asyncio.timeout(LISTED_WITHIN):
                return await calls.gather(node, WORK, question)
    return None


def _in_brief(work: Sequence[str]) -> list[str]:
    lines = [what if n == 1 else f"{what} ({n} times)" for what, n in Counter(work).items()]
    more = len(lines) - MOST_NAMED
    return lines if more <= 0 else [*lines[:MOST_NAMED], f"and {more} more"]
