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
from nodeagent.ray.report import RayReport
from nodeagent.state.cluster_state import ClusterState
from nodeagent.wording import listed

LISTED_WITHIN = 30.0
MOST_NAMED = 20


async def require_no_work_ends(
    state: ClusterState, calls: Calls, change: Reconciliation, report: RayReport, why: str = ""
) -> None:
    """`why` is what a trial has found, where the files alone do not show it."""
    hosts = [state.hosts[node] for node in sorted(change.stopped_workers())]
    head = any(each.restarts for each in change.changes if each.config.part is Part.HEAD)
    up = [each.host for each in report.of(Part.WORKER) if each.ready]
    # A worker whose agent is away may well be at work.
    if not ((hosts or head) and (up or any(host.silent for host in hosts))):
        return
    work = [
        f"job {key.job}, a driver on {host.name}"
        for host in hosts
        for key in state.live_on(host.id)
        if (config := config_of(state.jobs[key.job].spec.launch))
        if (config.part, config.cluster.instance) == (Part.DRIVER, change.cluster.instance)
    ]
    asked = [host.id for host in map(state.host_named, up) if host]
    in_ray = await _ask(calls, asked, GetWork(change.cluster.instance, change.cluster.token))
    if in_ray is None:
        work.append("whatever Ray is running, which it could not list")
    work += ended(in_ray or (), {host.facts.ip for host in hosts}, head)
    if work:
        workers = f"Ray's worker on {listed(sorted(host.name for host in hosts), 8)}"
        stopped = " and ".join([workers] * bool(hosts) + ["Ray's head"] * head)
        lines = "".join(f"\n  {line}" for line in _in_brief(work))
        raise Refusal(ENDS_WORK, f"This change stops {stopped}{why}. That would end:{lines}")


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
