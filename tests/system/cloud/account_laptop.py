"""A user's machine for tests of CloudAccount, whose child runs only inside a test network."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest

from nodeagent.cloud.account import CloudAccount
from nodeagent.cloud.records import CloudError, CloudNodeType, CloudSpec

ROOT = Path(__file__).parents[3]


def make_key(path, passphrase=""):
    """Gives the public half, without its comment."""
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", passphrase, "-f", path], check=True)
    return " ".join(Path(f"{path}.pub").read_text().split()[:2])


def failure_of(call, *arguments):
    with pytest.raises(CloudError) as raised:
        call(*arguments)
    return raised.value.code, raised.value.message


def spec_of(kind, cluster, provider, auth, head, **workers):
    """Each worker type has the hosts NAME-1 to NAME-9."""

    def node_type(name, config):
        hosts = tuple(f"{name}-{number}" for number in range(1, 10))
        return CloudNodeType(name, json.dumps(config), hosts, leads=name == "head")

    node_types = tuple(node_type(*each) for each in {"head": head, **workers}.items())
    provider = json.dumps({"type": kind, **provider})
    return CloudSpec(cluster, kind, provider, json.dumps(auth), "ubuntu", node_types, 20)


def libraries_on(host, folder, kind, venv, environment):
    """Makes `folder` one that an image might bring. Its Python notes its pid in `folder`/pid."""
    python = folder / kind / "bin/python"
    python.parent.mkdir(parents=True)
    variables = {"HOME": folder, "PATH": "/usr/bin:/bin", **environment}
    command = [
        *("nsenter", f"--net={host.namespace_path}", "env", "-i"),
        *(f"{name}={value}" for name, value in variables.items()),
        str(ROOT / venv / "bin/python"),
    ]
    python.write_text(f'#!/bin/sh\necho $$ > {folder}/pid\nexec {shlex.join(command)} "$@"\n')
    python.chmod(0o755)
    return folder


class WatchedAccount(CloudAccount):
    def __init__(self, spec, folder):
        self.folder, self.said = folder, []
        super().__init__(spec, folder, self.said.append)

    @property
    def child_pid(self):
        return int((self.folder / "pid").read_text())

    def of(self, host):
        return [each for each in self.instances() if each.host == host]
