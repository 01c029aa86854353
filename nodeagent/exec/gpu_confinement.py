"""Which GPUs' device nodes a process task may not open, and how CUDA then numbers its own."""

import contextlib
import os
from collections.abc import Iterable

from nodeagent.errors import Refusal
from nodeagent.exec.gpus import GpuWatch
from nodeagent.exec.keeper import records
from nodeagent.model.launch import Assignment

_GPU_MAJOR, _LAST_GPU_MINOR = 195, 247
"""Fixed in NVIDIA's driver. The minors above are its control nodes'."""


def plan_confinement(plan: records.KeeperPlan, assignment: Assignment, gpus: GpuWatch) -> None:
    if assignment.serves_host and assignment.owner.admin:
        return
    own, minors = set(), set()
    for uuid in assignment.gpus:
        numbers = _numbers(gpus, uuid)
        found = {minor for major, minor in numbers if _is_gpu(major, minor)}
        if not found:
            # Its node is unknown, so it could be among those denied.
            return
        own |= numbers
        minors |= found
    denied = list(_ranges_without(minors))
    if any(uuid.startswith("MIG-") for uuid in assignment.gpus):
        # The instances of a GPU share its node, and are told apart by those in nvidia-caps.
        others = {number for gpu in gpus.gpus for number in _numbers(gpus, gpu.uuid)} - own
        denied += [(major, minor, minor) for major, minor in sorted(others) if major != _GPU_MAJOR]
    plan.denied_devices = tuple(denied)
    visible = _renumbered(gpus.visible_devices(assignment.gpus))
    plan.confined_env = ((b"CUDA_VISIBLE_DEVICES", visible.encode()),)


def _renumbered(visible: str) -> str:
    """CUDA and nvidia-smi count only the GPUs that they may open, in the same order as before."""
    names = visible.split(",")
    if not all(name.isdecimal() for name in names):
        return visible
    in_order = sorted(names, key=int)
    return ",".join(str(in_order.index(name)) for name in names)


def _is_gpu(major: int, minor: int) -> bool:
    return major == _GPU_MAJOR and minor <= _LAST_GPU_MINOR


def _numbers(gpus: GpuWatch, uuid: str) -> set[tuple[int, int]]:
    with contextlib.suppress(Refusal, FileNotFoundError):
        devices = [os.stat(node).st_rdev for node in gpus.device_nodes([uuid])]
        return {(os.major(device), os.minor(device)) for device in devices}
    return set()


def _ranges_without(minors: set[int]) -> Iterable[tuple[int, int, int]]:
    """They cover GPUs that are lost, or whose driver is yet to be loaded."""
    first = 0
    for minor in [*sorted(minors), _LAST_GPU_MINOR + 1]:
        if first < minor:
            yield _GPU_MAJOR, first, minor - 1
        first = minor + 1
