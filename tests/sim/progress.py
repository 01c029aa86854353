"""What must come about once the faults have stopped.

1. The operator forgets the hosts that are gone for good, undoes drains, holds, GPU caps and the
   policy, and runs `join` again on a newcomer that gossip can never lead to a member.
2. There is one leader, one head and the right voters, and what should run for ever is running.
3. That is cancelled, and a new job is submitted. Every job ends as its rules say.
4. In some seeds a crowd then keeps the cluster full, and yet no job waits for long.
5. Hosts have let go of every record, and all replicas are the same.
"""

from nodeagent.model.spec import JobSpec, Placement
from nodeagent.model.task import Stage
from nodeagent.state.cluster_commands import SetGpuCap, SetPolicy
from nodeagent.state.host_commands import Forget, Leave, Resume
from nodeagent.state.queue_commands import ReleaseJob
from tests.sim.executor import program
from tests.sim.timeline import Violation
from tests.sim.users import ROOT

LOOK_EVERY = 0.25
# The longest wait by design is a task's back-off, of up to a minute.
PATIENCE = 120.0


def demand(world):
    wait(world, lambda: unsettled(world) or _services_missing(world))
    fresh = world.users.submit(JobSpec(program(0.02)))
    wait(world, lambda: _work_is_left(world) or _leftovers(world))
    if not (fresh.accepted and world.promises.runs[fresh.id]):
        raise Violation("progress", f"the new job {fresh.id} did not run")
    if world.scenario.streams:
        world.crowd.rush()
        wait(world, lambda: _work_is_left(world) or _leftovers(world))
    for job in world.users.jobs.values():
        _check_verdict(world, job)
    for host in living(world):
        world.history.compare(host.agent)


def wait(world, lacking, seconds=PATIENCE):
    """Runs until `lacking` names nothing, and returns how long that took."""
    start = world.timeline.now
    while complaint := lacking():
        if world.timeline.now - start > seconds:
            raise Violation("progress", f"after {seconds:g} s of calm, {complaint}")
        world.timeline.run(LOOK_EVERY)
    return world.timeline.now - start


def living(world):
    return [host for host in world.hosts if not host.retired]


def unsettled(world):
    hosts = living(world)
    if any(host.agent is None or host.agent.stopping for host in hosts):
        return "an agent is not running"
    leaders = [host for host in hosts if host.agent.node.leader is not None]
    if len(leaders) != 1:
        return f"the leaders are {leaders}"
    if world.users.waiting:
        return "a request has no answer"
    _lift_restraints(world)
    return _hosts_amiss(world, hosts) or _roles_amiss(world, hosts, leaders[0])


def _lift_restraints(world):
    state = world.history.replica.state
    for owner in state.gpu_caps:
        world.users.ask(SetGpuCap(owner, None))
    if state.policy.default_timeout or state.policy.max_timeout:
        world.users.ask(SetPolicy({"default_timeout": None, "max_timeout": None}))
    for job in list(state.unfinished.values()):
        if job.hold is not None and job.cancelled is None:
            world.users.ask(ReleaseJob(job.id, ROOT))


def _hosts_amiss(world, hosts):
    members = world.history.replica.state.hosts
    for member in list(members.values()):
        host = world.host_of[member.id]
        if host.retired:
            world.users.ask(Forget(member.id))
        elif host.leaving:
            _see_out(world, host, member)
            return f"{host} has yet to leave"
        elif member.draining:
            world.users.ask(Resume(member.id))
    if sorted(members) != sorted(host.disk.node for host in hosts):
        for host in hosts:
            if host.disk.node in members:
                # It can give out a token, even if it crashed before its own join was answered.
                host.disk.joined = True
            elif host.disk.joined and _is_stranded(world, host, members):
                host.agent.join_again()
        return f"the ledger's hosts are {sorted(members)}"
    if idle := [member.id for member in members.values() if member.silent or member.draining]:
        return f"{idle} count as silent or draining"
    return None


def _is_stranded(world, newcomer, members):
    """Whether no chain of living nodes, each known to the next or knowing it, leads to a member."""
    knows = {host.disk.node: host.disk.peers for host in living(world)}
    circle = [newcomer.disk.node]
    for node in circle:
        strangers = (other for other in knows if other not in circle)
        circle += [other for other in strangers if other in knows[node] or node in knows[other]]
    return members.keys().isdisjoint(circle)


def _see_out(world, host, member):
    holds_office = member.id in (
        *world.history.roster.members,
        world.history.replica.state.lease.node,
    )
    if not member.left:
        world.users.drain(host, evict=True)
        world.users.ask(Leave(member.id))
    elif not holds_office:
        host.cut_power()
        host.retired = True


def _roles_amiss(world, hosts, leader):
    heads = [host for host in hosts if host.executor.head_epoch is not None]
    lease, roster = world.history.replica.state.lease, world.history.roster
    if [head.disk.node for head in heads] != [lease.node] or lease.move or lease.extended:
        return f"{heads} act as head under {lease}"
    if not heads[0].head_priority:
        return f"{heads[0]} is head, and is not eligible"
    counts = {1 if len(hosts) < 3 else 3 if len(hosts) < 7 else 5}
    if len(hosts) >= 5 and len(world.hosts) >= 7:
        counts.add(5)
    if (
        len(roster.voters) not in counts
        or len(roster.learners) != (len(hosts) == 2)
        or not {host.disk.node for host in hosts}.issuperset(roster.members)
    ):
        return f"{len(hosts)} hosts have {roster}"
    return None if leader is heads[0] else f"{leader} leads, and not the head {heads[0]}"


def _services_missing(world):
    """Those with GPUs are left out, since other work may rightly hold every GPU."""
    for job in world.history.replica.state.unfinished.values():
        if job.adopted or job.awaited or job.default_timeout:
            continue
        if world.users.jobs[job.id].endless and not job.spec.gpus and job.cancelled is None:
            everywhere = job.spec.placement is Placement.EVERY_NODE
            wanted = len(living(world)) if everywhere else job.spec.task_count
            wanted *= (job.spec.nodes or 1) <= len(living(world))
            if job.spec.launch.expose:
                wanted = min(wanted, len(living(world)))  # A host has its task port once.
            running = [run for run in world.promises.runs[job.id] if run.running]
            if len(running) != wanted:
                return f"{job.id} has {len(running)} processes, and should have {wanted}"
    return None


def _work_is_left(world):
    """Both are looked at every time, since a late request may yet drain a host that a job needs."""
    unfinished, amiss = _jobs_unfinished(world), unsettled(world)
    return amiss or unfinished


def _jobs_unfinished(world):
    unfinished = list(world.history.replica.state.unfinished.values())
    for job in unfinished:
        submission = world.users.jobs[job.id]
        able = [host for host in living(world) if len(host.gpus) >= job.spec.gpus]
        hopeless = submission.endless or len(able) < (job.spec.nodes or 1)
        if hopeless and job.cancelled is None:
            world.users.cancel(submission)
    return unfinished and f"{[job.id for job in unfinished]} are unfinished"


def _leftovers(world):
    state = world.history.replica.state
    for host in living(world):
        node = host.agent.node
        if keys := [
            *host.executor.records,
            *node.follower.reconciler.attempts,
            *state.live_on(node.id),
        ]:
            return f"{host} still has {keys[0]}"
        in_roster = node.id in world.history.roster.members
        if in_roster and node.replica.applied != world.history.replica.applied:
            return f"{host} has applied only {node.replica.applied} entries"
    return world.promises.running and f"{world.promises.running[0].key} still runs"


def _check_verdict(world, submission):
    job = world.history.replica.state.jobs.get(submission.id)
    if submission.id in world.promises.before_recovery:
        return
    if job is None:
        if submission.accepted:
            raise Violation("promise 2", f"the accepted job {submission.id} is gone")
        return
    if submission.refused:
        raise Violation("refused", f"{job.id} was answered {submission.refused}, and was taken")
    if submission.spec.indexes and [task.rank for task in job.tasks] != submission.indexes:
        raise Violation("verdict", f"{job.id} has other tasks than {submission.indexes}")
    for task in job.tasks:
        runs = [run for run in world.promises.runs[job.id] if run.key.rank == task.rank]
        if task.stage is Stage.SUCCEEDED:
            true = any(run.exit_code == 0 for run in runs)
        elif task.stage is Stage.CANCELLED:
            asked = submission.cancelled or task.rank in submission.cancelled_tasks
            true = asked or world.sharing.is_doomed(submission)
        else:
            true = _may_have_failed(world, submission, task, runs)
        if not true:
            codes = [run.exit_code for run in runs]
            raise Violation("verdict", f"{job.id}-{task.rank} is {task.stage} after exits {codes}")


def _may_have_failed(world, submission, task, runs):
    promises, spec = world.promises, submission.spec
    if spec.gang:
        runs = promises.runs[submission.id]
    failures = len({run.key.number for run in runs if run.failed})
    if failures > spec.retries:
        return True
    if spec.gang:
        return promises.gang_was_disturbed(submission)
    hosts = [world.host_of[attempt.node] for attempt in task.attempts]
    losses = sum(promises.may_have_lost(submission, host) for host in hosts)
    return not spec.replaces_lost and failures + losses > spec.retries
