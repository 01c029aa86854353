"""The proxy's start: it takes what it needs of the state folder, and then gives up root."""

import asyncio
import contextlib
import ctypes
import encodings.idna  # noqa: F401  (sockets import it at their first use)
import errno
import fcntl
import os
import socket

from nodeagent.expose.proxy.messages import CONTROL, LOCK, ORDERS, ProxyOrders, orders_in
from nodeagent.expose.proxy.server import ProxyServer
from nodeagent.forwarding.listening import allow_most_connections

NOBODY = 65534
_PR_SET_KEEPCAPS, _PR_SET_NO_NEW_PRIVS = 8, 38
_CAPABILITY_VERSION_3, _NET_BIND_SERVICE = 0x20080522, 1 << 10


def start(folder: str, fork: bool) -> None:
    """Returns at once if a proxy runs already, or if this host has left its cluster."""
    try:
        os.chdir(folder)
        lock = os.open(LOCK, os.O_RDWR)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (FileNotFoundError, BlockingIOError):
        return
    with contextlib.suppress(FileNotFoundError):
        os.unlink(CONTROL)
    control = socket.create_server(CONTROL, family=socket.AF_UNIX)
    orders = ProxyOrders()
    with contextlib.suppress(OSError, ValueError), open(ORDERS, "rb") as file:
        orders = orders_in(file.read())
    os.chdir("/")
    files = allow_most_connections()
    _give_up_root()
    if fork and os.fork():
        os._exit(0)
    asyncio.run(ProxyServer(orders, files).run(control, lambda: os.fstat(lock).st_nlink > 0))


def _give_up_root() -> None:
    """It keeps only the right to listen below 1024, since an admin may expose such a port later."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    if os.geteuid():
        return
    libc.prctl(_PR_SET_KEEPCAPS, 1, 0, 0, 0)
    try:
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    except OSError as error:
        # Root of a user namespace may have no other user to become.
        if error.errno not in (errno.EINVAL, errno.EPERM):
            raise
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    for kept in (_NET_BIND_SERVICE, 0):
        if libc.capset(header, (ctypes.c_uint32 * 6)(kept, kept)) == 0:
            return
    raise OSError(ctypes.get_errno(), "the proxy cannot give up its capabilities")
