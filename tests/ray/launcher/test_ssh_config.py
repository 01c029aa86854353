import shutil
from pathlib import Path

import pytest

from nodeagent.ray.launcher.config import destination_of
from nodeagent.ray.launcher.fault import HostFault

needs_ssh = pytest.mark.skipif(not shutil.which("ssh"), reason="OpenSSH's client is not installed")
CONFIG = """Host gpu*
    HostName %h.Example.test
    Port 2222
    User ada
    IdentityFile "~/my keys/%r@%h"
    IdentitiesOnly yes
    UserKnownHostsFile "~/.ssh/my hosts" ~/.ssh/more
    GlobalKnownHostsFile none
    ProxyJump outer,bob@inner:23
    StrictHostKeyChecking no
    ConnectTimeout 3
"""


@needs_ssh
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_configuration_says_how_to_reach_a_host(dot_ssh, newline):
    (dot_ssh / "config").write_text(CONFIG, newline=newline)
    to = destination_of("gpu1")
    assert (to.hostname, to.port, to.user) == ("gpu1.example.test", 2222, "ada")
    assert to.known_as == "[gpu1.example.test]:2222"
    assert to.identities == (dot_ssh.parent / "my keys/ada@gpu1.example.test",)
    assert to.known_hosts == (dot_ssh / "my hosts", dot_ssh / "more")
    assert to.jumps == ("outer", "bob@inner:23")
    assert (to.identities_only, to.strictness, to.connect_within) == (True, "accept-new", 3)


@needs_ssh
def test_the_cluster_file_beats_the_configuration(dot_ssh):
    (dot_ssh / "config").write_text(CONFIG)
    to = destination_of("gpu1", "ubuntu", Path("/keys/100%h"), "nc %h %p # 100%%")
    assert (to.user, to.identities[0], to.jumps) == ("ubuntu", Path("/keys/100%h"), ())
    assert to.proxy_command == "nc gpu1.example.test 2222 # 100%"


@needs_ssh
def test_a_wrong_line_is_named(dot_ssh):
    (dot_ssh / "config").write_text("Host *\n    Prot 22\n")
    with pytest.raises(HostFault) as caught:
        destination_of("gpu1")
    assert "line 2: Bad configuration option: prot" in caught.value.output[0]


@pytest.mark.parametrize("has_ssh", [pytest.param(True, marks=needs_ssh), False])
def test_with_no_configuration_it_uses_the_usual_files_and_agent(dot_ssh, monkeypatch, has_ssh):
    monkeypatch.setenv("SSH_AUTH_SOCK", "/run/keys.sock")
    if not has_ssh:
        monkeypatch.setenv("PATH", str(dot_ssh))
    to = destination_of("gpu1", "ubuntu")
    assert (to.known_as, to.user, to.strictness) == ("gpu1", "ubuntu", "ask")
    assert (to.agent, to.known_hosts[0]) == ("/run/keys.sock", dot_ssh / "known_hosts")
    assert dot_ssh / "id_ed25519" in to.identities


def test_a_configuration_is_not_ignored_for_want_of_ssh(dot_ssh, monkeypatch):
    (dot_ssh / "config").write_text(CONFIG)
    monkeypatch.setenv("PATH", str(dot_ssh))
    with pytest.raises(HostFault, match="Install OpenSSH's client"):
        destination_of("gpu1")
