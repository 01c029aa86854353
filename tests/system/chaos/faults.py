"""Each fault is given a cluster that is well and its head, strikes, and mends what it broke."""

import contextlib
import glob
import os
import shutil
import subprocess
import time

from nodeagent.client.connection import route
from tests.system.chaos.arena import PATIENCE
from tests.system.chaos.checker import Lacks
from tests.system.chaos.load import LOST_AFTER, uptime
from tests.system.testbed import kernel

LONG_PARTITION = 300


def _others(arena, *agents):
    return [agent for agent in arena.agents if agent not in agents]


def _victim(arena, head, chance):
    return head if chance.random() < 0.5 else chance.choice(arena.agents)


def _last(chance):
    """Sometimes shorter than a lease, and sometimes longer than a voter may be silent."""
    time.sleep(chance.choice((1, 4, 8, 25)) * chance.uniform(0.8, 1.2))


def _outlast_lost_after(chance):
    time.sleep(LOST_AFTER + chance.uniform(10, 20))


def _split(arena, head, chance):
    """Either side may keep the quorum, so any host may be out of the leader's reach."""
    arena.note_outage(Lacks.NETWORK, *arena.agents)
    few = [head, *chance.sample(_others(arena, head), chance.randrange(len(arena.agents) // 2))]
    return [agent.host for agent in few], [agent.host for agent in _others(arena, *few)]


# Losing the head


def kill(arena, head, chance):
    head.kill()
    arena.await_new_head(head, chance.choice(_others(arena, head)))
    head.start()


def freeze(arena, head, chance):
    head.freeze()
    arena.await_new_head(head, chance.choice(_others(arena, head)))
    head.thaw()


def power(arena, head, chance):
    arena.power_cut(head)
    arena.await_new_head(head, chance.choice(_others(arena, head)))
    arena.power_on(head)


# Agents that are away while their hosts are up


def agent_stopped(arena, head, chance):
    agent = chance.choice(arena.with_work_at_stake())
    agent.stop()
    _outlast_lost_after(chance)
    agent.start()


def agent_killed(arena, head, chance):
    agent = chance.choice(arena.with_work_at_stake())
    agent.kill()
    _outlast_lost_after(chance)
    agent.start()


def agent_frozen(arena, head, chance):
    agent = chance.choice(arena.with_work_at_stake())
    agent.freeze()
    _outlast_lost_after(chance)
    agent.thaw()


def all_agents_killed(arena, head, chance):
    arena.with_work_at_stake()
    for agent in arena.agents:
        agent.kill()
    _outlast_lost_after(chance)
    arena.cluster.start(arena.agents)


# The network


def cable_out(arena, head, chance):
    agent = chance.choice(arena.with_work_at_stake())
    arena.note_outage(Lacks.NETWORK, agent)
    agent.host.cut()
    _outlast_lost_after(chance)
    agent.host.reconnect()


def partition(arena, head, chance):
    arena.network.partition(*_split(arena, head, chance))
    _last(chance)
    arena.network.heal()


def long_partition(arena, head, chance):
    arena.network.partition(*_split(arena, head, chance))
    time.sleep(LONG_PARTITION)
    arena.network.heal()


def one_way(arena, head, chance):
    deaf, unheard = chance.sample(_split(arena, head, chance), 2)
    for host in deaf:
        host.drop_from(*unheard)
    _last(chance)
    arena.network.heal()


def bridge(arena, head, chance):
    few, many = _split(arena, head, chance)
    many.remove(chance.choice(many))
    arena.network.partition(few, many)
    _last(chance)
    arena.network.heal()


def packet_loss(arena, head, chance):
    arena.note_outage(Lacks.NETWORK, *arena.agents)
    for agent in arena.agents:
        agent.host.lose_packets(20)
    _last(chance)
    arena.network.heal()


def no_udp(arena, head, chance):
    _victim(arena, head, chance).host.block_udp()
    _last(chance)
    arena.network.heal()


def small_mtu(arena, head, chance):
    host = _victim(arena, head, chance).host
    host.run("ip", "link", "set", host.interface, "mtu", 576)
    _last(chance)
    host.run("ip", "link", "set", host.interface, "mtu", 1500)


def new_address(arena, head, chance):
    agent = _victim(arena, head, chance)
    arena.note_outage(Lacks.NETWORK, agent)
    host = agent.host
    host.run("ip", "address", "flush", host.interface)
    host.address = arena.network.spare_address()
    prefix = f"{host.address}/{arena.network.subnet.prefixlen}"
    host.run("ip", "address", "add", prefix, "dev", host.interface)
    _last(chance)


# The host


def starved(arena, head, chance):
    """The agent alone gets a small share of a CPU that others fill."""
    pid, cpus = _victim(arena, head, chance).process.pid, os.sched_getaffinity(0)
    threads = [int(name) for name in os.listdir(f"/proc/{pid}/task")]

    def place(where, niceness):
        for thread in threads:
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread, where)
                os.setpriority(os.PRIO_PROCESS, thread, niceness)

    with contextlib.ExitStack() as afterwards:
        for _ in range(4):
            busy = ("taskset", "-c", str(min(cpus)), "sh", "-c", "while :; do :; done")
            afterwards.callback(afterwards.enter_context(subprocess.Popen(busy)).kill)
        afterwards.callback(place, cpus, 0)
        place({min(cpus)}, 19)
        _last(chance)


def wrong_clock(arena, head, chance):
    """It stays wrong until this fault picks that host again."""
    agent = _victim(arena, head, chance)
    agent.stop()
    libraries = {*agent.host.environment.get("LD_PRELOAD", "").split()}
    libraries.add(glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")[0])
    agent.host.environment |= {
        "LD_PRELOAD": " ".join(sorted(libraries)),
        "FAKETIME": chance.choice(("+1d", "-1d")),
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "FAKETIME_FORCE_MONOTONIC_FIX": "0",
    }
    agent.start()
    _last(chance)


def full_disk(arena, head, chance):
    agent = _victim(arena, head, chance)
    arena.note_outage(Lacks.DISK, agent)
    filler = agent.state.with_name("filler")
    kernel.run("dd", "if=/dev/zero", f"of={filler}", "bs=4k", check=False)
    _last(chance)
    filler.unlink()


def stalled_disk(arena, head, chance):
    agent = _victim(arena, head, chance)
    arena.note_outage(Lacks.DISK, agent)
    disk = agent.state.parent
    assert disk.is_mount()
    kernel.run("fsfreeze", "--freeze", disk)
    try:
        _last(chance)
    finally:
        kernel.run("fsfreeze", "--unfreeze", disk)


def slow_disk(arena, head, chance):
    _slow_down(arena, [_victim(arena, head, chance)], chance)


def all_disks_slow(arena, head, chance):
    """As when every host saves a checkpoint."""
    began = uptime()
    _slow_down(arena, arena.agents, chance)
    arena.story.head_stays.append((began, uptime()))


def _slow_down(arena, agents, chance):
    arena.note_outage(Lacks.DISK, *agents)
    for agent in agents:
        arena.slow_disks[agent].slow_down()
    _outlast_lost_after(chance)
    for agent in agents:
        arena.slow_disks[agent].speed_up()


def damaged_database(arena, head, chance):
    agent = _victim(arena, head, chance)
    [latest] = arena.persist(lambda: agent.client.get(route("events", last=1)), "an event")
    agent.stop()
    database = agent.state / "ledger.db"
    database.write_bytes(chance.randbytes(database.stat().st_size))
    agent.start()
    assert database.with_name("ledger.db.damaged").exists()

    def rejoined():
        events = agent.client.get(route("events", after=latest["id"]))
        return ("node_joined", agent.name) in [(it["code"], it["node"]) for it in events]

    # Until the leader has missed its old self the cluster looks well, and could lose a second disk.
    arena.persist(rejoined, "it to join as a new node")


def wiped(arena, head, chance):
    agent = _victim(arena, head, chance)
    arena.power_cut(agent)
    shutil.rmtree(agent.state)
    arena.power_on(agent)
    arena.join(agent)


def cloned_disk(arena, head, chance):
    original, clone = _victim(arena, head, chance), arena.new_agent()
    original.freeze()
    kernel.run("cp", "-a", original.state, clone.state, check=False)
    original.thaw()
    clone.launch()
    assert clone.process.wait(PATIENCE) != 0
    assert "nodeagent reset" in clone.log.read_text()
    clone.host.power_cut()


def every_voter_dies(arena, head, chance):
    """With seven hosts there are five voters. Each is lost for good, and a new host joins."""
    arena.grow(max(0, 7 - len(arena.agents)))
    arena.persist(lambda: len(_voters(arena)) == 5, "five voters")
    for agent in chance.sample(_voters(arena), 5):
        arena.grow(1)
        arena.settle()
        arena.power_cut(agent)
        arena.agents.remove(agent)
        arena.persist(lambda gone=agent: gone not in _voters(arena), "its vote to move")
        forget = route("nodes", agent.name, "forget")
        arena.persist(lambda forget=forget: arena.agents[-1].client.post(forget), "forget")
        arena.settle()


def _voters(arena):
    nodes = arena.agents[-1].status()["nodes"]
    return [arena.cluster[node["name"]] for node in nodes if node["voter"]]


HEAD_LOSSES = (kill, freeze, power)
OF_AGENTS = (agent_stopped, agent_killed, agent_frozen, all_agents_killed)
OF_DISKS = (full_disk, stalled_disk, slow_disk, all_disks_slow)
ALL = (
    *HEAD_LOSSES, *OF_AGENTS, cable_out, partition, long_partition, one_way, bridge, packet_loss,
    no_udp, small_mtu, new_address, starved, wrong_clock, *OF_DISKS, damaged_database, wiped,
    cloned_disk, every_voter_dies,
)  # fmt: skip
