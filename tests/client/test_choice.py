"""Which agent is used, and the ways to a remembered cluster's hosts. Nothing here logs in."""

import os
import pickle
import socket
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from nodeagent.client import choice
from nodeagent.client.choice import choose_connection, remembered_path
from nodeagent.client.members import ClusterHost, ClusterMembers
from nodeagent.client.remembered import RememberedCluster, RememberedHosts
from nodeagent.daemon.ssh_keys import read_ssh_keys
from nodeagent.errors import Refusal
from nodeagent.ssh import login_folder
from nodeagent.ssh.config import SshTarget, parse_targets

GPU1, GPU2 = ClusterHost("1", "gpu1", "10.0.0.1", True), ClusterHost("2", "gpu2", "10.0.0.2", True)
MEMBERS = ClusterMembers("gpu1", "default", "id", True, (GPU1, GPU2))
KEY = "ssh-ed25519 AAAA"
LAB = RememberedCluster(
    SshTarget("lab"), "gpu1", "10.0.0.1", "me", socket.gethostname(), MEMBERS, {"2": [KEY]}, 0.0
)


@pytest.fixture(autouse=True)
def local(tmp_path, monkeypatch):
    """Where this machine's agent would be."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("NODEAGENT_SOCKET", raising=False)
    monkeypatch.delenv("NODEAGENT_SSH", raising=False)
    monkeypatch.setattr(choice, "default_socket", lambda: str(tmp_path / "agent.sock"))
    return tmp_path / "agent.sock"


def chosen(socket=None, ssh=None):
    connection = pickle.loads(pickle.dumps(choose_connection(socket, ssh, print)))
    return connection.path if connection.is_remote else connection.locate()


def test_arguments_beat_variables_which_beat_connect_which_beats_the_local_agent(
    local, monkeypatch
):
    local.touch()
    assert chosen() == str(local)
    LAB.write(Path(remembered_path()))
    assert chosen() == "lab"
    monkeypatch.setenv("NODEAGENT_SSH", "me@other")
    assert chosen() == "other"
    monkeypatch.setenv("NODEAGENT_SOCKET", "/set")
    with pytest.raises(Refusal, match="Both NODEAGENT_SOCKET and NODEAGENT_SSH"):
        chosen()
    assert (chosen(socket="/given"), chosen(ssh="given")) == ("/given", "given")
    with pytest.raises(Refusal, match="not both"):
        chosen("/given", "given")
    monkeypatch.delenv("NODEAGENT_SSH")
    assert chosen() == "/set"


def test_a_host_with_a_shared_home_keeps_to_its_own_agent(local):
    replace(LAB, machine="another machine").write(Path(remembered_path()))
    assert chosen() == "lab"
    local.touch()
    assert chosen() == str(local)


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1}', '{"format": 1, "first": 3}', "\0\xff"])
def test_a_damaged_file_is_named_and_never_means_the_local_agent(local, text):
    local.touch()
    LAB.write(path := Path(remembered_path()))
    path.write_text(text)
    with pytest.raises(Refusal, match=r"connection\.json \(it is damaged\)"):
        chosen()
    assert chosen(socket="/given") == "/given"


@pytest.mark.parametrize("field", ['"user": "me"', '"port": null', '"keys_asked_at": 0.0'])
@pytest.mark.parametrize("value", ["[1]", "1" + "0" * 400])
def test_so_is_one_with_a_value_of_the_wrong_kind(field, value):
    LAB.write(path := Path(remembered_path()))
    path.write_text(path.read_text().replace(field, f"{field.split()[0]} {value}"))
    with pytest.raises(Refusal, match="it is damaged"):
        chosen()


def test_a_program_stays_its_user_when_connect_is_run_as_another():
    replace(LAB, user="root").write(path := Path(remembered_path()))
    hosts = RememberedHosts(LAB, path)
    hosts.admit(None, replace(MEMBERS, nodes=(GPU2,)))
    assert {route.target.user for route in hosts.routes()} == {"me"}


def test_a_login_folder_of_someone_elses_is_passed_over(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        monkeypatch.setenv("HOME", home)
        monkeypatch.delenv("TMPDIR", raising=False)
        make_private = login_folder._make_private
        monkeypatch.setattr(
            login_folder, "_make_private", lambda path: home in path and make_private(path)
        )
        folder = login_folder.login_folder()
        assert folder == Path(home, f".cache/nodeagent-ssh-{os.geteuid()}")
        folder.chmod(0o755)
        with pytest.raises(Refusal, match="Cannot make a private folder"):
            login_folder.login_folder()


def test_hosts_are_read_as_people_write_them():
    assert parse_targets("me@a, b:2222,you@corp@[fd00::1]:22,fd00::2") == [
        SshTarget("a", "me"),
        SshTarget("b", "me", 2222),
        SshTarget("fd00::1", "you@corp", 22),
        SshTarget("fd00::2", "you@corp"),
    ]


@pytest.mark.parametrize("text", ["", "a,", "@a", "me@", "-oX=y", "a b", "a;b", "a:0", "a:70000"])
def test_what_is_no_host_is_refused(text):
    with pytest.raises(Refusal, match=r"is not a .*\[USER@\]HOST"):
        parse_targets(text)


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        ("10.0.0.1", ["10.0.0.2"]),
        ("gpu1", ["gpu2", "10.0.0.2"]),
        ("gpu1.lab.example", ["gpu2.lab.example", "10.0.0.2"]),
        ("head.lab.example", ["10.0.0.2", "gpu2.lab.example"]),
        ("192.0.2.1", ["10.0.0.2", "gpu2"]),
    ],
)
def test_another_host_is_looked_for_in_the_manner_of_the_first(first, expected):
    routes = RememberedHosts(replace(LAB, first_hostname=first), Path()).routes()
    assert routes[0].target == SshTarget("lab", "me")
    assert [it.target for it in routes if it.name == "gpu2" and not it.if_configured] == [
        SshTarget("lab", "me", hostname=hostname, host_keys=(KEY,)) for hostname in expected
    ]


def test_without_an_id_a_host_is_of_the_cluster_only_if_it_knows_another_of_its_hosts():
    stranger = ClusterHost("3", "gpu3", "10.0.0.3", True)
    old = replace(MEMBERS, cluster_id=None)
    assert old.is_of(MEMBERS)
    assert not replace(old, nodes=(GPU1, stranger)).is_of(MEMBERS)
    assert not replace(MEMBERS, cluster_id="another").is_of(MEMBERS)


def test_a_host_tells_the_keys_that_its_sshd_uses(tmp_path):
    for name in ("ssh_host_rsa_key", "own key"):
        (tmp_path / name).write_text("secret half")
        (tmp_path / f"{name}.pub").write_text(f"ssh-rsa {name[:3]} root@gpu1\n")
    assert read_ssh_keys(tmp_path) == ("ssh-rsa ssh",)
    (tmp_path / "sshd_config.d").mkdir()
    config = f'#HostKey ssh_host_rsa_key\nHostKeyAlgorithms x\nhostkey "{tmp_path}/own key"\n'
    (tmp_path / "sshd_config.d/site.conf").write_text(config)
    assert read_ssh_keys(tmp_path) == ("ssh-rsa own",)
