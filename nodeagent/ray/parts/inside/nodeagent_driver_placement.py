"""Which of Ray's nodes a plain job's driver should run on, if one of them has room."""

from __future__ import annotations

import asyncio
from typing import Any

ANSWERS_WITHIN = 1.0
_HEAD, _STANDBY = "node:__internal_head__", "nodeagent-standby"
_DEMANDS = ("num_cpus", "num_gpus", "memory", "resources", "label_selector")


async def answering(nodes: list[Any]) -> list[Any]:
    """Of `ray.nodes()`. Ray counts a lost host for a while, and fails a job that it sends there."""

    async def answers(node: Any) -> bool:
        connecting = asyncio.open_connection(node["NodeManagerAddress"], node["NodeManagerPort"])
        try:
            _, writer = await asyncio.wait_for(connecting, ANSWERS_WITHIN)  # noqa: TID251 - 3.8
        except (OSError, asyncio.TimeoutError):  # noqa: UP041 - Python 3.8
            return False
        writer.close()
        return True

    alive = [node for node in nodes if node["Alive"]]
    answered = await asyncio.gather(*map(answers, alive))
    return [node for number, node in enumerate(alive) if answered[number]]


def preferred_nodes(nodes: list[Any], head_ip: str, options: dict[str, Any]) -> list[Any]:
    """`options` are those of the job's supervisor."""
    workers = [node for node in nodes if _HEAD not in node["Resources"]]
    elsewhere = [node for node in workers if node["NodeManagerAddress"] != head_ip]
    # Ray knows only one preference. When those nodes are full, it takes any.
    if any(options.get(name) for name in _DEMANDS):
        return elsewhere or workers
    return [node for node in elsewhere if _STANDBY not in node["Labels"]] or elsewhere or workers
