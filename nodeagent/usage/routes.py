"""The routes of `usage` and of the dashboard's charts."""

import time
from functools import partial

from aiohttp import web

from nodeagent import values
from nodeagent.api import requests
from nodeagent.api.routes import Route
from nodeagent.api.shapes import timestamp
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.model.permissions import ANYONE
from nodeagent.usage.queries import GetUsage, UsageAnswer, ask_usage

_HOUR = 3600


class UsageRoutes:
    def __init__(self, enrolment: Enrolment) -> None:
        self._services = enrolment.services

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/v1/usage", ANYONE, self._totals),
            Route("GET", "/v1/usage/series", ANYONE, self._series),
        ]

    async def _totals(self, request: web.Request) -> web.Response:
        answer = await self._ask(request, as_series=False)
        rows = [
            {
                "owner": each.owner,
                "gpu_hours": each.held / _HOUR,
                "idle_gpu_hours": None if each.idle is None else each.idle / _HOUR,
                "lost_gpu_hours": each.lost / _HOUR,
            }
            for each in answer.owners
        ]
        headers = {"Nodeagent-Counted-Since": answer.counted_since, "Nodeagent-As-Of": answer.as_of}
        return web.json_response(
            rows, headers={name: text for name, at in headers.items() if (text := timestamp(at))}
        )

    async def _series(self, request: web.Request) -> web.Response:
        answer = await self._ask(request, as_series=True)
        assert answer.series is not None
        owners = answer.series.owners.items()
        return web.json_response(
            {
                "start": timestamp(answer.series.start),
                "step_seconds": round(answer.series.step),
                "owners": {name: [round(mean, 6) for mean in means] for name, means in owners},
                "gpus": answer.series.gpus,
                "counted_since": timestamp(answer.counted_since),
                "as_of": timestamp(answer.as_of),
            }
        )

    async def _ask(self, request: web.Request, as_series: bool) -> UsageAnswer:
        now, given = time.time(), {"since": "1d" if as_series else None, **request.query}
        since = requests.field(given, "since", partial(values.moment, now=now))
        # A date means the same whenever it is read, and a duration does not.
        is_duration = since is not None and since != values.moment(given["since"], 0.0)
        ago = now - since if since is not None and is_duration else None
        return await ask_usage(self._services().cluster, GetUsage(since or 0.0, ago, as_series))
