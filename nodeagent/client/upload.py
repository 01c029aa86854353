"""Sending a packed upload: nothing if the cluster has it, a delta if it has one like it.

This machine remembers nothing of earlier uploads. The archive is read each time, and the agent
says what it has.
"""

import gzip
import json
import os
import tempfile
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import IO, Any

from nodeagent import frames
from nodeagent.client.connection import AgentConnection, route
from nodeagent.client.meter import TransferMeter
from nodeagent.client.perseverance import HARMLESS
from nodeagent.errors import Refusal
from nodeagent.jobfile.archive import compressing
from nodeagent.jobfile.delta import shared_ranges, write_delta
from nodeagent.jobfile.outline import Outline, OversizedTar
from nodeagent.sizes import rounded

UNACKNOWLEDGED_FOR = 600.0
"""An agent of the last release says nothing until SSH's buffers have drained, some 2 MiB."""
_KEEP_ALIVE = {frames.KEEP_ALIVE_HEADER: "1"}
_BASE_HAS_GONE = "no_upload"
_WHOLE_MAY_DO = ("bad_delta", "no_room", "too_large", "not_found")


class UploadTransfer:
    def __init__(
        self, connection: AgentConnection, archive: IO[bytes], size: int, meter: TransferMeter
    ) -> None:
        self._connection, self._archive, self._meter = connection, archive, meter
        self._size = size
        self.sent = 0
        """The bytes of all its requests' bodies, also of those that were cut."""
        self.furthest = 0
        """The most that one request has sent."""
        self._why_little = ""

    def run(self) -> str:
        """Gives the upload's digest. It may be run again after a failure."""
        try:
            self._why_little = ""
            # After a change of host, a second search brings the base to the new one.
            for _ in range(2):
                try:
                    return self._send_little() or self._send_whole()
                except Refusal as refusal:
                    if refusal.code != _BASE_HAS_GONE:
                        raise
            return self._send_whole()
        finally:
            self._meter.clear()

    def __str__(self) -> str:
        why = self._why_little if self.sent < self._size else ""
        return f"Sent {rounded(self.sent)}{why}."

    @cached_property
    def _outline(self) -> Outline | None:
        self._archive.seek(0)
        with gzip.GzipFile(fileobj=self._archive, mode="rb") as tar:
            try:
                return Outline(tar.read)
            except OversizedTar:
                return None

    def _send_little(self) -> str | None:
        if (outline := self._outline) is None:
            return None
        question = {"content": outline.summary.content, "sample": outline.summary.sample}
        try:
            found = self._ask(route("uploads", "search"), json.dumps(question).encode())
        except Refusal as refusal:
            if refusal.code != "not_found":
                raise
            return self._send_to_earlier_release()
        if found["upload"]:
            self._why_little = ", as the cluster has these files already"
            return str(found["upload"])
        try:
            return self._send_delta(outline, found["base"]) if found["base"] else None
        except Refusal as refusal:
            if refusal.code not in _WHOLE_MAY_DO:
                raise
            return None

    def _send_delta(self, outline: Outline, base: str) -> str | None:
        def ask(hashes: list[bytes]) -> Any:
            return self._ask(route("uploads", base, "offsets"), b"".join(hashes))["offsets"]

        if not (shared := shared_ranges(outline, ask)):
            return None
        with tempfile.TemporaryFile() as delta:
            self._archive.seek(0)
            with gzip.GzipFile(fileobj=self._archive, mode="rb") as tar, compressing(delta) as into:
                write_delta(tar, outline.size, shared, into)
            if delta.tell() >= self._size:
                return None
            target = route("uploads", base, "delta", content=outline.summary.content)
            digest = self._send(target, delta, self._connection.call)
        self._why_little = ", as the cluster has the rest from an earlier upload"
        return digest

    def _send_whole(self) -> str:
        return self._send(route("uploads"), self._archive, self._connection.call)

    def _send_to_earlier_release(self) -> str | None:
        def call(method: str, target: str, body: IO[bytes], headers: Mapping[str, str]) -> Any:
            with self._connection.open(
                method, target, body, headers, UNACKNOWLEDGED_FOR
            ) as response:
                return json.load(response)

        if not self._connection.is_remote:
            return None
        return self._send(route("uploads"), self._archive, call)

    def _ask(self, target: str, body: bytes) -> Any:
        self.sent += len(body)
        return self._connection.call("POST", target, body, HARMLESS | _KEEP_ALIVE)

    def _send(self, target: str, file: IO[bytes], call: Callable[..., Any]) -> str:
        body = _MeteredBody(file, self._meter)
        headers = {"Content-Length": str(body.size)} | _KEEP_ALIVE
        try:
            return str(call("POST", target, body, headers)["upload"])
        finally:
            self.sent += file.tell()
            self.furthest = max(self.furthest, file.tell())


class _MeteredBody:
    def __init__(self, file: IO[bytes], meter: TransferMeter) -> None:
        self._file, self._meter = file, meter
        self.size = file.seek(0, os.SEEK_END)
        file.seek(0)

    def read(self, size: int = -1) -> bytes:
        self._meter.show(self._file.tell(), self.size)
        return self._file.read(size)
