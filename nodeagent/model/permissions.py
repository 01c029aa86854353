"""Who may do what. Every route and every ledger command names one of these permissions.

Root and the agent's own user are admins. What a task may do on its host is for the kernel and
`exec/` to hold, and is not decided here.
"""

import enum
from collections.abc import Collection
from dataclasses import dataclass

from nodeagent.errors import Refusal
from nodeagent.model.launch import Owner


class Who(enum.Enum):
    ANYONE = enum.auto()
    """Whoever may open the agent's socket."""
    OWNER = enum.auto()
    """The job's owner, or an admin. It is checked where the job is found."""
    ADMIN = enum.auto()
    LEADER = enum.auto()
    """No one can ask for it. The leader proposes it of its own accord."""


@dataclass(frozen=True, slots=True)
class Permission:
    who: Who
    action: str = ""
    """Ends the sentence that refuses it."""

    def require(self, caller: Owner) -> None:
        """All that can be decided before a job has been looked up."""
        assert self.who is not Who.LEADER
        if self.who is Who.ADMIN and not caller.admin:
            raise Refusal("forbidden", f"Only an admin may {self.action}; try again with sudo.")

    def require_on(self, job: str, owner: str, caller: Owner) -> None:
        assert self.who is Who.OWNER
        if not caller.may_touch(owner):
            rule = f"only they or an admin can {self.action}"
            raise Refusal("forbidden", f"Job {job} belongs to {owner}; {rule}.")


def admins(action: str) -> Permission:
    return Permission(Who.ADMIN, action)


def owners(action: str) -> Permission:
    return Permission(Who.OWNER, action)


ANYONE, LEADER_ONLY = Permission(Who.ANYONE), Permission(Who.LEADER)
LOOK_INSIDE, COPY_RESULTS = owners("look inside it"), owners("copy its results")


def require_among(caller: Owner, users: Collection[str], refusal: str) -> None:
    """For what an admin has opened to some users."""
    if not (caller.admin or caller.name in users):
        raise Refusal("forbidden", refusal)
