"""`up`: each host is brought into one cluster at its own pace, and then given the file.

Nothing is remembered between runs. Each asks the hosts what they have, and does what is missing.
"""

import time
from collections.abc import Sequence
from pathlib import Path

from nodeagent.client.connection import route
from nodeagent.ctl.screen import Json, remark
from nodeagent.errors import Refusal
from nodeagent.provision.packages import Packages
from nodeagent.ray.cli.advice import after_up
from nodeagent.ray.cli.hosts import match_nodes, nodes_in
from nodeagent.ray.cli.report import end_launch, failure_lines
from nodeagent.ray.cli.rollout import (
    LOOK_EVERY,
    Mounts,
    Rollout,
    packed_mounts,
    persist,
    warn_of,
)
from nodeagent.ray.file.reader import ClusterFile, read_cluster_file
from nodeagent.ray.launcher.formation import WAIT_FOR_HEAD, WAIT_FOR_HOSTS
from nodeagent.ray.launcher.gathering import Gathering
from nodeagent.ray.launcher.group import POLL_EVERY, HostGroup, open_group, require_hosts


def bring_up(path: Path, debs: Sequence[Path], accept_new: bool, yes: bool, as_json: bool) -> None:
    file = read_cluster_file(path).for_launch()
    warn_of(file)
    if file.plan.cloud is not None:
        from nodeagent.ray.launcher.cloud.up import launch_instances

        return launch_instances(file, Packages.find(debs), accept_new, yes, as_json)
    require_hosts(file, "apply")
    packages, launch = Packages.find(debs), None
    try:
        with packed_mounts(file) as mounts, open_group(file, accept_new) as group:
            launch = _Launch(file, group, packages)
            ray = launch.run(mounts, yes)
    except KeyboardInterrupt:
        remark("\nDetached. The hosts go on with what they have begun; run this again to finish.")
        raise
    except Refusal:
        for line in failure_lines(list(group.failures().values())) if launch else ():
            remark(line)
        raise
    failures = group.failures()
    good = [group.targets.get(host) for host in group.hosts if host not in failures]
    advice = after_up(path, good[0]) if good else []
    end_launch(file.plan.name, ray, as_json, list(failures.values()), launch.names(), advice)


class _Launch:
    def __init__(self, file: ClusterFile, group: HostGroup, packages: Packages) -> None:
        self._file, self._group = file, group
        self._gathering = Gathering(file.plan.name, group, lambda _, it: it.install(packages))
        self._nodes: dict[str, str] = {}

    def names(self) -> dict[str, str]:
        """The file's name for each node."""
        return {node: host for host, node in reversed(self._nodes.items())}

    def run(self, mounts: Mounts | None, yes: bool) -> Json | None:
        """Gives the Ray cluster once it has settled, or None if no host got as far as a cluster."""
        seed = self._gathering.form()
        if seed is None:
            while self._group.busy():
                time.sleep(POLL_EVERY)
            return None
        cluster = self._gathering.cluster
        rollout = Rollout(cluster, self._file, mounts, self._group.display, yes)
        known = nodes_in(persist(lambda: cluster.get(route("status")), self._group.display))
        self._await_first_hosts(known, running=self._file.plan.name in seed.rays)
        rollout.put(self._nodes)
        put_at = time.monotonic()
        while True:
            busy, nodes = self._group.busy(), self._match(known)
            if nodes != self._nodes and (not busy or time.monotonic() > put_at + WAIT_FOR_HOSTS):
                rollout.put(nodes)
                self._nodes, put_at = nodes, time.monotonic()
            late = {host for host in self._group.hosts if nodes.get(host) != self._nodes.get(host)}
            ray = rollout.look(self.names(), busy | late | set(self._group.failures()))
            if rollout.settled and not busy:
                return ray
            time.sleep(LOOK_EVERY)

    def _await_first_hosts(self, known: list[Json], running: bool) -> None:
        """Most hosts join within a moment, and one file for all spares Ray a change for each."""
        since = time.monotonic()
        while True:
            busy, waited = self._group.busy(), time.monotonic() - since
            self._nodes = self._match(known)
            # A node that works for Ray must not be let go because its host has yet to say its name.
            seen = self._gathering.observations
            nameless = [host for host in busy - set(self._nodes) if not seen[host].is_fresh]
            present = {node["name"] for node in known if node["state"] not in ("left", "off")}
            unmatched = present - set(self._nodes.values())
            in_doubt = running and bool(nameless) and bool(unmatched)
            head_is_late = self._group.hosts[0] in busy - set(self._nodes)
            patience = WAIT_FOR_HEAD if head_is_late and not running else WAIT_FOR_HOSTS
            if not busy or (waited > patience and not in_doubt):
                return
            time.sleep(POLL_EVERY)

    def _match(self, known: list[Json]) -> dict[str, str]:
        """A host that SSH does not reach may be in the cluster all the same."""
        joined, failures = dict(self._gathering.joined), self._group.failures()
        others = [
            host
            for host in self._group.hosts
            if host not in joined
            if host not in failures or failures[host].code != "other_cluster"
        ]
        free = [node for node in known if node["name"] not in joined.values()]
        nodes = joined | match_nodes(others if free else [], free, None, self._group.addresses_of)
        return {host: nodes[host] for host in self._group.hosts if host in nodes}
