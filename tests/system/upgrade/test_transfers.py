"""Uploads and copies while some hosts have the last release."""

import contextlib
import gzip
import os

from nodeagent.client.connection import AgentConnection, route
from nodeagent.client.submission import JobSender
from nodeagent.jobfile import archive
from tests.agents.link import Link


def test_an_old_agent_gets_it_all_and_its_service_is_unchanged_later(
    cluster, tmp_path, monkeypatch
):
    def apply(agent):
        link.agent = agent
        sender = JobSender(AgentConnection(link.path), print, print)
        body = {"kind": "service", "name": "web", "command": ["sleep", "600"]}
        cost, body = link.cost_of(lambda: sender.attach(body, code))
        return sender.send(route("apply"), body).raw["action"], cost > 2**20

    (code := tmp_path / "code").mkdir()
    (code / "data").write_text(os.urandom(2**20).hex())
    cluster.add(), cluster.add(old=False)
    old, new = cluster.form(eligible=1)
    with contextlib.closing(Link(tmp_path / "link", old)) as link:
        assert [apply(old), apply(old)] == [("created", True), ("unchanged", True)]
        assert apply(new)[0] == "unchanged"
        (code / "more").touch()
        assert apply(new) == ("updated", False)

        cluster.upgrade(old)
        cluster.await_health()
        monkeypatch.setattr(archive, "compressing", lambda to: gzip.GzipFile("", "wb", 1, to, 0))
        assert apply(old) == ("unchanged", False)
