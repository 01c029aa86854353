"""Choosing the host through which a cluster is reached. One thread at a time does it.

- A host is left only for a better one: it has failed, or it has no quorum and another has.
- A host of another cluster is never used.
- Routes that have failed are tried last, also by later commands, so a dead host costs one wait.
- Only a program's first login may start with a question. Later ones ask only when no host will
  do without.
"""

import contextlib
import math
import time
from dataclasses import dataclass, field
from pathlib import Path

from nodeagent.client.connection import ANSWER_WITHIN, AgentGone, Remark
from nodeagent.client.host_list import HostList, HostRoute
from nodeagent.client.ssh_host import SshHost
from nodeagent.errors import Refusal
from nodeagent.ssh.errors import HostError
from nodeagent.ssh.login_folder import login_folder, name_for
from nodeagent.ssh.shared_login import LoginRules, can_ask

CHECK_WITHIN = 5
"""For a connection, and for an agent's answer, if there are other hosts to try."""
SEARCH_WITHIN = 30.0
MIN_HOSTS_TRIED = 3
"""However long each takes to fail."""
SEARCH_FOR_QUORUM_EVERY = 10.0
TRY_REFUSING_HOST_AFTER = 60.0
MAX_REFUSING_HOSTS = 3
"""In one search. More failed logins could get the user's address banned."""
_WANTS_AN_ANSWER = ("key_refused", "host_key_unknown")
_LASTING = (
    *_WANTS_AN_ANSWER,
    *("host_key_changed", "host_key_refused", "ssh_config", "forbidden", "no_forwarding"),
    *("not_an_agent", "other_cluster", "no_cluster"),
)
_NO_NETWORK = ("no_route", "ssh_lost", "ssh_failed")
_MOST_SHOWN = 4


@dataclass(slots=True)
class _Search:
    may_ask: bool
    give_up_at: float = field(default_factory=lambda: time.monotonic() + SEARCH_WITHIN)
    failures: dict[HostRoute, Refusal] = field(default_factory=dict)
    without_quorum: dict[HostRoute, SshHost] = field(default_factory=dict)
    judged: set[str] = field(default_factory=set)
    """Hosts that were reached, so that another route to one would change nothing."""
    dead_ends: set[tuple[object, ...]] = field(default_factory=set)
    refusing: set[str] = field(default_factory=set)

    def is_over(self) -> bool:
        if len(self.refusing) >= MAX_REFUSING_HOSTS:
            return True
        has_tried_enough = len({route.name for route in self.failures}) >= MIN_HOSTS_TRIED
        return time.monotonic() > self.give_up_at and (
            has_tried_enough or bool(self.without_quorum)
        )


class HostChooser:
    def __init__(self, hosts: HostList, accept_new_hosts: bool, remark: Remark) -> None:
        self.current: SshHost | None = None
        self._hosts, self._accept_new_hosts, self._remark = hosts, accept_new_hosts, remark
        self._route: HostRoute | None = None
        self._refusals: dict[HostRoute, tuple[float, Refusal]] = {}
        self._is_alone = False

    def choose(self, may_ask: bool) -> SshHost:
        """Raises AgentGone if trying again may help, or else the Refusal that will last."""
        return self._choose(may_ask, may_look_again=True)

    def _choose(self, may_ask: bool, may_look_again: bool) -> SshHost:
        routes = self._in_order()
        self._is_alone = len({route.name for route in routes}) == 1
        is_first = self._hosts.members is None
        if chosen := self._search(routes, search := _Search(may_ask and is_first)):
            return chosen
        wanting = [it for it, why in search.failures.items() if why.code in _WANTS_AN_ANSWER]
        if wanting and may_ask and not is_first and can_ask():
            del self._refusals[wanting[0]]
            if chosen := self._search(wanting[:1], _Search(True, failures=search.failures)):
                return chosen
        if may_look_again and self._hosts.look_again():
            return self._choose(may_ask, may_look_again=False)
        raise _all_failed(search.failures)

    def _in_order(self) -> list[HostRoute]:
        routes = self._hosts.routes()
        if len(routes) > 1:
            folder = login_folder()
            failed_at = {mark.name: _time_of(mark) for mark in folder.glob("*.failed")}
            routes.sort(key=lambda route: failed_at.get(_mark_name(route), 0.0))
        return list(dict.fromkeys([self._route, *routes])) if self._route else routes

    def _search(self, routes: list[HostRoute], search: _Search) -> SshHost | None:
        for route in routes:
            if search.is_over():
                break
            if route.name not in search.judged and (host := self._try(route, search)):
                return self._settle(route, host, search)
        if not search.without_quorum:
            return None
        self._searched.touch()
        route, host = next(iter(search.without_quorum.items()))
        return self._settle(route, host, _Search(False, failures=search.failures))

    def _try(self, route: HostRoute, search: _Search) -> SshHost | None:
        """The host, if the search is to end with it."""
        refused_at, why = self._refusals.get(route, (-math.inf, None))
        if why and time.monotonic() < refused_at + TRY_REFUSING_HOST_AFTER:
            self._note(route, why, search)
            return None
        host = None
        try:
            if route == self._route:
                host = self.current
            elif self._hosts.is_usable(route):
                host = SshHost(route.target, route.name, self._hosts.may_sudo)
            if host is None or host.login.address in search.dead_ends:
                _mark(route).touch()
                return None
            has_quorum = self._check(host, search)
        except Refusal as refusal:
            if refusal.code == "no_route" and host is not None:
                search.dead_ends.add(host.login.address)
            if refusal.code in _LASTING and self._hosts.members is not None:
                self._refusals[route] = time.monotonic(), refusal
            self._note(route, refusal, search)
            _mark(route).touch()
            return None
        if has_quorum or self._is_alone:
            return host
        if not search.without_quorum:
            if 0 <= time.time() - _time_of(self._searched) < SEARCH_FOR_QUORUM_EVERY:
                return host
            search.give_up_at, search.may_ask = time.monotonic() + CHECK_WITHIN, False
        search.without_quorum[route] = host
        search.judged.add(route.name)
        return None

    def _check(self, host: SshHost, search: _Search) -> bool:
        """Whether it has quorum."""
        # Trust in a new key is given for the hosts that the user has named, and for no others.
        accept = self._accept_new_hosts and host.target in self._hosts.targets
        rules = LoginRules(search.may_ask, accept, None if self._is_alone else CHECK_WITHIN)
        asked_at = time.monotonic()
        try:
            members = host.check(rules, ANSWER_WITHIN if self._is_alone else CHECK_WITHIN)
        except AgentGone as gone:
            if gone.code == "agent_silent" and host.is_transferring(asked_at + CHECK_WITHIN / 2):
                return True
            raise
        self._hosts.admit(host, members)
        return members.quorum

    def _note(self, route: HostRoute, why: Refusal, search: _Search) -> None:
        search.failures[route] = why
        if why.code == "key_refused":
            search.refusing.add(route.name)
        # A name that leads into another cluster may be another machine's, here.
        elif not isinstance(why, HostError) and why.code != "other_cluster":
            search.judged.add(route.name)

    def _settle(self, route: HostRoute, host: SshHost, search: _Search) -> SshHost:
        _mark(route).unlink(missing_ok=True)
        for passed_over in search.without_quorum:
            _mark(passed_over).touch()
        if self.current is not None and self.current is not host:
            self.current.repeatable.close()
        causes = [f"{passed_over.name} has no quorum." for passed_over in search.without_quorum]
        causes += [why.message for why in _by_host(search.failures, but=route.name)]
        if causes and self.current is not host:
            self._remark(f"nodeagent: {causes[0]} Using {host.name}.")
        self._route, self.current = route, host
        return host

    @property
    def _searched(self) -> Path:
        """Its time is when no host was last found to have quorum."""
        return login_folder() / f"{name_for(self._hosts.targets)}.searched"


def forget_failures() -> None:
    for mark in login_folder().glob("*.failed"):
        mark.unlink(missing_ok=True)


def _mark_name(route: HostRoute) -> str:
    return f"{name_for(route)}.failed"


def _mark(route: HostRoute) -> Path:
    """Its time is when the route last failed."""
    return login_folder() / _mark_name(route)


def _time_of(path: Path) -> float:
    with contextlib.suppress(OSError):
        return path.stat().st_mtime
    return 0.0


def _by_host(failures: dict[HostRoute, Refusal], but: str = "") -> list[Refusal]:
    """Of several routes to one host, that which got through the network says most."""
    causes: dict[str, Refusal] = {}
    for route, why in failures.items():
        if causes.setdefault(route.name, why).code in _NO_NETWORK and why.code not in _NO_NETWORK:
            causes[route.name] = why
    return [why for name, why in causes.items() if name != but]


def _all_failed(failures: dict[HostRoute, Refusal]) -> Refusal:
    causes = sorted(_by_host(failures), key=lambda why: why.code in _NO_NETWORK)
    lines = [why.message for why in causes[:_MOST_SHOWN]]
    if len(causes) > _MOST_SHOWN:
        lines.append(f"{len(causes) - _MOST_SHOWN} more failed too.")
    if len(lines) != 1:
        lines.insert(0, "No host of the cluster can be used.")
    message = "\n  ".join(lines)
    passing = [why for why in causes if why.code not in _LASTING]
    if causes and not passing:
        return Refusal(causes[0].code, message)
    if all(why.code in _NO_NETWORK for why in passing):
        return AgentGone("no_agent", message, offline="")
    return AgentGone("no_agent", message)
