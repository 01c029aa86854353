"""Links of an upload in a container, on a real Docker engine."""

import os
import tarfile

from tests.system import test_container_rights
from tests.system.test_container_rights import assert_never_started, make, run

rig, steady_engine = test_container_rights.rig, test_container_rights.steady_engine
homes, pytestmark = test_container_rights.homes, test_container_rights.pytestmark


def upload_with(rig, **links):
    entries = [(name, {"type": tarfile.SYMTYPE, "linkname": to}) for name, to in links.items()]
    return rig.upload(entries)


def test_a_volume_may_be_mounted_at_a_link_or_where_it_leads(rig):
    public, upload = make(rig.folder / "public"), upload_with(rig, data="/sets/one")
    report = run(rig, "cat data/note", (public, "/sets/one"), upload=upload)
    assert report.tail == b"the note\n", report.reason
    report = run(rig, "cat note", (public, "/workspace/data"), upload=upload, workdir="data")
    assert report.tail == b"the note\n"
    both = (public, "/sets/one"), (rig.folder / "ann", "/workspace/data")
    refusal = run(rig, "true", *both, upload=upload).reason.message
    assert "Two volumes" in refusal


def test_mount_points_in_an_upload_are_no_results_and_a_save_outside_it_fails(rig):
    public, upload = make(rig.folder / "public"), rig.upload([("train", b"")])
    mounts = (public / "note", "/workspace/conf/.env"), (public, "/workspace/data")
    report = run(rig, "cat conf/.env; mkdir /checkpoints 2>&1", *mounts, upload=upload)
    assert report.tail.startswith(b"the note\n") and b"Permission denied" in report.tail
    assert report.results is None


def test_docker_makes_nothing_as_root_through_a_link(rig):
    public, home = make(rig.folder / "public"), rig.folder / "ann"
    upload = upload_with(rig, first="second", second="../in", loop="loop")
    for report in (
        run(rig, "true", (public, "/in"), (home, "/workspace/first/new"), upload=upload),
        run(rig, "true", (public, "/in"), upload=upload, workdir="first/new"),
    ):
        assert_never_started(report, "volume_not_allowed", public / "new")
    assert os.listdir(public) == ["note"]
    assert "too many links" in run(rig, "true", upload=upload, workdir="loop").reason.message
