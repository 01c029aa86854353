"""A real dockerd and containerd for one host. Containers need host networking."""

import functools
import http.client
import io
import json
import os
import shutil
import socket
import tarfile
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.standins import install_nvidia_hook
from tests.system.testbed import kernel
from tests.waiting import wait_for

BUSYBOX = "testbed/busybox:latest"
CONTAINERD_STORE = os.environ.get("IMAGE_STORE") == "containerd"
"""Whether containerd keeps the images, as is the default from Docker 29 on."""

_CONTAINERD_CONFIG = """version = 2
root = "{disk}/containerd"
state = "{runtime}/containerd"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
[grpc]
address = "{socket}"
"""


class DockerEngine:
    """Made by `Host.add_engine`. As under systemd, containerd outlives dockerd."""

    def __init__(self, host, live_restore):
        self.host = host
        self.live_restore = live_restore
        self.socket = host.docker_socket
        self.cgroup = host.namespace
        self.dockerd = None
        self._containerd = None
        self._disk = host.folder / "docker"
        self._runtime = host.folder / "run"
        self._containerd_socket = self._runtime / "containerd.sock"
        self.nvidia_hook = install_nvidia_hook(host.bin_dir)

    def limit_image_disk(self, size):
        """Before the start, gives the images a small disk of their own. Gives its path."""
        folder = self._disk / ("containerd" if CONTAINERD_STORE else "data")
        folder.mkdir(parents=True)
        kernel.run("mount", "-t", "tmpfs", "-o", f"size={size},mode=711", "images", folder)
        return folder

    def start(self):
        assert self.dockerd is None or self.dockerd.poll() is not None, "it is already running"
        self._disk.mkdir(exist_ok=True)
        self._runtime.mkdir(exist_ok=True)
        if self._containerd is None or self._containerd.poll() is not None:
            self._start_containerd()
        # A killed dockerd leaves its pid behind, which may be another process's by now.
        (self._runtime / "dockerd.pid").unlink(missing_ok=True)
        config = self._disk / "daemon.json"
        config.write_text(json.dumps(self._settings()))
        self.dockerd = self.host.spawn("dockerd", "--config-file", config)
        self._wait_until_up("dockerd", self.dockerd, self.answers)
        return self

    def stop(self):
        """As `systemctl stop docker`. Without live-restore that stops the containers too."""
        self.dockerd.terminate()
        self.dockerd.wait(timeout=120)

    def kill(self):
        """A crash of dockerd alone."""
        self.dockerd.kill()
        self.dockerd.wait(timeout=120)

    def restart(self):
        self.stop()
        self.start()

    def answers(self):
        try:
            return self.request("GET", "/_ping", timeout=5) == b"OK"
        except (OSError, http.client.HTTPException):
            return False

    def import_busybox(self, name=BUSYBOX):
        query = urllib.parse.urlencode({"fromSrc": "-", "repo": name})
        self.request("POST", f"/images/create?{query}", busybox_tar())
        self.request("GET", f"/images/{name}/json")
        return name

    def containers(self, stopped_too=False):
        """What there is now, which on a slow disk is not what Docker lists.

        It lists a container as `created` until the start is synced, when the command may have run
        for a while. Inspecting waits for that. And it may go on listing a removed one, unnamed.
        """
        listed = [it for it in self.request("GET", "/containers/json?all=1") if it["Names"]]
        return [entry for entry in listed if stopped_too or self._is_running(entry["Id"])]

    def inspect(self, container):
        return self.request("GET", f"/containers/{container}/json")

    def run(self, *command, image=BUSYBOX, labels=None, **host_config):
        """Starts a container, and gives its id."""
        body = {
            "Image": image,
            "Cmd": command,
            "Labels": labels,
            "HostConfig": {"NetworkMode": "host", "Init": False, **host_config},
            "StopTimeout": 1,
        }
        container = self.request("POST", "/containers/create", body)["Id"]
        self.request("POST", f"/containers/{container}/start")
        return container

    def request(self, method, path, body=None, timeout=120):
        """Speaks HTTP itself, since a `docker` on PATH may be too new for the engine."""
        headers = {}
        if isinstance(body, dict):
            body, headers = json.dumps(body), {"Content-Type": "application/json"}
        connection = http.client.HTTPConnection("docker")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.settimeout(timeout)
            connection.sock.connect(str(self.socket))
            connection.request(method, path, body, headers)
            with connection.getresponse() as response:
                content = response.read()
        if response.status >= 400:
            raise http.client.HTTPException(f"{method} {path}: {response.status} {content!r}")
        try:
            return json.loads(content)
        except ValueError:
            return content

    def container_pids(self):
        """Also of containers that have a network namespace of their own."""
        return kernel.pids_in_cgroups(self.cgroup)

    def clear_runtime_state(self):
        """Removes what a reboot would, once the processes are dead. Images and records stay."""
        kernel.unmount_under(self._disk)
        kernel.unmount_under(self._runtime)
        # Shims put their sockets in /run/containerd/s, whatever the configuration says.
        for address in self._runtime.glob("containerd/*/*/*/address"):
            if (url := address.read_text()).startswith("unix:///"):
                Path(url.removeprefix("unix://")).unlink(missing_ok=True)
        if self._runtime.exists():
            shutil.rmtree(self._runtime)
        self.socket.unlink(missing_ok=True)
        kernel.remove_cgroups(self.cgroup)

    def _is_running(self, container):
        try:
            return self.inspect(container)["State"]["Running"]
        except http.client.HTTPException as error:
            if "No such container" not in str(error):
                raise
            return False

    def _start_containerd(self):
        config = self._disk / "containerd.toml"
        config.write_text(
            _CONTAINERD_CONFIG.format(
                disk=self._disk, runtime=self._runtime, socket=self._containerd_socket
            )
        )
        self._containerd_socket.unlink(missing_ok=True)
        self._containerd = self.host.spawn("containerd", "--config", config)
        self._wait_until_up("containerd", self._containerd, self._containerd_socket.exists)

    def _settings(self):
        settings = {
            "hosts": [f"unix://{self.socket}"],
            "containerd": str(self._containerd_socket),
            "data-root": str(self._disk / "data"),
            "exec-root": str(self._runtime / "docker"),
            "pidfile": str(self._runtime / "dockerd.pid"),
            "exec-opts": ["native.cgroupdriver=cgroupfs"],
            "cgroup-parent": f"/{self.cgroup}",
            "bridge": "none",
            "iptables": False,
            "ip6tables": False,
            "live-restore": self.live_restore,
        }
        if CONTAINERD_STORE:
            settings["features"] = {"containerd-snapshotter": True}
        if " version 20." in _dockerd_version():
            # Otherwise every engine writes /etc/docker/key.json. Later versions have no such key.
            settings["deprecated-key-path"] = str(self._disk / "key.json")
        return settings

    def _wait_until_up(self, name, process, is_up):
        wait_for(lambda: process.poll() is not None or is_up(), f"{name} on {self.host}", 120)
        log = self.host.folder / f"{name}.log"
        assert process.poll() is None, f"{name} exited:\n{log.read_text()[-3000:]}"


def start_engines(hosts, live_restore=False, image=BUSYBOX):
    """Gives each host a running engine that has `image`, all at the same time."""

    def start(engine):
        engine.start()
        if image is not None:
            engine.import_busybox(image)
        return engine

    with ThreadPoolExecutor() as threads:
        return list(threads.map(start, [host.add_engine(live_restore) for host in hosts]))


@functools.cache
def _dockerd_version():
    return kernel.run("dockerd", "--version").stdout


@functools.cache
def busybox_tar():
    busybox = shutil.which("busybox")
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
        for folder, mode in (("bin", 0o755), ("tmp", 0o1777)):
            entry = tarfile.TarInfo(folder)
            entry.type, entry.mode = tarfile.DIRTYPE, mode
            tar.addfile(entry)
        tar.add(busybox, "bin/busybox")
        for applet in set(kernel.run(busybox, "--list").stdout.split()) - {"busybox"}:
            entry = tarfile.TarInfo(f"bin/{applet}")
            entry.type, entry.linkname = tarfile.SYMTYPE, "busybox"
            tar.addfile(entry)
    return archive.getvalue()
