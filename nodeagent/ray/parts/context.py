"""What a part hears from the executor, and what it reports back.

A part runs until something fails, and then exits with the code that has its keeper restart it. The
failure stays in its progress while it tries again, until it gets further than before. Otherwise
`status` would show the cause only now and then.
"""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nodeagent.codec import Malformed
from nodeagent.errors import Reason, Refusal
from nodeagent.exec import progress
from nodeagent.exec.keeper.records import RESTART_AFTER_BACK_OFF, RESTART_NOW
from nodeagent.exec.progress import HeadNotice
from nodeagent.exec.racing import first_of
from nodeagent.ray.config import BOOT_VARIABLE, FOLDER_VARIABLE, NodeSetup, PartConfig, RayCluster
from nodeagent.ray.folder import PART_PROGRESS, PartProgress, RayFolder
from nodeagent.ray.updates import PART_UPDATE, PartUpdate, UpdateProgress

LOOK_EVERY = 0.1
UPDATES_EVERY = 0.5
TRANSIENT_FAILURES = 3
"""This many in a row are reported, and waited out, like any other."""
_AGENT_WRITES_WITHIN = 0.6
_AGENT_LEARNS_WITHIN = 10.0


class PartFailure(Refusal):
    def __init__(self, code: str, message: str, output: Sequence[str] = ()) -> None:
        super().__init__(code, message)
        self.output = tuple(output)


class TransientFailure(PartFailure):
    """One that a restart is expected to cure, such as a process that was killed."""


class PartContext:
    def __init__(self, config: PartConfig) -> None:
        self.boot_id = os.environ[BOOT_VARIABLE]
        self.ray_folder = RayFolder(Path(os.environ[FOLDER_VARIABLE]))
        self.folder = self.ray_folder.make(config.cluster.instance)
        self._path = Path(os.environ[progress.PROGRESS_VARIABLE])
        self._update_file = self.folder.update_file(self._path.name)
        self._task_folder, update = Path.cwd(), self.latest_update()
        self.config = update.config if update else config
        self.takes_updates = False
        """Unless it is set, a new config restarts the part."""
        self._written = progress.read_json(self._path, PART_PROGRESS)
        self.progress = self._written or PartProgress("starting", "starting", time.time())
        self.stop = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self.stop.set)
        self.update(ready=False, freshness=(), claim=None)
        self.take_retry_request()
        if update and self.progress.config != (digest := PartUpdate(self.config).digest()):
            self.update(failures=0, reached=(), config=digest)
            self._report(Reason("starting", "starting with the changed file"))

    @property
    def cluster(self) -> RayCluster:
        return self.config.cluster

    def latest_update(self) -> PartUpdate | None:
        try:
            return PART_UPDATE.decode(self._update_file.read_bytes())
        except (OSError, Malformed):
            return None

    def answer_update(self, answer: UpdateProgress) -> bool:
        """False if the disk has not taken it."""
        with contextlib.suppress(OSError):
            progress.write_json(self._update_file.with_suffix(".progress"), answer)
            return True
        return False

    def files_of(self, setup: NodeSetup) -> Path:
        """Where its upload is unpacked."""
        sent = self.folder.uploads / (setup.upload or "none")
        return sent if sent.is_dir() else self._task_folder

    async def _outdated(self) -> None:
        seen = None
        while True:
            update = self.latest_update()
            if update is None or self.takes_updates or self.stop.is_set():
                seen = None
            elif update.config != self.config:
                return
            elif update.candidate is None and update != seen:
                seen = update if self.answer_update(UpdateProgress(update.digest())) else None
            await asyncio.sleep(UPDATES_EVERY)

    async def exit_code_of(self, serving: Awaitable[object]) -> int:
        """A part that returns without having been stopped is restarted too."""
        try:
            self.folder.link_progress(self.config.part, self._path)
            await first_of(self._outdated(), serving)
            return 0 if self.stop.is_set() else RESTART_NOW
        except PartFailure as error:
            failure = error
        except Refusal as refusal:
            failure = PartFailure(refusal.code, refusal.message.rstrip("."))
        except OSError as error:
            failure = PartFailure("host_error", str(error))
        if self.stop.is_set():
            return 0
        self.update(failures=self.progress.failures + 1, freshness=(), claim=None)
        if isinstance(failure, TransientFailure) and self.progress.failures < TRANSIENT_FAILURES:
            self._report(Reason(failure.code, f"restarting, since {failure.message}"))
            return RESTART_NOW
        self._report(failure.reason, failure=failure)
        return RESTART_AFTER_BACK_OFF

    async def head_notice(self, fits: Callable[[HeadNotice], object] = bool) -> HeadNotice:
        """The first one that fits, of those written since this host booted."""
        path = Path(os.environ[progress.HEAD_VARIABLE])
        while True:
            notice = progress.read_json(path, progress.HEAD_NOTICE)
            if notice and notice.boot_id == self.boot_id and fits(notice):
                return notice
            await asyncio.sleep(LOOK_EVERY)

    async def is_draining(self) -> bool:
        """Just after a stop, the agent may not yet know why it was ordered."""
        await asyncio.sleep(_AGENT_WRITES_WITHIN)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_AGENT_LEARNS_WITHIN):
                return bool((await self.head_notice(lambda it: it.draining is not None)).draining)
        return False

    def take_retry_request(self) -> bool:
        try:
            self.folder.retry_request(self.config.part).unlink()
        except OSError:
            return False
        self.update(failures=0, reached=())
        self._report(Reason("retrying", "trying again"))
        return True

    def step(self, code: str, message: str) -> None:
        before = self.progress
        if message not in before.reached:
            self.update(reached=(*before.reached, message))
        elif before.failed and not before.ready:
            return
        self._report(Reason(code, message))

    def pass_on(self, failure: PartFailure) -> None:
        """For another part's failure, which is shown only until the next step."""
        self.update(reached=())
        self._report(failure.reason, failure=failure)

    def ready(
        self, message: str, remark: Reason | None = None, failed_command: PartFailure | None = None
    ) -> None:
        self.update(failures=0, reached=())
        reason = failed_command.reason if failed_command else Reason("ready", message)
        self._report(reason, True, failed_command, remark)

    def _report(
        self,
        reason: Reason,
        ready: bool = False,
        failure: PartFailure | None = None,
        remark: Reason | None = None,
    ) -> None:
        since = self.progress.since
        if reason != Reason(self.progress.code, self.progress.message):
            print(f"nodeagent: {reason.message}", flush=True)
            since = time.time()
        self.update(
            code=reason.code, message=reason.message, since=since, ready=ready, remark=remark,
            failed=failure is not None, output=failure.output if failure else (),
        )  # fmt: skip

    def update(self, **changes: Any) -> None:
        self.progress = replace(self.progress, **changes)
        # A full disk must not stop Ray. The next update tries again.
        with contextlib.suppress(OSError):
            if self.progress != self._written:
                progress.write_json(self._path, self.progress)
                self._written = self.progress
