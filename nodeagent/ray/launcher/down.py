"""`down`: any host of the cluster can pass the word on, so the first that answers does."""

import queue
from dataclasses import dataclass
from pathlib import Path

from nodeagent.client.connection import AgentConnection, route
from nodeagent.ctl.progress import StepState
from nodeagent.ctl.screen import Json, remark
from nodeagent.errors import Refusal
from nodeagent.ray.cli.hosts import match_nodes
from nodeagent.ray.cli.report import end_take_down
from nodeagent.ray.file.reader import read_cluster_file
from nodeagent.ray.launcher.machine import Machine
from nodeagent.ray.launcher.site import TICK, Site, open_site, require_hosts


@dataclass(frozen=True, slots=True)
class _Member:
    host: str
    client: AgentConnection
    status: Json


def take_down(path: Path, accept_new: bool, as_json: bool) -> None:
    file = read_cluster_file(path)
    require_hosts(file, "ray down")
    try:
        with open_site(file, accept_new) as site:
            answer = _ask_around(site, file.plan.name)
    except KeyboardInterrupt:
        remark("\nRay may be on its way down; run this again to be sure.")
        raise
    end_take_down(answer, as_json)


def _ask_around(site: Site, name: str) -> Json:
    members: queue.SimpleQueue[_Member] = queue.SimpleQueue()

    def reach(host: str, machine: Machine) -> None:
        if not machine.has_nodeagent:
            return site.board.show(host, StepState.READY, "has no nodeagent")
        site.step(host, "asking the agent")
        client = machine.client(start=False)
        status = client.get(route("status"))
        if status["cluster"] is None:
            return site.board.show(host, StepState.READY, "is in no cluster")
        for problem in status["problems"]:
            if problem["code"] == "no_quorum":
                raise Refusal("no_quorum", problem["message"])
        site.board.show(host, StepState.READY, "answers")
        members.put(_Member(host, client, status))

    site.visit_all(reach)
    # A cluster that does not run this Ray cluster speaks for all of its hosts.
    cleared: set[str] = set()
    while (site.busy() - cleared) or not members.empty():
        try:
            member = members.get(timeout=TICK)
        except queue.Empty:
            continue
        if member.host in cleared:
            continue
        site.step(member.host, f"stopping {name} on every host")
        try:
            answer = _stop(member.client, name)
        except Refusal as refusal:
            site.fail(member.host, refusal)
            continue
        site.board.show(member.host, StepState.READY, "has answered for its cluster")
        if answer is not None:
            site.board.keep_only(set())
            return answer
        cleared |= {member.host}
        cleared |= match_nodes(site.hosts, member.status["nodes"], None, site.addresses_of).keys()
    silent = [failure for host, failure in site.failures().items() if host not in cleared]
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
