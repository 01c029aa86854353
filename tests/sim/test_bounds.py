"""The leader's bounds on the queue."""

from dataclasses import replace

from nodeagent.model.spec import JobSpec
from nodeagent.state import quotas
from nodeagent.state.job_commands import Submit
from tests.sim.test_stories import FOR_EVER, settled
from tests.sim.users import OWNERS, ROOT, Submission

LARGE = JobSpec(replace(FOR_EVER, env={"BALLAST": "x" * 10_000}), node="nowhere")


def submit(world, owner):
    job = Submission(f"j{len(world.users.jobs)}", owner, LARGE, world.timeline.now)
    world.users.jobs[job.id] = job
    world.users.ask(Submit(job.id, owner, LARGE), job=job)
    world.timeline.run(0.5)
    return job


def test_the_queue_is_bounded_in_bytes_and_one_owner_cannot_fill_it(monkeypatch):
    monkeypatch.setattr(quotas, "MAX_BYTES_OF_AN_OWNER", 25_000)
    monkeypatch.setattr(quotas, "MAX_BYTES", 35_000)
    world, (ann, bob) = settled(1, 1, 1), OWNERS
    jobs = [submit(world, owner) for owner in (ann, ann, ann, bob, ROOT)]
    assert [job.refused for job in jobs] == [None, None, "queue_full", None, "queue_full"]
    world.users.cancel(jobs[0])
    world.timeline.run(0.5)
    assert submit(world, ann).accepted
