"""Sending a job, with its upload, to the agent."""

import os
from pathlib import Path
from typing import IO

from nodeagent.client.connection import AgentConnection, AgentGone, route
from nodeagent.ctl.screen import Json, remark
from nodeagent.errors import Refusal
from nodeagent.wording import count

_DOUBT = "The job may still have been taken; see `nodeagentctl jobs`."


def submit(
    client: AgentConnection, target: str, document: dict[str, object], upload: Path | None
) -> Json:
    if upload is not None:
        document = document | {"upload": _upload(client, upload)}
    key = os.urandom(16).hex()

    def post() -> Json:
        try:
            return client.post(route(*target.split("/")), document, key)
        except KeyboardInterrupt:
            remark(f"\n{_DOUBT}")
            raise

    try:
        job = post()
    except AgentGone as gone:
        if gone.code == "no_agent":
            raise
        try:
            if gone.code == "agent_silent":
                raise
            # The key makes it safe to ask again.
            job = client.patiently(post, remark, through_lost_quorum=False)
        except Refusal as refusal:
            raise Refusal("outcome_unknown", f"{gone.message} {_DOUBT}") from refusal
    for warning in job["warnings"]:
        remark(f"Warning: {warning}.")
    return job


def _upload(client: AgentConnection, folder: Path) -> str:
    import tempfile

    from nodeagent.jobfile.archive import pack

    with tempfile.TemporaryFile() as file:
        packed = pack(folder, file)
        for warning in packed.warnings:
            remark(f"Warning: {warning}.")
        remark(f"Uploading {count(packed.files, 'file')} ({packed.size / 2**20:.1f} MiB).")
        return send_upload(client, file, packed.size)


def send_upload(client: AgentConnection, archive: IO[bytes], size: int) -> str:
    """Gives its digest."""
    archive.seek(0)
    answer = client.call("POST", route("uploads"), archive, {"Content-Length": str(size)})
    return str(answer["upload"])
