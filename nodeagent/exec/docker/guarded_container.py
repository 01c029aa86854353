"""A container that may be replaced. A guard process pauses it when its host is cut off."""

import asyncio
import contextlib
import fcntl
import os
from pathlib import Path

import structlog

from nodeagent import clock
from nodeagent.errors import Refusal
from nodeagent.exec.detached import bare_python, start_detached
from nodeagent.exec.docker.container import ContainerAttempt
from nodeagent.exec.docker.labels import ContainerState
from nodeagent.exec.keeper import records
from nodeagent.exec.keeper.pause import RESUME_WITHIN_SECONDS
from nodeagent.exec.keeper.permit import Permit, read_confirmation
from nodeagent.exec.pausing import plan_pausing
from nodeagent.exec.racing import first_of

_SCRIPT = Path(records.__file__).resolve().with_name("guard.py")
_CHECK_GUARD_EVERY_SECONDS = 2.0
_LOOK_EVERY_SECONDS = 0.1

log = structlog.get_logger()


class GuardedContainerAttempt(ContainerAttempt):
    async def clear_up(self) -> None:
        await super().clear_up()
        with contextlib.suppress(OSError):
            await self.context.disk(self.folder.remove, "guard", "guard-plan", "paused")

    async def _start(self, container: str) -> None:
        await self.unless_stopped(self._await_permit(container))
        await super()._start(container)

    async def _supervise(self, state: ContainerState) -> None:
        await first_of(super()._supervise(state), self._keep_guarded(state.id))

    async def _enforce_stop(self, state: ContainerState) -> None:
        await self.stopping.wait()
        give_up_at = clock.now() + RESUME_WITHIN_SECONDS
        while await self.context.disk(self.folder.has, "paused"):
            if clock.now() >= give_up_at:
                await self.engine.act(state.id, "kill")
                return
            await asyncio.sleep(_LOOK_EVERY_SECONDS)
        await super()._enforce_stop(state)

    async def _await_permit(self, container: str) -> None:
        plan = self._plan(container)
        permit, where = Permit(plan.pause_after or 0.0), (plan.permit_path, plan.boot_id, self.name)
        # A container that is made a second time has another id than the first one's guard knows.
        await self.context.disk(self.folder.remove, "guard")
        while True:
            guarded = await self._ensure_guard(plan)
            permit.confirm(await self.context.disk(read_confirmation, *where))
            if guarded and permit.holds(clock.now()):
                return
            await asyncio.sleep(_LOOK_EVERY_SECONDS)

    async def _keep_guarded(self, container: str) -> None:
        while True:
            try:
                await self._ensure_guard(self._plan(container))
            except (OSError, Refusal) as error:
                log.warning("guard_not_started", attempt=self.name, error=str(error))
            await asyncio.sleep(_CHECK_GUARD_EVERY_SECONDS)

    def _plan(self, container: str) -> records.KeeperPlan:
        plan = records.KeeperPlan()
        plan_pausing(plan, self.assignment, self.context.host)
        plan.container, plan.own_cgroup = container, self.context.under_systemd
        plan.engine_socket, plan.engine_version = self.engine.socket, self.engine.version
        return plan

    async def _ensure_guard(self, plan: records.KeeperPlan) -> bool:
        """Whether one runs now. If not, one is on its way."""
        if await self.context.disk(self._is_guarded):
            return True
        path = str(self.folder.path / "guard-plan")
        await self.context.disk.finish(records.replace_file, path, plan.encode())
        unit = f"{self.name}-guard-{plan.container[:12]}"
        command = [*bare_python(_SCRIPT), str(self.folder.path)]
        await start_detached(self.context, unit, self.launch, command)
        return await self.context.disk(self._is_guarded)

    def _is_guarded(self) -> bool:
        lock = os.open(self.folder.path / "guard", os.O_RDONLY | os.O_CREAT, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(lock)
        return False
