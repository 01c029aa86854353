"""Pulling and removing images, with a real engine whose images have a small disk of their own."""

import contextlib
import http.client
import json
import os

import pytest
from structlog.testing import capture_logs

from nodeagent.exec.docker import image_removal, images
from nodeagent.model.launch import Owner, Pull
from nodeagent.model.reports import TOO_LITTLE_DISK
from tests.exec.registry import Registry
from tests.exec.rig import HOST, job
from tests.system.conftest import require
from tests.system.sick_mounts import fill
from tests.system.test_containers import container, rig_on
from tests.system.testbed import Network
from tests.waiting import wait_for

MIB = 2**20
LOW, SHORT = 48 * MIB, 24 * MIB
"""Three reserves of a 256 MiB disk, and one and a half."""


class ImageHost:
    def __init__(self, host):
        self.engine = host.add_engine()
        self.disk = self.engine.limit_image_disk(256 * MIB)
        self.engine.start()
        self.rig = self.registry = None

    def id_of(self, name):
        return self.engine.request("GET", f"/images/{name}/json")["Id"]

    def ids(self):
        return {entry["Id"] for entry in self.engine.request("GET", "/images/json")}

    def publish(self, repository, size=MIB):
        return self.registry.publish(repository, size=size)

    def run(self, name, **options):
        """Runs a job, and gives its image's id once its container is gone."""
        before = len(self.engine.containers(stopped_too=True))
        report = self.rig.run(container([], name, **options))
        assert report.tail == b"pulled\n", report.reason
        wait_for(lambda: len(self.engine.containers(stopped_too=True)) == before, "the removal")
        return self.id_of(name)

    def pull_by_hand(self, name):
        self.engine.host.run("docker", "pull", name)
        return self.id_of(name)

    def leave_free(self, size):
        (self.disk / "filler").unlink(missing_ok=True)
        disk = os.statvfs(self.disk)
        with open(self.disk / "filler", "wb") as file:
            os.posix_fallocate(file.fileno(), 0, disk.f_bavail * disk.f_frsize - size)

    def await_removal(self, *ids):
        """Gives the ids that are left."""

        def is_gone(image):
            try:
                self.id_of(image)
            except http.client.HTTPException as error:
                return ": 404 " in str(error)
            return False

        wait_for(lambda: all(map(is_gone, ids)), "the images to go")
        return self.ids()

    def clear(self):
        (self.disk / "filler").unlink(missing_ok=True)
        for entry in self.engine.containers(stopped_too=True):
            self.engine.request("DELETE", f"/containers/{entry['Id']}?force=1")
        for image in self.ids():
            self.engine.request("DELETE", f"/images/{image}?force=1")


@pytest.fixture(scope="module")
def shared_host():
    require("ip", "nsenter", "docker", "dockerd", "containerd", "busybox")
    with Network() as network:
        yield ImageHost(network.add_host(gpus=0))


@pytest.fixture
def node(shared_host, monkeypatch):
    monkeypatch.setattr(image_removal, "LOOK_SECONDS", 0.1)
    monkeypatch.setattr(images, "RETRY_SECONDS", 0.1)
    node = shared_host
    with contextlib.ExitStack() as stack:
        stack.callback(node.clear)
        node.registry = stack.enter_context(node.engine.host.call(Registry))
        node.registry.private = False
        node.registry.fast.set()
        node.rig = stack.enter_context(rig_on(node.engine, monkeypatch))
        yield node


def test_the_least_recently_used_goes_first_and_no_more_than_needed(node, monkeypatch):
    names = [node.publish(name) for name in ("a", "b", "c")]
    a, b, c = map(node.run, names)
    node.run(names[0], owner=Owner("nobody", 4242, 4242))
    node.rig.restart()
    with capture_logs() as logged:
        node.leave_free(SHORT - MIB)
        assert node.await_removal(b) == {a, c}
        (entry,) = wait_for(lambda: [it for it in logged if it["event"] == "image_removed"], "it")
    assert entry["image"] == names[1] and str(node.disk) in entry["reason"]

    # While the disk is only low, an image that was just used stays.
    node.leave_free(LOW - MIB)
    node.run(names[2], pull=Pull.NEVER)
    assert node.ids() == {a, c}
    monkeypatch.setattr(image_removal, "RECENT_SECONDS", 0)
    assert node.await_removal(a) == {c}


def test_images_that_are_anyone_elses_or_in_use_stay(node):
    rig, engine = node.rig, node.engine
    names = {name: node.publish(name) for name in ("had", "same", "pulled", "tagged", "held")}
    kept = {node.pull_by_hand(names["had"]), node.pull_by_hand(names["same"])}
    node.run(names["had"], pull=Pull.ALWAYS)
    node.run(node.registry.alias("same", "latest", "ours"))
    engine.host.run("docker", "rmi", names["same"])
    kept |= {node.run(names[name]) for name in ("pulled", "tagged", "held")}
    node.pull_by_hand(names["pulled"])
    engine.host.run("docker", "tag", names["tagged"], "mine")
    held = engine.request("POST", "/containers/create", {"Image": names["held"]})["Id"]
    last = node.run(node.publish("last"))

    node.leave_free(2 * MIB)
    assert node.await_removal(last) == kept
    engine.request("DELETE", f"/containers/{held}")
    node.await_removal(names["held"])
    rig.restart()
    node.leave_free(100 * MIB)
    last = node.run(node.publish("last"))
    node.leave_free(2 * MIB)
    assert len(node.await_removal(last)) == len(kept) - 1


@pytest.mark.variant
def test_what_people_did_while_the_agent_was_down_counts(node):
    pulled, tagged, earlier = (node.publish(name) for name in ("pulled", "tagged", "earlier"))
    *kept, last = map(node.run, (pulled, tagged, earlier, node.publish("last")))
    node.rig.close()
    node.engine.host.run("docker", "tag", tagged, "mine")
    # Each store notes the time of one of these, and the engine then forgets its events.
    node.pull_by_hand(earlier)
    node.engine.host.run("docker", "tag", earlier, earlier)
    node.engine.restart()
    node.pull_by_hand(pulled)
    node.leave_free(2 * MIB)
    node.rig.open()
    assert node.await_removal(last) == set(kept)


@pytest.mark.variant
def test_an_image_that_a_person_pulls_along_with_us_stays(node):
    name, last = node.publish("both", 8 * MIB), node.publish("last")
    node.registry.fast.clear()
    keys = [node.rig.start(container([], name)) for _ in range(2)]
    for key in keys:
        node.rig.until(key, lambda report: report.reason and " MB" in report.reason.message)
    asked = node.registry.manifests_asked
    person = node.engine.host.spawn("docker", "pull", name)
    wait_for(lambda: node.registry.manifests_asked > asked, "the person's pull")
    node.registry.fast.set()
    assert [node.rig.ended(key).exit_code for key in keys] == [0, 0] and person.wait(60) == 0
    wait_for(lambda: not node.engine.containers(stopped_too=True), "the removal")
    # Several tasks of our own are no company.
    keys = [node.rig.start(container([], last)) for _ in range(3)]
    assert [node.rig.ended(key).exit_code for key in keys] == [0, 0, 0]
    node.leave_free(2 * MIB)
    assert node.await_removal(last) == {node.id_of(name)}


@pytest.mark.variant
def test_versions_that_our_pulls_left_untagged_go_and_a_persons_tag_stays(node):
    name = node.publish("nightly")
    theirs = node.pull_by_hand(name)
    earlier, latest = (node.run(node.publish("nightly"), pull=Pull.ALWAYS) for _ in range(2))
    two_tags = node.run(node.publish("two"))
    node.run(node.registry.alias("two", "latest", "v2"))
    by_digest = node.run(node.registry.by_digest("app"))
    node.leave_free(2 * MIB)
    assert node.await_removal(earlier, two_tags, by_digest) == {theirs, latest}


def test_the_image_of_a_task_that_is_starting_stays(node):
    name = node.publish("wanted")
    wanted = node.run(name)
    # It has been given the image, and waits for its upload while the tag moves on.
    key = node.rig.start(container([], name, upload="late", owner=Owner("nobody", 4242, 4242)))
    node.rig.waiting(key, "upload_unavailable")
    newer = node.run(node.publish("wanted"), pull=Pull.ALWAYS)
    last = node.run(node.publish("last"))
    node.leave_free(2 * MIB)
    assert node.await_removal(last) == {wanted, newer}
    node.rig.stop(key)
    assert node.await_removal(wanted, newer) == set()


def test_a_pull_makes_room_for_itself_or_asks_for_another_host(node, monkeypatch):
    monkeypatch.setattr(image_removal, "LOOK_SECONDS", 3600)
    node.rig.restart()
    node.run(node.publish("old", 20 * MIB))
    recent = node.run(node.publish("recent"))
    node.leave_free(8 * MIB)
    large = node.run(node.publish("large", 8 * MIB))
    assert node.ids() == {recent, large}

    monkeypatch.setattr(images, "ROOM_PATIENCE_SECONDS", 1.0)
    for image in (recent, large):
        node.engine.request("POST", "/containers/create", {"Image": image})
    node.leave_free(4 * MIB)
    report = node.rig.run(container([], node.publish("huge", 8 * MIB)))
    assert report.reason.code == "no_room" and HOST in report.reason.message
    assert TOO_LITTLE_DISK in {it.reason.code for it in node.rig.history if it.reason}


@pytest.mark.variant
def test_images_go_from_a_disk_that_is_completely_full(node):
    image = node.run(node.publish("app"))
    node.rig.close()
    fill(node.disk / "filler")
    node.rig.open()
    assert node.await_removal(image) == set()


@pytest.mark.variant
def test_images_make_way_for_an_upload_on_their_disk(node):
    node.rig.restart(state_dir=node.disk / "state")
    image = node.run(node.publish("app", 16 * MIB))
    node.leave_free(LOW + 2 * MIB)
    upload = node.rig.upload([("data", bytes(32 * MIB))])
    assert node.rig.run(job("test -s data", upload=upload)).exit_code == 0
    assert node.await_removal(image) == set()


def test_a_registrys_passing_faults_are_waited_out(node, monkeypatch):
    rig, registry, name = node.rig, node.registry, node.publish("app")
    registry.failure = 429, "TOOMANYREQUESTS"
    key = rig.start(container([], name))
    for registry.failure, words in (
        ((429, "TOOMANYREQUESTS"), "toomanyrequests"),
        ((429, None), "429"),
        ((503, "UNAVAILABLE"), "503"),
    ):

        def is_waiting(report, words=words):
            reason = report.reason
            said = reason and reason.message.lower().replace(" ", "").replace(registry.address, "")
            return reason and reason.code == "pull_retrying" and words in said

        rig.until(key, is_waiting)
    registry.failure = None
    assert rig.ended(key).tail == b"pulled\n"

    monkeypatch.setattr(images, "PATIENCE_SECONDS", 0.2)
    registry.failure = 502, None
    assert rig.run(container([], name, pull=Pull.ALWAYS)).reason.code == "pull_failed"


def test_a_refusal_says_whether_there_was_a_login_and_how_to_make_one(node):
    registry, name = node.registry, node.publish("timeout")
    registry.private = True
    reason = node.rig.run(container([], name)).reason
    assert reason.code == "pull_denied" and "with no login" in reason.message
    assert f"`docker login {registry.address}` on {HOST}" in reason.message
    config = {"auths": {registry.address: {"username": "ann", "password": "wrong"}}}
    (node.rig.folder / "config.json").write_text(json.dumps(config))
    reason = node.rig.run(container([], name)).reason
    assert reason.code == "pull_denied" and "with the login" in reason.message
