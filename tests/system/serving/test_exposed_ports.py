"""A service's port on every host, under steady requests from a machine that has no agent.

The scenes share one cluster. The last one cuts a host's power.
"""

import itertools
import json
import os
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nodeagent.client.connection import route
from tests.agents.rig import Cluster, lines_of
from tests.system.conftest import require
from tests.system.serving.load import Load, await_port, get
from tests.system.testbed import BUSYBOX, Network
from tests.waiting import wait_for

SERVER = Path(__file__).with_name("model_server.py")
PORT = 8080


@pytest.fixture(scope="module")
def network():
    require("ip", "nft", "nsenter")
    with Network() as network:
        yield network


@pytest.fixture(scope="module")
def cluster(network, tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("serving"))
    try:
        # The metrics' usual port is next to the agent's, and the proxies must keep clear of it.
        yield cluster.form(hosts=network.add_hosts(3), metrics_bind="0.0.0.0")
    finally:
        cluster.close()


@pytest.fixture(scope="module")
def caller(network):
    return network.add_host("caller")


class Service:
    def __init__(self, agent, folder):
        self.agent, self.log, self.id = agent, folder / "requests", None

    def keys(self, version, env=(), port=PORT, **keys):
        env = {"VERSION": version, "LOG": str(self.log), **dict(env)}
        command = [sys.executable, "-IS", str(SERVER), "8000"]
        usual = {"name": "web", "service": True, "command": command, "expose": f"{port}:8000"}
        return usual | {"env": env} | keys

    def apply(self, version, **keys):
        self.id = self.agent.client.post(route("apply"), self.keys(version, **keys))["id"]

    def await_ready(self, copies):
        def is_settled(job):
            return not job["updating"] and [it["ready"] for it in job["tasks"]] == [True] * copies

        return self.agent.await_job(self.id, is_settled, "every copy to be ready", 120)

    def await_reason(self, words):
        self.agent.await_job(self.id, lambda it: words in (it["reason"] or {}).get("message", ""))

    def await_requests(self, count, seconds):
        """Of those that take so long."""
        mark = f"{seconds}s-"
        wait_for(lambda: sum(it.startswith(mark) for it in self.received()) >= count, "requests")

    def received(self):
        """By each request's id, the host that it reached. None has reached a copy twice."""
        lines = [line.split() for line in lines_of(self.log)]
        assert len(dict(lines)) == len(lines)
        return dict(lines)


@pytest.fixture
def service(cluster, tmp_path):
    service = Service(cluster[0], tmp_path)
    yield service
    service.agent.client.post(route("jobs", service.id, "cancel"), {})
    for agent in cluster:
        wait_for(lambda it=agent: not proxies_of(it), "the proxy to go with the service")
    if all(agent.host.powered for agent in cluster):
        service.agent.await_state(service.id, "cancelled")


def proxies_of(agent):
    def is_proxy(pid):
        try:
            return b"expose/proxy" in Path(f"/proc/{pid}/cmdline").read_bytes()
        except OSError:
            return False

    return list(filter(is_proxy, agent.host.pids())) if agent.host.powered else []


def the_proxy_of(agent):
    """The process that started it may take a moment to go."""
    return wait_for(lambda: len(pids := proxies_of(agent)) == 1 and pids[0], "one proxy")


def await_ports(caller, agents, port=PORT):
    await_port(caller, hosts := [agent.host for agent in agents], port)
    return hosts


def test_rolling_updates_of_one_replica_and_of_three_fail_no_request(cluster, caller, service):
    assert not any(map(proxies_of, cluster))
    service.apply("1")
    with Load(caller, [it.host for it in cluster], PORT) as load, ThreadPoolExecutor() as pool:
        load.await_copies("1", 1)
        slow = pool.submit(get, caller, cluster[1].host, PORT, 3)
        service.await_requests(1, seconds=3)
        service.apply("2")
        service.await_ready(1)
        assert (slow.result().error, slow.result().version) == (None, "1")
        # With one host and one port the old copy must stop first, and the gap is hidden.
        only = service.await_ready(1)["tasks"][0]["node"]
        service.apply("3", node=only)
        load.await_copies("3", 1)
        service.apply("4", replicas=3)
        service.await_ready(3)
        load.await_copies("4", 3)
        service.apply("5", replicas=3)
        service.await_ready(3)
        load.await_copies("5", 3)
    assert (load.failures, load.reconnections) == ([], 0)
    assert len(service.received()) == len(load.calls) + 1


def test_the_port_outlives_agents_and_its_own_proxy(cluster, caller, service):
    first, second, third = cluster
    service.apply("1", node=second.name)
    hosts = await_ports(caller, cluster)
    proxy = the_proxy_of(first)
    status = Path(f"/proc/{proxy}/status").read_text()
    assert "Uid:\t65534\t65534\t65534" in status and "CapPrm:\t0000000000000400" in status
    os.kill(proxy, signal.SIGKILL)
    wait_for(lambda: proxies_of(first) not in ([], [proxy]), "another proxy")
    await_ports(caller, cluster)
    proxies = [[the_proxy_of(agent)] for agent in cluster]
    with Load(caller, hosts, PORT) as load:
        load.await_copies("1", 1)
        for agent in cluster:
            agent.kill()
        load.await_copies("1", 1)
        second.start()  # It has no quorum.
        load.await_copies("1", 1)
        first.start()
        first.await_leader()
        # The third host's proxy hears nothing of this, and finds the new copy by itself.
        service.apply("2", node=first.name)
        service.await_ready(1)
        assert get(caller, third.host, PORT).version == "2"
        third.start()
        cluster.await_health()
        load.await_copies("2", 1)
    assert (load.failures, load.reconnections) == ([], 0)
    assert list(map(proxies_of, cluster)) == proxies


def test_a_port_that_is_someone_elses_is_neither_taken_nor_published(
    cluster, caller, service, tmp_path
):
    first, second, _ = cluster
    notebook = first.host.call(socket.create_server, ("127.0.0.1", 8000))
    with notebook, second.host.call(socket.create_server, ("0.0.0.0", 80)):
        service.apply("1", node=first.name, port=80, env={"GATE": str(tmp_path / "loaded")})
        service.await_reason("port 8000 is held by a process that is not the task's")
        taken = f"Port 80 on {second.name} is in use by something else"
        job = first.await_job(service.id, lambda it: it["expose"][0]["faults"])
        assert job["expose"][0]["addresses"] == [f"{it.host.address}:80" for it in cluster[::2]]
        assert taken in " ".join(first.ctl("explain", "web").split())
        assert taken in json.dumps(first.status()["warnings"])
    service.await_reason("nothing listens on port 8000 yet")
    with ThreadPoolExecutor() as pool:
        held = pool.submit(get, caller, await_ports(caller, cluster, 80)[1], 80)
        (tmp_path / "loaded").touch()
        assert held.result().version == "1"
    first.await_job(service.id, lambda it: not it["expose"][0]["faults"])


def test_a_firewall_between_the_proxies_is_named(cluster, caller, service):
    first, second, _ = cluster
    first.host.block_tcp_port(7836)
    try:
        service.apply("1", node=first.name)
        blocked = f"{second.name} cannot connect to TCP port 7836 on {first.name}"
        job = first.await_job(service.id, lambda it: len(it["expose"][0]["faults"]) == 2)
        assert blocked in json.dumps(job["expose"])
        assert blocked in " ".join(first.try_ctl("doctor").stdout.split())
    finally:
        first.host.heal()
    first.await_job(service.id, lambda it: not it["expose"][0]["faults"])
    assert get(caller, second.host, PORT).version == "1"


def test_containers_are_reached_on_the_hosts_network_and_on_a_bridge(
    cluster, caller, service, docker
):
    first, second, _ = cluster
    (engine,) = docker([first.host])
    subnet = {"Config": [{"Subnet": "198.19.200.0/24"}]}
    engine.request("POST", "/networks/create", {"Name": "models", "IPAM": subnet})
    script = "httpd -f -p {} -h /etc"
    usual = {"image": BUSYBOX, "node": first.name}
    for port, listen, keys in (
        (8080, "127.0.0.1:8000", {}),
        (8000, "8000", {"network": "models", "health_port": 8000}),
    ):
        if service.id:
            first.client.post(route("jobs", service.id, "cancel"), {})
            first.await_state(service.id, "cancelled")
        service.apply("1", port=port, command=script.format(listen), **usual, **keys)
        service.await_ready(1)
        await_ports(caller, cluster, port)
        assert get(caller, second.host, port).error.startswith("404 <HTML>")


def test_a_lost_host_fails_only_what_was_under_way_on_it(cluster, caller, service):
    service.apply("1", replicas=3)
    service.await_ready(3)
    head = cluster[0].status()["head"]["name"]
    victim, others = cluster[head], [agent for agent in cluster if agent.name != head]
    service.agent = others[0]
    with Load(caller, [it.host for it in others], PORT) as load, ThreadPoolExecutor(9) as pool:
        # The host that is called may hear of a copy later than the others.
        reached = set()

        def reaches_every_copy():
            reached.add(get(caller, others[0].host, PORT).host)
            return reached == {agent.name for agent in cluster}

        wait_for(reaches_every_copy, "one host to lead to every copy")
        slow = [pool.submit(get, caller, others[0].host, PORT, 6) for _ in range(9)]
        service.await_requests(9, seconds=6)
        victim.host.power_cut()
        cut_at = time.monotonic()
        slow = [each.result() for each in slow]
        wait_for(lambda: load.calls[-1].sent_at > cut_at + 6, "requests after the five seconds")
    received = service.received()
    assert {it.id for it in slow if it.error} == {it.id for it in slow if received[it.id] == head}
    assert {received[each.id] for each in slow} == {agent.name for agent in cluster}
    for failed in itertools.chain(load.failures, (each for each in slow if each.error)):
        assert received.get(failed.id, head) == head
        assert failed.sent_at < cut_at + 5
        assert failed.error.startswith("502"), "it was left to hang"
