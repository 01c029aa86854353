"""What this host answers the leader about Ray's load, and about ending an idle worker."""

import asyncio
from collections.abc import AsyncGenerator, Callable

from nodeagent import clock
from nodeagent.daemon.calls import Calls
from nodeagent.exec.progress import read_json
from nodeagent.ray import queries
from nodeagent.ray.config import Part
from nodeagent.ray.folder import RayFolder
from nodeagent.ray.load import LOAD_FILE, Load
from nodeagent.ray.queries import GetLoad, Release, Released

LOAD_GOOD_FOR = 15.0


class LoadService:
    def __init__(self, calls: Calls, folder: RayFolder, runs: Callable[[str, Part], bool]) -> None:
        """`runs` says whether that part of the cluster with that instance runs here."""
        self._folder, self._runs = folder, runs
        calls.serve(queries.LOAD, self._load)
        calls.serve(queries.RELEASE, self._release)

    async def _load(self, question: GetLoad) -> AsyncGenerator[Load, None]:
        load = None
        if self._runs(question.instance, Part.HEAD):
            path = self._folder.cluster(question.instance).load_file
            load = await asyncio.to_thread(read_json, path, LOAD_FILE)
        fresh = load is not None and 0 <= clock.now() - load.at < LOAD_GOOD_FOR
        yield load if load and fresh else Load(unknown="Ray's head has yet to report its load")

    async def _release(self, question: Release) -> AsyncGenerator[Released, None]:
        from nodeagent.ray.parts.draining import release_if_idle

        # With no worker here, Ray's word that it has one is merely old.
        running = self._runs(question.instance, Part.WORKER)
        folder = self._folder.cluster(question.instance)
        yield Released(not running or await release_if_idle(folder, question.token))
