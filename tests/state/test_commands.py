"""A command is one class, and a feature's record one declaration."""

from dataclasses import dataclass

import pytest

from nodeagent import codec
from nodeagent.codec import Extension, Malformed, NotEncodable
from nodeagent.ledger.records import Entry, Snapshot
from nodeagent.model.permissions import admins
from nodeagent.state import job_commands
from nodeagent.state.batch import BatchedJob, SubmitMany
from nodeagent.state.command import Command
from nodeagent.state.host_commands import SetSilent
from nodeagent.state.replica import RECORD, SNAPSHOT, Record, Replica, SnapshotState
from tests.schedule.harness import Cluster, spec, user
from tests.sim.test_stories import settled


@pytest.fixture(autouse=True)
def forget_what_tests_declare(monkeypatch):
    monkeypatch.setattr(codec, "EXTENSIONS", {k: dict(v) for k, v in codec.EXTENSIONS.items()})
    before = dict(Command.members)
    yield
    Command.members.clear()
    Command.members.update(before)


def test_a_new_command_and_record_are_stored_applied_and_restored():
    notice = Extension(SnapshotState, "notice", str, "")

    @dataclass(frozen=True, slots=True)
    class SetNotice(Command):
        PERMISSION = admins("set the notice")
        text: str

        def apply(self, state, at):
            notice.put(state, self.text)

    replica = Replica(Snapshot())
    empty = SNAPSHOT.encode(replica.freeze())
    replica.apply(Entry(1, 1, RECORD.encode(Record(SetNotice("off at noon"), 0.0))))
    restored = Replica(Snapshot(state=SNAPSHOT.encode(replica.freeze())))
    assert notice.of(restored.state) == "off at noon"
    replica.apply(Entry(2, 1, RECORD.encode(Record(SetNotice(""), 0.0))))
    assert SNAPSHOT.encode(replica.freeze()) == empty


def test_a_command_needs_a_permission_an_effect_and_a_name_of_its_own():
    class Unfinished(Command):
        pass

    with pytest.raises(TypeError, match=r"PERMISSION.*apply"):
        Unfinished()
    with pytest.raises(NotEncodable, match="Cancel"):
        type("Cancel", (Command,), {})
    stored = RECORD.encode(Record(SetSilent("n1", None), 0.0))
    with pytest.raises(Malformed, match="unknown kind"):
        RECORD.decode(stored.replace(b"\xa9SetSilent", b"\xabHostCommand"))


def test_what_only_the_leader_may_propose_cannot_be_asked_for():
    world = settled(1, 1, 1)
    node = world.hosts[0].agent.node
    node.requests.add("asked", SetSilent(node.id, 1.0), world.timeline.now)
    (answer,) = node.step(world.timeline.now).answers
    assert answer.outcome.refusal.code == "forbidden"


def test_a_batch_that_the_queue_cannot_hold_takes_no_job(monkeypatch):
    monkeypatch.setattr(job_commands, "MAX_UNFINISHED_JOBS", {1: 2})
    cluster, jobs = Cluster(), tuple(BatchedJob(f"j{n}", spec()) for n in range(3))
    assert cluster.do(SubmitMany(user("ann"), jobs)).refusal.code == "queue_full"
    assert not cluster.state.jobs
    assert cluster.do(SubmitMany(user("ann"), jobs[:2])).action == "created"
    assert [(job.id, job.order) for job in cluster.state.jobs.values()] == [("j0", 1), ("j1", 2)]


def test_batches_that_arrive_together_count_towards_one_quota(monkeypatch):
    monkeypatch.setattr("nodeagent.state.quotas.MAX_JOBS_OF_AN_OWNER", 3)
    world = settled(1, 1, 1)
    node = world.hosts[0].agent.node
    for name in "ab":
        jobs = tuple(BatchedJob(f"{name}{n}", spec(node="nowhere")) for n in range(2))
        node.requests.add(name, SubmitMany(user("ann"), jobs), world.timeline.now)
    (answer,) = node.step(world.timeline.now).answers
    assert (answer.id, answer.outcome.refusal.code) == ("b", "queue_full")
