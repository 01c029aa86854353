"""`down`: any host of the cluster can stop Ray on all, so the first that answers is asked."""

import queue
from dataclasses import dataclass
from pathlib import Path

from nodeagent.client.connection import AgentConnection, route
from nodeagent.ctl.progress import StepState
from nodeagent.ctl.screen import Json, remark
from nodeagent.errors import Refusal
from nodeagent.provision.installer import Installer
from nodeagent.ray.cli.hosts import match_nodes
from nodeagent.ray.cli.report import end_take_down
from nodeagent.ray.cli.tunnel_files import end_tunnels
from nodeagent.ray.file.reader import read_cluster_file
from nodeagent.ray.launcher.group import POLL_EVERY, HostGroup, open_group, require_hosts


@dataclass(frozen=True, slots=True)
class _Member:
    host: str
    client: AgentConnection
    status: Json


def take_down(path: Path, accept_new: bool, as_json: bool) -> None:
    file = read_cluster_file(path)
    require_hosts(file, "ray down")
    try:
        with open_group(file, accept_new) as group:
            answer = _stop_through_any_host(group, file.plan.name)
    except KeyboardInterrupt:
        remark("\nRay may be on its way down; run this again to be sure.")
        raise
    end_tunnels(file.plan.name)
    end_take_down(answer, as_json)


def _stop_through_any_host(group: HostGroup, name: str) -> Json:
    members: queue.SimpleQueue[_Member] = queue.SimpleQueue()

    def reach(host: str, installer: Installer) -> None:
        if not installer.has_nodeagent:
            return group.display.show(host, StepState.READY, "has no nodeagent")
        group.step(host, "asking the agent")
        client = installer.connect(start=False)
        status = client.get(route("status"))
        if status["cluster"] is None:
            return group.display.show(host, StepState.READY, "is in no cluster")
        for problem in status["problems"]:
            if problem["code"] == "no_quorum":
                raise Refusal("no_quorum", problem["message"])
        group.display.show(host, StepState.READY, "answers")
        members.put(_Member(host, client, status))

    group.start_on_each(reach)
    # A cluster that does not run this Ray cluster speaks for all of its hosts.
    cleared: set[str] = set()
    while (group.busy() - cleared) or not members.empty():
        try:
            member = members.get(timeout=POLL_EVERY)
        except queue.Empty:
            continue
        if member.host in cleared:
            continue
        group.step(member.host, f"stopping {name} on every host")
        try:
            answer = _stop(member.client, name)
        except Refusal as refusal:
            group.fail(member.host, refusal)
            continue
        group.display.show(member.host, StepState.READY, "has answered for its cluster")
        if answer is not None:
            group.display.keep_only(set())
            return answer
        cleared |= {member.host}
        cleared |= match_nodes(group.hosts, member.status["nodes"], None, group.addresses_of).keys()
    silent = [failure for host, failure in group.failures().items() if host not in cleared]
    unconfirmed = [{"node": f.host, "message": f.message, "output": f.output} for f in silent]
    return {"name": name, "confirmed": [], "unconfirmed": unconfirmed}


def _stop(client: AgentConnection, name: str) -> Json | None:
    """None if this cluster has no such Ray cluster."""
    try:
        return client.call("DELETE", route("ray", name=name))
    except Refusal as refusal:
        if refusal.code != "no_ray_cluster":
            raise
        return None
