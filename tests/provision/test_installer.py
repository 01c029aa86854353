"""Whom `up` adds to the agent's group."""

from types import SimpleNamespace

import pytest

from nodeagent.errors import Refusal
from nodeagent.provision import installer
from nodeagent.provision.packages import Packages
from nodeagent.ssh.config import SshTarget

FACTS = "uid=1000 user=ann groups=ann group=nodeagent:x:900: ctl=nodeagentctl socket="


class Shell:
    def __init__(self, failing):
        self._failing, self.ran, self.config = failing, [], SimpleNamespace(user="ann")

    def run(self, words, *_):
        self.ran.append(words)
        output = "".join(f"nodeagent-fact:{fact}\n" for fact in FACTS.split())
        return SimpleNamespace(code=int(self._failing in words), output=output.encode())


@pytest.mark.parametrize(
    ("is_admin", "failing", "said"),
    [(True, "sudo", None), (False, None, "Added ann"), (False, "gpasswd", "Could not add ann")],
)
def test_only_a_user_who_needed_sudo_is_added_and_is_told(is_admin, failing, said, monkeypatch):
    def relayed(shell, command):
        def get(target):
            if not (is_admin or "sudo" in command):
                raise Refusal("forbidden", "")

        return SimpleNamespace(get=get, close=lambda: None)

    ended = []
    monkeypatch.setattr(installer, "RelayedConnection", relayed)
    monkeypatch.setattr(installer.SharedLogin, "__init__", lambda *_: None)
    monkeypatch.setattr(installer.SharedLogin, "end", lambda login: ended.append(login))
    host = installer.Installer(shell := Shell(failing), lambda step: None)
    host.connect(start=True)
    told = host.join_group(SshTarget("gpu1", "ann"))
    assert (told and told.partition(" to the group")[0]) == said
    assert any("gpasswd" in words for words in shell.ran) != is_admin
    assert bool(ended) == (said == "Added ann")


class OldHost(Shell):
    """Its apt has both packages, and the Python of Debian 11."""

    def __init__(self, facts):
        super().__init__(None)
        self._facts, self.asked = facts, []

    def run(self, words, *_):
        if " install nodeagent" not in words[-1]:
            output = "".join(f"nodeagent-fact:{fact}\n" for fact in self._facts)
            return SimpleNamespace(code=0, output=output.encode())
        self.asked.append(words[-1].partition(" install ")[2].split()[0])
        unmet = self.asked[-1] == "nodeagent"
        return SimpleNamespace(code=100 * unmet, output=b"have unmet dependencies:" * unmet)


@pytest.mark.parametrize(
    ("python", "asked"),
    [
        ("python3 installed=3.9.2-3", ["nodeagent-standalone"]),
        ("python3 not-installed=", ["nodeagent", "nodeagent-standalone"]),
    ],
)
def test_an_old_host_gets_the_self_contained_package_from_apt(python, asked):
    shell = OldHost(["uid=0", "ctl=", "apt=/usr/bin/apt-get", python])
    installer.Installer(shell, lambda step: None).install(Packages())
    assert shell.asked == asked
