"""Finding the log of an attempt that the ledger keeps only in brief."""

from dataclasses import replace

import pytest

from nodeagent.cluster.lookup import find_attempt
from nodeagent.errors import Refusal
from tests.schedule.harness import Cluster
from tests.schedule.test_job_stories import crash, work


def test_of_a_gangs_early_attempt_only_the_culprit_is_found_and_nothing_once_it_is_erased():
    cluster = Cluster(4, level=2)
    job, hosts = cluster.submit(nodes=2, gpus=8, retries=9), []
    for _ in range(7):
        work(cluster, job, 5)
        hosts.append(find_attempt(cluster.state.jobs[job], 1, None).host)
        crash(cluster, job, rank=1)
    record = cluster.state.jobs[job]
    assert record.tasks[1].attempts[0].key.number > 2
    assert [find_attempt(record, 1, number).host for number in range(1, 8)] == hosts
    for known, rank, number in (
        (record, 0, 1),
        (record, 1, 99),
        (replace(record, erased=True), 1, 1),
    ):
        with pytest.raises(Refusal, match="has no attempt"):
            find_attempt(known, rank, number)
