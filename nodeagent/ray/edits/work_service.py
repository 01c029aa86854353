"""What a host with a worker answers when the leader asks what is running in Ray."""

import asyncio
import os
from collections.abc import AsyncGenerator
from dataclasses import replace
from pathlib import Path

from nodeagent import linux_calls
from nodeagent.codec import Codec
from nodeagent.errors import Refusal
from nodeagent.exec.progress import decode_json
from nodeagent.ray.edits.queries import GetWork, RayWork
from nodeagent.ray.folder import RayFolder

_WORK: Codec[tuple[RayWork, ...]] = Codec(tuple[RayWork, ...])
_LISTER = Path(__file__).parents[1] / "parts/inside/list_work.py"
_MOST_BYTES = 8 * 2**20
_LONGEST_NAME = 200


async def list_work(folder: RayFolder, question: GetWork) -> AsyncGenerator[RayWork, None]:
    from nodeagent.ray.parts.draining import run_python

    # As text, since a worker from before an upgrade has no copy of it.
    program = await asyncio.to_thread(_LISTER.read_text)
    with open(linux_calls.memfd_create("ray-work"), "rb") as output:
        cluster = folder.cluster(question.instance)
        await run_python(cluster, question.token, output.fileno(), "-c", program)
        printed = os.pread(output.fileno(), _MOST_BYTES, 0)
    for line in printed.splitlines():
        if (work := decode_json(line, _WORK)) is not None:
            for each in work:
                yield replace(each, what=each.what[:_LONGEST_NAME])
            return
    raise Refusal("ray_silent", "Ray has not listed its work.")
