"""Lists of jobs from a voter that is alone."""

import time
from datetime import datetime

import pytest

from nodeagent.client.job_lists import PARTIAL, get_page


@pytest.mark.variant
def test_a_voter_that_restarts_alone_says_that_its_list_is_old_and_may_lack_jobs(cluster):
    survivor, other, _ = cluster.form(3)
    job = survivor.submit("true", node="nowhere")
    survivor.await_commit_of(other)
    for agent in cluster:
        agent.kill()
    lost_at = time.time()
    survivor.start()

    assert datetime.fromisoformat(survivor.job(job)["as_of"]).timestamp() < lost_at
    page = get_page(survivor.client, {"total": 1})
    assert page.partial and not page.counted_all and [it["id"] for it in page.jobs] == [job]
    assert PARTIAL in survivor.ctl("jobs")
    assert PARTIAL in survivor.try_ctl("jobs", "--json").stderr
    assert not get_page(survivor.client, {"state": "pending"}).partial
