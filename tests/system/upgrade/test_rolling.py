"""A cluster of the last release, with all kinds of work, is upgraded one host at a time."""

import contextlib
import json
from pathlib import Path

import pytest

from nodeagent.client.connection import route
from nodeagent.levels import LEVEL
from nodeagent.state.cluster_state import HISTORY_ATTEMPTS
from tests import release
from tests.agents.rack import Rack
from tests.agents.rig import is_running
from tests.system.upgrade.rig import finish
from tests.waiting import wait_for

SLEEP = "echo $$; exec sleep 3600"
NEVER = "1h"
"""For `lost_after`, since a busy machine may take long to restart an agent."""


def level_of(state):
    return state["state"].get("level", 1)


def includes(now, before):
    """A later release may add keys to an answer."""
    if isinstance(before, dict):
        return all(key in now and includes(now[key], value) for key, value in before.items())
    if isinstance(before, list):
        return len(now) == len(before) and all(map(includes, now, before))
    return now == before


class Work:
    """Jobs that the old release took, and all that it said about them."""

    def __init__(self, cluster, rack):
        self.cluster, self.rack, self._go = cluster, rack, cluster.folder / "go"
        self._code = cluster.folder / "code"
        self._code.mkdir()
        (self._code / "input").write_text("weights\n")
        first = cluster[0]
        first.client.post(route("caps"), {"owner": "alice", "gpus": 4})
        first.client.post(route("caps"), {"owner": None, "gpus": 1})
        self.with_result = self._upload("cp input model.pt; pwd", "--node", "n2")
        retried = "echo try $NODEAGENT_ATTEMPT; test $NODEAGENT_ATTEMPT = 2"
        self.retried = first.submit(retried, retries=1)
        finished = {
            self.with_result: "succeeded",
            self.retried: "succeeded",
            first.submit("echo rank $NODEAGENT_TASK", nodes=3): "succeeded",
            first.submit("seq 20000; exit 3", node="n1"): "failed",
        }
        script = f"echo $$; until [ -e {self._go} ]; do sleep 0.5; done; tee late < input"
        self.outlasting = self._upload(script, "--node", "n1")
        self.running = [
            self.outlasting,
            first.submit(SLEEP, gpus=1),
            first.submit(SLEEP, retries=2, lost_after=NEVER),
            first.submit(SLEEP, nodes=3, hosts=["n1", "n2", "n3"], lost_after=NEVER),
            first.submit(SLEEP, service=True, name="web", replicas=3, lost_after=NEVER),
        ]
        self._pids = {job: self._pids_of(job, first) for job in self.running}
        self.waiting = self._upload("cat input", "--gpus", 1)
        first.await_job(self.waiting, lambda job: job["reason"]["code"] == "gpu_cap")
        self._records = {job: first.await_state(job, state) for job, state in finished.items()}
        for record in self._records.values():
            del record["revision"]
        self._logs = self._logs_of_finished(first)
        self._result = Path(first.output(self.with_result).strip(), "model.pt")
        self._events = first.client.get(route("events"))

    def _upload(self, script, *options):
        words = ("run", "-d", "--upload", self._code, *options, "--", "sh", "-c", script)
        return self.cluster.ctl(self.cluster[0], *words)

    def _pids_of(self, job, agent):
        def runs(view):
            return all(task["state"] == "running" for task in view["tasks"])

        def output(task):
            return wait_for(lambda: agent.output(job, task=task["rank"]), "a pid")

        tasks = agent.await_job(job, runs)["tasks"]
        return [(task["node"], task["attempt"], int(output(task))) for task in tasks]

    def _logs_of_finished(self, agent):
        return {
            (job, task["rank"], attempt): agent.output(job, task=task["rank"], attempt=attempt)
            for job, record in self._records.items()
            for task in record["tasks"]
            for attempt in range(1, task["attempt"] + 1)
        }

    def assert_untouched(self, agent):
        for job, tasks in self._pids.items():
            assert self._pids_of(job, agent) == tasks
            assert all(is_running(pid) and self.cluster.has_old_keeper(pid) for *_, pid in tasks)
        assert agent.job(self.waiting)["state"] == "pending"
        assert agent.status()["gpu_caps"] == {"alice": 4, "*": 1}
        assert (self.rack.told("start"), self.rack.told("stop")) == (["gpu-01"], [])
        self.rack.await_pool(ready=1, off=1, min=0, max=2)
        self.assert_history_kept(agent)

    def assert_history_kept(self, agent):
        for job, record in self._records.items():
            assert includes(agent.job(job), record), (agent.job(job), record)
        assert self._logs_of_finished(agent) == self._logs
        assert self._logs[self.retried, 0, 1] == "try 1\n"
        assert self._result.read_text() == "weights\n"
        assert includes(agent.client.get(route("events"))[: len(self._events)], self._events)

    def assert_results_are_copied(self, agent):
        """One job ended before its host's upgrade, and the other after it."""
        for job, name in ((self.with_result, "model.pt"), (self.outlasting, "late")):
            self.cluster.ctl(agent, "cp", f"{job}:", copy := self.cluster.folder / job)
            assert (copy / name).read_text() == "weights\n"

    def push_out_of_the_ledger(self, agent):
        for _ in range(HISTORY_ATTEMPTS // 1000 + 1):
            array = agent.submit("true", array=1000, gpus=9)
            agent.client.post(route("jobs", array, "cancel"))

    def remove_result(self, agent):
        self.cluster.ctl(agent, "rm", self.with_result)
        assert not self._result.exists()

    def end(self, agent):
        """The old keepers are heard and obeyed, and what waited gets its upload."""
        self._go.touch()
        agent.await_state(self.outlasting, "succeeded")
        assert agent.output(self.outlasting).endswith("\nweights\n")
        agent.client.post(route("caps"), {"owner": None, "gpus": None})
        assert agent.await_state(self.waiting, "succeeded", 120)["tasks"][0]["node"] == "gpu-02"
        assert agent.output(self.waiting) == "weights\n"
        self.cluster.ctl(agent, "cancel", *self.running[1:])
        for job in self.running[1:]:
            agent.await_state(job, "cancelled")
        assert not any(is_running(pid) for tasks in self._pids.values() for *_, pid in tasks)


def use(cluster, here, there):
    """Through one host's agent and nodeagentctl, with jobs that run on the other host."""
    run = ("run", "--node", there.name)
    script = "echo $NODEAGENT_NODE > result; cat result; exit 7"
    upload = ("--upload", cluster.folder / "code")
    assert cluster.ctl(here, *run, *upload, "--", "sh", "-c", script, code=7) == there.name
    job = cluster.ctl(here, *run, "-d", "--retries", 1, "--", "sh", "-c", SLEEP)
    with cluster.spawn_ctl(here, "logs", "-f", job) as following:
        pid = int(following.stdout.readline())
        assert cluster.has_old_keeper(pid) == cluster.is_old(there)
        cluster.ctl(here, "cancel", job)
        finish(following)
    there.await_state(job, "cancelled")
    assert not is_running(pid)
    return job


@pytest.mark.timeout(900)
def test_an_upgrade_host_by_host_stops_no_job_and_loses_nothing(cluster):
    n1, n2, n3 = voters = cluster.form(3, init={"lease": "10s"})[:]
    with contextlib.closing(Rack(cluster, 2, gpus=1)) as rack:
        rack.apply(shape={"gpus": 1}, min=1, lost_after=NEVER)
        rack.await_pool(ready=1)
        # With a minimum, the pool would start its other host if this one were slow to restart.
        rack.apply(shape={"gpus": 1}, idle_timeout=NEVER, lost_after=NEVER)
        members = [*voters, pooled := rack.agents["gpu-01"]]
        work = Work(cluster, rack)

        def check(leader, old, new):
            cluster.await_health(members)
            cluster.lead_from(leader, members)
            job = use(cluster, old, new)
            removal = new.client.call("DELETE", route("jobs", job, "results"))
            assert "needs a newer nodeagent" in removal["problems"][-1]
            use(cluster, new, old)
            work.assert_untouched(new if leader is old else old)
            state = cluster.agreed_state(voters)
            assert level_of(state) == release.LEVEL
            assert {work.waiting, *work.running} < {job["id"] for job in state["state"]["jobs"]}

        cluster.lead_from(n2, members)
        cluster.upgrade(n1)
        check(leader=n2, old=n2, new=n1)
        check(leader=n1, old=n3, new=n1)
        cluster.upgrade(n2)
        check(leader=n3, old=n3, new=n2)
        # The leader itself, while a job's log is followed through an agent of the new release.
        with cluster.spawn_ctl(n2, "logs", "-f", work.outlasting) as following:
            pid = following.stdout.readline()
            cluster.upgrade(n3)
            check(leader=n2, old=pooled, new=n3)
            cluster.assert_old_release_agrees(n2)

            cluster.upgrade(pooled, rack.running()[pooled.name])
            cluster.await_health(members)
            wait_for(lambda: level_of(cluster.agreed_state(voters)) == LEVEL, "the level to rise")
            work.assert_untouched(pooled)
            # The pool's other host was off, so it comes up with the old release.
            work.end(n1)
            assert pid.strip().isdecimal() and finish(following) == "weights"
        work.assert_history_kept(rack.agents["gpu-02"])
        listed = json.loads(cluster.ctl(rack.agents["gpu-02"], "jobs", "--json"))
        assert {work.with_result, work.waiting} < {job["id"] for job in listed}

        work.push_out_of_the_ledger(n1)
        in_ledger = {job["id"] for job in cluster.agreed_state(voters)["state"]["jobs"]}
        assert work.with_result not in in_ledger
        work.assert_history_kept(n3)
        work.assert_results_are_copied(n3)
        work.remove_result(n3)
        cluster.agreed_state(voters)
