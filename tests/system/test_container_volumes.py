"""What Docker would make as root for a container's volumes is the owner's."""

import os
import stat
from pathlib import Path

import pytest

from nodeagent.model.launch import Mount
from tests.system import test_container_rights, test_containers
from tests.system.test_container_layouts import ADMIN, file, owners, said
from tests.system.test_container_rights import (
    ANN,
    BOB,
    assert_never_started,
    import_image,
    link_to,
    make,
    run,
)

rig, steady_engine = test_containers.rig, test_containers.steady_engine
homes = test_container_rights.homes
pytestmark = pytest.mark.usefixtures("homes")


def uids(top):
    return {uid for uid, _, _ in owners(top).values()}


def test_an_admins_new_source_mount_points_and_working_folder_are_their_own(rig):
    runs, closed = rig.folder / "ann/runs", make(rig.folder / "bob/open")
    mounts = (runs / "new", "/out"), (closed, "/out/in/set", True), (closed / "note", "/out/config")
    report = run(rig, "cat ../config > model", *mounts, owner=ADMIN, workdir="/out/here")
    assert report.exit_code == 0 and (runs / "new/here/model").read_text() == "the note\n"
    assert uids(runs) == {ANN.uid}

    report = run(rig, "true", (rig.folder / "new", "/out"), owner=ADMIN)
    assert_never_started(report, "volume_not_allowed", "cannot make it")


@pytest.mark.parametrize("owner", [ANN, pytest.param(ADMIN, marks=pytest.mark.variant)])
def test_a_new_named_volume_is_the_owners_with_what_the_image_puts_in_it(rig, owner):
    files = {
        "cache/hub/index": file("seed\n"),
        "cache/link": link_to(str(make(rig.folder / "roots"))),
    }
    image = import_image(rig.engine, "seeding", files)
    name, script = f"seeded-{owner.admin}", "echo more >> ../hub/index && touch model"
    assert (
        run(rig, script, (name, "/cache"), image=image, owner=owner, workdir="/cache/a").tail == b""
    )
    script = "touch model; cat ../hub/index"
    assert said(run(rig, script, (name, "/v"), owner=owner, workdir="/v/b")) == ["seed", "more"]
    assert uids(Path(rig.engine.request("GET", f"/volumes/{name}")["Mountpoint"])) == {ANN.uid}
    assert uids(rig.folder / "roots") == {0}


def test_what_is_missing_in_an_upload_is_the_owners(rig):
    data = make(rig.folder / "data")
    mounts = [(data, "/workspace/in/set", True)]
    options = {"upload": rig.upload([("train", b"")]), "workdir": "runs/new"}
    report = run(rig, "cat ../../in/set/note > model; touch ../../in/index", *mounts, **options)
    assert said(report) == []
    work = rig.state_dir / "work" / str(report.key)
    assert (work / "runs/new/model").read_text() == "the note\n" and uids(work) == {ANN.uid}


def test_a_hosts_default_volumes_that_are_missing_are_made_for_everyone(rig):
    scratch = rig.folder / "site/scratch"
    rig.restart(mounts=(Mount(str(scratch), "/scratch"), Mount("everyones", "/cache")))
    for owner in (ANN, BOB):
        assert said(run(rig, "touch /scratch/$USER /cache/$USER", owner=owner)) == []
    assert (os.stat(scratch).st_uid, stat.S_IMODE(os.stat(scratch).st_mode)) == (0, 0o1777)


@pytest.mark.variant
def test_an_agent_that_is_not_root_hands_a_new_volume_over_through_docker(rig, monkeypatch):
    image = import_image(rig.engine, "seeding", {"cache/hub/index": file("seed\n")})
    monkeypatch.setattr(os, "geteuid", lambda: ANN.uid)
    script = "echo more >> /cache/hub/index && touch /cache/model"
    assert said(run(rig, script, ("unreached", "/cache"), image=image, owner=ADMIN)) == []
