"""This agent's part in another's `doctor`. What measures is loaded when it is first asked for."""

import asyncio
import importlib
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace

from nodeagent.daemon.calls import receive_promptly
from nodeagent.daemon.feature import Chore, Feature, FeatureContext
from nodeagent.doctor.records import ECHO, EXAMINE, WALL_CLOCK, Checkup, Examine
from nodeagent.exec.threads import Threads
from nodeagent.net.streams import Stream
from nodeagent.settings import Settings

_LOADER = Threads("doctor-import", 1)


class DoctorFeature(Feature):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def join(self, context: FeatureContext) -> Sequence[Chore]:
        self._executor, self._transport = context.executor, context.transport
        context.cluster.calls.serve(EXAMINE, self._examine)
        context.transport.serve(ECHO, _echo)
        return ()

    async def _examine(self, question: Examine) -> AsyncGenerator[Checkup, None]:
        for name in ("host", "paths"):  # An import reads the disk.
            await _LOADER(importlib.import_module, f"{__package__}.{name}")
        from nodeagent.doctor.host import examine_host
        from nodeagent.doctor.paths import try_paths

        checkup, paths = await asyncio.gather(
            examine_host(self._settings, self._executor),
            try_paths(self._transport, question.peers),
        )
        yield replace(checkup, paths=paths)


async def _echo(stream: Stream) -> None:
    while True:  # Until the other side hangs up, which raises.
        frame = await receive_promptly(stream)
        await stream.send(WALL_CLOCK.pack(time.time()) + frame)
