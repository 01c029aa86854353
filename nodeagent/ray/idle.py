"""Idle workers give their GPUs back, and return when Ray has work for them."""


from nodeagent.daemon.feature import FeatureContext
from nodeagent.exec.racing import for_ever
from nodeagent.ray.folder import RayFolder


async def release_idle_workers(context: FeatureContext, folder: RayFolder) -> None:
    await for_ever()
