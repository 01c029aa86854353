"""What `status` knows: the best overview within reach, and what this node sees for itself."""

from dataclasses import dataclass, replace

from nodeagent.cluster.assessment import Assessment, assess, cannot_commit, missing_quorum
from nodeagent.cluster.overview import HostView, Overview, Problem
from nodeagent.daemon.queries import OVERVIEW, GetOverview
from nodeagent.daemon.seat import Seat
from nodeagent.exec.keeper.permit import is_enough
from nodeagent.gossip.members import MemberState
from nodeagent.model.hosts import Facts, Host
from nodeagent.pools.views import PoolView
from nodeagent.ray.leading import RAY, GetRay
from nodeagent.ray.problems import notes_of, problems_of
from nodeagent.ray.report import RayReport
from nodeagent.wording import listed


@dataclass(frozen=True, slots=True)
class Status:
    overview: Overview
    states: dict[str, MemberState]
    assessment: Assessment
    ray: RayReport | None = None
    work_known: bool = True
    """False if the overview is this node's own memory, which has hosts but no jobs."""


async def status_of(seat: Seat, *, for_admin: bool = False) -> Status:
    """Only admins get the output of pools' commands, which may hold a login."""
    problems = []
    if replies := await seat.reader.from_leader(OVERVIEW, GetOverview()):
        overview, answering, work_known = replies[0], None, True
        if sentence := cannot_commit(overview):
            head = overview.host(overview.lease.node) if overview.head_renewing else None
            stays = f" and {head.name} keeps the head's lease" if head else ""
            effect = f"Running jobs go on{stays}, but no new job starts until then."
            overview = replace(overview, leader=None)
            problems.append(Problem("no_quorum", f"{sentence}. {effect}"))
    else:
        overview, answering, work_known = await _without_leader(seat)
        sentence = missing_quorum(overview, answering)
        effect = "Running jobs go on, but no new one starts until then."
        if not is_enough(len(seat.hosts()) - 1, len(seat.peers_up())):
            effect += " Jobs with retries are paused here if most hosts stay out of reach."
        problems.append(Problem("no_quorum", f"{sentence}. {effect}", seat.leaderless_since))
        if fault := seat.driver.disk_fault:
            problems.append(Problem(fault.code, fault.message, node=seat.settings.name))
        if seat.transport.meets_other_keys:
            remedy = "if it was rotated, run `nodeagentctl join` here with a new token"
            message = f"Other hosts have another key than {seat.settings.name}; {remedy}."
            problems.append(Problem("wrong_key", message, node=seat.settings.name))
    beat, members = seat.node.follower.beat, seat.gossip.membership.members
    if beat is not None and beat.refusal is not None:
        problems.append(Problem(beat.refusal.code, beat.refusal.message, node=seat.settings.name))
    states = {}
    for view in overview.hosts:
        member = members.get(view.host.id)
        # The leader may have admitted a node before gossip has brought it here.
        unheard = MemberState.FAILED if view.host.silent else MemberState.ALIVE
        states[view.host.id] = (
            MemberState.LEFT if view.host.left else member.state if member else unheard
        )
    reachable = {
        view.host.id
        for view in overview.hosts
        if states[view.host.id] in (MemberState.ALIVE, MemberState.SUSPECT) and not view.host.silent
        if answering is None or view.host.id in answering or view.host.id not in overview.voters
    }
    if blocked := sorted(filter(None, map(seat.name_of, seat.gossip.membership.udp_blocked()))):
        message = (
            f"UDP port {seat.address.port} is blocked between {seat.settings.name} and "
            f"{listed(blocked)}; open it, since failures are noticed late over TCP alone."
        )
        problems.append(Problem("udp_blocked", message, node=seat.settings.name))
    if not for_admin:
        overview = replace(overview, pools=tuple(map(_without_output, overview.pools)))
    assessment = assess(overview, reachable)
    assessment = replace(assessment, problems=problems + assessment.problems)
    return await _with_ray(seat, Status(overview, states, assessment, work_known=work_known))


async def _with_ray(seat: Seat, status: Status) -> Status:
    asking = status.overview.services and status.overview.leader
    replies = await seat.reader.from_leader(RAY, GetRay(with_report=True)) if asking else None
    if not replies or (ray := replies[0].report) is None:
        return status
    old = status.assessment
    assessment = replace(
        old,
        problems=old.problems + problems_of(ray),
        warnings=old.warnings + notes_of(ray),
        standbys=[name for name in old.standbys if name in ray.standbys],
    )
    return replace(status, assessment=assessment, ray=ray)


async def why_no_answer(seat: Seat) -> str:
    """For a request that a leader has left unanswered, as one sentence without its full stop."""
    replies = await seat.reader.from_leader(OVERVIEW, GetOverview())
    views = replies[0].hosts if replies else ()
    if replies and (sentence := cannot_commit(replies[0])):
        return sentence
    if slow := [v.host.name for v in views if any(n.code == "disk_slow" for n in v.notices)]:
        return f"The ledger is waiting for a slow disk on {listed(slow)}"
    return "The leader is not answering"


async def why_no_quorum(seat: Seat) -> str:
    overview, answering, _ = await _without_leader(seat)
    return missing_quorum(overview, answering)


async def _without_leader(seat: Seat) -> tuple[Overview, set[str], bool]:
    """The freshest overview, the voters that answer, and whether it comes from one of them."""
    copies = await seat.reader.poll_voters()
    remembered = replace(seat.directory.overview, voters=seat.voters)
    # A former voter's copy is frozen at its removal, and may be older than what is remembered.
    current = [copy for node, copy in copies.items() if node in remembered.voters]
    overview = max(current or [*copies.values(), remembered], key=lambda copy: copy.freshness)
    from_voter = overview is not remembered
    if not overview.hosts:
        hosts = [
            Host(Facts(member.id, member.name, member.address.host, member.address.port), 0.0)
            for member in seat.gossip.membership.members.values()
            if member.id != seat.id
        ]
        hosts.append(Host(seat.node.follower.facts, 0.0))
        overview = replace(overview, hosts=tuple(map(HostView, hosts)))
    return replace(overview, leader=None), set(copies), from_voter


def _without_output(pool: PoolView) -> PoolView:
    machines = (
        replace(machine, fault=machine.fault and replace(machine.fault, output=()))
        for machine in pool.machines
    )
    return replace(pool, machines=tuple(machines))
