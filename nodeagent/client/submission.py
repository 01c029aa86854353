"""Sending jobs and their uploads to the agent. However often one is sent, it makes one job."""

import os
import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, BinaryIO

from nodeagent.client.connection import CHANGE_PASSING, AgentConnection, Remark
from nodeagent.client.meter import NO_METER, TransferMeter
from nodeagent.client.perseverance import persevere
from nodeagent.client.records import JobInfo
from nodeagent.errors import Refusal

if TYPE_CHECKING:
    from nodeagent.jobfile.archive import Packed

DOUBT = "The job may still have been taken; see `nodeagentctl jobs`."
_MAY_HAVE_ARRIVED = ("agent_lost", "agent_silent", "outcome_unknown")
_MOST_RESENDS = 3


@dataclass(frozen=True, slots=True)
class _Uploaded:
    digest: str
    packed: str
    """The digest of the archive as this machine packed it. The cluster's may be another."""


class JobSender:
    """It packs and uploads each folder once, however many jobs it is given."""

    def __init__(
        self,
        connection: AgentConnection,
        remark: Remark,
        progress: Remark,
        passing: Collection[str] = CHANGE_PASSING,
        meter: TransferMeter = NO_METER,
    ) -> None:
        """`passing` are the codes of the failures after which it tries again."""
        self._connection, self._progress = connection, progress
        self._remark = cache(remark)
        self._retrying = partial(connection.retrying, remark=remark, passing=passing)
        self._passing, self._meter = passing, meter
        self._uploads: dict[Path, _Uploaded] = {}
        self._resent: dict[str, str] = {}
        """The digest that each upload got when it was sent again."""
        self._archive: BinaryIO | None = None
        """The latest, so that what is sent again is the folder as it was."""
        self._in_archive: str | None = None

    def attach(self, body: Mapping[str, object], upload: Path | None) -> Mapping[str, object]:
        """Uploads the folder, and gives the body that names it."""
        if upload is None:
            return body
        if upload not in self._uploads:
            self._uploads[upload] = self._upload(upload)
        return {**body, "upload": self._uploads[upload].digest}

    def is_stale(self, folder: Path) -> bool:
        """Whether it has changed since it was uploaded."""
        return self._pack(folder).digest != self._uploads[folder].packed

    def send(self, target: str, body: Mapping[str, object]) -> JobInfo:
        return JobInfo.from_json(self.post_once(target, body))

    def post_once(self, target: str, body: object) -> Any:
        """Every try has the same key. A failure is `outcome_unknown` if any may have arrived."""
        key = os.urandom(16).hex()
        doubts: list[Refusal] = []

        def post(body: object) -> Any:
            try:
                return self._connection.post(target, body, key)
            except Refusal as refusal:
                if refusal.code in _MAY_HAVE_ARRIVED:
                    doubts.append(refusal)
                raise

        def post_with_uploads() -> Any:
            """Until a job is taken, its upload may be on one host alone."""
            for _ in range(_MOST_RESENDS if self._uploads else 0):
                try:
                    return self._retrying(partial(post, sent := self._as_resent(body)))
                except Refusal as refusal:
                    if refusal.code != "no_upload":
                        raise
                    self._upload_again(body)
                    # A batch's ids depend on its body, so another might make its jobs twice.
                    if doubts and "jobs" in sent and sent != self._as_resent(body):
                        raise
            return self._retrying(partial(post, self._as_resent(body)))

        try:
            answer = post_with_uploads()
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

    def _upload(self, folder: Path) -> "_Uploaded":
        packed = self._pack(folder)
        self._progress(f"Uploading {packed}.")
        return _Uploaded(self._transfer(), packed.digest)

    def _pack(self, folder: Path) -> "Packed":
        import tempfile

        from nodeagent.jobfile.archive import pack

        if self._archive is None:
            self._archive = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._archive.close)
        self._in_archive = None
        self._archive.truncate(self._archive.seek(0))
        packed = pack(folder, self._archive)
        self._in_archive = packed.digest
        for warning in packed.warnings:
            self._remark(f"Warning: {warning}.")
        return packed

    def _transfer(self) -> str:
        from nodeagent.client.upload import UploadTransfer

        assert self._archive is not None
        connection, size = self._connection, self._archive.seek(0, os.SEEK_END)
        transfer = UploadTransfer(connection, self._archive, size, self._meter)
        # From another machine, a silent agent is a reason to ask the next.
        passing = {*self._passing, "agent_silent"} if connection.is_remote else self._passing
        retrying = partial(self._retrying, passing=passing)
        digest = persevere(retrying, transfer.run, lambda: transfer.furthest, passing)
        self._progress(str(transfer))
        return digest

    def _upload_again(self, body: Any) -> None:
        named = {job.get("upload") for job in _jobs_in(body)}
        for folder, uploaded in self._uploads.items():
            if uploaded.digest in named:
                self._progress("The host that had the upload is lost; sending it to another.")
                if self._in_archive != uploaded.packed != self._pack(folder).digest:
                    message = f"The upload of {folder} was lost with a host, and has changed since."
                    raise Refusal("no_upload", message)
                self._resent[uploaded.digest] = self._transfer()

    def _as_resent(self, body: Any) -> Any:
        def renamed(job: Any) -> Any:
            digest = self._resent.get(job.get("upload"))
            return {**job, "upload": digest} if digest else job

        if not self._resent:
            return body
        return (
            {**body, "jobs": list(map(renamed, body["jobs"]))} if "jobs" in body else renamed(body)
        )


def _jobs_in(body: Any) -> Any:
    """Those of a batch, or the one."""
    return body.get("jobs", [body])


def send_upload(connection: AgentConnection, archive: IO[bytes], size: int) -> str:
    """One try, with nothing shown. Gives its digest."""
    from nodeagent.client.upload import UploadTransfer

    return UploadTransfer(connection, archive, size, NO_METER).run()
