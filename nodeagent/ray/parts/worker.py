"""Ray's worker. It outlives every head, unless a head comes with none of the old state."""

import asyncio
import contextlib
import os
import re
import signal
from typing import NoReturn

from nodeagent import clock
from nodeagent.errors import Reason
from nodeagent.exec.keeper import processes
from nodeagent.exec.racing import first_of, for_ever
from nodeagent.files import write_durably
from nodeagent.ray.config import FORWARDER_IP, WAITING_FOR_HEAD, Part
from nodeagent.ray.parts.context import PartContext, TransientFailure
from nodeagent.ray.parts.draining import drain_node
from nodeagent.ray.parts.driver_socket import DriverSocket
from nodeagent.ray.parts.locks import FileLock
from nodeagent.ray.parts.lost_nodes import follow_lost_nodes
from nodeagent.ray.parts.preparation import Preparation
from nodeagent.ray.parts.probe import ProbeResult, probe
from nodeagent.ray.parts.redis_client import LINEAGE, NoAnswer, RedisClient
from nodeagent.ray.parts.supervisor import RaySupervisor, RunningRay, ended
from nodeagent.ray.ports import raylet_flags

CHECK_LINEAGE_EVERY = 3.0
LOSS_TOLD_FOR = 24 * 3600.0
SIGNS_OFF_WITHIN = 3.0
_LOSS = "every copy of Ray's state was lost"
_STANDBY_LABEL = {"nodeagent-standby": "true"}
"""Plain jobs' drivers keep off such a host, which may be the next head's."""


async def serve(context: PartContext) -> None:
    worker = RayWorker(Preparation(context))
    await first_of(worker.run(), worker.stop_when_told())


class RayWorker:
    vital: tuple[str, ...] = ("raylet",)

    def __init__(self, preparation: Preparation) -> None:
        self._preparation, self._context = preparation, preparation.context
        self._cluster, self._node_setup = self._context.cluster, preparation.node_setup
        self._drivers = DriverSocket(self._context.folder, self._cluster.token)
        self._node_file = self._context.folder.node_id_file
        self._supervisor: RaySupervisor | None = None

    async def run(self) -> None:
        await FileLock(self._context.folder, Part.WORKER).take()
        self._sandbox = await self._preparation.prepared_sandbox()
        notice = await self._context.head_notice()
        # Every host forwards Ray's ports, so this host's own address serves while there is no head.
        variables = {"RAY_HEAD_IP": notice.head_ip or notice.ip}
        self._supervisor = RaySupervisor(self._preparation, self._sandbox, self, variables)
        await self._supervisor.run()

    async def start_options(self) -> dict[str, object]:
        while not (lineage := await self._lineage_now()) or not await self._head_answers():
            self._context.step(WAITING_FOR_HEAD, "waiting for Ray's head")
            await asyncio.sleep(0.2)
        if await probe(FORWARDER_IP, self._cluster.ports.gcs, 2.0) is not ProbeResult.ANSWERED:
            raise TransientFailure("no_forwarder", "this host's forwarder is not up")
        if self._context.progress.lineage not in (None, lineage):
            self._context.update(state_lost_at=clock.now())
        self._context.update(lineage=lineage)
        head_only = ("port", "redis_shard_ports", "include_dashboard", "autoscaling_config")
        flags = dict[str, object].fromkeys((*head_only, "system_config")) | {
            **raylet_flags(self._cluster, is_head=False),
            "head": False,
            "address": self._cluster.address,
            "node_ip_address": (await self._context.head_notice()).ip,
            "redis_username": "",
            "redis_password": "",
        }
        stands_by = self._context.folder.progress(Part.REDIS) is not None
        return {
            "flags": flags,
            "env": {},
            "resources": self._node_setup.role.resources,
            "gpus": len(list(filter(None, os.environ["NODEAGENT_GPUS"].split(",")))),
            "labels": self._node_setup.role.labels | (_STANDBY_LABEL if stands_by else {}),
            "dashboard": self._cluster.dashboard.removeprefix("http://"),
            "temp_suffix": self._cluster.suffix,
            "former_node": self._node_file.read_text() if self._node_file.exists() else "",
        }

    async def watch_dependencies(self) -> NoReturn:
        while await self._lineage_now() in (None, self._context.progress.lineage):
            await asyncio.sleep(CHECK_LINEAGE_EVERY)
        raise TransientFailure("ray_state_lost", _LOSS)

    async def serve(self, ray: RunningRay) -> None:
        with contextlib.suppress(OSError):
            await asyncio.to_thread(write_durably, self._node_file, _node_id(ray).encode())
        drivers = self._drivers.serve(self._sandbox.entry_point(ray.started.python))
        await first_of(drivers, follow_lost_nodes(self._context, self._sandbox))

    async def until_serving(self, ray: RunningRay) -> None:
        """`ray start` returns only when the raylet is registered."""

    def remark(self, ray: RunningRay) -> Reason | None:
        lost_at = self._context.progress.state_lost_at
        if lost_at is None or clock.now() - lost_at > LOSS_TOLD_FOR:
            return None
        restarted = "the worker was restarted, and the actors and jobs from before are gone"
        return Reason("ray_state_lost", f"{_LOSS}, so {restarted}")

    async def stop_when_told(self) -> None:
        await self._context.stop.wait()
        if self._supervisor is None or (ray := self._supervisor.ray) is None:
            return
        raylet = ray.processes["raylet"]
        if await self._context.is_draining():
            limit = asyncio.sleep(self._node_setup.drain_timeout)
            await first_of(self._drain(ray), ended(raylet), limit)
        # It then tells the head, which would otherwise take a minute to give up on it.
        processes.signal_each([raylet], signal.SIGTERM)
        await first_of(ended(raylet), asyncio.sleep(SIGNS_OFF_WITHIN))

    async def _drain(self, ray: RunningRay) -> None:
        """Ray sends it no more work, and ends the raylet once it has none."""
        # Ray does not count a driver as work.
        await self._drivers.drivers_ended()
        flags = (
            f"--node-id={_node_id(ray)}",
            "--reason=DRAIN_NODE_REASON_PREEMPTION",
            "--reason-message=nodeagent is draining this host",
            f"--deadline-remaining-seconds={max(1, int(self._node_setup.drain_timeout))}",
        )
        # The head may be moving off this very host.
        while not await drain_node(self._context.folder, self._cluster.token, 1, *flags):
            await asyncio.sleep(2.0)
        print("nodeagent: Ray is draining this worker", flush=True)
        await for_ever()

    async def _lineage_now(self) -> str | None:
        notice = await self._context.head_notice()
        if notice.head_ip is not None:
            async with RedisClient(self._cluster, notice.head_ip) as redis:
                with contextlib.suppress(NoAnswer):
                    return bytes(await redis.call("GET", LINEAGE) or b"").decode() or None
        return None

    async def _head_answers(self) -> bool:
        ip = (await self._context.head_notice()).head_ip
        return bool(ip and await probe(ip, self._cluster.gcs_port, 2.0) is ProbeResult.ANSWERED)


def _node_id(ray: RunningRay) -> str:
    command = processes.read_proc(ray.processes["raylet"].pid, "cmdline")
    found = re.search(rb"--node_id=([0-9a-f]+)", command)
    return found[1].decode() if found else ""
