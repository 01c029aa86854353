"""Starting a command as the task's user, in its folder and under its limits."""

import ctypes
import errno
import fcntl
import marshal
import os
import resource
import termios

from nodeagent.exec.keeper import login, records
from nodeagent.exec.keeper.processes import read_proc, signal

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl
_prctl.argtypes = (ctypes.c_int, *[ctypes.c_ulong] * 4)


class SpawnError(Exception):
    """The command did not start. Its arguments are the cause, a detail and an exit code."""


def adopt_orphans() -> None:
    """Keeps daemonised processes in this process's tree."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def set_oom_score(score: int) -> bool:
    try:
        with open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
            file.write(b"%d" % score)
    except OSError:
        return False
    return True


def cgroup_ran_out_of_memory() -> bool:
    for line in read_proc(os.getpid(), "cgroup").splitlines():
        _, controllers, group = line.split(b":", 2)
        if not group.endswith(b".service"):
            # Where systemd lacks the controller, this group counts other programs' kills too.
            continue
        if controllers == b"memory":
            path = b"/sys/fs/cgroup/memory%s/memory.oom_control" % group
        elif not controllers:
            path = b"/sys/fs/cgroup%s/memory.events" % group
        else:
            continue
        try:
            with open(path, "rb") as file:
                return any(row.startswith(b"oom_kill ") and int(row[9:]) for row in file)
        except OSError:
            continue
    return False


def spawn(plan: records.KeeperPlan, command: records.Program, stdio: list[int]) -> tuple[int, int]:
    """Returns the pid, and a pipe that closes at exec or gives a SpawnError's arguments."""
    outcome, report = os.pipe()
    keeper = os.getpid()
    # The child must not hear a signal while it still has the keeper's handlers.
    signal.pthread_sigmask(signal.SIG_BLOCK, range(1, 32))
    try:
        pid = os.fork()
    except OSError:
        os.close(outcome)
        raise
    finally:
        if os.getpid() == keeper:
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            os.close(report)
    if pid:
        return pid, outcome
    failure: tuple[str, str, int | None] = (records.NO_START, "an internal error", None)
    try:
        _become(plan, command, stdio, keeper)
    except SpawnError as error:
        failure = error.args
    except OSError as error:
        failure = (records.NO_START, error.strerror or "", None)
    except (ValueError, OverflowError) as error:
        failure = (records.NO_START, str(error), None)
    finally:
        try:
            if command is plan:
                os.write(report, marshal.dumps(failure))
            else:
                os.write(2, command.arguments[0] + f": {failure[1]}\n".encode())
        finally:
            os._exit(failure[2] or 126)


def _become(
    plan: records.KeeperPlan, command: records.Program, stdio: list[int], keeper: int
) -> None:
    signal.set_wakeup_fd(-1)
    for number in range(1, 32):
        if number not in (signal.SIGKILL, signal.SIGSTOP):
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for target, descriptor in enumerate(stdio):
        os.dup2(descriptor, target)
    is_logged = command is plan and plan.attach_within is None
    if is_logged:
        # It stays in the keeper's session, by which it is found if the keeper is killed.
        os.setpgid(0, 0)
    else:
        os.setsid()
    if command.terminal:
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    if plan.own_cgroup:
        set_oom_score(0)
    for which, soft in plan.soft_limits:
        hard = resource.getrlimit(which)[1]
        within = hard == resource.RLIM_INFINITY or 0 <= soft <= hard
        resource.setrlimit(which, (soft if within else hard, hard))
    for limit in plan.limits:
        _set_limit(*limit)
    if plan.user:
        uid, gid, groups = plan.user
        # Opening /dev/stdout opens the pipe or terminal anew, which only its owner may do.
        for descriptor in (1, 2) if is_logged else (0, 1, 2):
            os.fchown(descriptor, uid, -1)
        login.set_login_uid(uid)
        os.setgroups(groups)
        os.setgid(gid)
        os.setuid(uid)
        if plan.own_cgroup:
            login.link_user_keyring()
    if plan.epoch is not None or plan.pause_after is not None:
        # It must not outlive what would end or pause it. Changing user clears this.
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        if os.getppid() != keeper:
            os._exit(1)
    os.umask(plan.umask)
    try:
        os.chdir(plan.workdir)
    except OSError as error:
        folder = plan.workdir.decode(errors="replace")[:200]
        raise SpawnError(records.NO_WORKDIR, f"{folder}: {error.strerror}", None) from None
    _execute(command.arguments, dict(plan.env + command.env))


def _set_limit(which: int, soft: int, hard: int, optional: bool) -> None:
    try:
        resource.setrlimit(which, (soft, hard))
    except (ValueError, OSError) as error:
        if not optional:
            raise SpawnError(records.NO_START, f"a ulimit cannot be set: {error}", None) from None
        most = resource.getrlimit(which)[1]
        resource.setrlimit(which, (most, most))


def _execute(arguments: tuple[bytes, ...], env: dict[bytes, bytes]) -> None:
    # os.execvpe imports a module, from a folder that the task's user may be unable to read.
    program = arguments[0]
    folders = [b""] if b"/" in program else env.get(b"PATH", b"").split(b":")
    failure = SpawnError(records.NO_COMMAND, "command not found", 127)
    for folder in folders:
        path = os.path.join(folder, program)
        try:
            os.execve(path, arguments, env)
        except OSError as error:
            if error.errno == errno.ENOEXEC and _is_text(path):
                # A script with no #! line, which a shell would run by itself.
                shell = b"/bin/bash" if os.path.exists("/bin/bash") else b"/bin/sh"
                os.execve(shell, (shell, path, *arguments[1:]), env)
            if isinstance(error, FileNotFoundError) and os.path.exists(path):
                failure = SpawnError(records.NO_COMMAND, "its interpreter was not found", 127)
            elif os.path.exists(path) or (b"/" in program and isinstance(error, PermissionError)):
                failure = SpawnError(records.NO_COMMAND, error.strerror, 126)
    raise failure


def _is_text(path: bytes) -> bool:
    with open(path, "rb", buffering=0) as file:
        return b"\0" not in file.read(80)
