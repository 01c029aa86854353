"""Unpacking uploads."""

import gzip
import os
import tarfile
import threading

import pytest

from nodeagent.errors import Refusal
from nodeagent.exec import upload
from nodeagent.model.launch import Owner
from nodeagent.model.reports import Ending
from tests.exec.rig import ME, job, tar_gz


def link(target, kind=tarfile.SYMTYPE):
    return {"type": kind, "linkname": str(target)}


def unpack(tmp_path, archive):
    work = tmp_path / "work"
    upload.unpack(archive, work, (ME.uid, ME.gid), "host", threading.Event())
    return work


def test_a_job_waits_for_its_upload_and_then_owns_it(rig):
    owner = Owner("nobody", 4242, 4242, admin=True)
    key = rig.start(job(["./run"], upload="d1", owner=owner))
    rig.waiting(key, "upload_unavailable")
    entries = [
        ("run", b"#!/bin/sh\necho more >> data/a && touch data/new new && cat soft hard\n"),
        ("data/a", b"text\n"),
        ("soft", link("data/a")),
        ("hard", link("data/a", tarfile.LNKTYPE)),
    ]
    rig.uploads["d1"] = tar_gz(rig.folder / "upload", entries)
    assert rig.ended(key).tail == b"text\nmore\n" * 2


def test_a_job_that_waits_for_its_upload_can_be_stopped(rig):
    key = rig.start(job("true", upload="missing"))
    rig.waiting(key, "upload_unavailable")
    rig.stop(key)
    assert rig.ended(key).ending is Ending.NOT_STARTED


@pytest.mark.parametrize(
    "entries",
    [
        lambda outside: [("../outside/file", b"x")],
        lambda outside: [(f"{outside}/file", b"x")],
        lambda outside: [("door", link(outside)), ("door/file", b"x")],
        lambda outside: [("door", link(outside)), ("door/inner", link("x"))],
        lambda outside: [("file", link(outside / "kept")), ("file", b"x")],
        lambda outside: [("file", link(outside / "kept", tarfile.LNKTYPE)), ("file", b"x")],
        lambda outside: [("door", link(outside)), ("file", link("door/kept", tarfile.LNKTYPE))],
        lambda outside: [("pipe", {"type": tarfile.FIFOTYPE})],
        lambda outside: [("big", b"x" * 2000)],
        lambda outside: [(f"file{number}", b"") for number in range(20)],
        lambda outside: [("file", {"pax_headers": {"comment": "x" * 2_000_000}})],
    ],
)
def test_what_reaches_outside_or_is_too_large_is_refused(tmp_path, monkeypatch, entries):
    monkeypatch.setattr(upload, "UNPACKED_BYTES", 1000)
    monkeypatch.setattr(upload, "UNPACKED_ENTRIES", 10)
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "kept").write_text("kept")
    with pytest.raises(Refusal, match="could not be unpacked"):
        unpack(tmp_path, tar_gz(tmp_path / "upload", entries(outside)))
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"kept": "kept"}
    assert sorted(os.listdir(tmp_path)) == ["outside", "upload"]


def test_a_cut_archive_is_refused(tmp_path):
    archive = tar_gz(tmp_path / "upload", [("file", os.urandom(100_000))])
    os.truncate(archive, 50_000)
    with pytest.raises(Refusal):
        unpack(tmp_path, archive)


def test_special_mode_bits_are_dropped(tmp_path):
    work = unpack(tmp_path, tar_gz(tmp_path / "upload", [("file", {"mode": 0o6777})]))
    assert (work / "file").stat().st_mode & 0o7777 == 0o755


def test_a_sparse_header_that_is_cut_short_is_refused(tmp_path):
    entry = tarfile.TarInfo("file")
    entry.type = tarfile.GNUTYPE_SPARSE
    header = bytearray(entry.tobuf(tarfile.GNU_FORMAT))
    header[482] = 1  # More of the header follows.
    header[148:155] = b"%06o\0" % tarfile.calc_chksums(header)[0]
    (tmp_path / "upload").write_bytes(gzip.compress(bytes(header) + bytes(100)))
    with pytest.raises(Refusal, match="could not be unpacked"):
        unpack(tmp_path, tmp_path / "upload")
