"""Denying some character devices to the keeper's unit, with a BPF program on its cgroup.

systemd's DeviceAllow can only list what is allowed, does not say whether it took effect, and is
written anew at each `daemon-reload`. This program is the cgroup's until the cgroup is removed.
"""

import ctypes
import os
import struct

from nodeagent.exec.keeper import records, syscalls
from nodeagent.exec.keeper.processes import read_proc

# From linux/bpf.h.
_PROG_LOAD, _PROG_ATTACH = 5, 8
_PROG_TYPE_CGROUP_DEVICE, _ATTACH_CGROUP_DEVICE, _ALLOW_MULTI = 15, 6, 2
_CHARACTER_DEVICE, _READ_OR_WRITE = 2, (2 | 4) << 16
_LOAD_WORD, _AND, _MOVE, _EXIT = 0x61, 0x57, 0xB7, 0x95
_SKIP_IF_EQUAL, _SKIP_IF_UNEQUAL, _SKIP_IF_LESS, _SKIP_IF_GREATER = 0x15, 0x55, 0xA5, 0x25


def confine(plan: records.KeeperPlan) -> None:
    """The plan's `confined_env` applies only if the kernel does deny the devices."""
    if plan.denied_devices:
        _attach(_program(plan.denied_devices))
        plan.env += plan.confined_env


def _program(denied: tuple[tuple[int, int, int], ...]) -> bytes:
    def step(code: int, register: int = 0, value: int = 0, offset: int = 0) -> bytes:
        return struct.pack("<BBhi", code, register, offset, value)

    def load(register: int, offset: int) -> bytes:
        # Register 1 points at the request, and the source goes in the upper half of the byte.
        return step(_LOAD_WORD, 1 << 4 | register, offset=offset)

    kind, access, major, minor = 2, 3, 4, 5
    deny, allow = ([step(_MOVE, value=verdict), step(_EXIT)] for verdict in (0, 1))
    rules = []
    for number, first, last in denied:
        rules += [
            step(_SKIP_IF_UNEQUAL, major, number, len(deny) + 2),
            step(_SKIP_IF_LESS, minor, first, len(deny) + 1),
            step(_SKIP_IF_GREATER, minor, last, len(deny)),
            *deny,
        ]
    steps = [load(kind, 0), load(access, 0), load(major, 4), load(minor, 8)]
    steps += [step(_AND, kind, 0xFFFF), step(_AND, access, _READ_OR_WRITE)]
    steps.append(step(_SKIP_IF_UNEQUAL, kind, _CHARACTER_DEVICE, len(rules) + 1))
    # NVIDIA's libraries make the nodes that are missing, for all GPUs.
    steps.append(step(_SKIP_IF_EQUAL, access, 0, len(rules)))
    return b"".join([*steps, *rules, *allow])


def _attach(code: bytes) -> None:
    text, licence = ctypes.create_string_buffer(code), ctypes.create_string_buffer(1)
    addresses = ctypes.addressof(text), ctypes.addressof(licence)
    request = struct.pack("=IIQQ", _PROG_TYPE_CGROUP_DEVICE, len(code) // 8, *addresses)
    program = syscalls.call("bpf", _PROG_LOAD, request, len(request))
    try:
        cgroup = os.open(_own_cgroup(), os.O_RDONLY | os.O_DIRECTORY)
        try:
            request = struct.pack("=IIII", cgroup, program, _ATTACH_CGROUP_DEVICE, _ALLOW_MULTI)
            syscalls.call("bpf", _PROG_ATTACH, request, len(request))
        finally:
            os.close(cgroup)
    finally:
        os.close(program)


def _own_cgroup() -> bytes:
    """systemd mounts version 2 beside version 1 too, unless it is told not to."""
    for line in read_proc(os.getpid(), "cgroup").splitlines():
        if line.startswith(b"0::") and line.rpartition(b"/")[2].startswith(b"nodeagent-job-"):
            for root in (b"/sys/fs/cgroup", b"/sys/fs/cgroup/unified"):
                if os.path.exists(root + b"/cgroup.controllers"):
                    return root + line[3:]
    raise OSError("its unit has no cgroup of version 2")
