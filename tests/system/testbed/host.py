"""A host: a network namespace with an address and a folder.

Files and pids are the machine's, unless it is secluded.
"""

import contextlib
import json
import os
import socket
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.standins import install_nvidia_smi
from tests.system.testbed import kernel
from tests.system.testbed.engine import DockerEngine
from tests.system.testbed.interior import Interior

_TABLE = "inet testbed"


class Host:
    interface = "eth0"

    def __init__(self, network, name, number, gpus):
        self.network = network
        self.name = name
        self.address = str(network.subnet[number])
        self.mac = f"02:00:00:00:{number >> 8:02x}:{number & 255:02x}"
        self.namespace = f"{network.name}-{number}"
        self.namespace_path = Path("/run/netns") / self.namespace
        self.folder = network.folder / str(number)
        self.bin_dir = self.folder / "bin"
        self.bin_dir.mkdir(parents=True)
        self.nvidia_smi = install_nvidia_smi(self.bin_dir, gpus) if gpus else None
        self.docker_socket = self.folder / "docker.sock"
        self.engine = None
        self.boot_id = None
        self.environment = {
            "PATH": f"{self.bin_dir}:{os.environ['PATH']}",
            # Also without an engine, so that nothing here finds the machine's own.
            "DOCKER_HOST": f"unix://{self.docker_socket}",
        }
        self._port = f"port{number}"
        self._plugged = False
        self._children = []
        self._interior = None

    def __repr__(self):
        return f"<{self.name} {self.address}>"

    @property
    def gpu_uuids(self):
        return self.nvidia_smi.uuids if self.nvidia_smi else []

    def add_engine(self, live_restore=False):
        """An engine that is not started yet."""
        assert self.engine is None, f"{self.name} already has an engine"
        self.engine = DockerEngine(self, live_restore)
        return self.engine

    # Files and pids of its own

    def seclude(self, shared=()):
        """All that runs from now on has the host's own /etc, /home, /root, /run, /tmp and
        /usr/local/bin, and its own pids and name. Commands start in /, whatever `cwd` says.

        The network's folder, the project, its Python and the `shared` folders keep their paths.
        """
        self._interior = Interior(self, shared)
        self._interior.start()
        self.write("/etc/hosts", f"127.0.0.1 localhost\n{self.address} {self.name}\n")
        self.write("/etc/resolv.conf", "")

    def path(self, path):
        """Where a test finds a secluded host's file, while the host is on."""
        assert self._is_secluded, f"{self.name} is off, or has the machine's files"
        return Path(f"/proc/{self._interior.init_pid}/root", str(path).lstrip("/"))

    def write(self, path, content, mode=0o644):
        file = self.path(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.unlink(missing_ok=True)  # A link would lead to the machine's file.
        file.write_text(content)
        file.chmod(mode)

    @property
    def _is_secluded(self):
        return self._interior is not None and self._interior.init_pid is not None

    # Running things

    def run(self, *command, env=None, **options):
        """Waits, and gives the CompletedProcess with text output. Fails unless `check=False`."""
        with self._own_pids():
            return kernel.run(*self._inside(command), env=self._environment(env), **options)

    def spawn(self, *command, log=None, env=None, **options):
        """Gives the Popen, whose pid is the command's. Output is appended to `folder/LOG.log`."""
        log = self.folder / f"{log or Path(command[0]).name}.log"
        with open(log, "ab") as output, self._own_pids():
            defaults = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            child = subprocess.Popen(
                self._inside(command),
                env=self._environment(env),
                **{"start_new_session": True, **defaults, **options},
            )
        self._children.append(child)
        return child

    def call(self, function, *arguments):
        """Calls it on a thread inside the host. Sockets and threads that it makes stay there."""

        def inside():
            kernel.enter(self.namespace_path)
            return function(*arguments)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(inside).result()

    def socket(self, kind=socket.SOCK_STREAM):
        return self.call(socket.socket, socket.AF_INET, kind)

    def pids(self):
        pids = kernel.pids_in_namespace(self.namespace_path)
        # A child that was only just spawned may not have entered the namespace yet.
        pids |= {child.pid for child in self._children if child.poll() is None}
        return pids | (self.engine.container_pids() if self.engine else set())

    def addresses(self, interface=interface):
        """Each IPv4 address, with what `ip -json address` says of it."""
        shown = json.loads(self.run("ip", "-json", "-4", "address", "show", interface).stdout)
        return {entry["local"]: entry for link in shown for entry in link["addr_info"]}

    # The network

    def cut(self):
        """Pulls the cable."""
        self.network.ip(f"link set {self._port} down")

    def reconnect(self):
        self.network.ip(f"link set {self._port} up")

    def drop_from(self, *senders):
        """A one-way partition: their packets vanish here, while this host's still reach them."""
        self._drop(*(f"ether saddr {sender.mac}" for sender in senders))

    def block_udp(self):
        """In both directions. TCP still passes."""
        for host in self.network.hosts:
            if host is self:
                self._drop(f"iifname {self.interface} meta l4proto udp")
            elif host.powered:
                host._drop(f"ether saddr {self.mac} meta l4proto udp")

    def block_tcp_port(self, port):
        self._drop(f"iifname {self.interface} tcp dport {port}")

    def lose_packets(self, percent):
        """Of those that arrive here."""
        self._drop(f"iifname {self.interface} numgen random mod 100 < {percent}")

    def lose_packets_over(self, size):
        """As behind a switch whose MTU is too small: nothing tells the sender."""
        self._drop(f"iifname {self.interface} meta length > {size}")

    def refuse_new_connections(self):
        """Its own still get out."""
        self._drop(f"iifname {self.interface} tcp flags & (syn | ack) == syn")

    def heal(self):
        """Removes what this host drops. `Network.heal` does so for all."""
        self.run("nft", "-f", "-", input=f"add table {_TABLE}\ndelete table {_TABLE}\n")

    def _drop(self, *matches):
        # On arrival, since a sender is told (EPERM) when its own firewall drops a packet.
        lines = [
            f"add table {_TABLE}",
            f"add chain {_TABLE} input {{ type filter hook input priority 0; }}",
            *(f"add rule {_TABLE} input {match} drop" for match in matches),
        ]
        self.run("nft", "-f", "-", input="\n".join(lines) + "\n")

    # Power

    @property
    def powered(self):
        return self.namespace_path.exists()

    def power_on(self):
        """A new namespace and `boot_id`, with the same address and folder. Starts no engine."""
        self.boot_id = str(uuid.uuid4())
        kernel.run("ip", "netns", "add", self.namespace)
        self.network.ip(
            f"link add {self._port} type veth "
            f"peer name {self.interface} address {self.mac} netns {self.namespace}",
            f"link set {self._port} master switch up",
        )
        self._plugged = True
        setup = (
            "link set lo up\n"
            f"address add {self.address}/{self.network.subnet.prefixlen} dev {self.interface}\n"
            f"link set {self.interface} up\n"
        )
        self.run("ip", "-batch", "-", input=setup)
        if self._interior is not None:
            self._interior.start()

    def power_cut(self):
        """The link goes first, so no peer gets a reset. Only the folder survives."""
        if not self.powered:
            return
        with contextlib.ExitStack() as afterwards:
            afterwards.callback(kernel.run, "ip", "netns", "delete", self.namespace)
            if self._plugged:
                self._plugged = False
                afterwards.callback(self.network.ip, f"link delete {self._port}")
            if self.engine is not None:
                afterwards.callback(self.engine.clear_runtime_state)
            afterwards.callback(self._kill_everything)
            self.cut()

    def _kill_everything(self):
        if self._interior is not None:
            self._interior.init_pid = None
        if self.engine is not None:
            kernel.thaw_cgroups(self.engine.cgroup)
        kernel.kill_at_once(self.pids)
        while self._children:
            self._children.pop().wait()

    def _inside(self, command):
        # `ip netns exec` would hide the cgroup mounts.
        flags = self._interior.flags() if self._is_secluded else []
        return ["nsenter", f"--net={self.namespace_path}", *flags, *map(str, command)]

    def _own_pids(self):
        return self._interior.for_children() if self._is_secluded else contextlib.nullcontext()

    def _environment(self, extra):
        return {**os.environ, **self.environment, **(extra or {})}
