"""A laptop with no agent, and a cluster of hosts with real sshd and two stand-in GPUs each.

    def test_it(lab):
        lab.alice.write("project/train.py", "print(1)")
        job = lab.alice.out("run", "-d", "--upload", ".", "--", "true", cwd="project")
        assert lab.bob.ctl("logs", job).returncode == 1
        lab.gpu1.host.power_cut()  # The fixture starts it again after the test.

alice and bob are in the group nodeagent, and carol is not. Each has an account, a key and a home on
the laptop, and another home on each host. The laptop knows the hosts by name, and their keys.
In the fixture, alice and bob have run `connect gpu1`.
"""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.system.testbed.interior import ROOT
from tests.system.testbed.sshd import Laptop, Server, make_key
from tests.waiting import wait_for

USERS = {"alice": 2001, "bob": 2002, "carol": 2003}
GROUP = "nodeagent"
_TIMED_OUT = 124


def _add_users(host):
    for name, uid in USERS.items():
        host.run("useradd", "-m", "-s", "/bin/bash", "-p", "*", "-u", uid, name)


class Person:
    """A user of the laptop. Paths are relative to their home there."""

    def __init__(self, laptop, name):
        self.name, self.host, self.home = name, laptop.host, f"/home/{name}"
        self.environment = laptop.environment | {"HOME": self.home, "USER": name, "LOGNAME": name}
        self.host.run("install", "-d", "-m", "700", "-o", name, f"{self.home}/.ssh")
        self.public_key = make_key(self.host, f"{self.home}/.ssh/id_ed25519")
        self.host.run("chown", "-R", f"{name}:", self.home)
        self._spawned = []

    def path(self, path=""):
        """Where the test finds that file."""
        return self.host.path(self.home) / path

    def write(self, path, content, mode=0o644):
        self.host.write(f"{self.home}/{path}", content, mode)
        self.host.run("chown", "-R", f"{self.name}:", f"{self.home}/{path.split('/')[0]}")

    def command(self, *words, env=None, cwd=""):
        """For `host.run` or `host.spawn`. It gets nothing of the test's environment."""
        variables = [f"{name}={value}" for name, value in (self.environment | (env or {})).items()]
        user = ["setpriv", f"--reuid={self.name}", f"--regid={self.name}", "--init-groups"]
        return [*user, "env", "-i", f"--chdir={self.home}/{cwd}", *variables, *map(str, words)]

    def run(self, *words, env=None, cwd="", timeout=150, **options):
        """Any program. Gives the CompletedProcess, whatever its exit code."""
        command = self.command("timeout", timeout, *words, env=env, cwd=cwd)
        done = self.host.run(*command, check=False, timeout=None, **options)
        print(done.stderr, done.stdout)  # pytest shows it with a failure.
        assert done.returncode != _TIMED_OUT or "nodeagentctl" not in words, "it did not end"
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def ctl(self, *words, **options):
        return self.run("nodeagentctl", *words, **options)

    def out(self, *words, **options):
        """The output of a `nodeagentctl` that must succeed."""
        done = self.ctl(*words, **options)
        assert done.returncode == 0, done
        return done.stdout.strip()

    def spawn(self, *words, env=None, cwd="", **options):
        """Any program, with pipes of text. The fixture kills it after the test."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = self.host.spawn(*self.command(*words, env=env, cwd=cwd), **pipes | options)
        self._spawned.append(process)
        return process

    def end_spawned(self):
        while self._spawned:
            with self._spawned.pop() as process:
                process.kill()


class Lab:
    """Each of `servers` is a testbed Server, with `.agent`, `.host` and `.shell(script, user)`."""

    python = ("env", f"PYTHONPATH={ROOT}", sys.executable)
    """The words that start a Python with the client, on the laptop."""

    def __init__(self, network, cluster, shared=(), count=3):
        """Folders in `shared` have the same path on the laptop and on every host."""
        self.network, self.cluster, self._shared = network, cluster, shared
        self.laptop = Laptop(network.add_host("laptop"), shared)
        _add_users(self.laptop.host)
        self.people = self.alice, self.bob, self.carol = [Person(self.laptop, it) for it in USERS]
        self.servers = self.add_servers(*(f"gpu{number + 1}" for number in range(count)))
        for server in self.servers:
            setattr(self, server.name, server)
        first, *others = (server.agent.client for server in self.servers)
        self.token = first.post("/v1/init", {"name": "lab"})["token"]
        for client in others:
            client.post("/v1/join", {"token": self.token})
        self.await_health()

    def add_servers(self, *names):
        """Running, known to the laptop, and in no cluster."""

        def start(agent):
            server = Server(agent, self.laptop.public_key, self._shared)
            _add_users(host := server.host)
            host.run("groupadd", "--force", GROUP)
            host.run("gpasswd", "--members", "alice,bob", GROUP)
            for person in self.people:
                host.write(f"{person.home}/.ssh/authorized_keys", person.public_key + "\n")
            server.start()
            return server

        agents = [self.cluster.add(host=self.network.add_host(name, gpus=2)) for name in names]
        with ThreadPoolExecutor() as threads:
            servers = list(threads.map(start, agents))
        for server in servers:
            self._append("/etc/hosts", f"{server.address} {server.name}")
            self._append(
                "/etc/ssh/ssh_known_hosts", f"{server.name},{server.address} {server.host_key}"
            )
        return servers

    def with_docker(self, server):
        """Gives its engine, which has the BUSYBOX image and stays for the later tests."""
        if server.host.engine is None:
            assert shutil.which("dockerd"), "install docker.io"
            server.host.add_engine().start().import_busybox()
            server.host.run("gpasswd", "--members", "alice,bob", "docker")
            wait_for(lambda: server.agent.node(server.name)["docker"], "Docker to be noticed", 60)
        return server.host.engine

    def await_health(self):
        self.cluster.await_health([server.agent for server in self.servers])

    def connect(self, *people):
        for person in people:
            person.out("connect", self.servers[0].name)

    def restore(self):
        """Undoes power cuts, cut cables, partitions, and frozen or killed agents."""
        for person in self.people:
            person.end_spawned()
        self.network.heal()
        for host in self.network.hosts:
            if host.powered:
                host.reconnect()
        for server in self.servers:
            if not server.host.powered:
                server.start()
            elif server.agent.process.poll() is not None:
                server.agent.start()
            server.agent.thaw()
        self.await_health()
        for person in self.people:
            # So that gpu1 is the host in use again.
            for mark in self.laptop.host.path("/tmp").glob(
                f"nodeagent-ssh-{USERS[person.name]}/*.failed"
            ):
                mark.unlink()

    def _append(self, path, line):
        with self.laptop.host.path(path).open("a") as file:
            file.write(line + "\n")
