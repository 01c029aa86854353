"""Setting a scene and clearing it through the API, which spares starting nodeagentctl."""

import contextlib

from nodeagent.client.connection import route
from tests.agents.rig import Cluster


@contextlib.contextmanager
def formed(folder, count, **options):
    cluster = Cluster(folder, forked=True)
    try:
        yield cluster.form(count, **options)
    finally:
        cluster.close()


def cancel(agent, *jobs):
    for job in jobs:
        agent.client.post(route("jobs", job, "cancel"))
    for job in jobs:
        agent.await_state(job, "cancelled")
