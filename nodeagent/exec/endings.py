"""How an attempt ended, in the words that people read. Processes and containers share them."""

from dataclasses import dataclass

from nodeagent.errors import Reason
from nodeagent.exec.folder import StopOrder
from nodeagent.exec.keeper import records
from nodeagent.exec.session_channel import RESUME_WITHIN_SECONDS
from nodeagent.model.launch import ATTACH_WITHIN_SECONDS, Launch
from nodeagent.model.reports import Ending


@dataclass(frozen=True, slots=True)
class Termination:
    ending: Ending
    reason: Reason | None = None
    exit_code: int | None = None
    ended_at: float | None = None


def lost(code: str, message: str) -> Termination:
    return Termination(Ending.LOST, Reason(code, message))


def rebooted(host: str) -> Termination:
    return lost("host_rebooted", f"{host} restarted before the task had ended.")


def shut_down(host: str) -> Termination:
    return lost("host_shutdown", f"The task was stopped because {host} was shutting down.")


def lease_ended(host: str) -> Termination:
    return lost("lease_ended", f"The task ended with the lease that made {host} the head.")


def keeper_killed(host: str) -> Termination:
    return lost("keeper_killed", f"The process that kept the task on {host} was killed.")


def never_started(host: str) -> Termination:
    reason = Reason("stopped", f"The task was stopped before it started on {host}.")
    return Termination(Ending.NOT_STARTED, reason)


def stopped(order: StopOrder | None, code: int | None, host: str) -> Termination:
    if order and order.broken_rule:
        return Termination(Ending.KILLED, order.broken_rule, code)
    return Termination(Ending.EXITED, Reason("stopped", f"The task was stopped on {host}."), code)


def timed_out(launch: Launch, host: str) -> Reason:
    return Reason(
        "timeout", f"The task on {host} ran past its timeout of {launch.timeout or 0:g} s."
    )


def not_attached(host: str) -> Reason:
    limit = f"{ATTACH_WITHIN_SECONDS:g} s"
    return Reason("not_attached", f"No client attached to the task on {host} within {limit}.")


def session_ended(host: str, deserted: bool = False) -> Reason:
    why = f"had no client for {RESUME_WITHIN_SECONDS / 60:g} minutes" if deserted else "was closed"
    return Reason("session_ended", f"The task was ended on {host}, since its session {why}.")


def out_of_memory(launch: Launch, code: int | None, host: str) -> Termination:
    if launch.memory:
        message = (
            f"The task on {host} went over its {launch.memory / 1024**2:.0f} MiB of memory and was "
            "killed; ask for more with --memory."
        )
    else:
        message = f"{host} ran out of memory, and the kernel killed the task."
    return Termination(Ending.EXITED, Reason("out_of_memory", message), code)


def cannot_run(program: str, detail: str, code: int, place: str) -> Termination:
    if code == 126:
        reason = Reason("not_executable", f"The command {program} cannot run {place}: {detail}.")
    elif "interpreter" in detail:
        reason = Reason("command_not_found", f"The command {program} cannot run {place}: {detail}.")
    else:
        reason = Reason("command_not_found", f"The command {program} was not found {place}.")
    return Termination(Ending.NOT_STARTED, reason, code)


def of_keeper(
    status: records.KeeperStatus, launch: Launch, stop: StopOrder | None, host: str
) -> Termination:
    """The end of a process, as its keeper recorded it."""
    code = status.exit_code
    match status.cause:
        case records.LEASE_ENDED:
            return lease_ended(host)
        case records.SHUTDOWN:
            return shut_down(host)
        case records.TIMEOUT:
            return Termination(Ending.KILLED, timed_out(launch, host), code)
        case records.STOPPED if status.started_at is not None:
            return stopped(stop, code, host)
        case records.STOPPED:
            return never_started(host)
        case records.NOT_ATTACHED:
            return Termination(Ending.NOT_STARTED, not_attached(host))
        case records.HUNG_UP:
            return Termination(Ending.KILLED, session_ended(host), code)
        case records.NO_COMMAND:
            program = launch.command[0][:200] if launch.command else ""
            return cannot_run(program, status.detail, code or 127, f"on {host}")
        case records.NO_WORKDIR:
            message = f"The task cannot enter its working folder on {host}: {status.detail}."
            return Termination(Ending.NOT_STARTED, Reason("no_workdir", message))
        case records.NO_START | records.WITHDRAWN:
            message = f"The task could not start on {host}: {status.detail or 'it was withdrawn'}."
            return Termination(Ending.NOT_STARTED, Reason("start_failed", message))
    if status.out_of_memory and code:
        return out_of_memory(launch, code, host)
    return Termination(Ending.EXITED, None, code)
