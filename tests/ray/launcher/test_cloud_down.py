"""`down` at moments that a real cluster cannot be held in. Its cloud, head and clock are ours."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from nodeagent.cloud.records import InstanceState
from nodeagent.errors import Refusal
from nodeagent.ray.launcher.cloud import down
from nodeagent.ray.launcher.cloud.survey import ClusterSurvey
from tests.ray.launcher.test_cloud_decisions import SPEC, instance


class Lab:
    def __init__(self):
        self.now, self.said, self.moved = 0.0, [], False
        self.listed = {"head-1": instance("head-1")}
        self.unanswered, self.appears_at, self.answered_at = [], float("inf"), float("inf")

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def instances(self):
        if self.now >= self.appears_at:
            self.listed.setdefault("gpu-1", replace(instance("gpu-1"), keeps_disk=False))
        return list(self.listed.values())

    def stop(self, instances, terminate):
        self.listed |= {it.host: replace(it, state=InstanceState.STOPPED) for it in instances}

    def call(self, method, target):
        self.now += 1
        return {"unanswered": self.unanswered if self.now < self.answered_at else []}

    def get(self, target):
        held = [{"name": "gpu-1"}] if "gpu-1" in self.listed else []
        return {"hosts": held, "silent": []} if "results" in target else []

    def post(self, target):
        self.moved = "move" in target
        return {"problems": []}

    def down(self, terminate=False):
        display = SimpleNamespace(remark=self.said.append, show=lambda *row: None)
        cloud, logins = SimpleNamespace(name="lab", spec=SPEC), SimpleNamespace(display=display)
        ending = down._Ending(cloud, self, logins, terminate, yes=False)
        found = SimpleNamespace(with_quorum=True, connection=lambda: self)
        is_up = self.listed["head-1"].state is InstanceState.RUNNING
        ending._survey = lambda listing: found if is_up else ClusterSurvey()
        ending.run()

    def on(self):
        return [it.host for it in self.listed.values() if it.is_on]


@pytest.fixture
def lab(monkeypatch):
    monkeypatch.setattr(down, "time", lab := Lab())
    monkeypatch.setattr("sys.stdin", None)
    return lab


def test_a_launch_that_the_cloud_lists_late_is_waited_for_and_ended(lab):
    lab.unanswered, lab.appears_at = ["gpu-1"], 60
    lab.down()
    assert "gpu-1" in lab.listed and not lab.on()
    assert lab.said.count("Waiting for the cloud to answer the launch of gpu-1.") == 1


def test_one_that_the_cloud_refuses_late_is_no_failure(lab):
    lab.unanswered, lab.answered_at = ["gpu-1"], 60
    lab.down()
    assert not lab.on()


def test_one_that_never_shows_fails_it_once_the_rest_is_ended(lab):
    lab.unanswered = ["gpu-1"]
    with pytest.raises(Refusal, match="launch of gpu-1, and may yet"):
        lab.down()
    assert not lab.on()


def test_results_are_moved_from_a_host_that_has_come_since_the_question(lab):
    lab.appears_at = 1
    lab.down()
    assert lab.moved and not lab.on()


def test_the_disk_of_a_head_that_is_starting_is_not_deleted_unasked(lab):
    lab.listed["head-1"] = instance("head-1", "pending")
    with pytest.raises(Refusal, match="results deleted"):
        lab.down(terminate=True)
    assert lab.on() == ["head-1"]
    lab.down()
    assert not lab.on()
