"""`python -m nodeagent.ray.parts PART`, with its orders in the environment."""

import asyncio
import importlib
import os
import sys

from nodeagent.ray.orders import VARIABLE, Part, unpack
from nodeagent.ray.parts.post import Post

_MODULES = {Part.REDIS: "redis_keeper"}


async def _main() -> int:
    orders = unpack(os.environ[VARIABLE])
    # Only its own part, since every host keeps several of these processes in memory.
    part = importlib.import_module(f"{__package__}.{_MODULES.get(orders.part, orders.part)}")
    if orders.part is Part.DRIVER:
        return int(await part.drive(orders.cluster, sys.argv[2:]))
    await part.serve(Post(orders))
    return 0


if __name__ == "__main__":
    sys.exit(asyncio.run(_main()))
