"""nodeagent as users run it: the .deb, on hosts that have booted Debian 12's systemd."""

import tempfile
from pathlib import Path

from bench.systems.agents import Nodeagent
from nodeagent.client.connection import SYSTEM_SOCKET
from tests.system.packaged.release import Release
from tests.system.packaged.site import Machine, on_each
from tests.system.testbed import Host
from tests.system.testbed.trees import build_tree


class Packaged(Nodeagent):
    def form(self) -> None:
        scratch = Path(self._undo.enter_context(tempfile.TemporaryDirectory(prefix="na-bench-")))
        scratch.chmod(0o755)
        release = Release(scratch)
        release.build()
        tree = build_tree(scratch / "tree", "bookworm", release.dependencies())
        self.shared: Path = release.current
        """A folder that every host sees."""
        self._machines = {
            host: self._undo.enter_context(Machine(host, tree, [self.shared]))
            for host in self.hosts
        }
        on_each(self._machines.values(), self._install)
        self._token = self.endpoint(self.hosts[0]).call("/v1/init", {})["token"]
        for host in self.hosts[1:]:
            self.join(host)
        self.settle()

    def _install(self, machine: Machine) -> None:
        machine.boot()
        machine.use_repository(self.shared)
        machine.apt("install", "nodeagent")

    def _socket(self, host: Host) -> str:
        return str(self._machines[host].socket_path(SYSTEM_SOCKET))
