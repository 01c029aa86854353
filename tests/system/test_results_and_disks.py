"""Results among other users and mounts, and on disks that are small, full or stalled.

Each agent has a mount namespace of its own, which its tasks share.
"""

import contextlib
import json
import os
import pwd
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest

from nodeagent.client.connection import AgentConnection, route
from nodeagent.model.reports import Written
from tests.agents.rig import AGENT, CTL, Cluster, assert_refused, environment
from tests.agents.test_results import finished, upload_to
from tests.exec.rig import files_in, retry_of
from tests.system.conftest import require
from tests.system.test_containers import NOBODY, container, rig_on
from tests.waiting import wait_for

MIB = 2**20


@pytest.fixture
def cluster():
    """In a folder that other users can enter, unlike pytest's."""
    require("unshare", "nsenter", "mount", "fsfreeze", "mkfs.ext4", "setpriv")
    folder = Path(tempfile.mkdtemp(prefix="results-"))
    folder.chmod(0o777)
    cluster = Cluster(folder)
    try:
        yield cluster
    finally:
        cluster.close()
        shutil.rmtree(folder)


def add(cluster, disk=None):
    """`disk` is what to give `mount` for the state folder."""
    agent = cluster.add(group="nogroup")
    agent.socket = agent.settings["socket"] = str(agent.folder / "agent.sock")
    agent.client = AgentConnection(agent.socket)
    agent.state.mkdir(0o711)
    mount = f"mount {disk} {shlex.quote(str(agent.state))}" if disk else "true"
    agent.program = ("unshare", "--mount", "sh", "-ec", f'{mount}; exec "$@"', "sh", *AGENT)
    return agent


def inside(agent, *command):
    subprocess.run(["nsenter", "-m", "-t", str(agent.process.pid), *command], check=True)


def seen_by(agent, path):
    return Path(f"/proc/{agent.process.pid}/root{path}")


def ctl_as(user, agent, *words):
    """It keeps the right to read any file, since the tests' Python may live in root's home."""
    powers = ("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search")
    become = ("setpriv", f"--reuid={user}", "--regid=nogroup", "--clear-groups", *powers)
    command = [*become, *CTL, "--socket", agent.socket, *words]
    return subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=120)


def node_problem(agent, name, code):
    def found():
        problems = agent.status()["problems"]
        return next(
            (it["message"] for it in problems if (it["node"], it["code"]) == (name, code)), ""
        )

    return found


def test_nothing_crosses_a_bind_mount_in_a_working_folder(cluster):
    agent = add(cluster)
    cluster.form()
    (data := cluster.folder / "data").mkdir()
    (data / "set").write_text("precious")
    (data / "train.py").write_text("code")
    script = f"""
        mkdir data; mount --bind {data} data; mount --bind {data}/train.py train.py
        printf weights > model.pt
    """
    job = finished(agent, script)
    assert agent.job(job)["tasks"][0]["results"] == {"files": 1, "size": 7, "container": None}
    copied = agent.try_ctl("cp", f"{job}:", cluster.folder / "copy")
    assert "data is left out: something is mounted there" in copied.stderr
    assert files_in(cluster.folder / "copy") == {"model.pt": "weights"}
    assert_refused(agent.try_ctl("cp", f"{job}:data/set", cluster.folder), "mounted")

    removed, work = agent.try_ctl("rm", job), agent.state / f"work/{job}-0-1"
    assert removed.returncode == 1 and "data: something is mounted there" in removed.stderr
    assert not (work / "model.pt").exists()
    inside(agent, "umount", work / "data", work / "train.py")
    agent.ctl("rm", job)
    assert not work.exists()
    assert files_in(data) == {"set": "precious", "train.py": "code"}


def test_results_are_for_their_owner_who_gets_only_what_they_could_read(cluster):
    agent = add(cluster)
    cluster.form()
    owner, colleague = partial(ctl_as, "nobody", agent), partial(ctl_as, "daemon", agent)
    assert not os.path.isdir(pwd.getpwnam("nobody").pw_dir)
    (secret := cluster.folder / "secret").write_text("the key")
    secret.chmod(0o600)
    script = f"printf weights > model.pt; ln -s {secret} soft"
    job = json.loads(owner("run", "--no-inherit", "--json", "sh", "-c", script).stdout)["id"]
    # As any user can where fs.protected_hardlinks is off.
    os.link(secret, agent.state / f"work/{job}-0-1/hard")

    copied = owner("cp", f"{job}:", cluster.folder / "copy")
    assert copied.returncode == 1 and "hard is left out" in copied.stderr
    assert files_in(cluster.folder / "copy") == {"model.pt": "weights", "soft": str(secret)}
    for name, why in (("hard", "may not read"), ("soft", "leads outside")):
        assert_refused(owner("cp", f"{job}:{name}", cluster.folder / "x"), why)

    for ledger_knows_it in (True, False):
        if not ledger_knows_it:
            agent.stop()
            reset = [*AGENT, "reset", f"--state-dir={agent.state}"]
            subprocess.run(reset, env=environment(), check=True, capture_output=True)
            agent.start()
            agent.client.post(route("init"), {"name": "another"})
            agent.await_head()
        for words in (("cp", f"{job}:", cluster.folder / "stolen"), ("rm", job)):
            assert_refused(colleague(*words), "belongs to nobody")
    assert colleague("results", "--json").stdout == "[]\n"
    assert job in owner("results").stdout
    assert owner("rm", job).returncode == 0
    assert job not in agent.ctl("results") and secret.read_text() == "the key"


def test_a_hundred_tasks_with_an_upload_all_succeed_on_small_disks(cluster):
    for _ in range(2):
        add(cluster, "-t tmpfs -o size=200m,mode=711 tmpfs")
    agent = cluster.form()[0]
    (code := cluster.folder / "code").mkdir()
    (code / "blob").write_bytes(os.urandom(10 * MIB))
    least_free = []

    def ended(job):
        least_free.extend(shutil.disk_usage(seen_by(it, it.state)).free for it in cluster)
        return job["ended_at"]

    job = agent.ctl("run", "-d", "--array=100", "--upload", code, "true")
    tasks = agent.await_job(job, ended, timeout=240)["tasks"]
    assert [(task["state"], task["attempt"]) for task in tasks] == [("succeeded", 1)] * 100
    assert min(least_free) > 10 * MIB
    assert agent.ctl("results", "--json") == "[]"


def test_a_full_host_names_who_fills_it_and_takes_work_again_after_rm(cluster):
    roomy, small = add(cluster), add(cluster, "-t tmpfs -o size=100m,mode=711 tmpfs")
    cluster.form()
    fill = ("run", "--no-inherit", "--json", "--node=n2", "sh", "-c", "cat /dev/zero > big; true")
    job = json.loads(ctl_as("nobody", roomy, *fill).stdout)["id"]
    problem = node_problem(roomy, "n2", "disk_full")
    wait_for(lambda: "of nobody's results" in problem(), "the owner to be named")
    assert all(word in problem() for word in ("n2", str(small.state), "free of 100 MiB", " rm JOB"))

    tasks = roomy.job(finished(roomy, "true", array=4))["tasks"]
    assert {task["node"] for task in tasks} == {"n1"}
    waiting = roomy.submit("true", node="n2")
    assert roomy.job(waiting)["state"] == "pending"
    roomy.ctl("cp", f"{job}:big", cluster.folder)
    size = roomy.job(job)["tasks"][0]["results"]["size"]
    assert (cluster.folder / "big").stat().st_size == size > 50 * MIB
    roomy.ctl("rm", job)
    roomy.await_state(waiting, "succeeded")


def test_a_task_that_waits_for_room_can_be_cancelled_when_nothing_can_be_written(cluster):
    roomy, small = add(cluster), add(cluster, "-t tmpfs -o size=100m,mode=711 tmpfs")
    cluster.form()
    (code := cluster.folder / "code").mkdir()
    (code / "blob").write_bytes(bytes(60 * MIB))
    filler = seen_by(small, small.state / "filler")
    filler.write_bytes(bytes(50 * MIB))
    job = roomy.ctl("run", "-d", "--node=n2", "--upload", code, "true")
    roomy.await_job(job, lambda it: it["reason"]["code"] == "awaiting_disk")
    with contextlib.suppress(OSError), open(filler, "ab", buffering=0) as file:
        while file.write(bytes(MIB)):
            pass
    roomy.ctl("cancel", job)
    roomy.await_state(job, "cancelled")


def test_a_stalled_disk_is_named_and_a_task_that_it_holds_up_goes_elsewhere(cluster):
    subprocess.run(["mkfs.ext4", "-q", image := cluster.folder / "image", "200M"], check=True)
    roomy, stalling = add(cluster), add(cluster, f"-o loop {image}")
    hurried = (
        "import nodeagent.exec.space as space, nodeagent.main as main;"
        "space.STALLED_SECONDS = 3; main.main()"
    )
    stalling.program = (*stalling.program[: -len(AGENT)], sys.executable, "-c", hurried)
    cluster.form()
    roomy.client.post(route("nodes", "n1", "drain"))
    inside(stalling, "fsfreeze", "--freeze", stalling.state)
    try:
        job = roomy.submit(f"echo $NODEAGENT_NODE >> {cluster.folder}/runs")
        roomy.await_job(job, lambda it: it["tasks"][0]["node"] == "n2")
        roomy.client.post(route("nodes", "n1", "resume"))
        assert str(stalling.state) in wait_for(node_problem(roomy, "n2", "disk_stalled"), "a word")
        roomy.await_state(job, "succeeded")
    finally:
        inside(stalling, "fsfreeze", "--unfreeze", stalling.state)
    roomy.await_state(roomy.submit("true", node="n2"), "succeeded")
    assert (cluster.folder / "runs").read_text() == "n1\n"


def test_a_containers_retry_continues_in_its_workspace(docker, host, monkeypatch):
    with rig_on(docker([host])[0], monkeypatch) as rig:
        first = container("printf 5 > ckpt; exit 1", owner=NOBODY, upload=rig.upload([("a", b"a")]))
        assert rig.run(first).results == Written(1, 1)
        assert rig.run(retry_of(first, "printf 6 >> ckpt; cat /workspace/ckpt a")).tail == b"56a"


@pytest.mark.parametrize("taken_mib", [0, 60], ids=["too small", "too full"])
def test_a_task_passes_over_a_host_that_has_no_room_for_its_folder(cluster, taken_mib):
    first, tight = add(cluster), add(cluster, f"-t tmpfs -o size={60 + taken_mib}m,mode=711 tmpfs")
    cluster.form()
    seen_by(tight, tight.state / "filler").write_bytes(bytes(taken_mib * MIB))
    first.ctl("node", "drain", "n2")
    script = "[ -e big ] && exit; head -c 70M /dev/urandom > big; echo saved; exec sleep 600"
    job = first.submit(script, upload=upload_to(first))
    first.await_state(job, "running")
    wait_for(lambda: first.output(job), "its checkpoint")
    first.ctl("node", "resume", "n2")
    first.ctl("node", "drain", "--now", "n1")

    first.await_job(job, lambda it: (it["state"], it["tasks"][0]["attempt"]) == ("pending", 2))
    assert not node_problem(first, "n2", "disk_full")()
    first.ctl("node", "resume", "n1")
    first.await_state(job, "succeeded")


def test_no_file_that_a_task_leaves_stops_the_agent_or_its_retry(cluster):
    first, _ = (add(cluster, "-t tmpfs -o size=100m,mode=711 tmpfs") for _ in range(2))
    cluster.form()
    sparse = finished(first, "truncate -s 7E a b c")
    assert first.job(sparse)["tasks"][0]["results"]["files"] == 3

    name = "d" * 200
    dig = f"for _ in $(seq 25); do mkdir {name}; cd -P {name}; done; echo dug; exec sleep 600"
    job = first.submit(f"[ $NODEAGENT_ATTEMPT = 1 ] || exit 0; {dig}", upload=upload_to(first))
    node = first.await_state(job, "running")["tasks"][0]["node"]
    wait_for(lambda: first.output(job), "its folders")
    first.ctl("node", "drain", "--now", node)
    first.await_job(job, lambda it: it["state"] == "succeeded")
    assert "File name too long" in first.output(job)


def test_on_a_full_disk_the_history_holds_up_neither_the_ledger_nor_rm(cluster):
    agent = add(cluster, "-t tmpfs -o size=100m,mode=711 tmpfs")
    cluster.form()
    waiting = [agent.submit("true", node="nowhere") for _ in range(2)]
    service = {"name": "s", "service": True, "node": "nowhere", "command": ["true"]}
    service["env"] = {"BALLAST": "x" * 100_000}
    agent.client.post(route("apply"), service)
    job = finished(agent, "cat /dev/zero > big; true")

    agent.ctl("cancel", waiting[0])
    # More entries than the ledger's room holds without a snapshot.
    for _ in range(120):
        agent.client.post(route("apply"), service)
    agent.ctl("cancel", waiting[1])
    agent.ctl("rm", job)
    wait_for(lambda: "disk_fault" not in str(agent.status()), "the history to be written")
