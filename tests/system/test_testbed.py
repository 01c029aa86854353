"""The test bed's faults are real. Tests of surviving them would otherwise pass for nothing."""

import contextlib
import errno
import http.client
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.system.testbed import Network, kernel
from tests.waiting import wait_for

GPU_REQUEST = {"Driver": "nvidia", "Capabilities": [["gpu"]]}


def datagram_arrives(sender, receiver):
    with receiver.socket(socket.SOCK_DGRAM) as inbox, sender.socket(socket.SOCK_DGRAM) as outbox:
        inbox.bind((receiver.address, 0))
        inbox.settimeout(0.5)
        outbox.sendto(b"hello", inbox.getsockname())
        with contextlib.suppress(TimeoutError):
            return inbox.recv(16) == b"hello"
    return False


def connects(client, server):
    with server.socket() as listener, client.socket() as connection:
        listener.bind((server.address, 0))
        listener.listen()
        connection.settimeout(0.5)
        return connection.connect_ex(listener.getsockname()) == 0


def wait_until_connected(one, other):
    wait_for(
        lambda: datagram_arrives(one, other) and datagram_arrives(other, one),
        f"datagrams to pass between {one} and {other}",
    )
    wait_for(lambda: connects(one, other), f"{one} to connect to {other}")


def test_hosts_have_no_route_out(host):
    assert host.run("ip", "route").stdout.split()[:3] == ["198.18.0.0/15", "dev", "eth0"]
    assert len(host.run("ip", "route").stdout.splitlines()) == 1


def test_networks_do_not_hear_each_other(network):
    with Network() as other:
        ours, theirs = network.add_hosts(2), other.add_hosts(2)
        assert ours[1].address == theirs[1].address
        wait_until_connected(*ours)
        assert not datagram_arrives(ours[0], theirs[1])


def test_a_cut_blocks_traffic_until_the_host_is_reconnected(hosts):
    a, b, c = hosts
    wait_until_connected(a, b)
    a.cut()
    assert not datagram_arrives(a, b)
    assert not datagram_arrives(b, a)
    assert not connects(b, a)
    wait_until_connected(b, c)
    a.reconnect()
    wait_until_connected(a, b)


def test_a_partition_separates_only_the_sides_named(network, hosts):
    a, b, c = hosts
    wait_until_connected(a, b)
    network.partition([a], [b])
    assert not datagram_arrives(a, b)
    assert not datagram_arrives(b, a)
    assert not connects(a, b)
    wait_until_connected(a, c)
    wait_until_connected(b, c)
    network.heal()
    wait_until_connected(a, b)


def test_a_one_way_partition_lets_the_other_direction_pass(hosts):
    a, b, _ = hosts
    a.drop_from(b)
    wait_for(lambda: datagram_arrives(a, b), "a datagram in the open direction")
    assert not datagram_arrives(b, a)


def test_blocked_udp_leaves_tcp_working(hosts):
    a, b, c = hosts
    a.block_udp()
    wait_for(lambda: connects(a, b), "a connection")
    assert not datagram_arrives(a, b)
    assert not datagram_arrives(b, a)
    wait_until_connected(b, c)


def test_packet_loss_drops_what_arrives(hosts):
    a, b, _ = hosts
    wait_until_connected(a, b)
    a.lose_packets(99)
    assert not all(datagram_arrives(b, a) for _ in range(5))


def test_a_power_cut_kills_detached_processes_and_tells_no_peer(hosts):
    a, b, _ = hosts
    bystander = b.spawn("sleep", "600")
    with b.socket() as listener:
        listener.bind((b.address, 7000))
        listener.listen()
        listener.settimeout(30)
        a.run("bash", "-c", f"exec 3<>/dev/tcp/{b.address}/7000; setsid sleep 600 &>/dev/null &")
        connection, _ = listener.accept()
    with connection:
        pids, boot_id = a.pids(), a.boot_id
        assert pids
        a.power_cut()
        assert not any(map(kernel.is_running, pids))
        assert bystander.poll() is None

        a.power_on()
        wait_until_connected(a, b)
        assert a.boot_id != boot_id
        connection.setblocking(False)
        with pytest.raises(OSError) as silence:
            connection.recv(1)
        assert silence.value.errno == errno.EAGAIN


def test_each_host_has_gpus_of_its_own(hosts):
    assert len({uuid for host in hosts for uuid in host.gpu_uuids}) == 6
    for host in hosts:
        listing = host.run("nvidia-smi", "-L").stdout
        assert all(uuid in listing for uuid in host.gpu_uuids)


def test_the_engine_accepts_a_request_for_gpus_only_with_the_hook(host, engine):
    request = {**GPU_REQUEST, "DeviceIDs": host.gpu_uuids[1:]}
    container = engine.run("env", DeviceRequests=[request])
    assert engine.request("POST", f"/containers/{container}/wait")["StatusCode"] == 0
    output = engine.request("GET", f"/containers/{container}/logs?stdout=1")
    assert f"NVIDIA_VISIBLE_DEVICES={host.gpu_uuids[1]}\n".encode() in output

    engine.nvidia_hook.unlink()
    engine.restart()
    with pytest.raises(http.client.HTTPException, match=r"device driver|hook"):
        engine.run("env", DeviceRequests=[request])


def test_a_container_counts_as_running_from_its_first_act(host, engine):
    with host.socket() as listener, ThreadPoolExecutor() as threads:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        listener.settimeout(60)
        port = listener.getsockname()[1]
        started = threads.submit(engine.run, "sh", "-c", f"sleep 600 | nc 127.0.0.1 {port}")
        with listener.accept()[0]:
            assert [container["Id"] for container in engine.containers()] == [started.result()]


@pytest.mark.parametrize("live_restore", [True, False])
@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_containers_outlive_the_engine_only_with_live_restore(docker, host, live_restore, ending):
    (engine,) = docker([host], live_restore)
    container = engine.run("sleep", "600")
    pid = engine.inspect(container)["State"]["Pid"]
    getattr(engine, ending)()
    assert not engine.answers()
    engine.start()
    wait_for(lambda: kernel.is_running(pid) == live_restore, "the container's fate")
    wait_for(lambda: bool(engine.containers()) == live_restore, "the engine to agree")


def test_a_power_cut_ends_one_hosts_containers_and_keeps_its_images(docker, hosts):
    lost, kept = docker(hosts[:2], live_restore=True)
    container, other = lost.run("sleep", "600"), kept.run("sleep", "600")
    lost.host.power_cut()
    lost.host.power_on()
    lost.start()
    assert lost.inspect(container)["State"]["Status"] == "exited"
    assert lost.inspect(lost.run("sleep", "600"))["State"]["Running"]
    assert kernel.is_running(kept.inspect(other)["State"]["Pid"])


def test_nothing_is_left_behind_after_a_failure(docker):
    with pytest.raises(RuntimeError, match="on purpose"), Network() as network:
        (engine,) = docker([host := network.add_host()], live_restore=True)
        containers = [engine.run("sleep", "600", NetworkMode=mode) for mode in ("host", "none")]
        engine.request("POST", f"/containers/{containers[0]}/pause")
        pids = host.pids()
        assert pids > {engine.inspect(container)["State"]["Pid"] for container in containers}
        shim_sockets = [
            Path(address.read_text().removeprefix("unix://"))
            for address in host.folder.glob("run/containerd/*/*/*/address")
        ]
        assert kernel.mounts_under(network.folder)
        assert kernel.cgroups_named(engine.cgroup)
        raise RuntimeError("on purpose")

    assert not any(map(kernel.is_running, pids))
    assert not any(path.exists() for path in shim_sockets)
    assert not kernel.mounts_under(network.folder)
    assert not kernel.cgroups_named(engine.cgroup)
    assert not network.folder.exists()
    assert network.name not in kernel.run("ip", "netns").stdout
