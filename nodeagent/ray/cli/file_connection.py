"""A connection to the hosts of a cluster.yaml, which gets in wherever `up` does.

`up` needs only sudo of its `ssh_user`, and not the agent's group. So where the agent's socket is
closed to that user, a session under sudo leads to it, and the agent takes us for root. The login
is the one that other commands share, but they find nothing in it that leads that way.
"""

from collections.abc import Sequence

from nodeagent.client.members import ClusterMembers
from nodeagent.client.ssh_choice import HostChooser, HostList, HostRoute
from nodeagent.client.ssh_connection import SshConnection, _ProcessState
from nodeagent.client.ssh_host import SshHost
from nodeagent.ray.cli.rollout import hosts_of
from nodeagent.ray.file.mounts import find_key
from nodeagent.ray.file.reader import ClusterFile
from nodeagent.ssh.config import SshTarget
from nodeagent.ssh.session_relay import SessionRelay
from nodeagent.ssh.shared_login import LoginRules, SharedLogin

_SUDO = ("sudo", "-n")


def targets_of(file: ClusterFile) -> list[SshTarget]:
    """The head's comes first."""
    plan, key = file.plan, find_key(file)
    return [
        SshTarget(host, plan.user, key=key, proxy_command=plan.proxy_command)
        for host in hosts_of(plan)
    ]


class ClusterFileConnection(SshConnection):
    def __reduce__(self) -> tuple[object, ...]:
        return ClusterFileConnection, *super().__reduce__()[1:]

    @property
    def _state(self) -> _ProcessState:
        state = super()._state
        if not isinstance(state.chooser, _SudoChooser):
            state.chooser = _SudoChooser(self.hosts)
        return state


class _SudoChooser(HostChooser):
    def __init__(self, hosts: HostList) -> None:
        super().__init__(hosts, accept_new_hosts=False)

    def _try(
        self, route: HostRoute, rules: LoginRules, within: float
    ) -> tuple[SshHost, bool] | None:
        if route == self._route and self.current is not None:
            return super()._try(route, rules, within)
        host = _SudoHost(route.target, route.name)
        self._hosts.admit(host, members := host.check(rules, within))
        return host, members.quorum


class _SudoHost(SshHost):
    def _set_up(self, within: float) -> ClusterMembers:
        survey = self._survey()
        if survey.access == "closed":
            self._relay = SessionRelay(_SudoLogin(self.target), survey.path)
            self._lead_to(str(self._relay.path))
            if members := self._ask(within):
                return members
            if not self.login.run([*_SUDO, "true"]).returncode:
                raise self._no_agent(survey)
        return super()._set_up(within)


class _SudoLogin(SharedLogin):
    def session(self, command: Sequence[str]) -> list[str]:
        return super().session([*_SUDO, *command])
