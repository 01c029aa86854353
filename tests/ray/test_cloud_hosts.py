"""Which agent a cloud's file leads to, and when the cloud is asked. Nothing here logs in."""

import pickle
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import click
import pytest

from nodeagent import own_python
from nodeagent.client import listed_hosts
from nodeagent.client.choice import choose_connection, remembered_path
from nodeagent.client.connection import AgentConnection
from nodeagent.client.host_chooser import HostChooser
from nodeagent.client.listed_hosts import ListedHosts
from nodeagent.cloud.records import Instance, InstanceState
from nodeagent.errors import Refusal
from nodeagent.ray.cli import reach
from nodeagent.ray.cli.cloud_hosts import CloudFile
from nodeagent.ray.file.reader import read_cluster_file

TEXT = """
cluster_name: lab
provider: {type: aws, region: us-west-2}
auth: {ssh_user: me, ssh_proxy_command: "ssh -W %h:%p gate"}
head_node: {InstanceType: m5.large}
"""
HEAD = Instance("i-1", "head-1", "head", InstanceState.RUNNING, leads=True, address="192.0.2.1")


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("NODEAGENT_SOCKET", raising=False)
    monkeypatch.delenv("NODEAGENT_SSH", raising=False)
    monkeypatch.setattr(reach, "SYSTEM_SOCKET", str(tmp_path / "agent.sock"))
    (path := tmp_path / "cluster.yaml").write_text(TEXT)
    return CloudFile(read_cluster_file(path))


def goes_to_the_cloud(cloud, **given):
    with click.Context(click.Command("x"), obj=AgentConnection(reach.SYSTEM_SOCKET)) as context:
        context.params = given
        return reach.reach(cloud.path, None).by_its_auth


def test_a_file_that_was_applied_to_joined_hosts_keeps_to_the_usual_agent(cloud):
    assert goes_to_the_cloud(cloud)
    Path(reach.SYSTEM_SOCKET).touch()
    assert not goes_to_the_cloud(cloud)
    cloud.remember([], None)
    assert goes_to_the_cloud(cloud) and not goes_to_the_cloud(cloud, socket="/given")


def test_connect_leads_to_leading_hosts_with_the_key_but_takes_no_key_from_an_old_address(cloud):
    unmet = replace(HEAD, id="i-2", host="head-2")
    worker = replace(HEAD, id="i-3", host="gpu-1", leads=False)
    for each in (HEAD, worker):
        cloud.target(each, None).own_known_hosts.touch()
    cloud.remember([HEAD, unmet, worker], Path("/key"))
    cloud.hosts().remember(Path(remembered_path()))
    connection = pickle.loads(pickle.dumps(choose_connection(None, None, print)))
    [route] = connection.hosts.routes()
    assert route.target == cloud.target(HEAD, Path("/key"))
    assert (route.target.user, route.target.proxy_command) == ("me", "ssh -W %h:%p gate")


def test_a_look_up_gives_new_routes_once_and_its_failure_is_quoted(cloud, tmp_path, monkeypatch):
    cloud.remember([HEAD], None)
    cloud.hosts_path.rename(fresh := tmp_path / "fresh")
    (tmp_path / "finder.py").write_text(
        "import os, sys\n"
        "try: os.rename(*sys.argv[1:])\n"
        "except OSError: print('No cloud today.'); sys.exit(1)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    hosts = ListedHosts("lab", cloud.hosts_path, ["finder", str(fresh), str(cloud.hosts_path)])
    assert hosts.routes() == []
    assert hosts.look_again() and [route.name for route in hosts.routes()] == ["head-1"]
    assert not hosts.look_again()
    monkeypatch.setattr(listed_hosts, "LOOK_UP_EVERY", 0)
    with pytest.raises(Refusal, match="No cloud today"):
        hosts.look_again()


def test_a_search_looks_the_hosts_up_once_however_often_they_change(cloud, monkeypatch):
    hosts, looks = cloud.hosts(), []
    monkeypatch.setattr(hosts, "look_again", lambda: looks.append(1) or len(looks) < 5)
    with pytest.raises(Refusal):
        HostChooser(hosts, False, print).choose(may_ask=False)
    assert len(looks) == 1


def test_a_packaged_commands_look_up_ignores_the_users_pythonhome(cloud, monkeypatch):
    isolated = SimpleNamespace(executable=sys.executable, flags=SimpleNamespace(isolated=1))
    monkeypatch.setattr(own_python, "sys", isolated)
    monkeypatch.setenv("PYTHONHOME", "/nowhere")
    assert not ListedHosts("lab", cloud.hosts_path, ["keyword"]).look_again()
