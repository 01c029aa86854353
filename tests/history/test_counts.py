"""How many jobs have ended, while the disk has yet to catch up."""

import asyncio

from nodeagent.daemon.history.local import History
from tests.schedule.harness import Cluster


def test_a_job_counts_before_it_is_written_and_only_once(tmp_path):
    cluster, history = Cluster(hosts=1, gpus=1), History(tmp_path / "history" / "a.db", "gpu-01")
    for _ in range(3):
        cluster.now += 1
        cluster.cancel(cluster.submit(gpus=9))
    first, *later = cluster.state.retired()
    asyncio.run(history.write(lambda store: store.apply([first])))
    history.take([first, *later, *later])
    assert history.counts_with_unwritten() == {"cancelled": 3}
