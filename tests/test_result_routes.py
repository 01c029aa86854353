"""Which folder a copy reads, with the hosts' answers made up."""

import asyncio
from types import SimpleNamespace

from aiohttp.test_utils import make_mocked_request

from nodeagent.api import requests
from nodeagent.api.results import ResultRoutes
from nodeagent.daemon.results import Access, FolderView, Located, Misses
from nodeagent.exec.transfer import Batch
from nodeagent.jobfile.arrays import array
from nodeagent.model.reports import Written
from tests.schedule.harness import Cluster, user


class Hosts:
    """Stands in for `Results`. The host of the job's last task is silent."""

    def __init__(self, view, attempts):
        self.view, self.attempts, self.ranks_read = view, attempts, []

    async def find_job(self, text, caller, permission):
        return Access(text, caller), self.view

    async def locate(self, question, job):
        *heard, silent = self.attempts
        found = [
            Located(SimpleNamespace(host=it.host), FolderView("folder", it.key, "alice"))
            for it in heard
            if question.rank in (None, it.key.rank)
        ]
        return found, Misses([silent.host])

    async def read(self, access, place, path, with_total):
        self.ranks_read.append(place.folder.key.rank)
        yield Batch(())


def test_a_sweep_from_1_gives_its_first_task_while_another_host_is_silent(monkeypatch):
    cluster = Cluster(hosts=2, gpus=1, level=2)
    job = cluster.submit(gpus=1, **array("1-2"))
    attempts = cluster.attempts(job)
    for attempt in attempts:
        cluster.end_attempt(attempt, results=Written(3, 1000))
    hosts = Hosts(cluster.view(job), attempts)
    routes = ResultRoutes(SimpleNamespace(services=lambda: SimpleNamespace(results=hosts)))
    (files,) = (it for it in routes.routes() if it.method == "GET" and it.path.endswith("/files"))
    monkeypatch.setattr(requests, "caller", lambda request: user("alice"))

    async def copy():
        await files.handler(make_mocked_request("GET", "/", match_info={"job": job}))

    asyncio.run(copy())
    assert hosts.ranks_read == [1]
