"""Asking a cloud's running instances about their cluster. It changes nothing."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from nodeagent.ctl.progress import StepState
from nodeagent.provision.installer import Installer
from nodeagent.provision.relayed import FailoverConnection
from nodeagent.ray.cli.report import Failure
from nodeagent.ray.launcher.group import POLL_EVERY, ClusterMember, HostGroup, LogIn, Logins


@dataclass(slots=True)
class ClusterSurvey:
    members: list[ClusterMember] = field(default_factory=list)
    """The hosts that have said that they are in a cluster."""
    with_quorum: ClusterMember | None = None
    failures: list[Failure] = field(default_factory=list)
    unreached: list[Failure] = field(default_factory=list)
    """Those of `failures` in which the login failed."""

    def connection(self) -> FailoverConnection:
        ordered = sorted(self.members, key=lambda member: member is not self.with_quorum)
        return FailoverConnection([member.client for member in ordered])


def survey_hosts(logins: Logins, hosts: Sequence[str], log_in: LogIn) -> ClusterSurvey:
    """It ends with the first host that has quorum, which speaks for all."""
    found, group, reached = ClusterSurvey(), HostGroup(logins, hosts, log_in), set[str]()

    def ask(host: str, installer: Installer) -> None:
        reached.add(host)
        if member := group.ask_agent(host, installer):
            has_quorum = member.status["quorum"]
            group.show(host, StepState.READY, "answers" if has_quorum else "has no quorum")
            found.members.append(member)
            if has_quorum and found.with_quorum is None:
                found.with_quorum = member

    group.start_on_each(ask)
    while group.busy() and found.with_quorum is None:
        time.sleep(POLL_EVERY)
    group.hide()
    found.failures = list(group.failures().values())
    found.unreached = [failure for failure in found.failures if failure.host not in reached]
    return found
