"""How one machine's turn ends, whatever the demand: by an answer, a failure or a deadline.

    off -> starting -> on -> draining -> stopping -> off

A start that fails is followed by the stop command, so that no half-started host is left behind. A
stop that fails leaves the host on and in service.
"""

from nodeagent.errors import Reason
from nodeagent.pools.commands import Switch
from nodeagent.pools.hosts import fault_of, host_fault
from nodeagent.pools.plan_input import HostPhase, PlanHost
from nodeagent.pools.records import Fault, Machine, PoolSpec, Power, Run
from nodeagent.values import format_duration

FIRST_REST, LONGEST_REST = 5.0, 900.0
REPORTED_WITHIN = 5.0
"""After its deadline, a command has this long to be killed and have its output recorded."""
SILENT_WITHIN = 15.0
"""`ssh HOST poweroff` fails when it works, so a failed stop is judged only after this."""


def rest_left(site: PlanHost) -> float:
    """Of the back-off after a failure."""
    failures = site.machine.failures if site.machine else 0
    rest = min(FIRST_REST * 2.0 ** min(failures - 1, 16), LONGEST_REST) if failures else 0.0
    return max(rest - site.age, 0.0)


def why_unstoppable(site: PlanHost) -> str | None:
    return site.work or site.office or ("still has a vote" if site.voter else None)


def may_resume(site: PlanHost) -> bool:
    """One with a fault is stopped all the same, since a restart may mend it."""
    draining = site.machine is not None and site.machine.power is Power.DRAINING
    return draining and site.up and site.host is not None and fault_of(site.host) is None


def switch(site: PlanHost, to: Power, why: str, fault: Fault | None = None) -> Switch:
    assert site.machine is not None
    return Switch(site.name, site.machine.turn, to, why, fault, site.ray_seen)


def failure_of(deed: str, run: Run) -> Fault:
    """`deed` is "start" or "stop". A reason is public, so it never quotes the output."""
    message = f"its {deed} command {run.failure}"
    return Fault(Reason(f"{deed}_failed", message), run.output)


def unconfirmed_stop(run: Run) -> Fault:
    """Silence does not prove that a host is off."""
    message = f"it may still be on, since its stop command {run.failure}"
    return Fault(Reason("stop_unconfirmed", message), run.output)


def end_of_turn(site: PlanHost) -> Switch | None:
    machine, pool = site.machine, site.pool
    if machine is None or pool is None:
        return None
    if machine.power is Power.STARTING:
        return _end_of_start(site, machine, pool)
    if machine.power is Power.STOPPING:
        return _end_of_stop(site, machine, pool)
    if machine.power is Power.DRAINING:
        return _end_of_drain(site, pool)
    if machine.power is Power.OFF and site.host is not None:
        return switch(site, Power.ON, "something else has started it")
    failed = machine.fault is not None and machine.fault.reason.code != "stop_failed"
    if failed and site.standing is HostPhase.READY and site.host and fault_of(site.host) is None:
        return switch(site, Power.ON, "it is well again")
    gone = site.standing is HostPhase.LOST and site.steady_for >= pool.lost_after
    if gone and not why_unstoppable(site):
        return switch(site, Power.STOPPING, "it has vanished")
    return None


def _end_of_start(site: PlanHost, machine: Machine, pool: PoolSpec) -> Switch | None:
    if site.standing is HostPhase.HELD:
        return switch(site, Power.ON, "an operator has it in hand")
    if site.up and site.host is not None:
        # Its driver and Docker may be a moment behind its agent.
        settled = host_fault(site.host) is None or site.steady_for >= pool.lost_after
        return switch(site, Power.ON, "") if settled else None
    run, limit = machine.run, format_duration(pool.start_timeout)
    if run is not None and run.failure is not None:
        fault = failure_of("start", run)
    elif site.age < pool.start_timeout + (0 if run else REPORTED_WITHIN):
        return None
    elif run is None:
        cause = "and the host that ran its start command never said how that ended"
        fault = Fault(Reason("start_timed_out", f"it did not join within {limit}, {cause}"))
    else:
        cause = "although its start command succeeded"
        message = f"no agent of that name joined within {limit}, {cause}"
        fault = Fault(Reason("start_timed_out", message), run.output)
    to = Power.ON if why_unstoppable(site) else Power.STOPPING
    return switch(site, to, fault.reason.message, fault)


def _end_of_drain(site: PlanHost, pool: PoolSpec) -> Switch | None:
    if site.host is not None and not site.host.draining:
        return switch(site, Power.ON, "an operator has resumed it")
    if cause := site.work or site.office:
        return switch(site, Power.ON, f"it {cause}")
    if not site.voter and not (site.up and site.tasks):
        return switch(site, Power.STOPPING, "it is empty")
    if site.voter and site.age >= pool.stop_timeout:
        return switch(site, Power.ON, "no other host has taken its vote")
    return None


def _end_of_stop(site: PlanHost, machine: Machine, pool: PoolSpec) -> Switch | None:
    run = machine.run
    overdue = site.age >= pool.stop_timeout + (0 if run else REPORTED_WITHIN)
    if not site.up:
        if run is None and not overdue:
            return None
        if cause := why_unstoppable(site):
            return switch(site, Power.ON, f"it {cause}")
        # Many stop commands fail on a host that is off already, so this is told and no more.
        remark = failure_of("stop", run).reason.message if run and run.failure else ""
        return switch(site, Power.OFF, remark)
    if run is not None and run.failure is not None and (overdue or site.age >= SILENT_WITHIN):
        fault = failure_of("stop", run)
    elif overdue:
        said = run or Run()
        message = f"it still answered {format_duration(pool.stop_timeout)} after its stop command"
        fault = Fault(Reason("stop_failed", message), said.output)
    else:
        return None
    return switch(site, Power.ON, fault.reason.message, fault)
