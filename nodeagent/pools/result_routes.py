"""Routes that say which hosts hold whose results, and that move the pools' hosts' now."""

import asyncio
from dataclasses import asdict

from aiohttp import web

from nodeagent.api.routes import Route
from nodeagent.api.shapes import JsonObject
from nodeagent.daemon.cluster import Cluster
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.daemon.moves import Held
from nodeagent.errors import Refusal
from nodeagent.model.permissions import admins
from nodeagent.pools.results import MOVE_ALL, PLAN, GetMovePlan, Holder, look
from nodeagent.state.moves import MOVE_RESULTS
from nodeagent.wording import listed


class MoveRoutes:
    def __init__(self, enrolment: Enrolment) -> None:
        self._services = enrolment.services

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/v1/results/hosts", admins("see whose results hosts hold"), self._hosts),
            Route("POST", "/v1/results/move", MOVE_RESULTS, self._move),
        ]

    async def _hosts(self, request: web.Request) -> web.Response:
        return web.json_response(_as_json(await _look_at_all(self._services().cluster)))

    async def _move(self, request: web.Request) -> web.Response:
        cluster = self._services().cluster
        (plan,) = await cluster.query(PLAN, GetMovePlan())
        (failures,) = await cluster.calls.gather(cluster.node_id, MOVE_ALL, plan)
        found = await _look_at_all(cluster)
        problems = [
            f"{holder.name}'s results are not all moved: {why}."
            for holder, held in found.items()
            if holder.is_source and (why := _what_is_left(held, failures.by_node.get(holder.node)))
        ]
        return web.json_response(_as_json(found) | {"problems": problems})


async def _look_at_all(cluster: Cluster) -> dict[Holder, Held | None]:
    (plan,) = await cluster.query(PLAN, GetMovePlan())

    async def ask(holder: Holder) -> Held | None:
        try:
            return await look(cluster, holder, plan.only)
        except Refusal:
            return None

    holders = sorted(
        (it for it in plan.holders if not it.is_emptied), key=lambda holder: holder.name
    )
    return dict(zip(holders, await asyncio.gather(*map(ask, holders)), strict=True))


def _what_is_left(held: Held | None, failure: str | None) -> str | None:
    if held is None:
        return "it does not say what it holds"
    if held.shares:
        return failure or "some are being read"
    if held.containers:
        return f"some are only in {listed(held.containers, 3)}"
    if held.unsaved:
        return f"some of job {held.unsaved[0].job}'s files are only in its folders"
    return "a task has yet to end there" if held.unfinished else None


def _as_json(found: dict[Holder, Held | None]) -> JsonObject:
    hosts = [
        {
            "name": holder.name,
            "owners": [asdict(share) for share in held.shares],
            "containers": held.containers,
            "unsaved": [asdict(each) for each in held.unsaved],
            "jobs": held.jobs,
        }
        for holder, held in found.items()
        if held and (held.shares or held.containers or held.unsaved)
    ]
    return {"hosts": hosts, "silent": [holder.name for holder in found if found[holder] is None]}
