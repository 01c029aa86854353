"""`python -m nodeagent.ray.parts PART`, with its config in the environment."""

import asyncio
import importlib
import os
import sys

from nodeagent.ray.config import VARIABLE, Part, unpack
from nodeagent.ray.parts.context import PartContext

_MODULES = {Part.REDIS: "redis_replication"}


async def _main() -> int:
    config = unpack(os.environ[VARIABLE])
    # Only its own part, since every host keeps several of these processes in memory.
    part = importlib.import_module(f"{__package__}.{_MODULES.get(config.part, config.part)}")
    if config.part is Part.DRIVER:
        return int(await part.drive(config.cluster, sys.argv[2:]))
    context = PartContext(config)
    return await context.exit_code_of(part.serve(context))


if __name__ == "__main__":
    sys.exit(asyncio.run(_main()))
