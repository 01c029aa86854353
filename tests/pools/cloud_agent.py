"""An agent whose cloud is an object of the test's. POST /v1/spec gives it one without any Ray."""

import asyncio
import os
import sys
from multiprocessing.managers import BaseManager

from aiohttp import web

from nodeagent.api.routes import Route
from nodeagent.cloud.records import CloudError
from nodeagent.errors import Refusal
from nodeagent.main import main
from nodeagent.pools.cloud_commands import SetCloud
from nodeagent.pools.cloud_launcher import HeadsAccess
from nodeagent.pools.routes import PoolRoutes
from tests.pools.cloud_harness import SHAPES, cloud_spec

KEY = b"test"


class Line(BaseManager):
    pass


class Account:
    def __init__(self, path):
        Line.register("cloud")
        line = Line(path, KEY)
        line.connect()
        self._cloud = line.cloud()

    def call(self, method, *arguments):
        try:
            return self._cloud.call(os.getpid(), method, arguments)
        except Refusal as refusal:
            raise CloudError(refusal.code, refusal.message) from None

    def __getattr__(self, method):
        return lambda *arguments: self.call(method, *arguments)


def run(path):
    async def join(access, spec, instance, step):
        step("installing the package")
        await asyncio.to_thread(Account(path).join, instance, await access.token())

    def routes(self, own=PoolRoutes.routes):
        async def put(request):
            keys = await request.json()
            command = SetCloud(cloud_spec(**keys["spec"]), SHAPES, keys["idle_timeout"])
            await self._services().cluster.submit(command)
            return web.json_response({})

        return [*own(self), Route("POST", "/v1/spec", SetCloud.PERMISSION, put)]

    HeadsAccess.account, HeadsAccess.join = lambda access, spec: Account(path), join
    PoolRoutes.routes = routes
    main()


if __name__ == "__main__":
    run(sys.argv.pop(1))
