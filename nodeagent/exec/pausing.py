"""What the agent tells keepers and guards about pausing, in their plans and in two files."""

from pathlib import Path

from nodeagent.exec.folder import name_of
from nodeagent.exec.host import HostSettings
from nodeagent.exec.keeper import records
from nodeagent.model.launch import Assignment


def permit_path(state_dir: Path) -> str:
    return str(state_dir / "exec/permit")


def peers_path(state_dir: Path) -> str:
    return str(state_dir / "exec/peers")


def plan_pausing(plan: records.KeeperPlan, assignment: Assignment, host: HostSettings) -> None:
    if (rule := assignment.pause) is None:
        return
    plan.pause_after, plan.attempt, plan.boot_id = rule.after, name_of(assignment.key), host.boot_id
    plan.permit_path, plan.peers_path = permit_path(host.state_dir), peers_path(host.state_dir)
    plan.membership, plan.own_ip = rule.membership, rule.own_ip
    plan.peers = tuple((peer.ip, peer.port) for peer in rule.peers)
    plan.peers_as_of = (rule.as_of.generation, rule.as_of.index)
