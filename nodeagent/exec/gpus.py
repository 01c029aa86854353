"""This host's GPUs: which there are, whether each is well, and how a task is pointed at them.

A GPU is known by its UUID. One that stops answering stays listed with a fault until it answers
again. A probe that fails as a whole says nothing of any one GPU, so the last list stands beside a
host-wide fault. There is never more than one probe. A fault that ends running work counts only
when a second probe confirms it. What the kernel log says is laid over all that, and needs no probe.
"""

import asyncio
import contextlib
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from nodeagent import clock
from nodeagent.background import Background
from nodeagent.errors import Reason, Refusal
from nodeagent.exec import pci
from nodeagent.exec.gpu_faults import ECC_ERRORS, gravest, is_fatal, lost
from nodeagent.exec.gpu_numbering import numbered
from nodeagent.exec.gpu_probe import GpuProbeResult, Probe
from nodeagent.exec.host import HostSettings
from nodeagent.exec.keeper import processes
from nodeagent.exec.nvidia_smi import Card, pid_in
from nodeagent.exec.racing import first_of
from nodeagent.exec.rounds import Rounds
from nodeagent.exec.threads import Threads
from nodeagent.exec.xid_history import KnownGpu
from nodeagent.exec.xid_watch import XidWatch
from nodeagent.model.reports import Gpu, GpuUse

PROBE_INTERVAL_S = 10.0
PROBE_TIMEOUT_S = 60.0
"""Busy GPUs, or eight without persistence mode, take many seconds to answer."""
PROBE_GAP_S = 0.25
"""The least rest between probes, however fast tasks end."""
FIRST_PROBE_WAIT_S = 1.5
FRESH_PROBE_WAIT_S = 3.0

_CONTROL_NODES = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset")


@dataclass(frozen=True, slots=True)
class _Device:
    """What can be handed out: a whole GPU or a MIG instance."""

    gpu: Gpu
    bus_id: str
    use: GpuUse | None = None
    """None while it does not answer."""
    index: int | None = None
    """CUDA's number for it in bus order, if it has one that is certain."""
    nodes: tuple[str, ...] = ()
    """Relative to /dev."""
    instance: tuple[int, ...] = ()
    """A MIG instance's two ids."""


class GpuWatch:
    def __init__(
        self,
        background: Background,
        on_change: Callable[[], None],
        *,
        host: HostSettings | None = None,
        interval_s: float = PROBE_INTERVAL_S,
        timeout_s: float = PROBE_TIMEOUT_S,
        root: Path = Path("/"),
    ) -> None:
        self.gpus: tuple[Gpu, ...] = ()
        self.use: tuple[GpuUse, ...] = ()
        self.probed_at: float | None = None
        """When the probe began that gave `use`, by `clock.now`."""
        self.fault: Reason | None = Reason("gpu_probe_pending", "nvidia-smi has not answered yet")
        self._background = background
        self._on_change = on_change
        self._interval_s = interval_s
        self._timeout_s = timeout_s
        self._root = root
        self._thread = Threads("gpu-probe", 1)
        self._devices: dict[str, _Device] = {}
        self._probed = asyncio.Event()
        self._probes = Rounds()
        self._xids = XidWatch(background, host, self._xids_changed)
        self._held: set[str] = set()
        self._vacated_at: dict[str, float] = {}
        self._logged: dict[str, Reason | None] = {}

    @property
    def switch_fault(self) -> Reason | None:
        return self._xids.history.switch_fault

    @property
    def notices(self) -> tuple[Reason, ...]:
        return (self._xids.notice,) if self._xids.notice else ()

    async def start(self, held: Collection[str] = ()) -> None:
        """`held` has the GPUs of tasks that an earlier agent started. None may just be gone."""
        await self._xids.start(held)
        self._held = {each.bus_id for each in self._xids.history.gpus if each.gpu.uuid in held}
        self._publish(self.fault)
        self._background.spawn(self._watch())
        await first_of(self._probed.wait(), asyncio.sleep(FIRST_PROBE_WAIT_S))

    def refresh_soon(self) -> None:
        """Asks for a probe that begins after this call."""
        self._probes.wanted.set()

    def note_vacated(self, uuids: Iterable[str]) -> None:
        """A task has left them. The last probe must not show its processes as someone else's."""
        self._vacated_at |= dict.fromkeys(uuids, clock.now())
        self.use = self._uses()
        self.refresh_soon()

    def _uses(self) -> tuple[GpuUse, ...]:
        def present(use: GpuUse) -> GpuUse:
            if self._vacated_at.get(use.uuid, 0.0) <= (self.probed_at or 0.0):
                return use
            alive = (each for each in use.computing if processes.find(pid_in(each)))
            return replace(use, computing=tuple(alive))

        return tuple(present(device.use) for device in self._devices.values() if device.use)

    async def read_kernel_log(self) -> None:
        """Returns once all that was logged before this call has been told."""
        await self._xids.catch_up()

    async def hand_out(self, uuids: Collection[str]) -> None:
        """For a task that is about to start. Refuses a GPU that has failed since it was placed."""
        await self._xids.catch_up()
        for gpu in self.gpus:
            if gpu.uuid in uuids and gpu.fault and is_fatal(gpu.fault):
                # Leaders of every release move a task that fails to start with this code.
                raise Refusal("gpu_lost", gpu.fault.message)
        self._xids.hand_out(uuids)

    def application_error(self, uuids: Iterable[str]) -> str | None:
        """The Xid that the task has met which holds these GPUs, and on which of them."""
        errors = self._xids.history.errors
        return next((f"{errors[uuid]} on {uuid}" for uuid in uuids if uuid in errors), None)

    async def forget(self, uuid: str | None) -> None:
        """Drops what the kernel log has said of a GPU, or of the NVSwitches, and looks again."""
        await self._xids.catch_up()
        if uuid is None:
            await self._xids.forget(None)
        elif device := self._listed().get(uuid):
            await asyncio.gather(
                self._xids.forget(device.bus_id), self._probes.fresh(FRESH_PROBE_WAIT_S)
            )

    def visible_devices(self, uuids: Iterable[str]) -> str:
        """CUDA_VISIBLE_DEVICES, for a process that has CUDA_DEVICE_ORDER=PCI_BUS_ID."""
        devices = [self._present(uuid) for uuid in uuids]
        if any(device.index is None for device in devices):
            return ",".join(device.gpu.uuid for device in devices)
        return ",".join(str(device.index) for device in devices)

    def device_nodes(self, uuids: Iterable[str]) -> list[str]:
        """What a container must be given by name, or `systemctl daemon-reload` takes it away."""
        names = [name for uuid in uuids for name in self._present(uuid).nodes]
        if names:
            names += _CONTROL_NODES
        paths = (self._root / "dev" / name for name in dict.fromkeys(names))
        return [str(path) for path in paths if path.exists()]

    def unlisted_cards(self) -> list[str]:
        """The bus ids of NVIDIA's cards of which nvidia-smi has said nothing. Blocks."""
        cards = [] if self.fault else pci.nvidia_cards(self._root)
        listed = {device.bus_id for device in self._devices.values()}
        return [bus_id for bus_id in cards if bus_id not in listed]

    def _present(self, uuid: str) -> _Device:
        device = self._devices.get(uuid)
        if device is not None and device.use is not None:
            return device
        if device is None and self.fault is not None:
            raise Refusal(self.fault.code, f"cannot find {uuid}: {self.fault.message}")
        raise Refusal("gpu_lost", f"{uuid} is no longer among the GPUs that nvidia-smi finds")

    async def _watch(self) -> None:
        with contextlib.closing(self._thread):
            if await self._thread(shutil.which, "nvidia-smi"):
                await self._xids.expect_gpus()
            while True:
                with self._probes.one():
                    try:
                        await self._look()
                    except Refusal as refusal:
                        self._publish(refusal.reason)
                self._probed.set()
                await asyncio.sleep(min(PROBE_GAP_S, self._interval_s))
                rest = asyncio.sleep(self._interval_s - PROBE_GAP_S)
                await first_of(self._probes.wanted.wait(), rest)

    async def _look(self) -> None:
        believed = _fatally_faulty(self._devices)
        while True:
            began_at = clock.now()
            probed = await self._probe()
            if probed is None and self._devices:
                raise Refusal("gpu_probe_failed", "nvidia-smi is no longer on the agent's PATH")
            probed = probed or GpuProbeResult()
            recalled = self._recalled(
                {*probed.unreachable, *self._xids.history.faults, *self._held}
            )
            devices = _merge((recalled | self._devices).values(), probed)
            if _fatally_faulty(devices) <= believed:
                break
            believed |= _fatally_faulty(devices)
            await asyncio.sleep(min(PROBE_GAP_S, self._interval_s))
        answering = [
            KnownGpu(replace(device.gpu, fault=None), device.bus_id, device.instance)
            for device in devices.values()
            if device.use
        ]
        await self._xids.take_probe(answering, probed.cards, began_at)
        self._devices, self.probed_at = devices, began_at
        self._publish(None)

    async def _probe(self) -> GpuProbeResult | None:
        probe = Probe(self._root)
        result = self._thread.start(probe.run)
        try:
            await asyncio.wait([result], timeout=self._timeout_s)
            if result.done():
                return result.result()
            hung = Refusal(
                "gpu_probe_hung",
                f"nvidia-smi did not answer within {self._timeout_s:g} s; "
                "if that lasts the driver is stuck, and the host needs a reboot",
            )
            self._publish(hung.reason)
            probe.abandon()
            # Another one would only get stuck beside it.
            with contextlib.suppress(Refusal):
                await result
            raise hung
        finally:
            result.cancel()
            probe.abandon()

    def _recalled(self, bus_ids: Collection[str]) -> dict[str, _Device]:
        """The GPUs that an earlier agent saw in those places, where this one has seen none."""
        wanted = set(bus_ids) - {device.bus_id for device in self._devices.values()}
        return {
            each.gpu.uuid: _Device(each.gpu, each.bus_id)
            for each in self._xids.history.gpus
            if each.bus_id in wanted
        }

    def _listed(self) -> dict[str, _Device]:
        """A logged fault is shown even if nvidia-smi leaves its GPU out, or has yet to answer."""
        history = self._xids.history
        places = set(history.faults)
        if places and self.probed_at is None:
            # People name a GPU by its index, so the list must be whole.
            places = {each.bus_id for each in history.gpus}
        devices = self._recalled(places) | self._devices
        return dict(sorted(devices.items(), key=lambda item: item[1].bus_id))

    def _xids_changed(self) -> None:
        history = self._xids.history
        logged = {bus_id: history.fault_of(bus_id) for bus_id in history.faults}
        if logged != self._logged:
            self._logged = logged
            self.refresh_soon()
        self._publish(self.fault, changed=True)

    def _publish(self, fault: Reason | None, *, changed: bool = False) -> None:
        before = self.gpus, self.fault
        if self.probed_at is not None:
            self._devices = self._listed()
        self.gpus = tuple(
            replace(it.gpu, fault=self._fault_of(it)) for it in self._listed().values()
        )
        self.use = self._uses()
        self.fault = fault
        if changed or (self.gpus, self.fault) != before:
            self._on_change()

    def _fault_of(self, device: _Device) -> Reason | None:
        history, probed = self._xids.history, device.gpu.fault
        is_explained = device.use and device.bus_id in history.contained
        if probed and probed.code == ECC_ERRORS and is_explained:
            probed = None
        return gravest(history.fault_of(device.bus_id), probed)


def _fatally_faulty(devices: dict[str, _Device]) -> set[str]:
    return {uuid for uuid, device in devices.items() if is_fatal(device.gpu.fault)}


def _merge(known: Iterable[_Device], probed: GpuProbeResult) -> dict[str, _Device]:
    cards = sorted(probed.cards, key=lambda card: card.bus_id)
    # Missing from the listing is not the same as having no instances.
    unlisted = {
        card.bus_id for card in cards if card.mig_enabled and card.uuid not in probed.listing
    }
    answering = {card.bus_id for card in cards} - unlisted
    unreachable = (probed.unreachable | unlisted) - answering
    # CUDA leaves out every whole GPU once it has counted a MIG instance.
    has_mig = any(card.mig_enabled for card in cards)
    devices: list[_Device] = []
    for index, card in enumerate(cards):
        if card.bus_id in unlisted:
            continue
        if card.mig_enabled:
            devices += _instances(card, probed)
        else:
            # CUDA may or may not count a dead GPU, and a wrong guess is another task's GPU.
            certain = not has_mig and all(card.bus_id < bus_id for bus_id in unreachable)
            devices.append(_whole(card, index if certain else None))

    found = {device.gpu.uuid for device in devices}
    devices += [
        _Device(replace(device.gpu, fault=lost(device.bus_id)), device.bus_id)
        for device in known
        if device.bus_id not in answering and device.gpu.uuid not in found
    ]
    # A GPU that was lost before the agent started has no UUID to go by.
    devices += [
        _Device(Gpu(f"PCI-{bus_id}", "unknown", fault=lost(bus_id)), bus_id)
        for bus_id in unreachable - {device.bus_id for device in devices}
    ]
    devices = [replace(each, gpu=numbered(each.gpu, each.bus_id, probed)) for each in devices]
    return {device.gpu.uuid: device for device in sorted(devices, key=lambda each: each.bus_id)}


def _whole(card: Card, index: int | None) -> _Device:
    return _Device(
        Gpu(card.uuid, card.model, card.memory_mib, card.fault),
        card.bus_id,
        GpuUse(
            card.uuid, card.percent, card.used_mib, card.computing, card.watts, card.limit_watts
        ),
        index,
        (f"nvidia{card.minor}",),
    )


def _instances(card: Card, probed: GpuProbeResult) -> Iterator[_Device]:
    listed = probed.listing[card.uuid]
    if not listed:
        fault = Reason(
            "mig_without_instances",
            f"the GPU at {card.bus_id} is in MIG mode and `nvidia-smi -L` lists no instance on it; "
            "create some, or turn MIG off",
        )
        yield _Device(Gpu(card.uuid, card.model, card.memory_mib, card.fault or fault), card.bus_id)
    details = {instance.index: instance for instance in card.instances}
    for entry in listed:
        gpu = Gpu(entry.uuid, f"{card.model} MIG {entry.profile}", fault=card.fault)
        use = GpuUse(entry.uuid)
        nodes = [f"nvidia{card.minor}"]
        ids: tuple[int, ...] = ()
        if (instance := details.get(entry.index)) is not None:
            gpu = replace(gpu, memory_mib=instance.memory_mib)
            use = GpuUse(entry.uuid, None, instance.used_mib, instance.computing)
            if instance.gpu_instance is not None and instance.compute_instance is not None:
                ids = instance.gpu_instance, instance.compute_instance
            path = f"gpu{card.minor}/gi{instance.gpu_instance}"
            nodes += [
                f"nvidia-caps/nvidia-cap{probed.capabilities[name]}"
                for name in (f"{path}/access", f"{path}/ci{instance.compute_instance}/access")
                if name in probed.capabilities
            ]
        yield _Device(gpu, card.bus_id, use, nodes=tuple(nodes), instance=ids)
