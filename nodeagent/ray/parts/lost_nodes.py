"""Telling Ray's head of raylets that are gone."""

from nodeagent.exec.racing import for_ever
from nodeagent.ray.parts.context import PartContext
from nodeagent.ray.parts.sandbox import Sandbox


async def sign_off_lost_nodes(context: PartContext, sandbox: Sandbox, python: str) -> None:
    await for_ever()
