"""A cloud's pools with real agents on loopback. Each instance is an agent, and no more."""

import contextlib
import json
import sys
import tempfile
import threading

import pytest

from nodeagent.client.connection import route
from nodeagent.demo.cluster import end_jobs_under
from nodeagent.errors import Refusal
from tests.agents.rig import Agent, assert_refused, free_port
from tests.agents.test_permissions import call_as_nobody
from tests.pools.cloud_agent import KEY, Line
from tests.pools.cloud_harness import DENIED, SHAPES, FakeCloud
from tests.waiting import wait_for

pytestmark = pytest.mark.variant


class AgentCloud(FakeCloud):
    def __init__(self, cluster, path):
        super().__init__()
        self.agents, self.calls, self.answers = {}, [], threading.Event()
        self.answers.set()
        self._cluster, self._path, self._lock = cluster, path, threading.RLock()

    def call(self, pid, method, arguments):
        self.calls.append((pid, method))
        if method == "join":
            return self.join(*arguments)
        with self._lock:
            if method == "stop":
                return self.stop(*arguments[0], arguments[1])
            work = {"instances": self.listing, "start": self.start, "close": lambda: None}
            result = work[method](*arguments)
        if method == "start":
            self.answers.wait(120)
        return result

    def boot(self, instance):
        with self._lock:
            if (agent := self.agents.get(instance.id)) is None:
                agent = self.agents[instance.id] = Agent(
                    instance.host,
                    self._cluster.folder / instance.id,
                    f"{instance.private_ip}:{free_port(instance.private_ip)}",
                    gpus=SHAPES[instance.node_type].gpus,
                    head_priority=int(instance.node_type == "head"),
                )
                self._cluster.agents.append(agent)
                agent.program = (sys.executable, "-m", "tests.pools.cloud_agent", self._path)
            if agent.process is None or agent.process.poll() is not None:
                agent.launch()
        agent.await_socket()
        return agent

    def join(self, instance, token):
        self.boot(instance).client.post(route("join"), {"token": token})

    def end(self, instance, terminate=True):
        with self._lock:
            if agent := self.agents.get(instance):
                agent.kill()
                end_jobs_under(agent.state)
            super().end(instance, terminate)

    def form(self, heads):
        agents = [self.boot(self.add(f"head-{number + 1}", "up")) for number in range(heads)]
        token = agents[0].client.post(route("init"), {"name": "test"})["token"]
        for agent in agents[1:]:
            agent.client.post(route("join"), {"token": token})
        self._cluster.await_health()
        return agents


@pytest.fixture
def cloud(cluster):
    def serve():
        while True:
            try:
                connection = server.listener.accept()
            except OSError:
                return
            threading.Thread(target=server.handle_request, args=[connection], daemon=True).start()

    with tempfile.TemporaryDirectory() as folder:
        cloud = AgentCloud(cluster, f"{folder}/cloud")
        Line.register("cloud", lambda: cloud, exposed=["call"])
        server = Line(f"{folder}/cloud", KEY).get_server()
        server.stop_event = threading.Event()
        threading.Thread(target=serve, daemon=True).start()
        with contextlib.closing(server.listener):
            yield cloud
            for instance in list(cloud.agents):
                cloud.end(instance)
            cloud.answers.set()
            server.stop_event.set()


def set_cloud(agent, idle_timeout=3600.0, **spec):
    agent.client.post(route("spec"), {"spec": spec, "idle_timeout": idle_timeout})


def pool_of(agent, name):
    return next(pool for pool in agent.status()["pools"] if pool["name"] == name)


def test_a_refusal_is_quoted_to_everyone_and_a_stopped_instance_returns_after_a_rotation(cloud):
    (head,) = cloud.form(1)
    with pytest.raises(Refusal, match="has no cloud"):
        head.client.get(route("cloud"))
    cloud.refusals["large"] = DENIED
    set_cloud(head, large=300)
    job = head.submit("true", gpus=4, array=5)
    wait_for(lambda: "pool_failing" in head.problems(), "the refusal to show")
    head.await_job(job, lambda it: "You may not run" in it["reason"]["message"])
    texts = [head.ctl(*words) for words in (["status"], ["events"], ["pool", "show", "large"])]
    texts.append(call_as_nobody(head, "GET", "/v1/status")[1]["problems"][0]["message"])
    assert all("You may not run instances" in " ".join(text.split()) for text in texts)
    assert "large-300" not in texts[2] and texts[1].count("UnauthorizedOperation") == 1
    assert_refused(head.try_ctl("pool", "remove", "large"), "`down`")
    head.ctl("cancel", job)

    cloud.refusals.clear()
    set_cloud(head, large=1, idle_timeout=0.0)
    head.await_state(head.submit("true", gpus=4), "succeeded", 120)
    wait_for(lambda: pool_of(head, "large")["off"] == 1, "the idle host to stop", 120)
    assert cloud.running() == ["head-1"]
    head.try_ctl("key", "rotate")
    head.start_sleeper(gpus=4)
    assert list(cloud.agents) == ["i-1", "i-2"] and "i-2" in head.ctl("pool", "show", "large")

    cloud.refusals["list"] = DENIED
    cloud.end("i-2")
    told = wait_for(lambda: head.problems().get("cloud_unlisted"), "the failed listing", 60)
    assert "You may not run" in told and " old" in told and head.node("large-1")
    answers = [head.client.get(route(path)) for path in ("cloud", "status", "events")]
    assert answers[0]["launch_key"] == "public"
    everything = json.dumps(answers) + head.log.read_text()
    assert "private-half" not in everything and "a-secret-region" not in everything


def test_the_count_is_exact_after_a_head_is_lost_during_launches_and_a_worker_is_taken(cloud):
    heads = cloud.form(3)
    set_cloud(heads[0], head=3, small=4)
    wait_for(lambda: all(it["instance"] for it in pool_of(heads[0], "head")["hosts"]), "the ids")
    first = next(agent for agent in heads if agent.name == heads[0].await_head()["name"])
    second, witness = (agent for agent in heads if agent is not first)
    assert {pid for pid, _ in cloud.calls} == {first.process.pid}
    first.ctl("head", "move", second.name)
    wait_for(lambda: (first.process.pid, "close") in cloud.calls, "the old head to hang up")

    cloud.answers.clear()
    job = witness.submit("exec sleep 600", gpus=1, array=2, retries=1)
    wait_for(lambda: len(cloud.starts) == 2, "the launches")
    cloud.end(next(key for key, agent in cloud.agents.items() if agent is second))
    cloud.answers.set()

    def tasks():
        running = (it for it in witness.job(job)["tasks"] if it["state"] == "running")
        return [task["node"] for task in running]

    wait_for(lambda: len(tasks()) == 2, "both tasks to run", 120)
    taken = next(it for it in pool_of(witness, "small")["hosts"] if it["name"] == tasks()[0])
    cloud.end(taken["instance"])
    wait_for(lambda: f"its instance {taken['instance']}." in witness.ctl("events"), "the loss", 120)
    wait_for(lambda: len(tasks()) == 2 and not witness.problems(), "all to be well", 120)
    assert cloud.running() == ["head-1", "head-2", "head-3", *sorted(tasks())]
    assert sorted(cloud.starts) == sorted([second.name, "small-1", "small-2", taken["name"]])
    assert [it["name"] for it in witness.status()["nodes"] if it["voter"]] == cloud.running()[:3]

    cloud.answers.clear()
    witness.submit("true", gpus=1)
    wait_for(lambda: len(cloud.starts) == 5, "one more launch")
    threading.Timer(1, cloud.answers.set).start()
    assert witness.client.call("DELETE", route("cloud"))["unanswered"] == []
    assert cloud.answers.is_set() and not witness.status()["cloud"]["launching"]
