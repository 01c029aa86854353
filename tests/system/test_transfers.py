"""What uploads and copies cost on a link that counts, and what becomes of them when it breaks."""

import contextlib
import gzip
import hashlib
import io
import json
import os
import pwd
import random
import subprocess
import sys
import tarfile
import threading
import time

import pytest

from nodeagent.client import Client, download
from nodeagent.client.connection import AgentConnection, route
from nodeagent.client.submission import JobSender
from nodeagent.errors import Refusal
from nodeagent.files import open_descriptor
from nodeagent.jobfile import archive
from nodeagent.jobfile.delta import NEW, STEP
from nodeagent.jobfile.outline import Outline
from tests.agents.link import Link
from tests.agents.rig import CTL, Cluster, assert_refused, environment
from tests.agents.test_results import finished
from tests.exec.rig import files_in
from tests.jobfile.test_archive import fill
from tests.system.conftest import require
from tests.waiting import wait_for

MIB = 2**20
HASTY = (
    sys.executable,
    "-c",
    "from nodeagent.api import uploads; from nodeagent.main import main; "
    "uploads.KEEP_ALIVE_EVERY = 0.1; main()",
)
WAITING = {"command": ["true"], "gpus": 9}


@pytest.fixture(scope="module")
def formed(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("transfers"), forked=True)
    try:
        cluster.add().program = HASTY
        yield cluster.form(2)
    finally:
        cluster.close()


@pytest.fixture
def three(formed):
    yield formed
    for job in formed[0].jobs():
        formed[0].client.post(route("jobs", job["id"], "cancel"))


@pytest.fixture
def link(three, tmp_path):
    with contextlib.closing(Link(tmp_path / "link", three[0])) as link:
        yield link


@pytest.fixture
def code(tmp_path):
    (folder := tmp_path / "code").mkdir()
    (folder / "data").write_bytes(os.urandom(MIB))
    (folder / "go.sh").write_text("echo first")
    return folder


class AsUser(AgentConnection):
    def __init__(self, agent, name):
        super().__init__(agent.socket)
        self._uid = pwd.getpwnam(name).pw_uid
        os.chmod(agent.socket, 0o666)

    def _connect(self, timeout):
        """The user cannot enter the test's folder."""
        with open_descriptor(path := self.path, os.O_PATH) as descriptor:
            self.path = f"/proc/self/fd/{descriptor}"
            os.seteuid(self._uid)
            try:
                return super()._connect(timeout)
            finally:
                os.seteuid(0)
                self.path = path


def upload(connection, folder):
    return JobSender(connection, print, print).attach({}, folder)["upload"]


def ctl(link, *words):
    command = [*CTL, "--socket", link.path, *map(str, words)]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done
    return done


def packed(folder):
    archive.pack(folder, data := io.BytesIO())
    return data.getvalue()


def remove_everywhere(cluster):
    for agent in cluster:
        for path in agent.state.glob("uploads/*"):
            path.unlink()


# Uploads


def test_a_second_upload_sends_only_what_changed_through_any_host(three, link, code):
    dice = random.Random(1)
    for number in range(100):
        (code / f"{number}.py").write_bytes(dice.randbytes(dice.randrange(16_000)))

    def run():
        return ctl(link, "run", "--no-inherit", "--upload", code, "sh", "go.sh")

    def submit():
        return Client(link.path).submit(command="sh go.sh", upload=code, inherit=False)

    cost, first = link.cost_of(run)
    assert cost > 1.5 * MIB and first.stdout == "first\n"
    assert "Sent 1.8 MiB.\n" in first.stderr and "\r" not in first.stderr
    assert link.cost_of(lambda: upload(link.client, code))[0] < 1500

    # The same size and time, which would fool a cache.
    before = (code / "go.sh").stat()
    (code / "go.sh").write_text("echo other")
    os.utime(code / "go.sh", ns=(before.st_atime_ns, before.st_mtime_ns))
    cost, job = link.cost_of(submit)
    assert cost < 12_000 and (job.wait(), job.logs()) == (0, "other\n")

    # This host has no copy of its own, as one without a vote would not.
    link.agent = three[2]
    remove_everywhere(three[2:])
    (code / "go.sh").chmod(0o755)
    (code / "data").rename(code / "renamed")
    for name in ("1.py", "2.py", "3.py"):
        (code / name).unlink()
    (code / "1.py").symlink_to("renamed")
    (code / "2.py").mkdir()
    cost, digest = link.cost_of(lambda: upload(AgentConnection(link.path), code))
    assert cost < 12_000 and (three[2].state / "uploads" / digest).read_bytes() == packed(code)

    remove_everywhere(three)
    cost, again = link.cost_of(lambda: upload(AgentConnection(link.path), code))
    assert cost > 1.5 * MIB and again == digest


def test_a_service_is_unchanged_whichever_zlib_packs_it(three, code, monkeypatch):
    def apply(agent):
        sender = JobSender(agent.client, print, print)
        body = sender.attach(WAITING | {"name": "web", "kind": "service"}, code)
        return sender.send(route("apply"), body).raw["action"]

    def another_zlib(patch):
        patch.setattr(archive, "compressing", lambda to: gzip.GzipFile("", "wb", 1, to, mtime=0))

    (code / "go.sh").write_text(" ".join(map(str, range(9999))))
    usual = packed(code)
    with monkeypatch.context() as patch:
        another_zlib(patch)
        assert packed(code) != usual and apply(three[0]) == "created"
    three[1].client.call("POST", route("uploads"), usual)
    assert apply(three[1]) == "unchanged"
    (code / "new").touch()
    assert apply(three[1]) == "updated"
    another_zlib(monkeypatch)
    assert apply(three[2]) == "unchanged"


def test_no_user_gets_or_learns_of_anothers_upload(three, code):
    owner, other = AsUser(three[0], "daemon"), AsUser(three[1], "nobody")
    outline = Outline(io.BytesIO(gzip.decompress(packed(code))).read)
    digest, summary = hashlib.sha256(packed(code)).hexdigest(), outline.summary
    delta = gzip.compress(STEP.pack(0, outline.size))
    question = {"content": summary.content, "sample": summary.sample}
    tries = [
        (route("jobs"), json.dumps(WAITING | {"upload": digest}).encode()),
        (route("batches"), json.dumps({"jobs": [WAITING | {"upload": digest}]}).encode()),
        (route("uploads", digest, "offsets"), outline.levels[0].hash_of(0)),
        (route("uploads", digest, "delta", content=summary.content), delta),
    ]

    def answers_to_other():
        answers = [other.post(route("uploads", "search"), question)]
        for target, body in tries:
            with pytest.raises(Refusal) as caught:
                other.call("POST", target, body)
            answers.append(caught.value.reason)
        return answers

    while_absent = answers_to_other()
    assert upload(owner, code) == digest
    for target, body in tries:
        assert AsUser(three[2], "daemon").call("POST", target, body)
    assert answers_to_other() == while_absent
    assert {reason.code for reason in while_absent[1:]} == {"no_upload"}

    assert upload(other, code) == digest
    assert other.call("POST", *tries[0])["owner"] == "nobody"


def test_an_upload_that_the_disk_has_damaged_is_mended_by_sending_it_again(three, code):
    stored = three[0].state / "uploads" / upload(three[0].client, code)
    with stored.open("r+b") as file:
        file.seek(MIB // 2)
        file.write(bytes(512))
    assert upload(three[0].client, code) == stored.name and stored.read_bytes() == packed(code)


def test_a_search_cannot_fill_a_record_with_its_own_text(three):
    question = {"content": "0" * 64, "sample": ["a" * 99]}
    with pytest.raises(Refusal, match="sample"):
        three[0].client.post(route("uploads", "search"), question)


@pytest.mark.parametrize(
    "delta",
    [gzip.compress(STEP.pack(NEW, 5) + b"other"), gzip.compress(STEP.pack(0, 2**30)), b"no gzip"],
    ids=["other content", "beyond the base", "damaged"],
)
def test_a_delta_that_does_not_give_the_named_content_is_not_stored(three, code, delta):
    base, folder = upload(three[0].client, code), three[0].state / "uploads"
    before = set(os.listdir(folder))
    with pytest.raises(Refusal) as caught:
        three[0].client.call("POST", route("uploads", base, "delta", content="0" * 64), delta)
    assert caught.value.code == "bad_delta"
    wait_for(lambda: set(os.listdir(folder)) <= before, "the drafts to go")


def test_a_slow_upload_meets_no_timeout_while_it_moves_and_a_stuck_one_does(three, link, code):
    class Impatient(AgentConnection):
        def call(self, *request):
            with self.open(*request, timeout=2) as response:
                return json.load(response)

    link.rate, began = MIB / 3, time.monotonic()
    sender = JobSender(Impatient(link.path), print, print, passing=())
    assert sender.attach({}, code)["upload"] and time.monotonic() - began > 2

    (code / "data").write_bytes(os.urandom(MIB))
    link.up, link.rate, given_up = 0, None, threading.Event()
    link.faults = [(lambda data: link.up + len(data) > MIB, lambda: given_up.wait(30))]
    with pytest.raises(Refusal) as caught:
        JobSender(Impatient(link.path), print, print, passing=()).attach({}, code)
    given_up.set()
    assert caught.value.code == "agent_silent"


def test_an_upload_whose_host_dies_is_sent_again_as_it_was(three, link, code):
    survivor, _, doomed = three
    link.agent = doomed

    def die():
        doomed.kill()
        link.agent = survivor
        (code / "go.sh").write_text("echo edited meanwhile")

    link.faults = [(lambda data: data.startswith(b"POST /v1/jobs"), die)]
    before = len(survivor.jobs())
    try:
        ran = ctl(link, "run", "--node", survivor.name, "--upload", code, "sh", "go.sh")
    finally:
        doomed.start()
    assert ran.stdout == "first\n" and "sending it to another" in ran.stderr
    assert len(survivor.jobs()) == before + 1
    three.await_health()


# Copies


@pytest.fixture
def checkpoint(three):
    """The job, and its file of 12 MiB on n2."""
    job = finished(three[0], "echo loss > a.log; head -c 12M /dev/urandom > ckpt", node="n2")
    return job, three["n2"].state / f"work/{job}-0-1/ckpt"


def test_a_copy_goes_on_through_other_hosts_without_what_it_has(three, link, checkpoint, tmp_path):
    (job, source), out = checkpoint, tmp_path / "out"

    def move_to(agent):
        assert not out.exists()
        link.agent = agent

    link.faults = [
        (lambda data: link.down > 4.2 * MIB, lambda: move_to(three[2])),
        (lambda data: link.down > 9 * MIB, lambda: move_to(three[1])),
    ]
    assert ctl(link, "cp", f"{job}:", out).stderr == ""
    assert not link.faults and link.down < 14.5 * MIB
    assert (out / "ckpt").read_bytes() == source.read_bytes()
    assert (out / "ckpt").stat().st_mtime_ns == source.stat().st_mtime_ns
    assert sorted(os.listdir(out)) == ["a.log", "ckpt"] and not list(tmp_path.glob(".partial-*"))


@pytest.mark.parametrize("size", [12 * MIB, 3 * MIB + 5], ids=["same size", "shorter"])
def test_a_file_that_changed_during_the_break_is_never_spliced(link, checkpoint, tmp_path, size):
    job, source = checkpoint

    def rewrite():
        before = source.stat()
        with source.open("r+b") as file:
            file.write(b"new start")
            file.seek(2 * MIB)
            file.write(bytes(MIB))
            file.truncate(size)
        os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))

    link.faults = [(lambda data: link.down > 6 * MIB, rewrite)]
    Client(link.path).job(job).copy("ckpt", tmp_path)
    assert not link.faults and (tmp_path / "ckpt").read_bytes() == source.read_bytes()


def test_a_copy_outlasts_a_restart_of_the_files_host_but_not_its_loss(three, tmp_path, monkeypatch):
    holder, out = three["n2"], tmp_path / "out"
    job = finished(three[0], "printf start > ckpt; truncate -s 500G ckpt", node="n2")
    source = holder.state / f"work/{job}-0-1/ckpt"

    class Killer(download.TransferMeter):
        is_shown, totals = True, set()

        def show(self, done, total):
            self.totals.add(total)
            if done > 2 * MIB and holder.process.poll() is None and source.stat().st_size > 9 * MIB:
                holder.kill()

    def copy(remark):
        return download.download(
            three[0].client, job, 0, None, "", str(out), remark=remark, meter=Killer()
        )

    def come_back(said):
        if holder.process.poll() is not None:
            os.truncate(source, 5 * MIB)
            holder.start()

    with monkeypatch.context() as patch, pytest.raises(Refusal, match="Nothing was copied"):
        patch.setattr(download, "HOLDER_RETURNS_WITHIN", 0.5)
        copy(print)
    assert os.listdir(tmp_path) == []
    holder.start()
    three.await_health()
    assert copy(come_back).size == 5 * MIB and (out / "ckpt").read_bytes() == source.read_bytes()
    assert Killer.totals == {500 * 2**30, 5 * MIB}
    three.await_health()


# A file system that ignores case, as a Mac's does


@pytest.fixture
def caseless(tmp_path):
    require("mkfs.exfat", "mount.exfat-fuse")
    image, folder = tmp_path / "exfat.img", tmp_path / "exfat"
    folder.mkdir()
    image.touch()
    os.truncate(image, 64 * MIB)
    subprocess.run(["mkfs.exfat", image], check=True, capture_output=True)
    mount = ["mount", "-t", "exfat-fuse", "-o", "loop", image, folder]
    subprocess.run(mount, check=True, capture_output=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_names_that_collide_do_not_replace_each_other(three, caseless):
    script = "mkdir Out out; printf 1 > Out/a; printf 2 > out/b; printf 3 > É.pt; printf 4 > é.pt"
    job = finished(three[0], f"{script}; printf 5 > log; printf 6 > notes")
    (caseless / "NOTES").write_text("mine")
    copied = three[0].try_ctl("cp", f"{job}:", caseless)
    assert files_in(caseless) == {"Out/a": "1", "É.pt": "3", "log": "5", "NOTES": "mine"}
    assert copied.returncode == 1 and copied.stderr.splitlines() == [
        f"{name} is left out: this file system takes its name for {other}, which is there already."
        for name, other in (("out", "Out"), ("é.pt", "É.pt"), ("notes", "NOTES"))
    ]
    assert_refused(three[0].try_ctl("cp", f"{job}:é.pt", caseless), "takes its name for É.pt")
    three[0].ctl("cp", f"{job}:É.pt", caseless)
    three[0].ctl("cp", f"{job}:é.pt", caseless / "other.pt")
    assert [files_in(caseless)[name] for name in ("É.pt", "other.pt")] == ["3", "4"]


def test_a_tracked_file_is_sent_although_git_spells_it_otherwise(caseless):
    fill(caseless, {"Src/Train.py": "code"})
    for words in (["init"], ["add", "--all"]):
        subprocess.run(["git", "-C", caseless, *words], check=True, capture_output=True)
    (caseless / "Src/Train.py").rename(caseless / "train.py")
    (caseless / "Src").rmdir()
    (caseless / "src").mkdir()
    (caseless / "train.py").rename(caseless / "src/train.py")
    (caseless / "src/new.py").touch()
    with tarfile.open(fileobj=io.BytesIO(packed(caseless))) as tar:
        assert tar.getnames() == ["src", "src/new.py", "src/train.py"]
