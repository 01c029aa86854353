"""The hosts through which a cluster may be reached."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from nodeagent.client.members import ClusterMembers
from nodeagent.client.ssh_host import SshHost
from nodeagent.errors import Refusal
from nodeagent.ssh.config import SshTarget
from nodeagent.ssh.login_folder import login_folder, name_for
from nodeagent.ssh.shared_login import SharedLogin


@dataclass(frozen=True, slots=True)
class HostRoute:
    """One way to one host."""

    name: str
    target: SshTarget
    if_configured: bool = False
    """It counts only if the user's configuration says something of this host."""


class HostList:
    """The hosts that the user has named. The first of them says which cluster is meant."""

    def __init__(self, targets: Sequence[SshTarget], may_sudo: bool = False) -> None:
        """With `may_sudo`, a user to whom the agent's socket is closed reaches it as root."""
        self.targets, self.may_sudo = tuple(targets), may_sudo
        self.members: ClusterMembers | None = None
        """As last seen by this program."""
        self._login: SharedLogin | None = None

    def routes(self) -> list[HostRoute]:
        return [HostRoute(target.hostname or target.host, target) for target in self.targets]

    def is_usable(self, route: HostRoute) -> bool:
        return True

    def look_again(self) -> bool:
        """When none of the routes has served: whether there are others now."""
        return False

    def admit(self, host: SshHost, members: ClusterMembers) -> None:
        """Refuses a host of another cluster, and another user, as after an edit of an alias."""
        last, login = self._login or host.login, host.login
        # A host that is the only one may found, join or leave a cluster.
        if len(self.targets) > 1 or login.address != last.address:
            record = login_folder() / f"{name_for(self.targets)}.cluster"
            known = self.members
            if known is None and host.target != self.targets[0]:
                with contextlib.suppress(OSError, ValueError, KeyError):
                    known = ClusterMembers.from_json(json.loads(record.read_bytes()))
            require_member(host, members, known)
            if self.members is None:
                record.write_text(json.dumps(asdict(members)))
        # Another user could not read the job, and would make a second one with the same key.
        if (user := login.config.user) != last.config.user:
            message = f"On {host.name} you would be {user}, not {last.config.user}."
            raise Refusal("forbidden", message)
        self.members, self._login = members, login


def require_member(host: SshHost, members: ClusterMembers, of: ClusterMembers | None) -> None:
    if members.cluster is None:
        raise Refusal("no_cluster", f"{host.name} is in no cluster.")
    if of is not None and not members.is_of(of):
        raise Refusal("other_cluster", f"{host.name} is in another cluster than {of}.")
