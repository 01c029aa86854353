"""A connection to a cluster from a machine with no agent, through whichever host will do.

- A request goes only to a host that has just answered, so one that cannot be repeated is not
  sent into a dead tunnel. A change is sent again only if it is known not to have been made.
- While requests are open, the host is asked every few seconds, since a log may be silent for any
  time. If another host is chosen, those that can be repeated are cut off, to be sent there.
"""

import contextlib
import math
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from http.client import HTTPResponse
from typing import IO

from nodeagent.client.connection import (
    ANSWER_WITHIN,
    AgentConnection,
    AgentGone,
    Remark,
    is_repeatable,
)
from nodeagent.client.host_chooser import HostChooser
from nodeagent.client.host_list import HostList
from nodeagent.client.ssh_host import SshHost
from nodeagent.errors import Refusal
from nodeagent.ssh.config import SshTarget

CHECK_EVERY = 2.0
_TRIES = 3
_SMALL_BODY = 64 * 1024
_CUT_OFF = ("no_quorum", "no_cluster")
_DOUBTFUL = (*_CUT_OFF, "outcome_unknown")


class _ProcessState:
    """The child of a fork gets its own, since it has none of its parent's threads."""

    def __init__(self, chooser: HostChooser) -> None:
        self.chooser, self.choosing = chooser, threading.Lock()
        self.checked_at, self.might_ask = -math.inf, False
        self.failure: Refusal | None = None
        self.counting, self.open_requests, self.is_watched = threading.Lock(), 0, False


class SshConnection(AgentConnection):
    """Its `path`, which messages show, is the name of the host in use."""

    is_remote = True

    def __init__(
        self,
        targets: Sequence[SshTarget] | HostList,
        accept_new_hosts: bool = False,
        remark: Remark | None = None,
    ) -> None:
        """It logs in when first used. `remark` is told when it turns to another host."""
        self.hosts = targets if isinstance(targets, HostList) else HostList(targets)
        super().__init__(self.hosts.targets[0].host)
        self._accept_new_hosts, self._remark = accept_new_hosts, remark
        self._states: dict[int, _ProcessState] = {}

    def __reduce__(self) -> tuple[object, ...]:
        arguments = (self.hosts, self._accept_new_hosts, self._remark)
        return SshConnection, arguments, {"_reached": self._reached}

    @property
    def names_one_host(self) -> bool:
        """Whether the user has said which host is to answer."""
        return type(self.hosts) is HostList and len(self.hosts.targets) == 1

    def close(self) -> None:
        """The login stays, for other programs."""
        super().close()
        if host := self._state.chooser.current:
            host.repeatable.close()
            host.once.close()

    def locate(self) -> str:
        return self.host().local

    def host(self, may_ask: bool = True) -> SshHost:
        """One that has answered just now."""
        state = self._state
        with state.choosing:
            self._require_open()
            # A clock that counts a laptop's sleep.
            is_fresh = 0 <= time.time() - state.checked_at < CHECK_EVERY
            if not is_fresh or (state.failure and may_ask and not state.might_ask):
                try:
                    self.path, state.failure = state.chooser.choose(may_ask).name, None
                except Refusal as refusal:
                    state.failure = refusal
                except OSError as error:
                    message = f"Cannot keep an SSH login in {error.filename}: {error.strerror}."
                    state.failure = Refusal("ssh_failed", message)
                state.checked_at, state.might_ask = time.time(), may_ask
            if failure := state.failure:
                raise type(failure)(failure.code, failure.message, **failure.details)
            assert state.chooser.current is not None
            self._reached = True
            return state.chooser.current

    @contextlib.contextmanager
    def open(
        self,
        method: str,
        target: str,
        body: bytes | IO[bytes] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = ANSWER_WITHIN,
    ) -> Iterator[HTTPResponse]:
        is_large = body is not None and (not isinstance(body, bytes) or len(body) > _SMALL_BODY)
        with self._watching(), contextlib.ExitStack() as stack:
            host = self.host()
            for tries_left in reversed(range(_TRIES if isinstance(body, bytes | None) else 1)):
                tunnel = host.repeatable if is_repeatable(method, headers) else host.once
                try:
                    with contextlib.ExitStack() as attempt:
                        attempt.enter_context(self._doubting(host))
                        if is_large:
                            attempt.enter_context(host.sending_a_large_body())
                        request = tunnel.open(method, target, body, headers, timeout)
                        response = attempt.enter_context(request)
                        stack.push(attempt.pop_all())
                        break
                except Refusal as refusal:
                    if not (tries_left and (instead := self._instead_of(host, method, refusal))):
                        raise
                    host = instead
            yield response

    def _instead_of(self, host: SshHost, method: str, refusal: Refusal) -> SshHost | None:
        """Where to send the request again. Of a change that may have arrived, its caller hears."""
        if refusal.code == "no_agent" or (refusal.code == "agent_lost" and method == "GET"):
            return self.host()
        is_untouched = method == "GET" or refusal.code == "no_quorum"
        if refusal.code in _CUT_OFF and is_untouched and not self.names_one_host:
            return None if (other := self.host()) is host else other
        return None

    @property
    def _state(self) -> _ProcessState:
        if (pid := os.getpid()) not in self._states:
            chooser = HostChooser(
                self.hosts, self._accept_new_hosts, self._remark or (lambda text: None)
            )
            self._states.setdefault(pid, _ProcessState(chooser))
        return self._states[pid]

    @contextlib.contextmanager
    def _doubting(self, host: SshHost) -> Iterator[None]:
        """After a failure that may be the host's, the next request checks it first."""
        try:
            yield
        except Refusal as refusal:
            state = self._state
            is_hosts = isinstance(refusal, AgentGone) or refusal.code in _DOUBTFUL
            if is_hosts and host is state.chooser.current and state.failure is None:
                state.checked_at = -math.inf
            raise

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        state = self._state
        with state.counting:
            state.open_requests += 1
            if not state.is_watched and not self.names_one_host:
                state.is_watched = True
                threading.Thread(target=self._watch, args=(state,), daemon=True).start()
        try:
            yield
        finally:
            with state.counting:
                state.open_requests -= 1

    def _watch(self, state: _ProcessState) -> None:
        while True:
            time.sleep(CHECK_EVERY)
            with state.counting:
                if self._closed or not state.open_requests:
                    state.is_watched = False
                    return
            with contextlib.suppress(Refusal):  # With no better host, the requests stay.
                self.host(may_ask=False)
