"""Reading what engines say of images. The messages have the form of Docker 20.10's and 28's."""

import pytest

from nodeagent.exec.docker import image_folders as folders_module
from nodeagent.exec.docker.image_folders import image_folders
from nodeagent.exec.docker.pull import Cause, cause_of
from nodeagent.exec.docker.references import as_listed

IMAGE = "lab.test:503/timeout:denied"
URL = "https://lab.test:503/v2/timeout/manifests/denied"
RESOLVE = f'failed to resolve reference "{IMAGE}"'
STATUS = f"unknown: {RESOLVE}: unexpected status from HEAD request to {URL}"
PAGE = "response body: invalid character '<' looking for beginning of value"
MAY_REQUIRE = "repository does not exist or may require"


@pytest.mark.parametrize(
    ("cause", "message"),
    [
        (Cause.DENIED, f'Head "{URL}": no basic auth credentials'),
        (Cause.DENIED, f"{RESOLVE}: pull access denied, {MAY_REQUIRE} authorization"),
        (Cause.DENIED, f"pull access denied for lab.test:503/timeout, {MAY_REQUIRE} a login"),
        (Cause.DENIED, f"{STATUS}: 403 Forbidden"),
        (Cause.DENIED, f"error parsing HTTP 403 {PAGE}"),
        (Cause.MISSING, f"{RESOLVE}: {IMAGE}: not found"),
        (Cause.MISSING, f"manifest for {IMAGE} not found: manifest unknown"),
        (Cause.MISSING, "name unknown"),
        (Cause.MISSING, f"error parsing HTTP 404 {PAGE}"),
        (Cause.TRANSIENT, "toomanyrequests"),
        (Cause.TRANSIENT, f"error parsing HTTP 429 {PAGE}"),
        (Cause.TRANSIENT, f"{STATUS}: 429 Too Many Requests"),
        (Cause.TRANSIENT, f"{STATUS}: 502 Bad Gateway"),
        (Cause.TRANSIENT, f"{STATUS}: 522 "),
        (Cause.TRANSIENT, "received unexpected HTTP status: 503 Service Unavailable"),
        (Cause.TRANSIENT, f'Get "{URL}": net/http: TLS handshake timeout'),
        (Cause.TRANSIENT, "unexpected EOF"),
        (Cause.NO_ROOM, "failed to register layer: write /padding: no space left on device"),
        (Cause.OTHER, f'Get "{URL}": dial tcp 127.0.0.1:503: connect: connection refused'),
        (Cause.OTHER, "mkdir /var/lib/docker/tmp: permission denied"),
        (Cause.OTHER, f"{STATUS}: 400 Bad Request"),
    ],
)
def test_a_failed_pull_is_judged_by_the_engines_words_and_not_the_images_name(cause, message):
    assert cause_of(message, IMAGE) is cause


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("pull access denied for timeout, repository does not exist", Cause.DENIED),
        (
            'failed to resolve reference "docker.io/library/timeout:latest": not found',
            Cause.MISSING,
        ),
    ],
)
@pytest.mark.parametrize("image", ["timeout", "docker.io/library/timeout"])
def test_nor_by_another_spelling_of_its_name(image, message, cause):
    assert cause_of(message, image) is cause


@pytest.mark.parametrize(
    ("image", "listed"),
    [
        ("ubuntu", "ubuntu:latest"),
        ("docker.io/library/ubuntu:24.04", "ubuntu:24.04"),
        ("index.docker.io/team/app", "team/app:latest"),
        ("library/team/app", "library/team/app:latest"),
        ("lab.test/library/app:v1@sha256:ab", "lab.test/library/app@sha256:ab"),
    ],
)
def test_a_name_is_spelled_as_the_engine_lists_it(image, listed):
    assert as_listed(image) == listed


def test_images_are_found_where_containerd_cannot_be_asked(tmp_path, monkeypatch):
    for folder in ("docker/overlay2", "docker/containerd/daemon", "elsewhere"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.setattr(folders_module, "_CONFIG", config := tmp_path / "config.toml")
    config.write_text(f'root = "{tmp_path}/elsewhere"')
    info = {"DockerRootDir": f"{tmp_path}/docker", "Driver": "overlay2"}
    assert image_folders(info) == [tmp_path / "docker/overlay2"]
    info["DriverStatus"] = [["driver-type", "io.containerd.snapshotter.v1"]]
    assert image_folders(info) == [tmp_path / "elsewhere"]
    info["Containerd"] = {"Address": f"{tmp_path}/run/docker/containerd/containerd.sock"}
    assert image_folders(info) == [tmp_path / "docker/containerd/daemon"]
