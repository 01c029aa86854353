"""One round of questions to nvidia-smi, on a thread that nothing has to wait for."""

import contextlib
import os
import shutil
import signal
import subprocess
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

from nodeagent.errors import Refusal
from nodeagent.exec import nvidia_smi
from nodeagent.exec.nvidia_smi import Card, MigListing

_MIG_MINORS = "proc/driver/nvidia-caps/mig-minors"


@dataclass(frozen=True, slots=True)
class GpuProbeResult:
    cards: tuple[Card, ...] = ()
    listing: MigListing = field(default_factory=dict)
    unreachable: frozenset[str] = frozenset()
    """Bus ids."""
    capabilities: dict[str, str] = field(default_factory=dict)
    """From a name such as `gpu0/gi1/access` to the minor number of its device node."""


class Probe:
    """`result` gets a GpuProbeResult, None without nvidia-smi, or a Refusal that says why neither.

    It is set only once nvidia-smi has really ended. One that is stuck in the driver outlives
    SIGKILL, so the thread is a daemon: an executor's thread would keep the agent from exiting.
    """

    def __init__(self, root: Path) -> None:
        self.result: Future[GpuProbeResult | None] = Future()
        self.result.set_running_or_notify_cancel()
        self._root = root
        self._abandoned = False
        self._process: subprocess.Popen[bytes] | None = None
        threading.Thread(target=self._work, name="gpu-probe", daemon=True).start()

    def abandon(self) -> None:
        self._abandoned = True
        if (process := self._process) is not None and process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)

    def _work(self) -> None:
        try:
            self.result.set_result(self._survey() if shutil.which("nvidia-smi") else None)
        except Exception as error:  # noqa: BLE001 - raised again in whoever awaits the result
            self.result.set_exception(error)

    def _survey(self) -> GpuProbeResult:
        status, text = self._run("-q", "-x")
        if nvidia_smi.says_driver_mismatch(text):
            raise Refusal(
                "driver_mismatch",
                "the NVIDIA kernel module and its libraries differ in version, as after an "
                "upgrade; running jobs go on, and new GPU work needs a reboot",
            )
        cards = {card.uuid: card for card in nvidia_smi.parse_query(text)}
        unreachable = nvidia_smi.unreachable_bus_ids(text)
        has_mig = any(card.mig_enabled for card in cards.values())
        if status == 0 and cards and len(cards) == text.count("<gpu ") and not has_mig:
            return GpuProbeResult(tuple(cards.values()), unreachable=frozenset(unreachable))

        # One lost GPU can fail the whole query, while the others still answer when asked by name.
        _, listed = self._run("-L")
        listing = nvidia_smi.parse_listing(listed)
        unreachable |= nvidia_smi.unreachable_bus_ids(listed)
        for uuid in listing.keys() - cards.keys():
            _, single = self._run("-q", "-x", "-i", uuid)
            cards |= {card.uuid: card for card in nvidia_smi.parse_query(single)}
        if not cards and not unreachable and not nvidia_smi.says_no_devices(text):
            said = " ".join(text.split())[:200] or "nothing"
            raise Refusal(
                "gpu_probe_failed",
                f"nvidia-smi described no GPU (exit status {status}); it said: {said}",
            )
        return GpuProbeResult(
            tuple(cards.values()), listing, frozenset(unreachable), self._capabilities()
        )

    def _run(self, *arguments: str) -> tuple[int, str]:
        try:
            self._process = process = subprocess.Popen(
                ["nvidia-smi", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            raise Refusal("gpu_probe_failed", f"cannot run nvidia-smi: {error}") from error
        if self._abandoned:  # before there was a process to kill
            self.abandon()
        output, errors = process.communicate()
        if self._abandoned:
            raise Refusal("gpu_probe_hung", "nvidia-smi was killed for not answering")
        return process.returncode, (output + b"\n" + errors).decode(errors="replace")

    def _capabilities(self) -> dict[str, str]:
        try:
            lines = (self._root / _MIG_MINORS).read_text().splitlines()
        except OSError:
            return {}
        return {words[0]: words[1] for words in map(str.split, lines) if len(words) == 2}
