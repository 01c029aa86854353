"""Keepers as transient services, for an agent that is itself a system service.

A service is started by systemd, so it inherits nothing of the agent's unit: not its cgroup, which
is emptied when the agent stops, nor its hardening, nice value or OOM score.
"""

import asyncio
import math
import os

from nodeagent.errors import Refusal
from nodeagent.exec import systemd_bus
from nodeagent.model.launch import Launch

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
JOB_UNITS = "nodeagent-job-*.service"
_INFINITY = 2**64 - 1
_LOOK_EVERY_SECONDS = 1.0
_BOOT_TARGETS = ("network-online.target", "nss-user-lookup.target", "remote-fs.target")
_RECORD_SECONDS = 15
"""Beyond `stop_grace`, for the keeper to kill the task and record its end."""


def is_system_service() -> bool:
    return os.geteuid() == 0 and _is_main_process() and os.path.isdir("/run/systemd/system")


def _is_main_process() -> bool:
    """A shell under a service, such as a CI runner's, inherits the variables but not the pid."""
    if pid := os.environ.get("SYSTEMD_EXEC_PID"):
        return pid == str(os.getpid())
    # Before version 248, as in Debian 11, systemd does not say which process it has started.
    return "INVOCATION_ID" in os.environ and os.getppid() == 1 and os.getsid(0) == os.getpid()


def unit_properties(name: str, launch: Launch, keeper: list[str]) -> dict[str, tuple[str, object]]:
    """Each value follows its D-Bus type."""
    words = [keeper[0], *(word.replace("$", "$$") for word in keeper[1:])]
    # Units stop in the opposite order, so a job can still write a checkpoint over the network.
    # There is no order with the agent, which gives up the head at once and waits for the jobs.
    after = ["network.target", "network-online.target", "remote-fs.target", "autofs.service"]
    # The order holds for starts too, and a process must not wait for an engine that hangs.
    if launch.image is not None:
        after.append("docker.service")
    numbers = {
        "TimeoutStopUSec": (math.ceil(launch.stop_grace) + _RECORD_SECONDS) * 1_000_000,
        "TasksMax": _INFINITY,
        # Units ignore limits.conf, where hosts with RDMA allow this.
        "LimitMEMLOCK": _INFINITY,
        "LimitMEMLOCKSoft": _INFINITY,
        # The most that the kernel allows by default, so a login is unlikely to have more.
        # The keeper raises the task's soft limit, and needs few files itself.
        "LimitNOFILE": 1024 * 1024,
        "LimitNOFILESoft": 1024,
    }
    # A container's limits are Docker's to enforce.
    if launch.image is None and launch.cpus:
        numbers["CPUQuotaPerSecUSec"] = max(1, round(launch.cpus * 100)) * 10_000
    if launch.image is None and launch.memory:
        numbers |= {"MemoryMax": launch.memory, "MemorySwapMax": 0}
    return {
        "Description": ("s", f"nodeagent job {name}"),
        "ExecStart": ("a(sasb)", [(keeper[0], words, False)]),
        "After": ("as", after),
        "CollectMode": ("s", "inactive-or-failed"),
        # SIGTERM goes to the keeper alone, which stops the task by the job's own rules.
        "KillMode": ("s", "mixed"),
        # The keeper outlives an OOM kill in its unit, and records the exit code.
        "OOMPolicy": ("s", "continue"),
        **{key: ("t", min(number, _INFINITY)) for key, number in numbers.items()},
    }


async def start_unit(
    name: str, launch: Launch, keeper: list[str], host: str, restart: bool = False
) -> None:
    """Returns once systemd has queued the start. `systemd-run` would cost a process more."""
    properties = list(unit_properties(name, launch, keeper).items())
    if restart:
        properties += [("Restart", ("s", "on-failure")), ("StartLimitIntervalUSec", ("t", 0))]
    try:
        await systemd_bus.call(
            "StartTransientUnit", "ssa(sv)a(sa(sv))", _unit(name), "fail", properties, []
        )
    except Refusal as refusal:
        # The unit exists already if an earlier agent died just after asking for it.
        if refusal.code != "UnitExists":
            message = f"systemd on {host} did not start the job: {refusal.message}"
            raise Refusal("start_failed", message) from None


async def await_unit_end(name: str) -> None:
    """It looks seldom, and is for a unit that fails before its keeper can say anything."""
    while True:
        await asyncio.sleep(_LOOK_EVERY_SECONDS)
        try:
            await systemd_bus.call("GetUnit", "s", _unit(name))
        except Refusal as refusal:
            if refusal.code == "NoSuchUnit":
                return


def _unit(name: str) -> str:
    return JOB_UNITS.replace("*", name)


class Boot:
    """The agent starts early. A task must not, or it would lack its owner's groups and home."""

    def __init__(self) -> None:
        self._pending = list(_BOOT_TARGETS)
        self._asking = asyncio.Lock()

    async def pending(self) -> list[str]:
        async with self._asking:
            if self._pending:
                try:
                    [jobs] = await systemd_bus.call("ListJobs")
                except Refusal:
                    # The task's start will fail, and say why.
                    jobs = []
                queued = {unit for _, unit, *_ in jobs}
                self._pending = [target for target in self._pending if target in queued]
            return self._pending
