"""Uploads and copies while some hosts have the last release."""

import contextlib
import gzip
import os

import pytest

from nodeagent.client.connection import AgentConnection, route
from nodeagent.client.submission import JobSender
from nodeagent.errors import Refusal
from nodeagent.jobfile import archive
from tests.agents.link import Link
from tests.system.test_transfers import WAITING, AsUser


def test_what_was_uploaded_to_an_old_agent_keeps_its_digest_and_its_use(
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

        def send(agent, user):
            return AsUser(agent, user).call("POST", route("uploads"), gzip.compress(os.urandom(9)))

        def submit(upload, user):
            job = AsUser(new, user).post(route("jobs"), WAITING | upload)
            new.client.post(route("jobs", job["id"], "cancel"))
            return job["owner"]

        # An old agent records no sender, so its upload is for the first who names it.
        during, after, recorded = send(old, "daemon"), send(old, "daemon"), send(new, "daemon")
        assert submit(during, "daemon") == "daemon"
        with pytest.raises(Refusal, match="from nobody"):
            submit(recorded, "nobody")

        cluster.upgrade(old)
        cluster.await_health()
        monkeypatch.setattr(archive, "compressing", lambda to: gzip.GzipFile("", "wb", 1, to, 0))
        assert apply(old) == ("unchanged", False)
        assert submit(after, "daemon") == "daemon"
        for upload in (during, after):
            with pytest.raises(Refusal, match="from nobody"):
                submit(upload, "nobody")
