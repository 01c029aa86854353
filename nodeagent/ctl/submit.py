"""Submitting a job for a person, who would rather hear of lost quorum than wait for its end."""

from pathlib import Path

from nodeagent.client.connection import AgentConnection, route
from nodeagent.client.records import JobInfo
from nodeagent.client.submission import DOUBT, JobSender
from nodeagent.ctl.screen import remark
from nodeagent.ctl.transfer_bar import TransferBar


def submit(
    client: AgentConnection,
    target: str,
    document: dict[str, object],
    upload: Path | None,
    **query: str | None,
) -> JobInfo:
    passing = ["agent_lost", "no_agent"]
    if not client.names_one_host:  # Another host may know what became of it.
        passing += ["agent_silent", "outcome_unknown"]
    sender = JobSender(client, remark, remark, passing, TransferBar())
    body = sender.attach(document, upload)
    try:
        return sender.send(route(*target.split("/"), **query), body)
    except KeyboardInterrupt:
        remark(f"\n{DOUBT}")
        raise
