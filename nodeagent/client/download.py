"""Receiving files from an agent, and putting them in place as `cp -r` would.

Everything arrives in a hidden folder first, so a copy that is cut leaves nothing, and what was
there before is unchanged. After a lost connection it goes on, without the blocks that it has.
"""

import os
import stat
import time
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from http.client import HTTPResponse
from pathlib import Path

from nodeagent import frames
from nodeagent.client.connection import READ_PASSING, AgentConnection, AgentGone, Remark, route
from nodeagent.client.logs import read_frames
from nodeagent.client.meter import NO_METER, TransferMeter
from nodeagent.client.perseverance import HARMLESS, persevere
from nodeagent.client.staging import Staging
from nodeagent.codec import Codec
from nodeagent.errors import Refusal
from nodeagent.exec.transfer import Batch, Caveat, Data, FileEntry

HOLDER_RETURNS_WITHIN = 20.0
"""The host that has the files. That is time for its agent's restart; a reboot takes too long."""
_BATCH: Codec[Batch] = Codec(Batch)


@dataclass(frozen=True, slots=True)
class Copied:
    caveats: list[Caveat]
    files: int
    size: int
    received: int
    """More than `size` by what had to be sent again."""


def download(
    client: AgentConnection,
    job: str,
    rank: int | None,
    attempt: int | None,
    path: str,
    destination: str,
    timeout: float | None = None,
    *,
    remark: Remark = lambda text: None,
    passing: Collection[str] = (),
    meter: TransferMeter = NO_METER,
) -> Copied:
    """Copies `path` from a task's folder.

    `passing` are the codes after which it tries again although it has yet to receive anything.
    """
    query = {"task": rank, "attempt": attempt, "framed": 1, "path": os.fsencode(path)}
    query["total"] = 1 if meter.is_shown else None
    source = partial(route, "jobs", job, "files", **query)
    return _Download(client, source, path, destination, timeout, passing, meter).run(remark)


def task_folder(destination: str, rank: int) -> str:
    """Makes `DEST/N`. A link by that name may have come from a task, with an earlier copy."""
    folder = os.path.join(destination, str(rank))
    if os.path.islink(folder):
        raise Refusal("cannot_write", f"{folder} is there already, and is a link.")
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise Refusal("cannot_write", f"Cannot write {folder}: {error.strerror}.") from None
    return folder


class _Download:
    def __init__(
        self,
        client: AgentConnection,
        source: "partial[str]",
        path: str,
        destination: str,
        timeout: float | None,
        passing: Collection[str],
        meter: TransferMeter,
    ) -> None:
        self._client, self._source, self._timeout, self._meter = client, source, timeout, meter
        self._path, self._destination, self._passing = path, destination, set(passing)
        self._staging: Staging | None = None
        self._is_folder = self._has_begun = False
        self._held = 0, b""
        self._done = self._furthest = self._received = 0
        self._total: int | None = None
        self._silent_since: float | None = None

    def run(self, remark: Remark) -> Copied:
        retrying = partial(self._client.retrying, remark=remark, passing=self._passing)
        try:
            return persevere(retrying, self._try, lambda: self._furthest, self._passing)
        except Refusal as refusal:
            if not self._furthest or refusal.code not in self._passing:
                raise
            kind = AgentGone if isinstance(refusal, AgentGone) else Refusal
            raise kind(refusal.code, f"{refusal.message} Nothing was copied.") from None
        except OSError as error:
            place = self._staging.place if self._staging else self._destination
            raise Refusal("cannot_write", f"Cannot write {place}: {error.strerror}.") from None
        finally:
            if self._staging:
                self._staging.close()

    def _try(self) -> Copied:
        self._done, self._has_begun = 0, False
        try:
            return self._request()
        except Refusal as refusal:
            if refusal.code == "host_silent" and self._furthest:
                self._silent_since = self._silent_since or time.monotonic()
                if time.monotonic() - self._silent_since > HOLDER_RETURNS_WITHIN:
                    raise Refusal("bad_copy", f"{refusal.message} Nothing was copied.") from None
            if refusal.code in self._passing and self._staging and self._has_begun:
                self._staging.start_over()
                self._held, self._silent_since = self._staging.held_blocks(), None
            raise
        finally:
            self._meter.clear()

    def _request(self) -> Copied:
        size, hashes = self._held
        method, target = ("POST", self._source(block=size)) if hashes else ("GET", self._source())
        with self._client.open(method, target, hashes or None, HARMLESS, self._timeout) as response:
            return self._receive(response)

    def _receive(self, response: HTTPResponse) -> Copied:
        for kind, offset, body in read_frames(response):
            if kind == frames.ERROR:
                raise Refusal("bad_copy", f"{body.decode(errors='replace')} Nothing was copied.")
            if kind == frames.LOST:
                raise Refusal("host_silent", body.decode(errors="replace"))
            if kind == frames.STDOUT:
                self._take(_BATCH.decode(body))
            elif self._staging is None:
                break
            elif kind == frames.KEPT:
                self._staging.keep(offset)
                self._done += offset
            elif kind == frames.END:
                caveats = self._staging.put_in_place()
                return Copied(caveats, self._staging.files, self._done, self._received)
            if self._done > self._furthest:
                self._furthest = self._done
                self._passing.update(READ_PASSING, ["host_silent"])
            self._meter.show(self._done, self._total)
        raise self._client.lost()

    def _take(self, batch: Batch) -> None:
        if not self._has_begun:
            top = batch.pieces[0]
            is_file = isinstance(top, FileEntry) and stat.S_ISREG(top.mode)
            self._total = top.size if isinstance(top, FileEntry) and is_file else batch.total
            self._stage(isinstance(top, FileEntry) and stat.S_ISDIR(top.mode))
            self._has_begun = True
        assert self._staging is not None
        for piece in batch.pieces:
            self._staging.take(piece)
            if isinstance(piece, Data):
                self._done += len(piece.data)
                self._received += len(piece.data)

    def _stage(self, is_folder: bool) -> None:
        if self._staging is None:
            place = _place(self._path, self._destination, is_folder)
            self._staging, self._is_folder = Staging(place), is_folder
            if place != Path(os.path.realpath(self._destination)):
                self._staging.require_own_name()
        elif is_folder != self._is_folder:
            raise Refusal("bad_copy", f"{self._path} was replaced meanwhile. Nothing was copied.")


def _place(path: str, destination: str, is_folder: bool) -> Path:
    """Where the file or folder itself goes."""
    name, place = os.path.basename(path.rstrip("/")), Path(os.path.realpath(destination))
    if place.is_dir():
        return place if name in ("", ".", "..") and is_folder else place / name
    if not place.parent.is_dir() or (destination.endswith("/") and not is_folder):
        missing = destination if place.parent.is_dir() else os.path.dirname(destination.rstrip("/"))
        raise Refusal("cannot_write", f"There is no folder {missing}.")
    if place.exists() and (is_folder or not place.is_file()):
        wanted = "a folder" if is_folder else "a plain file or a folder"
        raise Refusal("cannot_write", f"{destination} is not {wanted}.")
    return place
