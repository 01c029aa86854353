"""Logging in to a host, through its jump hosts or proxy command, and saying why that failed."""

import asyncio
import os
import socket
import tempfile
import threading
from pathlib import Path
from typing import Any

import asyncssh
from asyncssh import SSHClientConnection, SSHKey

from nodeagent.ctl.progress import ProgressDisplay
from nodeagent.ray.launcher.config import Destination, destination_of
from nodeagent.ray.launcher.fault import HostFault
from nodeagent.ray.launcher.keyring import Keyring, Offer
from nodeagent.ray.launcher.known_hosts import Known, KnownHosts
from nodeagent.ray.launcher.loop import Loop
from nodeagent.ray.launcher.questions import Questions

# A key in the SSH agent may wait for a touch.
LOG_IN_WITHIN = 60.0
KEEPALIVE_EVERY = 4.0
KEEPALIVES_MISSED = 4
MAX_JUMPS = 8


class _Visit(asyncssh.SSHClient):
    """One try at logging in."""

    def __init__(self, known: Known) -> None:
        self.known = known
        self.stranger: SSHKey | None = None
        self.answered = False

    def validate_host_public_key(self, host: str, addr: str, port: int, key: SSHKey) -> bool:
        self.answered, self.stranger = True, None if self.known.trusts(key) else key
        return self.stranger is None

    def validate_host_ca_key(self, host: str, addr: str, port: int, key: SSHKey) -> bool:
        self.answered = True
        return key in self.known.authorities


class Dialer:
    def __init__(self, board: ProgressDisplay, accept_new: bool) -> None:
        self.loop, self.questions = Loop(), Questions(board)
        self._known_hosts = KnownHosts(accept_new, self.questions, board)
        self._keyring = Keyring(self.loop, self.questions)
        self._turns: dict[tuple[str, ...], threading.Lock] = {}
        self._jumps: dict[tuple[str, ...], SSHClientConnection | HostFault] = {}

    def dial(self, destination: Destination) -> SSHClientConnection:
        """Raises HostFault."""
        return self._log_in(destination, self._through(destination.jumps, ()))

    def _through(
        self, jumps: tuple[str, ...], beyond: tuple[str, ...]
    ) -> SSHClientConnection | None:
        """All hosts share one login to a jump host, which would turn away a hundred at once."""
        if not jumps:
            return None
        if jumps[-1] in beyond or len(beyond) >= MAX_JUMPS:
            raise HostFault("ssh_config", f"ProxyJump leads in a circle, through {jumps[-1]}.")
        with self._turns.setdefault(jumps, threading.Lock()):
            if jumps not in self._jumps:
                try:
                    hop = destination_of(f"ssh://{jumps[-1].removeprefix('ssh://')}")
                    tunnel = self._through(jumps[:-1] or hop.jumps, (*beyond, jumps[-1]))
                    self._jumps[jumps] = self._log_in(hop, tunnel)
                except HostFault as fault:
                    fault.message = f"The jump host {jumps[-1]} failed. {fault.message}"
                    self._jumps[jumps] = fault
        if isinstance(outcome := self._jumps[jumps], HostFault):
            raise outcome
        return outcome

    def _log_in(self, to: Destination, tunnel: SSHClientConnection | None) -> SSHClientConnection:
        while True:
            visit, offer = _Visit(self._known_hosts.about(to)), self._keyring.offer(to)
            with tempfile.NamedTemporaryFile() as complaints:
                try:
                    return self.loop.wait(_connect(to, tunnel, visit, offer, complaints.name))
                except (OSError, asyncssh.Error, UnicodeError) as error:
                    if visit.stranger is not None:
                        self._known_hosts.admit(to, visit.stranger)
                    elif not (_is_refusal(error) and self._keyring.unlock(to, offer)):
                        output = Path(complaints.name).read_bytes()
                        raise HostFault(*_explain(error, to, visit, offer), output) from None


async def _connect(
    to: Destination,
    tunnel: SSHClientConnection | None,
    visit: _Visit,
    offer: Offer,
    complaints: str,
) -> SSHClientConnection:
    way: dict[str, Any] = {"tunnel": tunnel} if tunnel else {}
    if to.proxy_command and not tunnel:
        # asyncssh would take what the command writes to standard error for the host's words.
        # It also takes the closing of that pipe for a hang-up, so the shell stays and holds it.
        script = f'exec 3>&2 2>"$0"\n{to.proxy_command}\nexit'
        way = {"proxy_command": ["/bin/sh", "-c", script, complaints]}
    logging_in = asyncio.ensure_future(
        asyncssh.connect(
            to.hostname,
            to.port,
            config=[os.devnull],
            username=to.user,
            client_factory=lambda: visit,
            known_hosts=([], [], visit.known.revoked),
            host_key_alias=to.key_alias,
            server_host_key_algs=visit.known.algorithms(),
            x509_trusted_certs=None,
            client_keys=offer.pairs or None,
            preferred_auth="publickey",
            gss_host=None,
            agent_path=None,
            agent_forwarding=False,
            keepalive_interval=KEEPALIVE_EVERY,
            keepalive_count_max=KEEPALIVES_MISSED,
            **way,
        )
    )
    await asyncio.wait([logging_in], timeout=to.connect_within)
    async with asyncio.timeout(LOG_IN_WITHIN if visit.answered else 0):
        return await logging_in


def _is_refusal(error: Exception) -> bool:
    return isinstance(error, asyncssh.PermissionDenied) or "authentication failures" in str(error)


def _explain(error: Exception, to: Destination, visit: _Visit, offer: Offer) -> tuple[str, str]:
    if _is_refusal(error):
        return "key_refused", f"The host refused to let {to.user} in: {offer.describe()}."
    if isinstance(error, asyncssh.HostKeyNotVerifiable):
        return "host_key_refused", "Its host key is revoked, or its certificate is not valid."
    if isinstance(error, socket.gaierror | UnicodeError):
        return "no_route", f"The name {to.hostname} does not resolve."
    if isinstance(error, TimeoutError) and visit.answered:
        return "ssh_failed", f"The login did not finish within {LOG_IN_WITHIN:g} s."
    way = (
        " through the proxy command"
        if to.proxy_command
        else " through the jump host" * bool(to.jumps)
    )
    if isinstance(error, TimeoutError):
        cause = f"no answer within {to.connect_within:g} s"
    elif isinstance(error, OSError) and error.errno:
        cause = os.strerror(error.errno)
    else:
        cause = str(error)
    code = "ssh_failed" if visit.answered else "no_route"
    return code, f"Cannot reach SSH on port {to.port}{way}: {cause.rstrip('.')}."
