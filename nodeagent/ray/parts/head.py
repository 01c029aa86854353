"""Ray's head, on the host that holds the lease, with its state in that host's Redis."""

import asyncio
import contextlib
import os
import secrets
from collections.abc import Mapping
from typing import NoReturn

from nodeagent import clock
from nodeagent.errors import Reason
from nodeagent.exec.keeper import processes
from nodeagent.exec.keeper.sandbox import SANDBOX_VARIABLE, name_sandbox
from nodeagent.exec.racing import first_of, for_ever
from nodeagent.ray.config import LOOPBACK, Part
from nodeagent.ray.parts.context import LOOK_EVERY, PartContext, PartFailure, TransientFailure
from nodeagent.ray.parts.load_watch import watch_load
from nodeagent.ray.parts.locks import FileLock
from nodeagent.ray.parts.lost_nodes import sign_off_lost_nodes
from nodeagent.ray.parts.missing_dashboard import MissingDashboard
from nodeagent.ray.parts.preparation import Preparation
from nodeagent.ray.parts.probe import ProbeResult, probe
from nodeagent.ray.parts.redis_client import LINEAGE, NoAnswer, RedisClient
from nodeagent.ray.parts.sandbox import Sandbox
from nodeagent.ray.parts.supervisor import RaySupervisor, RunningRay
from nodeagent.ray.parts.tunnel import serving_tunnel
from nodeagent.ray.plan import Ports
from nodeagent.ray.ports import raylet_flags

CLOSED_PROBES = 3
PORT_FREED_WITHIN = 5.0


async def serve(context: PartContext) -> None:
    await first_of(_run_head(context), context.stop.wait())


async def _run_head(context: PartContext) -> None:
    preparation, ip = Preparation(context), (await context.head_notice()).ip
    while not (identity := preparation.head_sandbox()):
        await _wait_for(context, Part.STANDBY, "its setup")
    lock = FileLock(context.folder, Part.HEAD)
    await lock.take(lambda: context.step("waiting", "waiting for the old head to stop"))
    try:
        sandbox = preparation.sandbox()
        sandbox.identity = identity
        async with serving_tunnel(context.cluster, ip):
            await RaySupervisor(preparation, sandbox, RayHead(preparation, sandbox, ip), {}).run()
    except PartFailure as failure:
        if failure.code == "container_failed":
            preparation.set_head_sandbox("")
        raise


async def _wait_for(context: PartContext, part: Part, what: str) -> None:
    """A moment's wait. The other part's failure is the head's too, or no standby would step in."""
    if (other := context.folder.progress(part)) and other.failed:
        context.pass_on(PartFailure(other.code, other.message, other.output))
    else:
        context.step("waiting", f"waiting for {what}")
    await asyncio.sleep(LOOK_EVERY / 2)


def _let_keeper_pause(sandbox: Sandbox) -> None:
    """Until the keeper is told of the sandbox, a lapse of the lease kills the head."""
    readers: list[processes.Process] = []
    for pid in sandbox.pids():
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{pid}/fd/0") == f"{sandbox.shared}/lifeline":
                readers += filter(None, [processes.find(pid)])
    if readers and (first := processes.find(sandbox.first_pid)):
        # A full disk must not stop Ray.
        with contextlib.suppress(OSError):
            name_sandbox(os.environ[SANDBOX_VARIABLE], first, readers)


def _port_in_use(port: int) -> TransientFailure:
    remedy = "free it, or set ports_from under nodeagent: in the file"
    return TransientFailure("port_in_use", f"the head's port {port} is in use; {remedy}")


def _ports_in(flags: Mapping[str, object]) -> Ports:
    """The command may be deep in a script, where the file's reader did not see it."""

    def port(name: str, usual: int) -> int:
        asked = flags.get(name)
        return asked if isinstance(asked, int) and 0 < asked < 65536 else usual

    usual, host = Ports(), str(flags.get("dashboard_host") or "localhost")[:253]
    return Ports(
        port("port", usual.gcs),
        port("dashboard_port", usual.dashboard),
        usual.dashboard_host if host == "localhost" else host,
        port("ray_client_server_port", usual.client),
    )


class RayHead:
    vital: tuple[str, ...] = ("gcs_server", "raylet")

    def __init__(self, preparation: Preparation, sandbox: Sandbox, ip: str) -> None:
        self._context, self._role, self._ip = preparation.context, preparation.node_setup.role, ip
        self._cluster, self._sandbox = self._context.cluster, sandbox
        self._dashboard_ip = LOOPBACK if self._cluster.private_dashboard else ip
        self._claim: str | None = None
        self._refusals: dict[str, int] = {}
        self._missing: MissingDashboard | None = None

    async def start_options(self) -> dict[str, object]:
        cluster = self._cluster
        _let_keeper_pause(self._sandbox)
        password = secrets.token_hex(32)
        while not (claim := self._posted_claim()) or not await self._admit_ray(password):
            await _wait_for(self._context, Part.REDIS, "Redis")
        self._claim = claim
        if await probe(self._ip, cluster.gcs_port, 1.0, greet=False) is ProbeResult.ANSWERED:
            raise _port_in_use(cluster.gcs_port)
        await self._await_dashboard_port()
        dropped = ("address", "autoscaling_config", "redis_shard_ports")
        flags = dict[str, object].fromkeys(dropped) | {
            **raylet_flags(cluster, is_head=True),
            "head": True,
            "node_ip_address": self._ip,
            "port": cluster.gcs_port,
            "dashboard_host": self._dashboard_ip,
            "dashboard_port": cluster.dashboard_port,
            "ray_client_server_port": cluster.client_port,
            "num_cpus": 0,
            "redis_username": "",
            "redis_password": password,
        }
        return {
            "flags": flags,
            "env": {
                "RAY_REDIS_ADDRESS": f"{self._ip}:{cluster.redis_port}",
                "RAY_external_storage_namespace": "nodeagent",
            },
            "resources": self._role.resources | {"CPU": 0},
            "gpus": 0,
            "labels": self._role.labels,
            "temp_suffix": f"{cluster.suffix}-head",
        }

    async def _await_dashboard_port(self) -> None:
        """This host's forwarder has it until it hears that the head is here."""
        port, give_up_at = self._cluster.dashboard_port, clock.now() + PORT_FREED_WITHIN
        while await probe(self._dashboard_ip, port, 1.0, greet=False) is ProbeResult.ANSWERED:
            if clock.now() > give_up_at:
                raise _port_in_use(port)
            await asyncio.sleep(LOOK_EVERY)

    async def watch_dependencies(self) -> NoReturn:
        while self._posted_claim() == self._claim:
            await asyncio.sleep(LOOK_EVERY)
        raise TransientFailure("redis_restarted", "Redis has restarted")

    async def serve(self, ray: RunningRay) -> None:
        self._context.update(started_with=_ports_in(ray.started.flags))
        load = watch_load(self._context, self._sandbox, ray.started.python)
        losses = sign_off_lost_nodes(self._context, self._sandbox, ray.started.python)
        missing = self._missing = MissingDashboard(self._sandbox, ray.started)
        await first_of(self._watch_servers(), load, losses, self._await_dashboard(missing))

    async def _await_dashboard(self, missing: MissingDashboard) -> None:
        async def until_open() -> None:
            while "dashboard" not in self._refusals:
                await asyncio.sleep(LOOK_EVERY)

        await first_of(until_open(), missing.watch())
        await for_ever()

    async def _watch_servers(self) -> NoReturn:
        cluster, named = self._cluster, False
        servers = {
            "dashboard": (self._dashboard_ip, cluster.dashboard_port),
            "client server": (self._ip, cluster.client_port),
        }
        refusals = self._refusals = {}
        while True:
            if not named:
                async with RedisClient(cluster, self._ip) as redis:
                    with contextlib.suppress(NoAnswer):
                        await redis.call("SETNX", LINEAGE, secrets.token_hex(8))
                        await redis.call("ACL", "SETUSER", "default", "off", "resetpass")
                        named = True
            # Ray's smallest install has neither, so only one that was once there can be missed.
            for name, (ip, port) in servers.items():
                if await probe(ip, port, 1.0, greet=False) is not ProbeResult.REFUSED:
                    refusals[name] = 0
                elif name in refusals:
                    refusals[name] += 1
                    if refusals[name] >= CLOSED_PROBES:
                        raise TransientFailure("process_ended", f"the {name} ended")
            await asyncio.sleep(1.0)

    async def until_serving(self, ray: RunningRay) -> None:
        """After a restart, Ray takes the former dashboard's address for a sign of life."""
        while "dashboard" not in self._refusals and not self.remark(ray):
            await asyncio.sleep(LOOK_EVERY)

    def remark(self, ray: RunningRay) -> Reason | None:
        return self._missing.reason if self._missing and "dashboard" not in self._refusals else None

    def _posted_claim(self) -> str | None:
        redis = self._context.folder.progress(Part.REDIS)
        claim = redis.claim if redis else None
        return claim if claim and claim.startswith(f"{os.environ['NODEAGENT_EPOCH']}/") else None

    async def _admit_ray(self, password: str) -> bool:
        """Ray passes the password around, so it is good only until the GCS has connected."""
        async with RedisClient(self._cluster, self._ip) as redis:
            with contextlib.suppress(NoAnswer):
                await redis.call("ACL", "SETUSER", "default", "on", "resetpass", f">{password}")
                return True
        return False
