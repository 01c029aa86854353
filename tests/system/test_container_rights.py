"""Containers of users who are no admins, on a real Docker engine."""

import io
import json
import os
import shutil
import struct
import tarfile
import urllib.parse

import pytest

from nodeagent.exec.accounts import Account
from nodeagent.exec.docker import container as container_module
from nodeagent.model.launch import HealthCheck, Mount, Owner, PublishedPort, Pull
from nodeagent.model.reports import Ending
from tests.exec.registry import LOGIN, Registry
from tests.exec.rig import HOST, ME, files_in, retry_of
from tests.system import test_containers
from tests.system.sick_mounts import hung_mount, private_mounts
from tests.system.test_containers import container, rig_on
from tests.waiting import wait_for

rig, steady_engine = test_containers.rig, test_containers.steady_engine
pytestmark = pytest.mark.usefixtures("homes")
ANN, BOB = Owner("ann", 42001, 42001), Owner("bob", 42002, 42002)
TEAM = 42100
_CAP_DAC_OVERRIDE = 1


@pytest.fixture
def homes(rig, monkeypatch):
    """Closed to each other. The machine's own list of users is left alone."""
    accounts = {ME.name: Account(ME.name, ME.uid, ME.gid)}
    for name, uid, gid in ((each.name, each.uid, each.gid) for each in (ANN, BOB)):
        os.chown(make(rig.folder / name, 0o700), uid, gid)
        accounts[name] = Account(name, uid, gid, (gid, TEAM), str(rig.folder / name))
    monkeypatch.setattr(container_module, "owner_account", lambda owner, _: accounts[owner.name])


def make(folder, mode=0o755):
    folder.mkdir()
    folder.chmod(mode)
    (folder / "note").write_text("the note\n")
    return folder


def import_image(engine, name, files, changes=None):
    """Busybox and `files`, each of which is its content and TarInfo's attributes."""
    packed = engine.request("GET", f"/containers/{engine.run('true')}/export")
    archive = io.BytesIO(packed)
    with tarfile.open(fileobj=archive, mode="a") as tar:
        for path, (content, attributes) in files.items():
            member = tarfile.TarInfo(path)
            member.size = len(content)
            for attribute, value in attributes.items():
                setattr(member, attribute, value)
            tar.addfile(member, io.BytesIO(content))
    query = {"fromSrc": "-", "repo": name} | ({"changes": changes} if changes else {})
    engine.request("POST", f"/images/create?{urllib.parse.urlencode(query)}", archive.getvalue())
    return name


def run(rig, script, *mounts, owner=ANN, **options):
    mounts = tuple(Mount(str(source), *rest) for source, *rest in mounts)
    return rig.run(container(script, owner=owner, mounts=mounts, **options))


def assert_never_started(report, code, *words):
    assert (report.ending, report.reason.code) == (Ending.NOT_STARTED, code), report
    assert all(str(word) in report.reason.message for word in (HOST, *words)), report


def test_no_program_in_the_image_makes_a_task_a_command_or_a_health_check_root(rig):
    with open(shutil.which("cat"), "rb") as file:
        cat = file.read()
    capability = struct.pack("<5I", 0x02000000, 1 << _CAP_DAC_OVERRIDE, 0, 0, 0).decode()
    capable = {"mode": 0o755, "pax_headers": {"SCHILY.xattr.security.capability": capability}}
    files = {"setuid/cat": (cat, {"mode": 0o4755}), "capable/cat": (cat, capable)}
    image = import_image(rig.engine, "raising", files)
    libraries = [path for path in ("/lib", "/lib64") if os.path.exists(path)]
    mounts = [(make(rig.folder / "roots", 0o700), "/roots"), *((it, it, True) for it in libraries)]
    script = "/setuid/cat /roots/note 2>&1; grep -E 'NoNewPrivs|CapBnd' /proc/self/status"

    trusted = Owner(ANN.name, ANN.uid, ANN.gid, admin=True)
    assert b"the note" in run(rig, script, *mounts, owner=trusted, image=image).tail
    said = run(rig, script, *mounts, image=image).tail.decode()
    assert "Permission denied" in said and "the note" not in said
    assert said.split()[-4:] == ["CapBnd:", "0" * 16, "NoNewPrivs:", "1"]

    mounts = tuple(Mount(str(source), *rest) for source, *rest in mounts)
    check = HealthCheck(("/setuid/cat", "/roots/note"), timeout=60)
    options = {"owner": ANN, "mounts": mounts, "service": True, "health": check}
    key = rig.start(container("sleep 600", image, **options))
    assert "Permission denied" in rig.waiting(key, "not_ready").reason.message
    for program in ("/setuid/cat", "/capable/cat"):
        code, out, err = rig.exec(key, (program, "/roots/note"))
        assert (code, out) == (1, b"") and b"Permission denied" in err


def test_a_home_a_groups_data_and_a_new_folder_can_be_mounted(rig):
    home, team = rig.folder / "ann", make(rig.folder / "team", 0o750)
    os.chown(team, 0, TEAM)
    (home / "a:link").symlink_to(make(team / "set"))
    mounts = [(home, "/home"), (home / "a:link", "/home/in/set", True), (home / "runs/1", "/out")]
    mounts.append((team / "note", "/out/config"))
    script = "cat /home/note /home/in/set/note /out/config > /out/made"
    assert run(rig, script, *mounts, workdir="/out/here").exit_code == 0
    assert (home / "runs/1/made").read_text() == "the note\n" * 3
    made = ("runs", "runs/1", "runs/1/here", "runs/1/config", "in", "in/set")
    assert {(home / name).stat().st_uid for name in made} == {ANN.uid}


def test_a_path_that_its_owner_cannot_reach_or_make_is_refused(rig):
    home, closed = rig.folder / "ann", make(rig.folder / "bob/open")
    (home / "link").symlink_to(closed)
    (home / "root").symlink_to("/")
    for source in (closed, closed / "note", home / "link", f"{home}/../bob/open"):
        report = run(rig, "true", (source, "/in"))
        assert_never_started(report, "volume_not_allowed", source, "Permission denied")
    assert_never_started(run(rig, "true", (home / "root", "/in")), "volume_not_allowed", "admins")

    public = make(rig.folder / "public")
    declares = import_image(rig.engine, "declares", {}, "VOLUME /in/new")
    leading = import_image(rig.engine, "leading", {"out": link_to("/in/new")})
    for report in (
        run(rig, "true", (public, "/in"), (home, "/out"), image=leading),
        run(rig, "true", (public / "new", "/in")),
        run(rig, "true", (public, "/in"), (home, "/in/new")),
        run(rig, "true", (public, "/in"), workdir="/in/new"),
        run(rig, "true", (public, "/in"), image=declares),
    ):
        assert_never_started(report, "volume_not_allowed", public / "new")
    assert os.listdir(public) == ["note"]


def test_a_source_that_becomes_a_link_during_the_pull_is_refused(rig):
    mine, closed = rig.folder / "ann/data", make(rig.folder / "bob/open")
    with rig.engine.host.call(Registry) as registry:
        config = {"auths": {registry.address: {"auth": LOGIN}}}
        (rig.folder / "config.json").write_text(json.dumps(config))
        mounts = (Mount(str(mine), "/in"),)
        key = rig.start(container([], f"{registry.address}/app", owner=ANN, mounts=mounts))
        rig.waiting(key, "pulling")
        mine.rmdir()
        mine.symlink_to(closed)
        registry.fast.set()
        assert_never_started(rig.ended(key), "volume_not_allowed", mine)


def test_a_volume_on_a_hung_mount_is_named_and_holds_up_no_other_start(steady_engine, monkeypatch):
    with private_mounts(), rig_on(steady_engine, monkeypatch) as inner:
        folder = make(inner.folder / "server")
        with hung_mount(folder):
            mounts = (Mount(str(folder / "data"), "/in"),)
            keys = [
                inner.start(container("true", owner=who, mounts=mounts)) for who in [ANN, ME] * 9
            ]
            for key in keys:
                assert str(folder) in inner.waiting(key, "path_hung").reason.message
            assert run(inner, "true", owner=BOB).exit_code == 0
            for key in keys:
                inner.stop(key)
            assert {inner.ended(key).reason.code for key in keys} == {"stopped"}


def test_a_named_volume_is_its_makers_unless_an_admin_shares_it(rig):
    assert run(rig, "echo hers > /v/note", ("cache", "/v")).exit_code == 0
    assert run(rig, "cat /v/note", ("cache", "/v")).tail == b"hers\n"
    assert_never_started(run(rig, "true", ("cache", "/v"), owner=BOB), "volume_not_allowed", "ann")

    path = rig.engine.request("POST", "/volumes/create", {"Name": "database"})["Mountpoint"]
    assert_never_started(run(rig, "true", ("database", "/v")), "volume_not_allowed", path)
    os.chown(path, ANN.uid, 0)
    assert run(rig, "true", ("database", "/v")).exit_code == 0
    labels = {"nodeagent.shared": ""}
    rig.engine.request("POST", "/volumes/create", {"Name": "sets", "Labels": labels})
    assert run(rig, "true", ("sets", "/v"), owner=BOB).exit_code == 0


def test_a_colleagues_login_and_private_image_are_of_no_use(rig):
    anns, bobs = (make(rig.folder / name / ".docker") for name in ("ann", "bob"))
    with rig.engine.host.call(Registry) as registry:
        registry.fast.set()
        image, config = f"{registry.address}/app", {"auths": {registry.address: {"auth": LOGIN}}}
        (anns / "config.json").write_text(json.dumps(config))
        (bobs / "config.json").symlink_to(anns / "config.json")
        assert_never_started(run(rig, [], owner=BOB, image=image), "pull_denied")
        assert run(rig, [], image=image).tail == b"pulled\n"
        rig.restart()
        for pull in (Pull.MISSING, Pull.NEVER):
            assert_never_started(run(rig, [], owner=BOB, image=image, pull=pull), "pull_denied")
        (bobs / "config.json").unlink()
        (bobs / "config.json").write_text(json.dumps(config))
        assert run(rig, [], owner=BOB, image=image).tail == b"pulled\n"
    for owner in (ANN, BOB):
        assert run(rig, [], owner=owner, image=image, pull=Pull.NEVER).tail == b"pulled\n"


def test_no_group_file_gives_a_task_other_groups_than_its_owners(rig):
    honest, misleading = f"root:x:0:ann\n{TEAM}:x:{TEAM}:\n", f"{TEAM}:x:0:\n"
    link = {"type": tarfile.SYMTYPE, "linkname": "groups"}
    files = {"etc/groups": (misleading.encode(), {}), "etc/group": (b"", link)}
    image = import_image(rig.engine, "misleading", files)
    (roots := rig.folder / "group").write_text(honest)
    for mounts in ((), [(roots, "/etc/group", True)]):
        assert_never_started(run(rig, "true", *mounts, image=image), "bad_group_file", TEAM)

    files["etc/groups"] = (honest.encode(), {"mode": 0o666})
    linked = import_image(rig.engine, "linked", files)
    hidden = run(rig, "true", (roots, "/etc/group", True), image=linked)
    assert_never_started(hidden, "bad_group_file", "plain file")
    (etc := make(rig.folder / "etc")).joinpath("group").symlink_to("/new")
    for name in ("hostname", "hosts", "resolv.conf"):
        (etc / name).touch()
    assert_never_started(run(rig, "true", (etc, "/etc", True)), "bad_group_file", "/new")

    expected = b"%d %d\n" % (ANN.gid, TEAM)
    assert run(rig, "id -G", (roots, "/etc/group", True)).tail == expected
    os.chown(roots, ANN.uid, ANN.gid)
    for mount in ((roots, "/etc/group", True), (rig.folder / "ann", "/etc")):
        assert_never_started(run(rig, "true", mount), "bad_group_file", "can change")

    image = import_image(rig.engine, "writable", {"etc/group": (honest.encode(), {"mode": 0o666})})
    key = rig.start(container("sleep 600", image, owner=ANN))
    rig.running(key)
    for script in (f"echo {TEAM}:x:0: > /etc/group", "mv /etc/group /tmp", "mv /etc /old"):
        assert rig.exec(key, script)[0] == 1
    assert rig.exec(key, "id -G; tail -n 2 /etc/group")[1] == expected + honest.encode()
    assert not [it for it in rig.engine.containers(True) if it["Names"][0].endswith("-probe")]


def test_low_ports_and_nvidias_other_devices_are_for_admins(rig):
    assert_never_started(run(rig, "true", ports=(PublishedPort(443, 8443),)), "port_not_allowed")
    assert_never_started(run(rig, "true", env={"NVIDIA_MIG_CONFIG_DEVICES": "all"}), "bad_env")
    image = import_image(rig.engine, "asking", {}, "ENV NVIDIA_IMEX_CHANNELS=0")
    assert run(rig, "echo ${NVIDIA_IMEX_CHANNELS-unset}", image=image).tail == b"unset\n"
    report = run(rig, "true", ("/dev/null", "/var/run/nvidia-container-devices/all"))
    assert_never_started(report, "volume_not_allowed", "gpus")
    files = {"gpus": link_to("/var/run/nvidia-container-devices/all")}
    report = run(rig, "true", ("/dev/null", "/gpus"), image=import_image(rig.engine, "led", files))
    assert_never_started(report, "volume_not_allowed", "gpus")


def results_of(rig, key):
    return files_in(rig.state_dir / "work" / str(key))


def open_folder(mode=0o777):
    return b"", {"type": tarfile.DIRTYPE, "mode": mode}


def link_to(target):
    return b"", {"type": tarfile.SYMTYPE, "linkname": target}


def test_results_hold_nothing_of_a_volume_wherever_the_image_puts_it(rig):
    shared, own = make(rig.folder / "shared"), rig.folder / "ann"
    make(shared / "closed", 0o700)
    os.chown(own / "note", ANN.uid, ANN.gid)
    image = import_image(
        rig.engine, "linked", {"app": open_folder(), "data": link_to("/app/out/data")}
    )
    options = {"image": image, "workdir": "/app"}

    inside = run(rig, "echo 1 > model", (shared, "/app/set"), (own, "/app/home"), **options)
    assert results_of(rig, inside.key) == {"model": "1\n"}
    linked = run(rig, "echo 1 > model", (shared, "/data"), **options)
    assert results_of(rig, linked.key) == {"model": "1\n"}
    assert run(rig, "echo 1 > model", (own, "/app"), **options).results is None


@pytest.mark.parametrize(
    ("script", "changes"),
    [
        ("echo 2 >> table", None),
        ("mkdir out; mv table out", None),
        ("echo 2 >table", "VOLUME /app"),
    ],
)
def test_a_changed_file_that_is_not_the_owners_stays_in_the_container(rig, script, changes):
    files = {"app": open_folder(), "app/table": (b"", {"mode": 0o666})}
    options = {"image": import_image(rig.engine, "open", files, changes), "workdir": "/app"}
    assert b"kept" not in run(rig, "echo 1 > model", **options).tail
    report = run(rig, f"echo 1 > model; {script}", **options)
    name = f"nodeagent-kept-{report.key}"
    assert results_of(rig, report.key) == {"model": "1\n"} and name.encode() in report.tail
    wait_for(
        lambda: [f"/{name}"] in [it["Names"] for it in rig.engine.containers(stopped_too=True)],
        "the container to be set aside",
    )


def test_results_are_kept_where_the_owner_has_another_uid_on_this_host(rig):
    image = import_image(rig.engine, "plain", {"app": open_folder()})
    options = {"image": image, "workdir": "/app", "owner": Owner(ANN.name, 7, 7)}
    report = run(rig, "mkdir out; echo 1 > out/ckpt", **options)
    assert results_of(rig, report.key) == {"out/ckpt": "1\n"}


def test_a_retry_waits_for_the_last_attempts_files_and_can_write_them_as_a_named_user(rig):
    passwd = (b"trainer:x:1234:1234::/:/bin/sh\n", {})
    image = import_image(rig.engine, "named", {"app": open_folder(), "etc/passwd": passwd})
    script = "echo 1 > ckpt; echo saved; until [ -e /shared/go ]; do sleep 0.05; done"
    first = container(script, image, user="trainer", workdir="/app")
    rig.said(rig.start(first))
    second = rig.start(retry_of(first, "echo 2 >> ckpt"))
    assert "still running" in rig.waiting(second, "awaiting_results").reason.message
    (rig.folder / "go").touch()
    assert rig.ended(second).exit_code == 0
    assert results_of(rig, second) == {"ckpt": "1\n2\n"}
    wait_for(lambda: not (rig.state_dir / "work" / str(first.key)).exists(), "the old copy to go")


def test_a_retry_gets_its_files_back_and_none_is_written_into_a_volume(rig):
    roots = make(rig.folder / "roots")
    (roots / "set").mkdir()
    plain = import_image(rig.engine, "plain", {"app": open_folder()})
    mounts = (Mount(str(roots), "/app/set"),)
    first = container(
        "mkdir out; echo 1 > out/ckpt", plain, owner=ANN, workdir="/app", mounts=mounts
    )
    rig.run(first)
    second = retry_of(first, "echo 2 >> out/ckpt")
    assert rig.run(second).exit_code == 0
    assert results_of(rig, second.key) == {"out/ckpt": "1\n2\n"}

    # The tag now names an image in which the volume would cover the working folder.
    covered = import_image(
        rig.engine, "covered", {"app": open_folder(), "app/set": link_to("/app")}
    )
    third = retry_of(second, "true", image=covered)
    rig.run(third)
    redirected = import_image(
        rig.engine, "led", {"app": open_folder(), "app/out": link_to("/app/set")}
    )
    assert b"started without" in rig.run(retry_of(third, "true", image=redirected)).tail
    assert files_in(roots) == {"note": "the note\n"}
    assert results_of(rig, second.key) == {"out/ckpt": "1\n2\n"}
