"""A laptop with no agent, and servers with real sshd, sudo and an agent that has not joined.

    room = Room(network, cluster, shared=[folder_of_ray])
    head, *workers = room.add_servers(3, gpus=2, docker=True)
    room.laptop.write_cluster_file(head, *workers, setup_commands=["true"])
    done = room.laptop.ctl("up", "cluster.yaml")

Every host is secluded (see `Host.seclude`), so `ray stop` on one reaches no other. The pids that
`host.pids()` and `host.spawn()` give are the machine's, and can be signalled from a test.
"""

import shlex
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import yaml

from nodeagent.client.connection import SYSTEM_SOCKET
from tests.system.testbed.interior import ROOT
from tests.waiting import wait_for

USER = "trainer"
"""On each server. It may use Docker and sudo, and is no admin of the agent."""
KEY = "/root/.ssh/cluster_key"
"""On the laptop. It lets USER and root in, and is not a key that `ssh` tries by itself."""
KNOWN_HOSTS = "/root/.ssh/known_hosts"
HOST_KEY = "/etc/ssh/testbed_host_key"
SUDOERS = f"/etc/sudoers.d/{USER}"

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_TIMED_OUT = 124
_SSHD_CONFIG = f"""HostKey {HOST_KEY}
PasswordAuthentication no
KbdInteractiveAuthentication no
UsePAM no
# The default takes several times as long.
KexAlgorithms curve25519-sha256
"""
_ACCOUNTS = f"""
groupadd --force docker
useradd --create-home --shell /bin/bash --groups docker --password '*' {USER}
usermod --password '*' root
"""


def make_key(host, path, *options):
    """Gives its public half. `options` are ssh-keygen's."""
    host.path(path).unlink(missing_ok=True)
    host.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", path, *options)
    return host.path(f"{path}.pub").read_text().strip()


def _furnish(host, shared):
    host.seclude(shared)
    python = f"env PYTHONPATH={shlex.quote(str(ROOT))} {shlex.quote(sys.executable)}"
    script = f'#!/bin/sh\nexec {python} -P -m nodeagent.nodeagentctl "$@"\n'
    host.write("/usr/local/bin/nodeagentctl", script, 0o755)


class Laptop:
    """Its user is root, who works in /root."""

    def __init__(self, host, shared=()):
        self.host = host
        self.environment = {"PATH": _PATH, "HOME": "/root", "LANG": "C.UTF-8"}
        _furnish(host, shared)
        host.write(KNOWN_HOSTS, "")
        self.public_key = make_key(host, KEY)

    def trust(self, *servers):
        with self.host.path(KNOWN_HOSTS).open("a") as file:
            file.writelines(f"{server.address} {server.host_key}\n" for server in servers)

    def write_cluster_file(self, head, *workers, **keys):
        """/root/cluster.yaml. A host is a server or a word; `keys` replace those of the file."""
        head_ip, *worker_ips = (getattr(host, "address", host) for host in (head, *workers))
        document = {
            "cluster_name": "lab",
            "provider": {"type": "local", "head_ip": head_ip, "worker_ips": worker_ips},
            "auth": {"ssh_user": USER, "ssh_private_key": KEY},
        }
        self.host.write("/root/cluster.yaml", yaml.safe_dump(document | keys))

    def command(self, *words):
        """For `host.run` or `host.spawn`. It gets nothing of the test's environment."""
        variables = [f"{name}={value}" for name, value in self.environment.items()]
        return ["env", "--ignore-environment", "--chdir=/root", *variables, *words]

    def ctl(self, *words, timeout=150):
        """Gives the CompletedProcess, whatever its exit code."""
        command = self.command("timeout", timeout, "nodeagentctl", *words)
        done = self.host.run(*command, check=False, timeout=None)
        print(done.stderr, done.stdout)  # pytest shows it with a failure.
        assert done.returncode != _TIMED_OUT, f"it did not end:\n{done.stderr}"
        assert "Traceback" not in done.stderr, done.stderr
        return done


class Server:
    """`agent` is a tests.agents.rig.Agent, and `host.engine` its Docker engine, if it has one."""

    def __init__(self, agent, public_key, shared=(), docker=False):
        self.agent, self.host = agent, agent.host
        self.name, self.address = agent.name, agent.host.address
        self.sshd = None
        _furnish(host := self.host, shared)
        host.run("sh", "-ec", _ACCOUNTS)
        host.write(SUDOERS, f"{USER} ALL=(ALL) NOPASSWD: ALL\n", 0o440)
        host.write("/etc/ssh/sshd_config", _SSHD_CONFIG)
        self.host_key = make_key(host, HOST_KEY)
        self.authorize(public_key)
        if host.nvidia_smi:
            host.run("ln", "-sf", host.bin_dir / "nvidia-smi", "/usr/local/bin/")
            # The stand-in notes each call there, also USER's.
            (calls := host.bin_dir / "nvidia-smi.d/calls").touch()
            calls.chmod(0o666)
        if docker:
            host.add_engine()

    def __repr__(self):
        return f"<server {self.name} {self.address}>"

    def authorize(self, *public_keys):
        """These keys alone let USER and root in."""
        for home in (f"/home/{USER}", "/root"):
            self.host.write(f"{home}/.ssh/authorized_keys", "\n".join([*public_keys, ""]))

    def start(self):
        """Also after `host.power_cut()`. Starts the engine, sshd and the agent."""
        if not self.host.powered:
            self.host.power_on()
        self.host.run("mkdir", "/run/sshd", "/run/nodeagent")
        self.host.path(SYSTEM_SOCKET).symlink_to(self.agent.socket)
        self.host.path("/run/docker.sock").symlink_to(self.host.docker_socket)
        if self.host.engine:
            self.host.engine.start()
        self.agent.launch()
        self.start_sshd()
        self.agent.await_socket()

    def start_sshd(self, port=22):
        """In place of the one that runs."""
        self.stop_sshd()
        self.sshd = self.host.spawn(shutil.which("sshd", path=_PATH), "-D", "-e", "-p", port)

        def listens():
            assert self.sshd.poll() is None, (self.host.folder / "sshd.log").read_text()
            with self.host.socket() as probe:
                return probe.connect_ex((self.address, port)) == 0

        wait_for(listens, f"sshd on {self.name}")

    def stop_sshd(self):
        if self.sshd is not None:
            self.sshd.terminate()
            self.sshd.wait()

    def shell(self, script, user=USER, **options):
        """Runs it in the user's login shell. Like `Host.run` otherwise."""
        return self.host.run("runuser", "--login", user, "--command", script, **options)


class Room:
    def __init__(self, network, cluster, shared=()):
        """Takes those two fixtures. Folders in `shared` have the same path on every host."""
        self._network, self._cluster, self._shared = network, cluster, shared
        self.laptop = Laptop(network.add_host("laptop"), shared)
        self.servers = []

    def add_servers(self, count, gpus=0, docker=False, **settings):
        """Running, known to the laptop, and named gpu1, gpu2... `settings` are the agents'.

        With `docker`, each has an engine with no image.
        """

        def start(agent):
            server = Server(agent, self.laptop.public_key, self._shared, docker)
            server.start()
            return server

        names = [f"gpu{len(self.servers) + number + 1}" for number in range(count)]
        hosts = [self._network.add_host(name, gpus) for name in names]
        agents = [self._cluster.add(host=host, **settings) for host in hosts]
        with ThreadPoolExecutor() as threads:
            servers = list(threads.map(start, agents))
        self.laptop.trust(*servers)
        self.servers += servers
        return servers
