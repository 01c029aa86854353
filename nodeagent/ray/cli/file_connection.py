"""A connection to the hosts of a cluster.yaml, which gets in wherever `up` does.

`up` needs only sudo of its `ssh_user`, and not the agent's group. So where the agent's socket is
closed to that user, a session under sudo leads to it, and the agent takes us for root. The login
is the one that other commands share, but they find nothing in it that leads that way.
"""

from collections.abc import Sequence

from nodeagent.client.host_chooser import HostChooser, _Search
from nodeagent.client.members import ClusterMembers
from nodeagent.client.ssh_connection import SshConnection, _ProcessState
from nodeagent.client.ssh_host import SshHost
from nodeagent.ssh.session_relay import SessionRelay
from nodeagent.ssh.shared_login import SharedLogin

_SUDO = ("sudo", "-n")


class ClusterFileConnection(SshConnection):
    def __reduce__(self) -> tuple[object, ...]:
        return ClusterFileConnection, *super().__reduce__()[1:]

    @property
    def _state(self) -> _ProcessState:
        state = super()._state
        state.chooser.__class__ = _SudoChooser
        return state


class _SudoChooser(HostChooser):
    def _check(self, host: SshHost, search: _Search) -> bool:
        host.__class__ = _SudoHost
        return super()._check(host, search)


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
