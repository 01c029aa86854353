"""One port on every host that leads to a live proxy of Ray Serve."""

from nodeagent.exec.racing import for_ever
from nodeagent.ray.parts.context import PartContext


async def route_to_serve(context: PartContext) -> None:
    await for_ever()
