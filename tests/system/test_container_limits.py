"""Shared memory, limits, InfiniBand and the host's name, for a container that asks for nothing."""

import os
import resource
import socket
import stat
from dataclasses import replace
from pathlib import Path

import pytest

from nodeagent.exec.distributed import default_variables
from nodeagent.exec.docker import hostname, limits, request
from nodeagent.exec.host import memory_bytes
from nodeagent.model.launch import Owner, Ulimit
from tests.system import test_containers
from tests.system.test_container_layouts import said
from tests.system.test_container_rights import import_image
from tests.system.test_containers import container

rig, steady_engine = test_containers.rig, test_containers.steady_engine
NOBODY = Owner("nobody", 65534, 65534)


@pytest.fixture
def frugal_engine(rig):
    """As under containerd 2, whose containers get a soft limit of 1,024."""
    pids = rig.engine.dockerd.pid, rig.engine._containerd.pid
    before = resource.prlimit(pids[0], resource.RLIMIT_NOFILE)
    for pid in pids:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (1024, before[1]))
    yield
    for pid in pids:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, before)


def test_a_plain_container_has_room_for_a_data_loader(rig, frugal_engine):
    script = "ulimit -Sn; ulimit -Hn; ulimit -Sl; ulimit -Hl"
    fill = "dd if=/dev/zero of=/dev/shm/batches bs=1M count=100 2>&- && echo fits"
    key = rig.start(container(f"{script}; {fill} || echo full; sleep 600"))
    files, most_files, locked, most_locked, shm = rig.said(key, lines=5)
    assert shm == "fits" and locked == most_locked and 1024 < int(files) == int(most_files)
    assert rig.exec(key, script)[1].decode().split() == [files, most_files, locked, most_locked]
    asked = test_containers.inspect(rig, key)["HostConfig"]["Ulimits"]
    assert {limit["Name"] for limit in asked} == {"memlock", "nofile"}


def test_shared_memory_follows_the_share_of_gpus(rig, monkeypatch):
    monkeypatch.setattr(limits, "_LEAST_SHM", 1)
    gpus = rig.engine.host.gpu_uuids[:1]
    (kib,) = said(rig.run(container("df -k /dev/shm | awk 'END {print $2}'", gpus=gpus)))
    assert int(kib) == pytest.approx(memory_bytes() / 4 / 1024, abs=64)


def test_an_engine_that_cannot_raise_a_limit_fails_one_start_only(rig, monkeypatch):
    too_many = int(Path("/proc/sys/fs/nr_open").read_text()) + 1
    beyond, within = ((Ulimit("nofile", most, most),) for most in (too_many, 2000))
    known = limits.EngineLimits([beyond, within, ()], certain=True)
    monkeypatch.setattr(limits, "_foresee", lambda _: known)
    create, asked = request.create_request, []
    monkeypatch.setattr(request, "create_request", lambda *it: asked.append(it) or create(*it))

    assert rig.run(container("true", ulimits=beyond)).reason.code == "start_failed"
    for creations in (2, 1):
        asked.clear()
        assert said(rig.run(container("ulimit -n"))) == ["2000"]
        assert len(asked) == creations


def test_a_container_with_gpus_gets_the_infiniband_devices_that_its_owner_may_open(
    rig, monkeypatch
):
    monkeypatch.setattr(request, "_INFINIBAND", fabric := rig.folder / "infiniband")
    (fabric / "by-path").mkdir(parents=True)
    for name, mode in (("uverbs0", 0o666), ("umad0", 0o600)):
        os.mknod(fabric / name, stat.S_IFCHR, os.stat("/dev/zero").st_rdev)
        (fabric / name).chmod(mode)
    script = f"for it in {fabric}/*; do head -c1 $it >/dev/null 2>&1 && basename $it; done; true"
    gpus = rig.engine.host.gpu_uuids[:1]
    assert said(rig.run(container(script, owner=NOBODY, gpus=gpus))) == ["uverbs0"]
    assert said(rig.run(container(script))) == []


def test_the_hosts_name_resolves_though_its_hosts_file_lacks_it(rig, monkeypatch):
    (hosts := rig.folder / "hosts").write_text("198.18.0.9 nas nas.lab # files\nfe80::1%lo0 six\n")
    monkeypatch.setattr(hostname, "_HOSTS", hosts)
    monkeypatch.setattr(hostname, "_addresses", {})
    monkeypatch.setattr(socket, "gethostbyname", lambda _: "198.18.0.7")
    script = "awk -v name=$(hostname) '$2 == name || $2 == \"nas.lab\" {print $1}' /etc/hosts"
    assert said(rig.run(container(script))) == ["198.18.0.9", "198.18.0.7"]


def test_an_images_own_interface_wins_over_the_hosts(rig):
    image = import_image(rig.engine, "tuned", {}, "ENV NCCL_SOCKET_IFNAME=ib")
    assignment = container("echo $NCCL_SOCKET_IFNAME $GLOO_SOCKET_IFNAME", image)
    defaults = default_variables(assignment, "127.0.0.1", ())
    assert rig.run(replace(assignment, defaults=defaults)).tail == b"ib lo\n"
