"""Docker under its own systemd units, whose socket starts it for any connection."""

import shutil
from pathlib import Path

import pytest

from tests.system.conftest import require
from tests.system.packaged.site import AGENT, until
from tests.system.testbed import BUSYBOX
from tests.system.testbed.engine import busybox_tar

PROGRAMS = ("docker", "dockerd", "docker-init", "containerd", "containerd-shim-runc-v2", "runc")
UNITS = ("docker.socket", "docker.service", "containerd.service")
SETTINGS = '{"bridge": "none", "iptables": false, "ip-forward": false, "storage-driver": "vfs"}'
SYSTEMCTL = '#!/bin/sh\necho "$*" >> /run/asked\nexec /usr/bin/systemctl "$@"\n'
# Ray's containers are removed through Docker's own command.
SWEEP = """
from pathlib import Path
from nodeagent.ray.folder import RayFolder
from nodeagent.ray.sweep import sweep
folder = RayFolder(Path("/tmp/ray")).make("one")
folder.uses_docker.touch()
sweep(folder, Path("/var/run/docker.sock"))
"""


@pytest.fixture
def machine(site, monkeypatch):
    """Only docker.socket is enabled. The programs and units are this machine's."""
    require(*PROGRAMS)
    # runc needs system calls that nspawn would refuse.
    monkeypatch.setenv("SYSTEMD_SECCOMP", "0")
    [machine] = site.boot(1)
    for program in PROGRAMS:
        path = shutil.which(program, path="/usr/sbin:/usr/bin")
        shutil.copy(path, machine.root / path.lstrip("/"))
    for unit in UNITS:
        machine.write(f"/etc/systemd/system/{unit}", Path("/lib/systemd/system", unit).read_text())
    machine.write("/etc/docker/daemon.json", SETTINGS)
    machine.write("/usr/local/bin/systemctl", SYSTEMCTL, 0o755)
    machine.run("groupadd", "docker")
    machine.run("systemctl", "enable", "--now", "docker.socket")
    assert machine.show("docker.service", "ActiveState") == "inactive"
    machine.apt("install", "nodeagent")
    machine.ctl("init")
    return machine


def problems(machine):
    return {problem["code"]: problem["message"] for problem in machine.status()["problems"]}


def test_the_agent_starts_docker_through_its_socket_unless_an_admin_has_stopped_it(machine):
    until(lambda: machine.show("docker.service", "ActiveState") == "active", "Docker to start")
    machine.run("docker", "import", "-", BUSYBOX, input=busybox_tar(), text=False)
    until(lambda: machine.status()["nodes"][0]["docker"], "the agent to reach it")
    asked = machine.output("grep", "-c", "Listen", "/run/asked")
    run = ("run", "-d", f"--image={BUSYBOX}", "--", "sh", "-c")
    # The engine takes no connections while it waits for this, and the agent has much to ask.
    slow = machine.ctl(*run, "trap 'sleep 3; exit' TERM; echo up; sleep 600 & wait").stdout.strip()
    until(lambda: machine.ctl("logs", slow).stdout, "the container")
    assert machine.output("grep", "-c", "Listen", "/run/asked") == asked, "it forks for requests"
    began = machine.show("docker.service", "InactiveExitTimestampMonotonic")

    machine.run("systemctl", "stop", "docker.service")
    until(lambda: "docker_down" in problems(machine), "the fault")
    machine.run("systemctl", "restart", AGENT)
    until(lambda: "systemctl start docker" in problems(machine).get("docker_down", ""), "its cause")
    assert "was stopped" in machine.run("python3", "-c", SWEEP, check=False).stderr
    waiting = machine.ctl(*run, "true").stdout.strip()
    assert machine.show("docker.socket", "ActiveState") == "active"
    assert machine.show("docker.service", "InactiveExitTimestampMonotonic") == began

    # As at a boot, the socket is all that is started.
    machine.run("systemctl", "restart", "docker.socket")
    machine.job_in_state(waiting, "succeeded")

    machine.run("systemctl", "stop", "docker.service")
    until(lambda: "docker_down" in problems(machine), "the fault")
    machine.run("systemctl", "start", "docker.service")
    until(lambda: not problems(machine), "the engine")
