"""What is asked of Docker and systemd, where that can be checked without them."""

import base64
import json
import os
import socket

import pytest

from nodeagent.exec import executor, systemd
from nodeagent.exec.accounts import Account
from nodeagent.exec.docker.credentials import registry_auth
from nodeagent.exec.docker.engine import choose_api
from nodeagent.exec.docker.references import split_reference
from nodeagent.model.launch import Launch
from nodeagent.model.reports import Ending, Phase
from tests.exec.rig import ME, job

SELF = Account(ME.name, ME.uid, ME.gid)


@pytest.mark.parametrize(
    ("newest", "oldest", "chosen"),
    [("1.41", "1.12", (1, 41)), ("1.52", "1.44", (1, 44)), ("1.100", "1.50", (1, 50))],
)
def test_the_api_version_is_one_that_the_engine_speaks(newest, oldest, chosen):
    assert choose_api(newest, oldest) == chosen


@pytest.mark.parametrize(
    ("image", "parts"),
    [
        ("ubuntu", ("ubuntu", "latest")),
        ("registry:5000/team/app", ("registry:5000/team/app", "latest")),
        ("registry:5000/app:v1", ("registry:5000/app", "v1")),
        ("app:v1@sha256:ab", ("app", "sha256:ab")),
    ],
)
def test_a_pull_always_names_one_tag(image, parts):
    assert split_reference(image) == parts


@pytest.fixture
def credentials(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for name, user in (("one", "helped"), ("store", "<token>")):
        helper = tmp_path / f"docker-credential-{name}"
        answer = f'{{\\"Username\\": \\"{user}\\", \\"Secret\\": \\"for $(cat)\\"}}'
        helper.write_text(f'#!/bin/sh\necho "{answer}"\n')
        helper.chmod(0o755)

    def look_up(config, image):
        (tmp_path / "config.json").write_text(json.dumps(config))
        header = registry_auth(image, SELF)
        return header and json.loads(base64.urlsafe_b64decode(header))

    return look_up


def test_stored_credentials_go_only_to_their_registry(credentials):
    auth = {"auth": base64.b64encode(b"ann:pass:word").decode()}
    config = {"auths": {"https://index.docker.io/v1/": auth}}
    assert credentials(config, "team/app")["password"] == "pass:word"
    assert credentials(config, "other.test/app") is None


def test_a_registrys_helper_comes_before_the_store(credentials):
    config = {"credHelpers": {"a.test": "one"}, "credsStore": "store"}
    assert credentials(config, "a.test/app")["password"] == "for a.test"
    assert credentials(config, "b.test/app")["identitytoken"] == "for b.test"


@pytest.mark.parametrize("config", [[], {"auths": 3}, {"credsStore": "missing"}, {"credsStore": 1}])
def test_an_unusable_config_means_no_credentials(credentials, config):
    assert credentials(config, "app") is None


def test_a_container_waits_on_a_host_without_docker_and_can_be_stopped(rig):
    assert rig.executor.resources.docker_fault.code == "no_docker" and rig.executor.surveyed
    key = rig.start(job("true", image="app"))
    rig.waiting(key, "no_docker")
    rig.stop(key)
    assert rig.ended(key).ending is Ending.NOT_STARTED


def test_a_silent_engine_holds_up_neither_recovery_nor_processes(rig, monkeypatch):
    monkeypatch.setattr(executor, "RECOVERY_SECONDS", 0.05)
    with socket.socket(socket.AF_UNIX) as silent:
        silent.bind(str(rig.folder / "docker.sock"))
        silent.listen()
        rig.restart(docker_socket=rig.folder / "docker.sock")
        assert rig.executor.resources.docker_fault.code == "docker_down"
        assert not rig.executor.surveyed
        container, perhaps_running = rig.start(job("true", image="app")), job("true").key
        rig.stop(perhaps_running)
        assert rig.run(job("true")).exit_code == 0
        assert rig.until(container, bool).phase is Phase.STARTING
        assert perhaps_running not in rig.reports


def test_a_unit_carries_a_processs_limits_and_no_environment():
    launch = Launch(("true",), env={"TOKEN": "hunter2"}, cpus=1.5, memory=1024)
    unit = systemd.unit_properties("a-0-1", launch, ["/usr/bin/python3", "/state/$x"])
    assert (unit["CPUQuotaPerSecUSec"], unit["MemoryMax"]) == (("t", 1_500_000), ("t", 1024))
    assert "/state/$$x" in str(unit["ExecStart"]) and "hunter2" not in str(unit)


def test_a_process_that_merely_descends_from_a_service_is_not_one(monkeypatch):
    monkeypatch.setenv("SYSTEMD_EXEC_PID", str(os.getppid()))
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(os.path, "isdir", lambda _: True)
    assert not systemd.is_system_service()
    monkeypatch.setenv("SYSTEMD_EXEC_PID", str(os.getpid()))
    assert systemd.is_system_service()
