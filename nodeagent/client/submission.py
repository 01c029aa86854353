"""Sending jobs and their uploads to the agent. However often one is sent, it makes one job."""

import os
from collections.abc import Collection, Mapping
from functools import cache, partial
from pathlib import Path
from typing import IO, Any

from nodeagent.client.connection import CHANGE_PASSING, AgentConnection, Remark, route
from nodeagent.client.records import JobInfo
from nodeagent.errors import Refusal

DOUBT = "The job may still have been taken; see `nodeagentctl jobs`."
_MAY_HAVE_ARRIVED = ("agent_lost", "agent_silent", "outcome_unknown")


class JobSender:
    """It packs and uploads each folder once, however many jobs it is given."""

    def __init__(
        self,
        connection: AgentConnection,
        remark: Remark,
        progress: Remark,
        passing: Collection[str] = CHANGE_PASSING,
    ) -> None:
        """`passing` are the codes of the failures after which it tries again."""
        self._connection, self._progress = connection, progress
        self._remark = cache(remark)
        self._retrying = partial(connection.retrying, remark=remark, passing=passing)
        self._digests: dict[Path, str] = {}

    def attach(self, body: Mapping[str, object], upload: Path | None) -> Mapping[str, object]:
        """Uploads the folder, and gives the body that names it."""
        if upload is None:
            return body
        if upload not in self._digests:
            self._digests[upload] = self._upload(upload)
        return {**body, "upload": self._digests[upload]}

    def is_stale(self, folder: Path) -> bool:
        """Whether it has changed since it was uploaded."""
        return self._upload(folder) != self._digests[folder]

    def send(self, target: str, body: Mapping[str, object]) -> JobInfo:
        return JobInfo.from_json(self.post_once(target, body))

    def post_once(self, target: str, body: object) -> Any:
        """Every try has the same key. A failure is `outcome_unknown` if any may have arrived."""
        key = os.urandom(16).hex()
        doubts: list[Refusal] = []

        def post() -> Any:
            try:
                return self._connection.post(target, body, key)
            except Refusal as refusal:
                if refusal.code in _MAY_HAVE_ARRIVED:
                    doubts.append(refusal)
                raise

        try:
            answer = self._retrying(post)
        except Refusal as refusal:
            if not doubts:
                raise
            if doubts[0].code == "outcome_unknown":
                raise doubts[0] from None
            raise Refusal("outcome_unknown", f"{doubts[0].message} {DOUBT}") from refusal
        for warning in answer.get("warnings", ()):
            self._remark(f"Warning: {warning}.")
        for note in answer.get("notes", ()):
            self._remark(f"Note: {note}.")
        return answer

    def _upload(self, folder: Path) -> str:
        import tempfile

        from nodeagent.jobfile.archive import pack

        with tempfile.TemporaryFile() as file:
            packed = pack(folder, file)
            for warning in packed.warnings:
                self._remark(f"Warning: {warning}.")
            self._progress(f"Uploading {packed}.")
            return self._retrying(partial(send_upload, self._connection, file, packed.size))


def send_upload(connection: AgentConnection, archive: IO[bytes], size: int) -> str:
    """Gives its digest."""
    archive.seek(0)
    answer = connection.call("POST", route("uploads"), archive, {"Content-Length": str(size)})
    return str(answer["upload"])
