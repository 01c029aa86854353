"""Turning an attempt in the ledger into what its host needs to run it."""

from dataclasses import replace

from nodeagent.exec.distributed import rendezvous_variables
from nodeagent.model.launch import Assignment, EarlierAttempt, PauseRule, Peer, Stamp
from nodeagent.model.spec import Placement, at_level_1
from nodeagent.model.task import NOWHERE, Attempt
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.moves import leaves_results


def assignment(state: ClusterState, attempt: Attempt, stamp: Stamp) -> Assignment:
    job = state.jobs[attempt.key.job]
    spec, task = job.spec_of(attempt.version), job.tasks[attempt.key.rank]
    may_be_array = not spec.service and spec.placement is Placement.ANY  # `--array 1` is plain.
    env = {"NODEAGENT_TASKS": str(spec.array_total or spec.array)} if may_be_array else {}
    if (spot := attempt.rendezvous) is not None:
        nodes, rank = spec.task_count, attempt.key.rank
        env["NODEAGENT_TASKS"] = str(nodes)
        env |= rendezvous_variables(nodes, rank, spot.ip, spot.port, spec.gpus, spec.launch.env)
    launch = spec.launch
    if job.default_timeout is not None:
        launch = replace(launch, timeout=job.timeout_of(attempt.version))
    if controller := state.controller_of(job.id) if spec.service else None:
        launch = replace(launch, env=controller.variables_for(job.id, launch) | launch.env)
    host = attempt.host
    disk_goes = state.gives_up_results(host) and not state.keeps_disk(host)
    is_current = state.hosts[attempt.node].facts.level >= 2
    return Assignment(
        key=attempt.key,
        owner=job.owner,
        launch=launch if is_current else at_level_1(launch),
        gpus=attempt.report.gpus,
        env=env,
        epoch=attempt.epoch,
        gang=spec.gang,
        service=spec.service,
        earlier=tuple(
            _earlier(state, each)
            for each in reversed(task.own_attempts)
            if each.key.number < attempt.key.number and each.node != NOWHERE
        ),
        pause=_pause_rule(state, attempt, spec.pause_after, stamp),
        controlled=controller is not None,
        stall_timeout=spec.stall_timeout,
        first_number=task.first_number,
        preemptible=attempt.preemptible,
        # A head job's successor must not wait for a copy.
        disk_goes=disk_goes and attempt.epoch is None and leaves_results(state, job),
    )


def _earlier(state: ClusterState, attempt: Attempt) -> EarlierAttempt:
    node, host, container = attempt.node, attempt.host, attempt.report.kept_container
    moves, lost = state.moves.covers(node, host), state.has_lost_disk(node)
    emptied = moves and node not in state.moves.unmoved
    return EarlierAttempt(attempt.key.number, node, host, container, moves, lost, emptied)


def _pause_rule(
    state: ClusterState, attempt: Attempt, after: float, stamp: Stamp
) -> PauseRule | None:
    if attempt.membership is None:
        return None
    others = (host for host in state.members_as_of(attempt.membership) if host.id != attempt.node)
    peers = tuple(Peer(host.facts.ip, host.facts.port) for host in others)
    return PauseRule(after, attempt.membership, state.hosts[attempt.node].facts.ip, peers, stamp)
