"""The job that a person's word means."""

import re

from nodeagent.client.connection import AgentConnection, route
from nodeagent.client.records import JobInfo
from nodeagent.ctl.screen import remark
from nodeagent.errors import Refusal


def find_job(client: AgentConnection, text: str) -> JobInfo:
    """A name that several unfinished jobs share is refused."""
    return JobInfo.from_json(client.get(route("jobs", text.strip(), unique=1)))


def pick_job(client: AgentConnection, text: str) -> JobInfo:
    """For a command whose own output does not say which job a name meant."""
    job = find_job(client, text)
    if job.name == text.strip() and job.name != job.id:
        remark(f"nodeagent: {job.name} is job {job.id} ({job.state})")
    return job


def pick_id(client: AgentConnection, text: str) -> str:
    """So that all of a command's requests reach one job. Its hosts may know one with no record."""
    if re.fullmatch("[0-9a-f]{12}", text := text.strip()):
        return text
    try:
        return pick_job(client, text).id
    except Refusal as refusal:
        if refusal.code not in ("no_such_job", "no_quorum", "disk_fault"):
            raise
        return text
