"""Hosts that are switched on for Ray's waiting work, and off when it is idle."""

import contextlib
import json
import threading

import pytest

from nodeagent.client.connection import route
from tests.system.ray.rig import PATIENCE, docker_section, start_commands
from tests.waiting import wait_for

ACTORS = """
import ray
ray.init(namespace="test")
@ray.remote(num_cpus=2, lifetime="detached")
class Whole:
    def host(self):
        return ray.util.get_node_ip_address()
actors = [Whole.options(name=str(n)).remote() for n in range(3)]
Whole.options(num_cpus=64).remote()
print(len(set(ray.get([actor.host.remote() for actor in actors]))))
"""
SPREAD = """
import ray
ray.init(namespace="test")
group = ray.util.placement_group([{"CPU": 1}] * 2, strategy="STRICT_SPREAD")
print(group.wait(150))
"""
KILL = "import ray; ray.init(namespace='test'); [ray.kill(ray.get_actor(n)) for n in '{}']; print()"


@contextlib.contextmanager
def power_strip(folder, agents, token):
    """Switches a host when a command leaves a file for it. Gives the list of what it has done."""
    done, closing = [], threading.Event()

    def attend():
        while not closing.wait(0.1):
            for order in sorted(folder.iterdir()):
                deed, name = order.name.split(".")
                order.unlink()
                done.append((deed, name))
                if deed == "stop":
                    agents[name].stop()
                else:
                    agents[name].start()
                    agents[name].client.post(route("join"), {"token": token})

    folder.mkdir()
    (thread := threading.Thread(target=attend)).start()
    try:
        yield done
    finally:
        closing.set()
        thread.join()


@pytest.mark.variant
def test_three_actors_that_each_need_a_whole_host_get_three(lab):
    head, *_ = lab.add_servers(3)
    lab.join()
    spare = {server.name: server.agent for server in lab.add_servers(4, head_priority=0)}
    for agent in spare.values():
        agent.stop()
    admin, orders = head.agent, head.agent.state / "orders"
    commands = {deed: f'touch "{orders}/{deed}.$NODEAGENT_HOST"' for deed in ("start", "stop")}
    pool = {"name": "spare", "hosts": list(spare), "shape": {"cpus": 8}, **commands}

    def await_hosts(number):
        def settled():
            pool = admin.status()["pools"][0]
            return (pool["wanted"], pool["ready"], pool["off"]) == (number, number, 4 - number)

        try:
            wait_for(settled, f"{number} hosts", PATIENCE, interval=0.25)
        except AssertionError as error:
            raise AssertionError(f"{admin.ctl('explain', 'spare')}\n{lab.logs()}") from error

    with power_strip(orders, spare, admin.ctl("token")) as done:
        admin.client.post(route("pools"), pool)
        file = {
            "cluster_name": "lab",
            "provider": {"type": "local", "head_ip": head.name, "worker_ips": list(spare)},
            "min_workers": 1,
            "idle_timeout_minutes": 0.05,
            "nodeagent": {"takeover": False},
            **start_commands(head="--include-dashboard=false --num-cpus=0"),
            **({"docker": docker_section()} if lab.docker else {}),
        }
        (path := lab.network.folder / "cluster.yaml").write_text(json.dumps(file))
        assert "lab is up: Ray workers 1 of 1" in admin.ctl("apply", path, timeout=PATIENCE)

        assert lab.python(None, ACTORS) == "3"
        wait_for(lambda: "Ray waits for 1 of {CPU: 64}" in admin.ctl("status"), "the hopeless one")
        lab.python(None, KILL.format("01"))
        await_hosts(1)
        assert [deed for deed, _ in done] == ["start"] * 3 + ["stop"] * 2
        assert admin.problems() == {}

        # The third actor has lived through that, or this could not find it.
        lab.python(None, KILL.format("2"))
        assert lab.python(None, SPREAD) == "True"
        assert [deed for deed, _ in done[5:]] == ["start"]
