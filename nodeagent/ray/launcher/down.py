"""`down`: any host of the cluster can stop Ray on all, so the first that answers is asked."""

import queue
from pathlib import Path

from nodeagent.ctl.progress import StepState
from nodeagent.ctl.screen import Json, remark
from nodeagent.errors import Refusal
from nodeagent.provision.installer import Installer
from nodeagent.ray.cli.hosts import match_nodes
from nodeagent.ray.cli.report import end_take_down
from nodeagent.ray.cli.rollout import stop_ray
from nodeagent.ray.cli.tunnel_files import end_tunnels
from nodeagent.ray.file.reader import read_cluster_file
from nodeagent.ray.launcher.group import (
    POLL_EVERY,
    ClusterMember,
    HostGroup,
    open_group,
    require_hosts,
)


def take_down(path: Path, accept_new: bool, terminate: bool, yes: bool, as_json: bool) -> None:
    file = read_cluster_file(path)
    if file.plan.cloud is not None:
        from nodeagent.ray.launcher.cloud.down import end_instances

        return end_instances(file, accept_new, terminate, yes, as_json)
    require_hosts(file.for_launch(), "ray down")
    if terminate:
        raise Refusal("bad_request", f"--terminate is for instances, and {path} has none.")
    try:
        with open_group(file, accept_new) as group:
            answer = _stop_through_any_host(group, file.plan.name)
    except KeyboardInterrupt:
        remark("\nRay may be on its way down; run this again to be sure.")
        raise
    end_tunnels(file.plan.name)
    end_take_down(answer, as_json)


def _stop_through_any_host(group: HostGroup, name: str) -> Json:
    members: queue.SimpleQueue[ClusterMember] = queue.SimpleQueue()

    def reach(host: str, installer: Installer) -> None:
        if (member := group.ask_agent(host, installer)) is None:
            return
        for problem in member.status["problems"]:
            if problem["code"] == "no_quorum":
                raise Refusal("no_quorum", problem["message"])
        group.display.show(host, StepState.READY, "answers")
        members.put(member)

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
            answer = stop_ray(member.client, name)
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
