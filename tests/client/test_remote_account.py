"""What an agent tells a client on another machine about the caller's account."""

import os
import pwd

import pytest

from nodeagent.client.connection import AgentConnection, route
from nodeagent.client.remote_account import RemoteAccount
from nodeagent.errors import Refusal
from tests.client.test_connection import server  # noqa: F401 - a fixture


def test_it_tells_the_home_and_which_paths_are_missing(agent, tmp_path):
    (odd := tmp_path / "a b&c=$(d)%41;é").touch()
    account = RemoteAccount(agent.client, print)
    assert not account.lacks(str(odd)) and account.lacks(f"{odd}2")
    assert (account.node(), account.home()) == ("n1", pwd.getpwuid(os.getuid()).pw_dir)
    for paths in (["relative"], ["/"] * 17):
        with pytest.raises(Refusal, match="at most 16, and each absolute"):
            agent.client.get(route("me", path=paths))


def test_an_agent_of_the_last_release_is_named_as_the_cause(server):  # noqa: F811
    server.script = ["not_found"]
    with pytest.raises(Refusal, match=r"earlier release.*your home") as refused:
        RemoteAccount(AgentConnection(server.path), print).home()
    assert refused.value.code == "agent_too_old"
