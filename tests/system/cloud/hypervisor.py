"""Boots a host for each instance that a stand-in cloud lists as running.

A host has only its private address. The cloud's own host carries port 22 of the public one to it.
What cloud-init and a metadata service would give it is written to its disk before the first boot.
"""

import contextlib
import email
import threading
from concurrent.futures import ThreadPoolExecutor

import yaml

from tests.system.cloud.moto_cloud import ROLE
from tests.system.packaged.site import Machine
from tests.system.ray.rig import ACTIVATE, VENV
from tests.system.testbed import kernel

USER = "ubuntu"
PRIVATE, PUBLIC = "198.18.128.0/17", "198.19.128.0/17"
RAY_FOLDERS = (VENV, (VENV / "bin/python").resolve().parents[1])

_LOOK_EVERY = 0.2
_GATEWAY = f"""table ip gateway {{
    map private {{ type ipv4_addr : ipv4_addr; }}
    chain in {{ type nat hook prerouting priority -100; tcp dport 22 dnat ip daddr map @private; }}
    chain out {{ type nat hook postrouting priority 100; ct status dnat masquerade; }}
    chain rest {{ type filter hook input priority 0; ip daddr {PUBLIC} drop; }}
}}
"""
_FIRST_BOOT = f"""
useradd --create-home --shell /bin/bash --password '*' {USER}
install -d -m 700 -o {USER} -g {USER} /home/{USER}/.ssh
install -m 600 -o {USER} -g {USER} /keys /home/{USER}/.ssh/authorized_keys
rm /keys /etc/ssh/ssh_host_*
ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/ssh_host_ed25519_key
ln -s /lib/systemd/system/ssh.service /etc/systemd/system/multi-user.target.wants/
chmod 755 /root  # Ray's Python may live below it.
"""


def image_with(deb, tree, folder):
    """Layers for a BootedHost: `tree`, with the package installed."""
    root, upper, work = (folder / name for name in ("root", "upper", "work"))
    for each in (root, upper, work):
        each.mkdir(parents=True)
    (upper / "image.deb").write_bytes(deb.read_bytes())
    script = (
        f"mount -t overlay -o lowerdir={tree},upperdir={upper},workdir={work} overlay {root}; "
        f"chroot {root} sh -c 'dpkg --install /image.deb && rm /image.deb'"
    )
    kernel.run("unshare", "--mount", "--net", "sh", "-ec", script)
    return f"{upper}:{tree}"


def authorized_keys(listed):
    """Those that cloud-init lets in."""
    keys = [listed.public_key.strip()]
    for part in email.message_from_string(listed.user_data).walk():
        if part.get_content_type() == "text/cloud-config":
            keys += yaml.safe_load(part.get_payload(decode=True)).get("ssh_authorized_keys", [])
    return "".join(f"{key}\n" for key in keys if key)


class Hypervisor(contextlib.ExitStack):
    """`images` gives the tree for an image's name. An instance of any other image gets no host."""

    def __init__(self, network, cloud, images):
        super().__init__()
        self.machines = {}
        """By instance id. A terminated one stays, for its journal."""
        self.shared = [*RAY_FOLDERS]
        """Folders that have the same path on every host."""
        self.before_first_boot = []
        """Each is called with the machine."""
        self._network, self._cloud, self._images = network, cloud, images
        self._closing = threading.Event()
        self._on_at = {}
        self._switching = {}

    def __enter__(self):
        gateway = self._cloud.host
        gateway.run("ip", "route", "add", "local", PUBLIC, "dev", "lo")
        gateway.run("sysctl", "net.ipv4.ip_forward=1")
        gateway.run("nft", "-f", "-", input=_GATEWAY)
        self._disks = self.enter_context(contextlib.ExitStack())
        self._threads = self.enter_context(ThreadPoolExecutor(32))
        self._watch = self._threads.submit(self._follow_cloud)
        self.callback(self._closing.set)
        return self

    def check(self):
        """Raises whatever kept a host from being switched."""
        if self._watch.done():
            self._watch.result()

    def is_on(self, instance_id):
        return self._on_at.get(instance_id) is not None

    def keep_out(self, host):
        """It is outside the cloud, and reaches no private address."""
        host.run("ip", "route", "add", "blackhole", PRIVATE)

    def _follow_cloud(self):
        while not self._closing.wait(_LOOK_EVERY):
            for listed in self._cloud.instances():
                if (last := self._switching.get(listed.id)) is not None:
                    if not last.done():
                        continue
                    last.result()
                # A new public address also shows a stop and a start that came between two looks.
                runs = listed.state == "running" and listed.image in self._images
                wanted = (listed.private_ip, listed.public_ip) if runs else None
                if wanted != self._on_at.get(listed.id):
                    self._switching[listed.id] = self._threads.submit(self._switch, listed, wanted)

    def _switch(self, listed, addresses):
        if (before := self._on_at.pop(listed.id, None)) is not None:
            self.machines[listed.id]._pull_plug()
            self._map("delete", *before)
        if addresses is not None:
            machine = self.machines.get(listed.id) or self._make(listed)
            self._map("add", *addresses)
            machine.boot()
            self._on_at[listed.id] = addresses

    def _map(self, verb, private, public):
        if public is not None:
            entry = f"{verb} element ip gateway private {{ {public} : {private} }}"
            self._cloud.host.run("nft", entry)

    def _make(self, listed):
        host = self._network.add_host(f"ip-{listed.private_ip.replace('.', '-')}-{listed.id[-4:]}")
        host.power_cut()
        host.address = listed.private_ip
        machine = Machine(host, self._images[listed.image], set(self.shared))
        self.machines[listed.id] = self._disks.enter_context(machine)

        variables = self._cloud.environment(ROLE if listed.has_role else None)
        pairs = [f"{name}={value}" for name, value in variables.items()]
        machine.write("/etc/environment", "".join(f"{pair}\n" for pair in pairs))
        for_units = f"[Manager]\nDefaultEnvironment={' '.join(pairs)}\n"
        machine.write("/etc/systemd/system.conf.d/cloud.conf", for_units)
        machine.write("/etc/hosts", f"127.0.0.1 localhost\n{host.address} {host.name}\n")
        machine.write("/etc/profile.d/ray.sh", f"{ACTIVATE}\n")
        machine.write("/etc/sudoers.d/cloud", f"{USER} ALL=(ALL) NOPASSWD: ALL\n", 0o440)
        machine.write("/keys", authorized_keys(listed))
        kernel.run("chroot", machine.root, "sh", "-ec", _FIRST_BOOT)
        for step in self.before_first_boot:
            step(machine)
        return machine
