"""The cluster at a glance, as one node's copy of the ledger shows it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from nodeagent.cluster import voter_health
from nodeagent.cluster.leader import Leader
from nodeagent.cluster.node import Node
from nodeagent.cluster.roles import pausing_attempts
from nodeagent.codec import Extensions
from nodeagent.election.lease import Lease
from nodeagent.errors import Reason
from nodeagent.ledger.records import FIRST_GENERATION
from nodeagent.model.hosts import Host
from nodeagent.model.jobs import Job
from nodeagent.model.policy import Policy
from nodeagent.model.reports import GpuUse
from nodeagent.model.stuck import TASK_STUCK
from nodeagent.model.task import NOWHERE, Stage
from nodeagent.schedule.reasons import stuck_reservations
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.feasibility import never_fits
from nodeagent.state.lifecycle import how_it_ended
from nodeagent.state.stuck import why_stuck
from nodeagent.state.views import State, Viewer, final_state

MAX_JOB_PROBLEMS = 10
CRASH_LOOP_STREAK = 3


@dataclass(frozen=True, slots=True)
class Problem:
    code: str
    message: str
    since: float | None = None
    node: str | None = None


@dataclass(frozen=True, slots=True)
class HostView:
    host: Host
    tasks: int = 0
    holders: dict[str, str] = field(default_factory=dict)
    """The job that holds each GPU."""
    foreign: dict[str, str] = field(default_factory=dict)
    use: tuple[GpuUse, ...] = ()
    notices: tuple[Reason, ...] = ()
    no_vote: Reason | None = None
    """Why this voter could not help to commit an entry now."""
    unheard: bool = False
    """The leader has no report from it, so `foreign` and `use` are empty whatever it does."""


@dataclass(frozen=True, slots=True)
class Overview:
    name: str = ""
    index: int = 0
    leader: str | None = None
    """Set only if the leader itself made this overview."""
    voters: tuple[str, ...] = ()
    lease: Lease = field(default_factory=Lease)
    head_since: float = 0.0
    head_renewing: bool = False
    hosts: tuple[HostView, ...] = ()
    jobs: dict[str, int] = field(default_factory=dict)
    gpu_caps: dict[str, int] = field(default_factory=dict)
    job_problems: tuple[Problem, ...] = ()
    services: int = 0
    generation: int = FIRST_GENERATION
    level: int = 1
    """The ledger's feature level."""
    paused_head_jobs: tuple[str, ...] = ()
    """By name. Without a leader, those that are paused once the lease has lapsed."""
    event_counts: dict[str, dict[str, int]] = field(default_factory=dict)
    stalled_jobs: int = 0
    policy: Policy = field(default_factory=Policy)
    as_of: float | None = None
    """Up to when it is known to be true. None while the leader vouches for it."""
    made_at: float | None = None
    """By the clock of the node that made it."""
    custodians: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """As in `ResultMoves`. A host whose results are yet to be moved has an empty entry."""
    emptied: tuple[str, ...] = ()
    """The nodes that are known to have no user's results."""
    extensions: Extensions = field(default_factory=dict)

    @property
    def freshness(self) -> tuple[int, int]:
        return (self.generation, self.index)

    @property
    def members(self) -> list[Host]:
        """The hosts that have not left, also those that are off."""
        return [view.host for view in self.hosts if not view.host.left]

    @property
    def majority(self) -> int:
        return len(self.voters) // 2 + 1

    def host(self, node: str | None) -> Host | None:
        return next((view.host for view in self.hosts if view.host.id == node), None)


def viewer_of(node: Node, now: float) -> Viewer:
    if node.leader is not None:
        return node.leader.viewer(now)
    waiting = Reason("no_quorum", "nothing is placed while the cluster has no quorum")
    return Viewer(node.replica.state, lambda job, task: waiting, lambda attempt: None)


def overview_of(node: Node, with_work: bool, now: float) -> Overview:
    replica, state, leader = node.replica, node.replica.state, node.leader
    renewed_at = leader.roles.grantor.renewed_at if leader else None
    paused = leader.roles.paused_attempts(now) if leader else pausing_attempts(state)
    return Overview(
        name=state.name,
        index=replica.applied,
        leader=node.id if leader else None,
        voters=node.raft.log.roster.voters,
        lease=state.lease,
        head_since=state.head_since,
        head_renewing=renewed_at is not None and now - renewed_at < state.lease.seconds / 2,
        hosts=tuple(
            _host_view(host, state, leader, now) if with_work else HostView(host)
            for host in sorted(state.hosts.values(), key=lambda host: host.name)
        ),
        jobs=_count_jobs(state) if with_work else {},
        gpu_caps=dict(state.gpu_caps),
        policy=state.policy,
        custodians={h.name: () for h in state.hosts.values() if h.id in state.moves.unmoved}
        | state.moves.custodians,
        emptied=tuple(host.id for host in state.hosts.values() if state.is_emptied(host)),
        services=len(state.services),
        generation=node.generation,
        level=state.level,
        paused_head_jobs=tuple(state.jobs[it.key.job].spec.name or it.key.job for it in paused),
        event_counts=dict(state.event_log.counts) if with_work else {},
        stalled_jobs=len(
            {k.job for n in state.hosts for k, a in state.live_on(n).items() if a.stall}
        ),
        job_problems=(*_stuck(state), *_job_problems(state, leader)[:MAX_JOB_PROBLEMS])
        if with_work
        else (),
    )


def _host_view(host: Host, state: ClusterState, leader: Leader | None, now: float) -> HostView:
    live = state.live_on(host.id)
    holders = {gpu: key.job for key, attempt in live.items() for gpu in attempt.report.gpus}
    if leader is None:
        return HostView(host, len(live), holders)
    term, contact = leader.term, leader.term.contacts.get(host.id)
    votes = host.id in term.raft.log.roster.voters
    no_vote = voter_health.why_no_vote(term, host, now) if votes else None
    if contact is None or contact.report is None or host.silent:
        return HostView(host, len(live), holders, no_vote=no_vote, unheard=True)
    condition = contact.report.condition
    foreign = leader.dispatch.scheduler.rooms.presence(host.id).foreign
    slow = voter_health.slow_disk(term, host, now)
    notices = (*condition.notices, slow) if slow else condition.notices
    return HostView(host, len(live), holders, foreign, condition.use, notices, no_vote)


def on_hosts(state: ClusterState) -> dict[str, Job]:
    """The jobs with a live attempt. Every other unfinished job is pending."""
    keys = (key for node in (NOWHERE, *state.hosts) for key in state.live_on(node))
    return {key.job: state.jobs[key.job] for key in keys}


def states_in(state: ClusterState) -> Callable[[Job], State]:
    """For jobs that are finished or on hosts."""
    blank = Reason("", "")
    viewer = Viewer(state, lambda job, task: blank, lambda attempt: None)

    def state_of(job: Job) -> State:
        if job.ended:
            return final_state(job)
        # One task that runs settles it, which spares the view of thousands.
        placed = map(viewer.tasks_of(job), job.tasks.in_stage(Stage.PLACED))
        if not (job.spec.gang or job.cancelled) and any(it.state is State.RUNNING for it in placed):
            return State.RUNNING
        return viewer.job(job, brief=True).state

    return state_of


def _count_jobs(state: ClusterState) -> dict[str, int]:
    """It looks at no waiting job, since the queue may be long."""
    others = [*on_hosts(state).values(), *state.retired()]
    counts = Counter(map(states_in(state), others))
    counts[State.PENDING] += len(state.jobs) - len(others)
    return {key.value: number for key, number in counts.items() if number}


def _stuck(state: ClusterState) -> list[Problem]:
    stuck = (it for node in state.hosts for it in state.live_on(node).values() if it.stuck)
    return [Problem(TASK_STUCK, why_stuck(it), it.report.ended_at, it.host) for it in stuck]


def _job_problems(state: ClusterState, leader: Leader | None) -> list[Problem]:
    problems = []
    if state.recovery is not None:
        held = state.why_held()
        message = f"Earlier jobs start nothing while {held.message}."
        problems.append(Problem(held.code, message, state.recovery.since))
    for job in state.services.values():
        title = f"The service {job.spec.name or job.id}"
        looping = [t for t in job.tasks if t.streak >= CRASH_LOOP_STREAK and t.open and not t.ready]
        ended = [a for task in looping for a in task.own_attempts if not a.live]
        if job.halted is not None and job.cancelled is None:
            message = f"{title} has halted its update, since {job.halted.message.rstrip('.')}."
            problems.append(Problem(job.halted.code, message, max(t.since for t in job.tasks)))
        elif ended:
            message = f"{title} keeps failing: {how_it_ended(ended[-1]).message.rstrip('.')}."
            problems.append(Problem("service_failing", message, ended[0].placed_at))
    if leader is not None:
        scheduler = leader.dispatch.scheduler
        for line in scheduler.queue.lines()[:MAX_JOB_PROBLEMS]:
            ticket = scheduler.queue.first(line)
            if (
                ticket
                and ticket.job in state.jobs
                and (never := never_fits(line.need, scheduler.rooms))
            ):
                reason = leader.planner.amend(line.need, never)
                if reason.code == never.code:
                    message = f"Job {ticket.job} {reason.message}."
                    since = state.jobs[ticket.job].submitted_at
                    problems.append(Problem(never.code, message, since))
        stuck = stuck_reservations(scheduler)
        problems += [Problem(why.code, why.message, since) for why, since in stuck]
    return problems
