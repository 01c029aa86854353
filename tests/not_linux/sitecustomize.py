"""With this folder on PYTHONPATH, a Python lacks what macOS lacks, and so do those that it starts.

It is no Mac: system calls, the file system and other programs are still Linux's.
"""

import errno
import fcntl
import os
import re
import resource
import select
import signal
import socket
import sys
import time
import tomllib
from pathlib import Path
from types import SimpleNamespace

LONGEST_SOCKET_PATH = 103
LINUX_ONLY = {
    os: r"""O_(PATH|TMPFILE|DIRECT|NOATIME|LARGEFILE|RSYNC) .*xattr XATTR_.* sched_[gs]etaffinity
        memfd_create MFD_.* eventfd.* EFD_.* pidfd_open P_PIDFD pipe2 fdatasync posix_fa.* splice
        POSIX_FADV.* copy_file_range getrandom [gs]etres[ug]id waitid unshare setns timerfd.*""",
    select: r"epoll EPOLL.* poll POLL.*",  # macOS's poll does not work on terminals.
    socket: r"""SO_(PEERCRED|PASSCRED|PEERSEC|BINDTODEVICE|MARK|PRIORITY|DOMAIN|PROTOCOL) MSG_MORE
        SOCK_(CLOEXEC|NONBLOCK) TCP_(KEEPIDLE|USER_TIMEOUT|CORK|QUICKACK|INFO|DEFER_ACCEPT)
        SCM_CREDENTIALS AF_(NETLINK|PACKET|VSOCK)""",
    signal: r"SIG(PWR|STKFLT|RTMIN|RTMAX|CLD|POLL) sigtimedwait sigwaitinfo pidfd_send_signal",
    time: r"CLOCK_(BOOTTIME|TAI)",
    fcntl: r"F_[GS]ETPIPE_SZ F_OFD_.* F_.*SEAL.* F_[GS]ETLEASE F_NOTIFY FICLONE.*",
    resource: r"prlimit RLIMIT_(MSGQUEUE|NICE|RTPRIO|RTTIME|SIGPENDING) RUSAGE_THREAD",
}  # fmt: skip
_MODULE_OF = {"prometheus-client": "prometheus_client"}


def libraries_for_linux():
    """Those that pip leaves out elsewhere."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    names = [re.match(r"[\w-]+", it)[0] for it in project["dependencies"] if "'linux'" in it]
    return [_MODULE_OF.get(name, name) for name in names]


def refuse_linux(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and not isinstance(arguments[0], int | None):
        if re.match(r"/(proc|sys)(/|$)", os.fsdecode(arguments[0])):
            raise FileNotFoundError(errno.ENOENT, "macOS has no such file", arguments[0])
    elif event in ("socket.bind", "socket.connect") and isinstance(arguments[1], str | bytes):
        name = os.fsencode(arguments[1])
        if len(name) > LONGEST_SOCKET_PATH or name.startswith((b"\0", b"/proc/")):
            raise OSError(errno.EINVAL, "macOS has no such socket", name)


def pretend():
    for module, patterns in LINUX_ONLY.items():
        for name in filter(re.compile("|".join(patterns.split())).fullmatch, dir(module)):
            delattr(module, name)
    for name in ("selectors", "subprocess", "tempfile"):  # They chose among what has now gone.
        sys.modules.pop(name, None)
    sys.modules.update(dict.fromkeys(libraries_for_linux()))
    sys.modules["_scproxy"] = SimpleNamespace(_get_proxy_settings=dict, _get_proxies=dict)
    sys.platform = "darwin"
    sys.addaudithook(refuse_linux)


if __name__ == "sitecustomize":
    pretend()
