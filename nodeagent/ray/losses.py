"""Deciding when it is safe to tell Ray that a host is lost."""

from nodeagent.daemon.feature import FeatureContext
from nodeagent.exec.racing import for_ever
from nodeagent.ray.folder import RayFolder


async def watch_losses(context: FeatureContext, folder: RayFolder) -> None:
    await for_ever()
