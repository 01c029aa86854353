"""Results and logs leave a pool's host before its disk goes. The tests play the machine's part."""

import os
import shutil

from nodeagent.client.connection import route
from nodeagent.demo.cluster import end_jobs_under
from nodeagent.errors import Refusal
from tests.agents.test_permissions import call_as_nobody
from tests.agents.test_results import TRAIN, WRITTEN, finished
from tests.exec.rig import files_in
from tests.waiting import wait_for

LONG_LOG = "".join(f"{number}\n" for number in range(1, 20_001))


class Machine:
    """The cluster's last agent, as the only host of a pool whose stop command deletes its disk."""

    def __init__(self, cluster):
        self._cluster, self.agent, self.name = cluster, cluster[-1], cluster[-1].name
        self.told_to_stop = cluster.folder / "stop"

    def apply(self, idle_timeout="1h", **keys):
        pool = {"name": "rented", "hosts": [self.name], "keeps_disk": False, "start": "true"}
        pool |= {"stop": f"touch {self.told_to_stop}", "idle_timeout": idle_timeout, **keys}
        self._cluster[0].client.post(route("pools"), pool)

    def vanish(self):
        self.agent.kill()
        end_jobs_under(self.agent.state)
        shutil.rmtree(self.agent.state)

    def end_when_told(self, witness):
        wait_for(self.told_to_stop.exists, "the stop command")
        self.vanish()
        # Nothing is missed for its silence.
        assert self.name not in witness.client.get(route("results"))["silent"]
        assert witness.client.post(route("results", "move"))["problems"] == []
        self.forget(witness)

    def forget(self, witness):
        """The pool would, but only once the host has been silent for a while."""
        try:
            witness.client.post(route("nodes", self.name, "forget"), {"force": True})
        except Refusal as refusal:
            assert refusal.code == "no_such_node"

    def replace(self, witness):
        self.apply()
        self.agent.start()
        self.agent.client.post(route("join"), witness.client.get(route("token")))
        wait_for(lambda: witness.status()["pools"][0]["ready"], "the new machine")


def holders(agent, job):
    return [it["node"] for it in agent.client.get(route("jobs", job, "results"))["results"]]


def test_results_and_logs_outlive_their_host(cluster, tmp_path):
    head, _ = cluster.form(2, eligible=1)
    machine = Machine(cluster)
    everywhere = head.submit("echo up; sleep 600", service=True, placement="every-node")
    job = finished(head, f"{TRAIN}; seq 20000", node="n2")
    short = finished(head, "mkdir empty; seq 2000", node="n2")
    timed = [head.output(it, timestamps=1) for it in (job, short)]
    (before,) = head.client.get(route("jobs", job, "results"))["results"]
    head.await_job(everywhere, lambda it: all(task["ready"] for task in it["tasks"]))

    machine.apply(idle_timeout="0s")
    machine.end_when_told(head)
    assert head.client.get(route("results"))["results"] == [before | {"node": "n1"}]
    assert head.output(job) == LONG_LOG
    (held,) = head.client.get(route("results", "hosts"))["hosts"]
    assert (held["name"], held["jobs"]) == ("n1", [job, short])
    assert [(it["folders"], it["logs"]) for it in held["owners"]] == [(1, 2)]

    head.ctl("cp", f"{job}:", tmp_path / "out")
    assert files_in(tmp_path / "out") == WRITTEN
    assert [head.output(it, timestamps=1) for it in (job, short)] == timed
    assert head.output(job, lines=2) == "19999\n20000\n"
    if os.geteuid() == 0:
        for method, part in (("GET", "files"), ("GET", "logs"), ("DELETE", "results")):
            assert call_as_nobody(head, method, f"/v1/jobs/{job}/{part}")[0] == 403
        assert call_as_nobody(head, "GET", "/v1/results")[1]["results"] == []

    assert head.client.call("DELETE", route("jobs", job, "results"))["nodes"] == ["n1"]
    assert not [*head.state.glob(f"work/{job}*"), *head.state.glob(f"exec/logs/{job}*")]
    assert head.output(job) == ""
