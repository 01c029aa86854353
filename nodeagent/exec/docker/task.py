"""What the making of a container needs from whoever asks for it: an attempt, or a host service."""

from typing import Protocol

from nodeagent.errors import Reason
from nodeagent.exec.host import HostSettings
from nodeagent.exec.lookups import Lookups
from nodeagent.exec.threads import Threads
from nodeagent.model.launch import Assignment, Launch


class HostAccess(Protocol):
    """As in `ExecContext`."""

    host: HostSettings
    disk: Threads
    slow: Threads
    lookups: Lookups


class ContainerTask(Protocol):
    assignment: Assignment
    launch: Launch
    host: str

    @property
    def context(self) -> HostAccess: ...

    def waiting(self, reason: Reason | None) -> None: ...
