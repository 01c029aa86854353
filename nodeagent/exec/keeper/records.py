"""The files through which an agent and a keeper speak.

A keeper may be many releases older than the agent, so a released field keeps its meaning and a new
one needs a default.

A slot is a small file whose space is taken in advance and which is overwritten in place, so that it
can still be written when the disk is full.
"""

import fcntl
import marshal
import os
import time

SLOT_BYTES = 4096
COMMAND_BYTES = 128 * 1024
_HEADER_BYTES = 10
_MARSHAL_VERSION = 4

# Why a keeper ended its task, or never started it.
STOPPED = "stopped"
TIMEOUT = "timeout"
SHUTDOWN = "shutdown"
LEASE_ENDED = "lease_ended"
WITHDRAWN = "withdrawn"
NOT_ATTACHED = "not_attached"
HUNG_UP = "hung_up"
NO_COMMAND = "no_command"
NO_WORKDIR = "no_workdir"
NO_START = "no_start"
ENGINE_REFUSED = "engine_refused"
UNGUARDED = "unguarded"

# The exit codes with which a command asks to be restarted, if its plan allows that.
RESTART_AFTER_BACK_OFF = 75
RESTART_NOW = 76


class Damaged(ValueError):
    """A slot holds something other than what was written to it."""


class _Fields:
    def encode(self) -> bytes:
        return marshal.dumps(vars(self), _MARSHAL_VERSION)

    def load(self, data: bytes) -> None:
        vars(self).update(marshal.loads(data))


class Program(_Fields):
    """A program to run. Beside a task it is all that is sent, and the rest is the task's."""

    arguments: tuple[bytes, ...] = ()
    env: tuple[tuple[bytes, bytes], ...] = ()
    terminal: bool = False


class KeeperPlan(Program):
    """What a keeper is to run."""

    workdir: bytes = b"/"
    user: tuple[int, int, tuple[int, ...]] | None = None
    """uid, gid and groups, unless they are the keeper's own."""
    limits: tuple[tuple[int, int, int, bool], ...] = ()
    """Resource, soft limit, hard limit, and whether the task can do without."""
    soft_limits: tuple[tuple[int, int], ...] = ()
    """Each is set as far as the hard limit allows, before `limits`."""
    umask: int = 0o022
    timeout: float | None = None
    stop_grace: float = 10.0
    stop_signal: int = 15
    stop_gently: bool = False
    may_restart: bool = False
    takes_commands: bool = True
    """The keeper holds this itself, since an agent that has adopted it may not know."""
    attach_within: float | None = None
    """Set if the command is to wait for the terminal or pipes of a session."""
    log_segment_bytes: int = 0
    log_segments: int = 0
    own_cgroup: bool = False
    denied_devices: tuple[tuple[int, int, int], ...] = ()
    """Character devices that the task may not open: a major, and the first and last minor."""
    confined_env: tuple[tuple[bytes, bytes], ...] = ()
    """Overrides `env` if the kernel enforces that."""
    boot_id: str = ""
    epoch: int | None = None
    lease_path: str = ""
    sandbox_path: str = ""
    """Set if a lapse of the lease is to pause it. It names its sandbox in this file."""
    container: str = ""
    """The id of a container to start and guard, in place of a command."""
    engine_socket: str = ""
    engine_version: str = ""
    pause_after: float | None = None
    """Set if it is to be paused without a permit. The rest come from its `PauseRule`."""
    attempt: str = ""
    permit_path: str = ""
    peers_path: str = ""
    peers: tuple[tuple[str, int], ...] = ()
    peers_as_of: tuple[int, int] = (0, 0)
    membership: int = 0
    own_ip: str = ""


class KeeperStatus(_Fields):
    """What a keeper has done. That the slot is not blank is the mark of a started attempt."""

    pid: int = 0
    ticks: int = 0
    """The keeper's start time as /proc gives it, which tells it from a later user of its pid."""
    task_pid: int = 0
    task_ticks: int = 0
    started_at: float | None = None
    started_since_boot: float = 0.0
    ended_at: float | None = None
    """Set only when all of the task's processes are gone."""
    work_ended_at: float | None = None
    """When the command ended by itself, or a shutdown reached it. Its children may outlast that."""
    exit_code: int | None = None
    cause: str = ""
    detail: str = ""
    out_of_memory: bool = False


def _checksum(payload: bytes) -> bytes:
    return (int.from_bytes(payload) % (2**61 - 1)).to_bytes(8)


def open_slot(path: str) -> int:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        if not os.fstat(descriptor).st_size:
            os.posix_fallocate(descriptor, 0, SLOT_BYTES)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def write_slot(path: str, payload: bytes, *, sync: bool, if_blank: bool = False) -> bool:
    """Returns whether it wrote. Of all who write `if_blank`, exactly one does."""
    descriptor = open_slot(path)
    try:
        if if_blank:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            if any(os.pread(descriptor, _HEADER_BYTES, 0)):
                return False
        os.pwrite(descriptor, len(payload).to_bytes(2) + _checksum(payload) + payload, 0)
        if sync:
            os.fdatasync(descriptor)
        return True
    finally:
        os.close(descriptor)


def read_slot(path: str) -> bytes | None:
    """None if the slot is blank or missing."""
    # A read that overlaps a write may see half of each.
    for _ in range(5):
        try:
            with open(path, "rb", buffering=0) as file:
                data = file.read(SLOT_BYTES)
        except FileNotFoundError:
            return None
        if not any(data[:_HEADER_BYTES]):
            return None
        payload = data[_HEADER_BYTES : _HEADER_BYTES + int.from_bytes(data[:2])]
        if data[2:_HEADER_BYTES] == _checksum(payload):
            return payload
        time.sleep(0.002)
    raise Damaged(path)


def replace_file(path: str, data: bytes) -> None:
    """Readers see the old content or the new. It need not survive a power cut."""
    draft = f"{path}.{os.getpid()}"
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(data)
    os.replace(draft, path)
