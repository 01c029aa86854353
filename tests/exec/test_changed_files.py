"""Which files of a host's folder are taken for a task's."""

import os

import pytest

from nodeagent.exec.changed_files import ChangedFiles, FileChoice, is_on_disk
from nodeagent.exec.transfer import Data, TreeWriter
from tests.exec.rig import files_in

MOUNTS = b"""\
1 0 8:1 / / rw - ext4 /dev/sda1 rw
2 1 0:2 / /home rw shared:1 - nfs4 server:/home rw
3 2 8:2 / /home/fast\\040disk rw - xfs /dev/sdb rw
4 1 0:3 / /mnt/bucket rw - fuse.s3fs s3fs rw
"""


def test_network_file_systems_are_told_from_disks():
    local = (b"/", b"/homes", b"/home/fast disk/alice")
    assert all(is_on_disk(path, MOUNTS) for path in local)
    assert not any(is_on_disk(path, MOUNTS) for path in (b"/home", b"/home/a", b"/mnt/bucket/x"))


def write(top, *names):
    for name in names:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(name)


def copied(top, writer_class=TreeWriter, uid=os.geteuid(), without=()):  # noqa: B008
    changed = ChangedFiles(FileChoice((uid,), (), without), since_ns=0)
    changed.find(bytes(top), ())
    writer = writer_class(top.with_name("copy"))
    changed.copy(writer)
    writer.finish()
    return files_in(top.with_name("copy")), changed


def test_caches_packages_hidden_names_and_what_lies_behind_a_link_are_left_out(tmp_path):
    home, kept = tmp_path / "home", ("model.pt", "out/.done", "env/notes", "bin/tool")
    write(home, *kept, ".netrc", "out/.git/x", "__pycache__/x", "env/pyvenv.cfg", "env/lib/x")
    write(tmp_path, "home/hub/x", "elsewhere/x")
    (home / "link").symlink_to("../elsewhere")
    files, _ = copied(home, without=(bytes(home / "hub"),))
    assert files == {name: name for name in kept} | {"link": "../elsewhere"}


def test_a_file_that_is_rewritten_meanwhile_is_left_out_and_not_kept_in_part(tmp_path):
    write(home := tmp_path / "home", "ckpt", "log")

    class Disturbed(TreeWriter):
        def take(self, batch):
            if batch.pieces == (Data(b"ckpt"),):
                (home / "ckpt").write_text("another checkpoint")
            super().take(batch)

    files, changed = copied(home, Disturbed)
    assert (files, changed.rewritten) == ({"log": "log"}, [(b"ckpt",)])


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_only_a_users_own_files_are_taken_and_only_from_where_they_may_go(tmp_path):
    write(top := tmp_path / "shared", "own", "roots", "private/own")
    for name in ("own", "private/own"):
        os.chown(top / name, 4321, 4321)
    top.chmod(0o755)
    (top / "private").chmod(0o700)
    assert copied(top, uid=4321)[0] == {"own": "own"}
