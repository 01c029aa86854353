"""Removing, reading and writing trees of files that someone else controls."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from nodeagent.errors import Refusal
from nodeagent.exec import tree
from nodeagent.exec.export import Export
from nodeagent.exec.space import Space
from nodeagent.exec.transfer import BATCH_BYTES, Batch, Data, FileEntry, TreeWriter
from tests.exec.rig import files_in

FOLDER, FILE, LINK = stat.S_IFDIR | 0o755, stat.S_IFREG | 0o644, stat.S_IFLNK | 0o777


@pytest.fixture
def work(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/secret").write_text("secret")
    (tmp_path / "work/step-1").mkdir(parents=True)
    (tmp_path / "work/step-1/model").write_text("weights")
    return tmp_path / "work"


def content(work, path):
    batches = Export(work, None, b"container").batches(path.encode(), None)
    return b"".join(it.data for batch in batches for it in batch.pieces if isinstance(it, Data))


@pytest.mark.parametrize("when", ["before it is opened", "after it is opened"])
def test_removal_does_not_follow_a_link_that_takes_a_folders_place(work, monkeypatch, when):
    listdir, swaps = os.listdir, []

    def swap_meanwhile(path):
        names = listdir(path)
        if names == [b"step-1" if when == "before it is opened" else b"model"]:
            swaps.append((work / "step-1").rename(work / "moved"))
            (work / "step-1").symlink_to(work.parent / "outside")
            return [*names, b"secret"]
        return names

    monkeypatch.setattr(os, "listdir", swap_meanwhile)
    tree.remove_tree(work)
    assert swaps and (work.parent / "outside/secret").exists()


def test_a_very_deep_or_read_only_tree_is_removed(work):
    nest = "import os\nfor _ in range(1500): os.mkdir('deeper'); os.chdir('deeper')"
    subprocess.run([sys.executable, "-c", nest], cwd=work, check=True)
    (work / "step-1").chmod(0o500)
    assert tree.remove_tree(work) is None and not work.exists()


@pytest.mark.parametrize("path", ["latest/model", "best", "absolute", "/workspace/step-1/model"])
def test_a_path_may_lead_through_links_inside_the_folder(work, path):
    (work / "latest").symlink_to("step-1")
    (work / "best").symlink_to("latest/../step-1/model")
    (work / "absolute").symlink_to(work / "step-1/model")
    assert content(work, path) == b"weights"


@pytest.mark.parametrize("path", ["../outside/secret", "up/secret", "out", "loop", "pipe", "/etc"])
def test_a_path_that_leads_outside_or_to_no_file_is_refused(work, path):
    (work / "up").symlink_to("../outside")
    (work / "out").symlink_to(work.parent / "outside/secret")
    (work / "loop").symlink_to("loop")
    os.mkfifo(work / "pipe")
    with pytest.raises(Refusal) as refusal:
        content(work, path)
    assert refusal.value.code == "bad_path"
    assert content(work, "") == b"weights"


@pytest.mark.parametrize("size", [1, 3 * BATCH_BYTES, 3 * BATCH_BYTES + 1])
def test_a_file_that_is_rewritten_during_the_copy_fails_it(work, size):
    (work / "ckpt").write_bytes(b"a" * 3 * BATCH_BYTES)
    os.utime(work / "ckpt", (1, 1))
    batches = Export(work, None, b"container").batches(b"ckpt", None)
    next(batches)
    (work / "ckpt").write_bytes(b"b" * size)
    with pytest.raises(Refusal, match="rewritten"):
        list(batches)


def test_a_file_that_only_grows_is_copied_as_it_stood(work):
    (work / "log").write_bytes(original := os.urandom(3 * BATCH_BYTES))
    batches = Export(work, None, b"container").batches(b"log", None)
    first = next(batches)
    with (work / "log").open("ab") as log:
        log.write(b"more")
    _, *data, caveat = (piece for batch in (first, *batches) for piece in batch.pieces)
    assert b"".join(each.data for each in data) == original
    assert "still being written" in caveat.message and not caveat.missing


@pytest.mark.parametrize(
    "entries",
    [
        [FileEntry((b"..",), FOLDER)],
        [FileEntry((b"../outside/new",), FILE)],
        [FileEntry((b"..", b"outside", b"new"), FILE)],
        [FileEntry((b"door",), LINK, target=b"../outside"), FileEntry((b"door", b"new"), FILE)],
        [FileEntry((b"x",), LINK, target=b"../outside/secret"), FileEntry((b"x",), FILE)],
        [FileEntry((b"cut",), FILE, size=10), Data(b"short")],
    ],
)
def test_a_stream_that_reaches_outside_or_is_cut_is_not_written(work, entries):
    writer = TreeWriter(work.parent / "copy")
    with pytest.raises((Refusal, FileExistsError)):
        writer.take(Batch((FileEntry((), FOLDER), *entries)))
        writer.finish()
    writer.close()
    assert files_in(work.parent / "outside") == {"secret": "secret"}


@pytest.mark.parametrize(
    ("total", "enough", "too_little"),
    [(200 << 20, 20 << 20, 10 << 20), (250 << 30, 8 << 30, 2 << 30), (20 << 40, 50 << 30, 5 << 30)],
)
def test_the_reserve_suits_the_size_of_the_disk(total, enough, too_little):
    assert Space(Path(), total, enough, 0, 0).shortage(1) is None
    assert Space(Path(), total, too_little, 0, 0).shortage(1)
    assert "inodes" in Space(Path(), total, enough, 50_000, 100).shortage(1)
