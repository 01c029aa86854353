"""Choosing the host through which a cluster is reached. One thread at a time does it.

- A host is left only for a better one: it has failed, or it has no quorum and another has.
- A host of another cluster is never used.
- Hosts that have failed are tried last, also by later commands, so a dead one costs one wait.
- Only a program's first login may start with a question. Later ones ask only when no host will
  do without.
"""

import contextlib
import json
import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from nodeagent.client.connection import ANSWER_WITHIN, AgentGone
from nodeagent.client.members import ClusterMembers
from nodeagent.client.ssh_host import SshHost
from nodeagent.errors import Refusal
from nodeagent.ssh.config import SshTarget
from nodeagent.ssh.login_folder import login_folder, name_for
from nodeagent.ssh.shared_login import LoginRules

CHECK_WITHIN = 5
"""For a connection, and for an agent's answer, if there are other hosts to try."""
SEARCH_WITHIN = 30.0
SEARCH_FOR_QUORUM_EVERY = 10.0
ASK_AGAIN_AFTER = 60.0
MAX_REFUSED_LOGINS = 3
"""In one search. More could get the user's address banned."""
_WANTS_AN_ANSWER = ("key_refused", "host_key_unknown")
_LASTING = (
    *_WANTS_AN_ANSWER,
    *("host_key_changed", "host_key_refused", "ssh_config", "forbidden", "no_forwarding"),
    *("not_an_agent", "other_cluster", "no_cluster"),
)
_NO_NETWORK = ("no_route", "ssh_lost", "ssh_failed")
_MOST_SHOWN = 4


@dataclass(frozen=True, slots=True)
class HostRoute:
    """One way to one host."""

    name: str
    target: SshTarget
    if_configured: bool = False
    """It counts only if the user's configuration says something of this host."""


class HostList:
    """The hosts that the user has named. The first of them says which cluster is meant."""

    def __init__(self, targets: Sequence[SshTarget]) -> None:
        self.targets = tuple(targets)
        self.members: ClusterMembers | None = None
        """As last seen by this program."""

    def routes(self) -> list[HostRoute]:
        return [HostRoute(target.hostname or target.host, target) for target in self.targets]

    def is_usable(self, route: HostRoute) -> bool:
        return True

    def admit(self, host: SshHost, members: ClusterMembers) -> None:
        """Refuses a host of another cluster."""
        if len(self.targets) > 1:
            record = login_folder() / f"{name_for(self.targets)}.cluster"
            known = self.members
            if known is None and host.target != self.targets[0]:
                with contextlib.suppress(OSError, ValueError, KeyError):
                    known = ClusterMembers.from_json(json.loads(record.read_bytes()))
            require_member(host, members, known)
            if self.members is None:
                record.write_text(json.dumps(asdict(members)))
        self.members = members


def require_member(host: SshHost, members: ClusterMembers, of: ClusterMembers | None) -> None:
    if members.cluster is None:
        raise Refusal("no_cluster", f"{host.name} is in no cluster.")
    if of is not None and not members.is_of(of):
        raise Refusal("other_cluster", f"{host.name} is in another cluster than {of}.")


class HostChooser:
    def __init__(self, hosts: HostList, accept_new_hosts: bool) -> None:
        self.current: SshHost | None = None
        self._hosts, self._accept_new_hosts = hosts, accept_new_hosts
        self._route: HostRoute | None = None
        self._lasting: dict[HostRoute, tuple[float, Refusal]] = {}

    def choose(self, may_ask: bool) -> SshHost:
        """Raises AgentGone if trying again may help, or else the Refusal that will last."""
        routes = self._in_order()
        is_first = self.current is None and not self._hosts.members
        failures: dict[HostRoute, Refusal] = {}
        if chosen := self._search(routes, may_ask and is_first, failures):
            return chosen
        if may_ask and not is_first:
            wanting = [it for it, why in failures.items() if why.code in _WANTS_AN_ANSWER]
            if chosen := self._search(wanting, True, failures, again=True):
                return chosen
        raise _all_failed(failures)

    def _in_order(self) -> list[HostRoute]:
        routes = self._hosts.routes()
        if len(routes) > 1:
            marks = {path.name for path in login_folder().iterdir()}
            routes.sort(key=lambda it: _time_of(_mark(it)) if _mark_name(it) in marks else 0)
        return list(dict.fromkeys([self._route, *routes])) if self._route else routes

    def _search(
        self,
        routes: list[HostRoute],
        may_ask: bool,
        failures: dict[HostRoute, Refusal],
        again: bool = False,
    ) -> SshHost | None:
        is_alone = len(self._hosts.routes()) == 1
        give_up_at, refused = time.monotonic() + SEARCH_WITHIN, 0
        without_quorum: list[tuple[HostRoute, SshHost]] = []
        for route in routes:
            if time.monotonic() > give_up_at or refused >= (
                1 if may_ask and again else MAX_REFUSED_LOGINS
            ):
                break
            failed_at, why = self._lasting.get(route, (-math.inf, None))
            if why and time.monotonic() < failed_at + ASK_AGAIN_AFTER and not again:
                failures[route] = why
                continue
            # Trust in a new key is given for the hosts that the user has named, and for no others.
            accept = self._accept_new_hosts and route.target in self._hosts.targets
            rules = LoginRules(
                may_ask and not without_quorum, accept, None if is_alone else CHECK_WITHIN
            )
            try:
                if not (
                    found := self._try(route, rules, ANSWER_WITHIN if is_alone else CHECK_WITHIN)
                ):
                    continue
            except Refusal as refusal:
                failures[route] = refusal
                refused += refusal.code == "key_refused"
                if refusal.code in _LASTING and self.current is not None:
                    self._lasting[route] = time.monotonic(), refusal
                _mark(route).touch()
                continue
            host, has_quorum = found
            if has_quorum or is_alone:
                for passed_over, _ in without_quorum:
                    _mark(passed_over).touch()
                return self._settle(route, host)
            if not without_quorum:
                if time.time() - _time_of(self._searched) < SEARCH_FOR_QUORUM_EVERY:
                    return self._settle(route, host)
                give_up_at = min(give_up_at, time.monotonic() + CHECK_WITHIN)
            without_quorum.append((route, host))
        if without_quorum:
            self._searched.touch()
            return self._settle(*without_quorum[0])
        return None

    @property
    def _searched(self) -> Path:
        """Its time is when no host was last found to have quorum."""
        return login_folder() / f"{name_for(self._hosts.targets)}.searched"

    def _try(
        self, route: HostRoute, rules: LoginRules, within: float
    ) -> tuple[SshHost, bool] | None:
        """Gives whether it has quorum, or None if there is no such route."""
        if route == self._route and self.current is not None:
            host = self.current
        elif self._hosts.is_usable(route):
            host = SshHost(route.target, route.name)
        else:
            _mark(route).touch()
            return None
        asked_at = time.monotonic()
        try:
            members = host.check(rules, within)
        except AgentGone as gone:
            if gone.code == "agent_silent" and host.heard_at > asked_at:
                return host, True
            raise
        self._hosts.admit(host, members)
        return host, members.quorum

    def _settle(self, route: HostRoute, host: SshHost) -> SshHost:
        _mark(route).unlink(missing_ok=True)
        if self.current is not None and self.current is not host:
            self.current.repeatable.close()
        self._route, self.current = route, host
        return host


def _mark_name(route: HostRoute) -> str:
    return f"{name_for(route)}.failed"


def _mark(route: HostRoute) -> Path:
    """Its time is when the route last failed."""
    return login_folder() / _mark_name(route)


def _time_of(path: Path) -> float:
    with contextlib.suppress(OSError):
        return path.stat().st_mtime
    return 0.0


def _all_failed(failures: dict[HostRoute, Refusal]) -> Refusal:
    """One line for each host. Of several routes to one, that which got furthest says most."""
    by_host: dict[str, Refusal] = {}
    for route, why in failures.items():
        if route.name not in by_host or (
            by_host[route.name].code in _NO_NETWORK and why.code not in _NO_NETWORK
        ):
            by_host[route.name] = why
    causes = sorted(by_host.values(), key=lambda why: why.code in _NO_NETWORK)
    lines = [why.message for why in causes[:_MOST_SHOWN]]
    if len(causes) > _MOST_SHOWN:
        lines.append(f"{len(causes) - _MOST_SHOWN} more failed too.")
    message = "\n  ".join(
        ["No host of the cluster can be used.", *lines] if len(lines) != 1 else lines
    )
    if causes and all(why.code in _LASTING for why in causes):
        return Refusal(causes[0].code, message)
    if all(why.code in _NO_NETWORK for why in causes if why.code not in _LASTING):
        return AgentGone("no_agent", message, offline="")
    return AgentGone("no_agent", message)


def forget_failures() -> None:
    for mark in login_folder().glob("*.failed"):
        mark.unlink(missing_ok=True)
