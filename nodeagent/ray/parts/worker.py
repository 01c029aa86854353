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
from nodeagent.ray.orders import FORWARDER_IP, Part
from nodeagent.ray.parts.door import Door
from nodeagent.ray.parts.life import Life, Running, ended
from nodeagent.ray.parts.locks import Lock
from nodeagent.ray.parts.post import Mishap, Post
from nodeagent.ray.parts.preparation import Preparation
from nodeagent.ray.parts.probe import Answer, knock
from nodeagent.ray.parts.redis_link import LINEAGE, Link, NoAnswer
from nodeagent.ray.parts.release import NODE_FILE, drain_command
from nodeagent.ray.report import WAITING_FOR_HEAD

CHECK_LINEAGE_EVERY = 3.0
LOSS_TOLD_FOR = 24 * 3600.0
SIGNS_OFF_WITHIN = 3.0
_LOSS = "every copy of Ray's state was lost"


async def serve(post: Post) -> None:
    worker = RayWorker(Preparation(post))
    if await first_of(post.stopped(), worker.lock.take()):
        await first_of(post.keep_trying(worker.live), worker.retire(), worker.door.attend())


class RayWorker:
    vital: tuple[str, ...] = ("raylet",)

    def __init__(self, preparation: Preparation) -> None:
        self._preparation, self._post = preparation, preparation.post
        self._cluster, self._recipe = self._post.cluster, preparation.recipe
        self.lock = Lock(self._post.home, Part.WORKER)
        self.door = Door(self._post)
        self._node_file = self._post.home / NODE_FILE
        self._life: Life | None = None
        self._retiring = False
        self._lineage: bytes | None = None
        self._lost_at: float | None = None

    async def live(self) -> None:
        if self._retiring:
            await for_ever()
        self._sandbox = await self._preparation.prepared_sandbox()
        outlook = await self._post.outlook()
        # Every host forwards Ray's ports, so this host's own address serves while there is no head.
        variables = {"RAY_HEAD_IP": outlook.head_ip or outlook.ip}
        self._life = Life(self._preparation, self._sandbox, self, variables)
        await self._life.live()

    async def clearance(self) -> dict[str, object]:
        while not (lineage := await self._lineage_now()) or not await self._head_answers():
            self._post.step(WAITING_FOR_HEAD, "waiting for Ray's head")
            await asyncio.sleep(0.2)
        if await knock(FORWARDER_IP, self._cluster.ports.gcs, 2.0) is not Answer.GIVEN:
            raise Mishap("no_forwarder", "this host's forwarder is not up")
        if self._lineage not in (None, lineage):
            self._lost_at = clock.now()
        self._lineage = lineage
        head_only = ("port", "redis_shard_ports", "include_dashboard", "autoscaling_config")
        flags = dict[str, object].fromkeys((*head_only, "system_config")) | {
            "head": False,
            "address": self._cluster.address,
            "node_ip_address": (await self._post.outlook()).ip,
            "redis_username": "",
            "redis_password": "",
        }
        return {
            "flags": flags,
            "env": {},
            "resources": self._recipe.role.resources,
            "gpus": len(list(filter(None, os.environ["NODEAGENT_GPUS"].split(",")))),
            "labels": self._recipe.role.labels,
            "temp_suffix": "",
            "former_node": self._node_file.read_text() if self._node_file.exists() else "",
        }

    async def still_cleared(self) -> NoReturn:
        while await self._lineage_now() in (None, self._lineage):
            await asyncio.sleep(CHECK_LINEAGE_EVERY)
        raise Mishap("ray_state_lost", _LOSS)

    async def serve(self, ray: Running) -> NoReturn:
        with contextlib.suppress(OSError):
            await asyncio.to_thread(write_durably, self._node_file, _node_id(ray).encode())
        with self.door.leading_to(self._sandbox, ray.started.python):
            while True:
                await for_ever()

    async def is_serving(self, ray: Running) -> None:
        """`ray start` returns only when the raylet is registered."""

    def remark(self, ray: Running) -> Reason | None:
        if self._lost_at is None or clock.now() - self._lost_at > LOSS_TOLD_FOR:
            return None
        restarted = "the worker was restarted, and the actors and jobs from before are gone"
        return Reason("ray_state_lost", f"{_LOSS}, so {restarted}")

    async def retire(self) -> None:
        await self._post.stopped()
        self._retiring = True
        if self._life is None or (ray := self._life.ray) is None:
            return
        raylet = ray.processes["raylet"]
        if await self._post.is_draining():
            limit = asyncio.sleep(self._recipe.drain_timeout)
            await first_of(self._drain(ray), ended(raylet), limit)
        # It then tells the head, which would otherwise take a minute to give up on it.
        processes.signal_each([raylet], signal.SIGTERM)
        await first_of(ended(raylet), asyncio.sleep(SIGNS_OFF_WITHIN))

    async def _drain(self, ray: Running) -> None:
        """Ray sends it no more work, and ends the raylet once it has none."""
        # Ray does not count a driver as work.
        await self.door.emptied()
        command = [
            *drain_command(_node_id(ray), "PREEMPTION", "nodeagent is draining this host"),
            f"--deadline-remaining-seconds={max(1, int(self._recipe.drain_timeout))}",
        ]
        # The head may be moving off this very host.
        while await self.door.run(command):
            await asyncio.sleep(2.0)
        print("nodeagent: Ray is draining this worker", flush=True)
        await for_ever()

    async def _lineage_now(self) -> bytes | None:
        outlook = await self._post.outlook()
        if outlook.head_ip is not None:
            async with Link(self._cluster, outlook.head_ip) as link:
                with contextlib.suppress(NoAnswer):
                    return bytes(await link.call("GET", LINEAGE) or b"") or None
        return None

    async def _head_answers(self) -> bool:
        ip = (await self._post.outlook()).head_ip
        return ip is not None and await knock(ip, self._cluster.gcs_port, 2.0) is Answer.GIVEN


def _node_id(ray: Running) -> str:
    command = processes.read_proc(ray.processes["raylet"].pid, "cmdline")
    found = re.search(rb"--node_id=([0-9a-f]+)", command)
    return found[1].decode() if found else ""
