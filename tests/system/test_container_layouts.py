"""Images that were made for another user, in the layouts of popular ones, run as a job's owner."""

import json
import os
import tarfile

import pytest

from nodeagent.exec.docker import image_files, layer
from nodeagent.model.launch import Mount, Owner
from tests.exec.rig import ME, retry_of
from tests.system import test_container_rights, test_containers
from tests.system.test_container_rights import (
    ANN,
    TEAM,
    import_image,
    link_to,
    make,
    results_of,
    run,
)
from tests.system.test_containers import container
from tests.waiting import wait_for

rig, steady_engine = test_containers.rig, test_containers.steady_engine
homes = test_container_rights.homes
pytestmark = pytest.mark.usefixtures("homes")
ADMIN = Owner(ANN.name, ANN.uid, ANN.gid, admin=True)
ROOT = "root:x:0:0:root:/root:/bin/sh\n"
PATH = "/usr/local/bin:/usr/bin:/bin"


def folder(mode=0o755, uid=0, gid=0):
    return b"", {"type": tarfile.DIRTYPE, "mode": mode, "uid": uid, "gid": gid}


def file(text, mode=0o644, uid=0):
    return text.encode(), {"mode": mode, "uid": uid, "mtime": 1_700_000_000}


def program(words, mode=0o755, uid=0):
    return file(f"#!/bin/sh\necho {words}\n", mode, uid)


def said(report):
    assert report.exit_code == 0, (report.reason, report.tail)
    return report.tail.decode().split()


def owners(top):
    return {
        path: (found.st_uid, found.st_gid, found.st_mode)
        for path in (top, *top.rglob("*"))
        if (found := path.lstat())
    }


def test_the_owner_has_a_name_groups_and_a_home_whoever_the_image_lists(rig):
    script = "whoami; id -Gn; echo ~ ~ann; touch ~/made"
    expected = ["ann", "ann", f"group{TEAM}"]
    assert said(run(rig, script)) == [*expected, "/root", "/root"]

    passwd = f"{ROOT}ubuntu:x:{ANN.uid}:{ANN.gid}::/home/ubuntu:/bin/sh\nann:x:7:7::/no:/bin/sh\n"
    files = {"etc/passwd": file(passwd), "etc/group": file(f"ubuntu:x:{ANN.gid}:\n")}
    image = import_image(rig.engine, "taken", files, "USER 5")
    key = rig.start(container(f"{script}; id -u ubuntu; sleep 600", image, owner=ADMIN))
    expected += ["/home/ann", "/home/ann"]
    assert rig.said(key, lines=4) == [*expected, str(ANN.uid)]
    assert rig.exec(key, script)[:2] == (0, rig.log(key).rpartition(b"%d" % ANN.uid)[0])


def test_rays_layout_with_python_in_a_closed_home(rig):
    files = {
        "etc/passwd": file(f"{ROOT}ray:x:1000:100::/home/ray:/bin/sh\n"),
        "home/ray": folder(0o750, 1000, 100),
        "home/ray/.bashrc": file("private", 0o600, 1000),
        "home/ray/.cache": folder(0o700, 1000),
        "home/ray/anaconda3/bin/python": program("python", uid=1000),
    }
    changes = (
        f"USER 1000\nENV HOME=/home/ray PATH=/home/ray/anaconda3/bin:{PATH}\nWORKDIR /home/ray"
    )
    image = import_image(rig.engine, "ray", files, changes)
    script = "python; cat ~/.bashrc; mkdir ~/ray_results ~/.cache/pip; echo 1 > ray_results/trial"
    script += "; echo secret > ~/.cache/token"
    report = run(rig, script, image=image)
    assert said(report) == ["python", "private"]
    assert results_of(rig, report.key) == {"ray_results/trial": "1\n"}


def test_what_the_owner_wrote_in_a_home_is_kept_and_what_they_were_given_is_not(rig):
    files = {"root": folder(0o700), "root/notes": file("theirs"), "root/scores": file("theirs")}
    image = import_image(rig.engine, "home", files, "WORKDIR /app")
    assert run(rig, "cat ~/notes", image=image).results is None
    report = run(rig, "mkdir ~/runs; echo 1 | tee ~/runs/model ~/scores", image=image)
    home = f"container-{report.key}/root"
    assert results_of(rig, report.key) == {f"{home}/runs/model": "1\n", f"{home}/scores": "1\n"}


def test_vllms_layout_with_a_cache_tools_and_a_venv_of_roots(rig):
    packages = "opt/venv/lib/python3.12/site-packages"
    files = {
        "etc/passwd": file(ROOT),
        "root": folder(0o700),
        "root/.local/bin/uv": program("uv"),
        "opt/venv/pyvenv.cfg": file("home = /root/.local/bin\nversion_info = 3.12.11\n"),
        "opt/venv/bin/python": link_to("/root/.local/bin/uv"),
        packages: folder(),
        "start": file('#!/bin/sh\nexec "$@"\n', 0o700),
    }
    changes = f'ENV PATH=/opt/venv/bin:{PATH}\nENTRYPOINT ["/start"]'
    image = import_image(rig.engine, "vllm", files, changes)
    cache = rig.folder / "ann"
    script = (
        "python; uv; cat ~/.cache/huggingface/note; touch ~/.cache/huggingface/model; "
        f"mkdir ~/.cache/vllm ~/.local/lib /{packages}/more; "
        "touch /opt/venv/bin/more ~/.cache/vllm/x"
    )
    report = run(rig, f"set -e; {script}", (cache, "/root/.cache/huggingface"), image=image)
    assert said(report) == ["uv", "uv", "the", "note"]
    assert (cache / "model").stat().st_uid == ANN.uid
    assert results_of(rig, report.key) == {"opt/venv/bin/more": ""}


@pytest.mark.parametrize("sees_layer", [True, pytest.param(False, marks=pytest.mark.variant)])
def test_pytorchs_layout_with_a_workspace_of_roots(rig, monkeypatch, sees_layer):
    if not sees_layer:
        monkeypatch.setattr("nodeagent.exec.docker.changes.upper_folder", lambda _: None)
    files = {
        "workspace/examples/mnist/main.py": file("code"),
        "workspace/logs": folder(),
        "workspace/README.md": file("words"),
        "workspace/history": file("0\n"),
    }
    image = import_image(rig.engine, "pytorch", files, "WORKDIR /workspace")
    idle = run(rig, "touch logs/lock && rm logs/lock", image=image)
    assert (idle.exit_code, idle.results) == (0, None)

    first = container("echo 1 >> history; echo 1 > examples/mnist/model", image, owner=ANN)
    assert results_of(rig, rig.run(first).key) == {
        "history": "0\n1\n",
        "examples/mnist/model": "1\n",
    }
    second = rig.run(retry_of(first, "echo 2 >> examples/mnist/model"))
    assert results_of(rig, second.key) == {"history": "0\n1\n", "examples/mnist/model": "1\n2\n"}


def test_jupyters_layout_with_a_home_too_large_to_list(rig, monkeypatch):
    monkeypatch.setattr(image_files, "_LISTED_ENTRIES", 3)
    files = {
        "etc/passwd": file(f"{ROOT}jovyan:x:1000:100::/home/jovyan:/bin/sh\n", 0o664),
        "home/jovyan": folder(0o6770, 1000, 100),
        **{f"home/jovyan/.a/{n}": folder(0o2770, 1000, 100) for n in range(3)},
        "home/jovyan/.local/share": folder(0o2770, 1000, 100),
        "home/jovyan/work": folder(0o2770, 1000, 100),
        "data": folder(0o700),
    }
    changes = "USER jovyan\nWORKDIR /home/jovyan/work\nVOLUME /data"
    image = import_image(rig.engine, "jupyter", files, changes)
    script = "touch ~/.local/share/runtime notebook /data/index && echo ~"
    assert said(run(rig, script, image=image)) == ["/home/jovyan"]
    assert said(run(rig, "echo ~", image=image, owner=ME)) == ["/home/jovyan"]


def test_with_no_working_folder_the_top_takes_new_files_and_keeps_its_own(rig):
    report = run(rig, "echo 1 > model; mkdir -p ~/.cache/hub; mv /bin /etc /tmp 2>&- || ls /")
    assert {"bin", "etc", "model"} <= set(said(report))
    assert os.listdir(rig.state_dir / "work" / str(report.key)) == ["model"]


def test_nothing_on_the_host_is_changed_wherever_a_link_puts_a_mount(rig):
    roots, home = make(rig.folder / "roots"), rig.folder / "ann"
    make(roots / ".cache")
    before = owners(roots)
    files = {"root/.cache": folder(), "data": link_to("/root")}
    image = import_image(rig.engine, "leading", files)
    (home / "in").symlink_to(os.path.relpath(make(rig.folder / "root"), home))
    script = "cat /root/note; touch /root/.cache/x 2>&- || whoami"
    shown = ["the", "note", "ann"]
    for mounts in ([(roots, "/data")], [(home, "/mine"), (roots, "/mine/in")]):
        assert said(run(rig, script, *mounts, image=image)) == shown
        assert owners(roots) == before

    assert run(rig, "ln -s ../root /v/in", ("outer", "/v"), image=image).exit_code == 0
    assert said(run(rig, script, ("outer", "/v"), (roots, "/v/in"), image=image)) == shown
    assert owners(roots) == before
    body = {"Name": "common", "Labels": {"nodeagent.shared": ""}}
    common = rig.engine.request("POST", "/volumes/create", body)["Mountpoint"]
    assert said(run(rig, "echo ~", ("outer", "/v"), ("common", "/v/in"), image=image)) == ["/tmp"]
    assert (os.stat(common).st_uid, os.listdir(common)) == (0, [])
    wait_for(lambda: not os.listdir(rig.state_dir / "exec/mounts"), "the links to go")


def test_a_container_that_an_agent_left_half_made_is_made_anew(rig, monkeypatch):
    unpack, reached = layer.Layer.unpack, []

    async def hang(*_):
        reached.append(True)
        await rig.executor._engine.call("GET", "/events", seconds=None)

    monkeypatch.setattr(layer.Layer, "unpack", hang)
    mounts = (Mount(str(rig.folder / "ann"), "/in"), Mount(str(rig.folder / "ann"), "/in/too"))
    key = rig.start(container("whoami; cat /in/too/note", owner=ANN, mounts=mounts))
    wait_for(lambda: reached, "the container to be created")
    monkeypatch.setattr(layer.Layer, "unpack", unpack)
    rig.restart()
    assert said(rig.ended(key)) == ["ann", "the", "note"]


def test_the_owners_docker_proxies_are_set_unless_the_job_has_its_own(rig):
    proxies = {"default": {"httpsProxy": "http://proxy.test:3128", "noProxy": "lab.test"}}
    (make(rig.folder / "ann/.docker") / "config.json").write_text(json.dumps({"proxies": proxies}))
    (rig.folder / "config.json").write_text('{"proxies": {"default": {"ftpProxy": "secret"}}}')
    script = "echo $HTTPS_PROXY $https_proxy $NO_PROXY $FTP_PROXY"
    report = run(rig, script, env={"NO_PROXY": "own"})
    assert said(report) == ["http://proxy.test:3128", "http://proxy.test:3128", "own"]
