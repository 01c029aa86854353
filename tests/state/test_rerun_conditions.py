"""What a rerun waits for, as the leader answers it."""

import asyncio
from types import SimpleNamespace

import pytest

from nodeagent.daemon.sweep_queries import GetRerun, SweepQueries
from nodeagent.errors import Refusal
from nodeagent.state.job_commands import Submit
from tests.schedule.harness import ROOT, Cluster, user

ALICE = user("alice")


@pytest.fixture
def cluster():
    return Cluster(hosts=1, level=2)


def ask(cluster, job, by=ALICE):
    async def nothing_stored(reader):
        return []

    node = SimpleNamespace(leader=True, replica=SimpleNamespace(state=cluster.state))
    history = SimpleNamespace(unwritten={}, read=nothing_stored, is_being_erased=lambda job: False)
    queries = SweepQueries(SimpleNamespace(node=node), history)

    async def answer():
        return [each async for each in queries._rerun(GetRerun(job, by, ()))]

    return asyncio.run(answer())[0]


def rerun(cluster, job, by=ALICE):
    again = ask(cluster, job, by)
    return cluster.do(Submit(f"{job}+", again.owner, again.spec)).job


def awaited(cluster, job):
    return cluster.state.jobs[job].awaited


def refusal(cluster, job):
    with pytest.raises(Refusal) as caught:
        ask(cluster, job)
    assert caught.value.code == "cannot_rerun"
    return caught.value.message


@pytest.mark.parametrize("by", [ALICE, ROOT], ids=["owner", "admin"])
def test_steps_that_are_rerun_in_order_are_chained_again(cluster, by):
    prep = cluster.submit(name="prep")
    train = cluster.submit(name="train", after=(prep,))
    last = cluster.submit(after=(train,))
    cluster.end(prep, code=1)
    prep = rerun(cluster, prep, by)
    cluster.submit("root", name="prep")
    assert f"comes after {prep} (prep)," in ask(cluster, train, by).warnings[-1]
    train = rerun(cluster, train, by)
    last = rerun(cluster, last, by)
    assert (awaited(cluster, train), awaited(cluster, last)) == ((prep,), (train,))
    cluster.end(prep)
    assert cluster.attempts(train) and not cluster.attempts(last)


def test_only_what_was_never_met_is_kept(cluster):
    done, going, other = (cluster.submit() for _ in range(3))
    job = cluster.submit(after=(done, going), after_any=(other,))
    cluster.end(done)
    for _ in ("while it waits", "once it is cancelled"):
        spec = ask(cluster, job).spec
        assert (spec.after, spec.after_any) == ((going,), (other,))
        cluster.cancel(job)


def test_a_step_is_refused_until_the_one_before_is_rerun_and_has_not_failed_again(cluster):
    cluster.end(prep := cluster.submit(name="prep"), code=1)
    train = cluster.submit(after=(prep,))
    assert f"`nodeagentctl rerun {prep}`" in refusal(cluster, train)
    cluster.end(prep := rerun(cluster, prep), code=1)
    assert f"`nodeagentctl rerun {prep}`" in refusal(cluster, train)
    cluster.end(rerun(cluster, prep))
    assert cluster.attempts(rerun(cluster, train))


@pytest.mark.parametrize(
    ("owner", "name", "why"), [("alice", None, "has no name"), ("bob", "prep", "is not alice's")]
)
def test_a_failed_job_that_cannot_be_followed_is_named(cluster, owner, name, why):
    train = cluster.submit(after=(prep := cluster.submit(owner, name=name),))
    cluster.end(prep, code=1)
    cluster.submit(name="prep")
    message = refusal(cluster, train)
    assert f"after job {prep}" in message and why in message and "anew" in message
    del cluster.state.jobs[prep]
    assert f"{prep}, which is no longer in the history" in refusal(cluster, train)


def test_a_namesake_stands_for_one_failed_job_and_only_if_it_is_a_new_one(cluster):
    first, second, good = runs = tuple(cluster.submit(name="run") for _ in range(3))
    report = cluster.submit(after=runs)
    for job in runs:
        cluster.end(job, code=int(job != good))
    assert f"`nodeagentctl rerun {first}`" in refusal(cluster, report)
    rerun(cluster, first)
    assert "several jobs named run" in refusal(cluster, report)
    rerun(cluster, second)
    assert "several unfinished jobs" in refusal(cluster, report)


def test_a_cancelled_tidy_up_comes_after_the_rerun_of_its_step(cluster):
    train = cluster.submit(name="train", gpus=99)
    cluster.cancel(tidy := cluster.submit(after_any=(train,)))
    cluster.cancel(train)
    assert ask(cluster, tidy).spec.after_any == (train,)
    train = rerun(cluster, train)
    assert awaited(cluster, rerun(cluster, tidy)) == (train,)
