"""How one machine's turn ends, whatever the demand: by an answer, a failure or a deadline.

    off -> starting -> on -> draining -> stopping -> off

A start that fails is followed by the stop command, so that no half-started host is left behind. A
stop that fails leaves the host on and in service. But a cloud's stop is tried until it works, and
only the audit, which has the cloud's word, ends that turn.
"""

from nodeagent.errors import Reason
from nodeagent.pools.commands import Switch
from nodeagent.pools.hosts import fault_of, host_fault
from nodeagent.pools.plan_input import ALL_WORKERS, HostPhase, PlanHost
from nodeagent.pools.records import (
    CALLED_OFF,
    NOTHING_LAUNCHED,
    Fault,
    Machine,
    PoolSpec,
    Power,
    Run,
)
from nodeagent.values import format_duration

FIRST_BACKOFF, LONGEST_BACKOFF = 5.0, 900.0
REPORTED_WITHIN = 5.0
"""After its deadline, a command has this long to be killed and have its output recorded."""
SILENT_WITHIN = 15.0
"""`ssh HOST poweroff` fails when it works, so a failed stop is judged only after this."""
FIRST_TYPE_BACKOFF, LONGEST_TYPE_BACKOFF = 10.0, 300.0
LONGEST_PAID_BACKOFF = 86400.0
"""A refusal is free, but each worker that fails to join or to work has cost its time."""
SETBACK_STANDS_FOR = 300.0
"""After its backoff. Until then other node types that fit are tried first."""


def backoff_left(node: PlanHost) -> float:
    own = _backoff(node.machine.failures if node.machine else 0, FIRST_BACKOFF, LONGEST_BACKOFF)
    of_type = _type_backoff(node) if node.host is None else 0.0
    return max(own - node.age, of_type - node.setback_age, 0.0)


def has_lapsed(node: PlanHost) -> bool:
    """Of its pool's setback."""
    return node.setback_age >= _type_backoff(node) + SETBACK_STANDS_FOR


def _type_backoff(node: PlanHost) -> float:
    if (setback := node.setback) is None:
        return 0.0
    usual = _backoff(setback.failures, FIRST_TYPE_BACKOFF, LONGEST_TYPE_BACKOFF)
    if setback.refused or ALL_WORKERS not in node.limits:
        return usual
    return max(usual, _backoff(setback.wasted, FIRST_TYPE_BACKOFF, LONGEST_PAID_BACKOFF))


def _backoff(failures: int, first: float, longest: float) -> float:
    return min(first * 2.0 ** min(failures - 1, 16), longest) if failures else 0.0


def why_unstoppable(node: PlanHost) -> str | None:
    results = "may have results that are yet to be moved" if node.has_results else None
    return node.work or node.keep_reason or results or ("still has a vote" if node.voter else None)


def may_resume(node: PlanHost) -> bool:
    """One with a fault is stopped all the same, since a restart may mend it."""
    draining = node.machine is not None and node.machine.power is Power.DRAINING
    return draining and node.up and node.host is not None and fault_of(node.host) is None


def switch(node: PlanHost, to: Power, why: str, fault: Fault | None = None) -> Switch:
    assert node.machine is not None
    return Switch(node.name, node.machine.turn, to, why, fault, node.ray_seen)


def failure_of(verb: str, run: Run) -> Fault:
    """`verb` is "start" or "stop". A reason is public, so it never quotes the output."""
    if run.code is not None:
        return Fault(
            Reason(run.code if verb == "start" else "stop_failed", run.failure or ""), run.output
        )
    message = f"its {verb} command {run.failure}"
    return Fault(Reason(f"{verb}_failed", message), run.output)


def unconfirmed_stop(run: Run) -> Fault:
    """Silence does not prove that a host is off."""
    message = f"it may still be on, since its stop command {run.failure}"
    return Fault(Reason("stop_unconfirmed", message), run.output)


def end_of_turn(node: PlanHost) -> Switch | None:
    machine, pool = node.machine, node.pool
    if machine is None or pool is None:
        return None
    if machine.power is Power.STARTING:
        return _end_of_start(node, machine, pool)
    if machine.power is Power.STOPPING:
        return (_end_of_cloud_stop if pool.in_cloud else _end_of_stop)(node, machine, pool)
    if machine.power is Power.DRAINING:
        return _end_of_drain(node, pool)
    if machine.power is Power.OFF and node.host is not None:
        return switch(node, Power.ON, "something else has started it")
    failed = machine.fault is not None and machine.fault.reason.code != "stop_failed"
    if failed and node.phase is HostPhase.READY and node.host and fault_of(node.host) is None:
        return switch(node, Power.ON, "it is well again")
    gone = node.phase is HostPhase.LOST and node.steady_for >= pool.lost_after
    if gone and not why_unstoppable(node):
        return switch(node, Power.STOPPING, "it has vanished")
    return None


def _end_of_start(node: PlanHost, machine: Machine, pool: PoolSpec) -> Switch | None:
    if node.phase is HostPhase.HELD:
        return switch(node, Power.ON, "an operator has it in hand")
    if node.up and node.host is not None:
        # Its driver and Docker may be a moment behind its agent.
        settled = host_fault(node.host) is None or node.steady_for >= pool.lost_after
        return switch(node, Power.ON, "") if settled else None
    run, limit = machine.run, format_duration(pool.start_timeout)
    if run is not None and run.failure is not None:
        fault = failure_of("start", run)
    elif node.age < pool.start_timeout + (0 if run else REPORTED_WITHIN):
        return None
    elif pool.in_cloud:
        what = "An instance did not join" if machine.instance else "The cloud gave no instance"
        fault = Fault(Reason("start_timed_out", f"{what} within {limit}."))
    elif run is None:
        cause = "and the host that ran its start command never said how that ended"
        fault = Fault(Reason("start_timed_out", f"it did not join within {limit}, {cause}"))
    else:
        cause = "although its start command succeeded"
        message = f"no agent of that name joined within {limit}, {cause}"
        fault = Fault(Reason("start_timed_out", message), run.output)
    if pool.in_cloud and node.host is None:
        # The pool tells the cause, once for all its names.
        if run == CALLED_OFF:
            return switch(node, Power.STOPPING, "its launch was called off")
        return switch(node, Power.STOPPING, "its launch has failed", fault)
    to = Power.ON if why_unstoppable(node) else Power.STOPPING
    return switch(node, to, fault.reason.message, fault)


def _end_of_drain(node: PlanHost, pool: PoolSpec) -> Switch | None:
    if node.host is not None and not node.host.draining:
        return switch(node, Power.ON, "an operator has resumed it")
    if node.retired and node.work and not node.keep_reason:
        return None
    if cause := node.work or node.keep_reason:
        return switch(node, Power.ON, f"it {cause}")
    if not node.voter and not (node.up and node.tasks) and not node.has_results:
        return switch(node, Power.STOPPING, "it is empty")
    if node.voter and node.age >= pool.stop_timeout:
        return switch(node, Power.ON, "no other host has taken its vote")
    return None


def _end_of_cloud_stop(node: PlanHost, machine: Machine, pool: PoolSpec) -> Switch | None:
    if node.up and node.work:  # A recovery has found it.
        return switch(node, Power.ON, f"it {node.work}")
    # While it may have an instance, the order to end that may be on its way.
    if node.up and machine.run == NOTHING_LAUNCHED and node.age >= pool.stop_timeout:
        message = "it still answers, and the cloud lists no running instance for it"
        return switch(node, Power.ON, message, Fault(Reason("stop_failed", message)))
    return None


def _end_of_stop(node: PlanHost, machine: Machine, pool: PoolSpec) -> Switch | None:
    run = machine.run
    overdue = node.age >= pool.stop_timeout + (0 if run else REPORTED_WITHIN)
    if not node.up:
        if run is None and not overdue:
            return None
        if cause := why_unstoppable(node):
            return switch(node, Power.ON, f"it {cause}")
        # Many stop commands fail on a host that is off already, so this is told and no more.
        remark = failure_of("stop", run).reason.message if run and run.failure else ""
        return switch(node, Power.OFF, remark)
    if run is not None and run.failure is not None and (overdue or node.age >= SILENT_WITHIN):
        fault = failure_of("stop", run)
    elif overdue:
        said = run or Run()
        message = f"it still answered {format_duration(pool.stop_timeout)} after its stop command"
        fault = Fault(Reason("stop_failed", message), said.output)
    else:
        return None
    return switch(node, Power.ON, fault.reason.message, fault)
