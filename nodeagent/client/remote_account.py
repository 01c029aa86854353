"""What a client on another machine must ask a host, since its own users and files do not tell."""

import functools
import os
from typing import Any

from nodeagent.client.connection import AgentConnection, Remark, route
from nodeagent.errors import Refusal

SHARED_STORAGE = "NODEAGENT_SHARED_STORAGE"


class RemoteAccount:
    """The caller's account on the host in use. Each question is asked once, and only if needed."""

    def __init__(self, connection: AgentConnection, remark: Remark) -> None:
        self._connection, self._remark = connection, remark
        self._answers: dict[str | None, Any] = {}

    def node(self) -> str:
        return str(self._any_answer()["node"])

    def home(self) -> str | None:
        home: str | None = self._any_answer()["home"]
        return home

    def lacks(self, path: str) -> bool:
        return bool(self._ask(path)["missing"])

    def _any_answer(self) -> Any:
        return next(iter(self._answers.values()), None) or self._ask(None)

    def _ask(self, path: str | None) -> Any:
        if path not in self._answers:
            target = route("me", path=path and os.fsencode(path))
            get = functools.partial(self._connection.get, target)
            try:
                self._answers[path] = self._connection.retrying(get, self._remark)
            except Refusal as refusal:
                if refusal.code != "not_found":
                    raise
                raise Refusal(
                    "agent_too_old",
                    "The agent in use is of an earlier release, which cannot tell another machine "
                    f"about {path or 'your home'} on its host; upgrade it, or submit on a host.",
                ) from None
        return self._answers[path]


def remote_account(connection: AgentConnection, remark: Remark) -> RemoteAccount | None:
    """None where this machine's files are the hosts': on a host, and on a login node."""
    if not connection.is_remote:
        return None
    from nodeagent import values

    try:
        shares_files = values.switch(os.environ.get(SHARED_STORAGE) or False)
    except values.BadValue as error:
        raise Refusal("bad_request", f"{SHARED_STORAGE}: {error.message}") from None
    return None if shares_files else RemoteAccount(connection, remark)
