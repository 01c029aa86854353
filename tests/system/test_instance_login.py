"""Logging in to a cloud's instance, whose address others have had before it."""

import sys

from tests.system.conftest import require
from tests.system.testbed.sshd import HOST_KEY, KEY, KNOWN_HOSTS, USER, Room, make_key

LOG_IN = """
import contextlib, sys
from pathlib import Path
from nodeagent.cloud import enrol, joiner, records
from nodeagent.ssh import client, errors, shell

id, address, user, key = sys.argv[1:]
spec = records.CloudSpec("lab", "aws", "{}", "{}", user, (), 0)
instance = records.Instance(id, "worker-1", "worker", records.InstanceState.RUNNING)
target = enrol.target_of(spec, instance, address, Path(key), Path("/root/my 100% state"))
with contextlib.closing(client.SshClient(joiner._Nobody())) as ssh:
    try:
        enrol.await_login(shell.RemoteShell(ssh, target), within=60)
        print("in")
    except errors.HostError as error:
        print(error.code)
"""


def test_a_host_key_belongs_to_the_instance_and_not_to_its_address(network, cluster):
    require("sshd", "ssh")
    room = Room(network, cluster)
    [server], laptop = room.add_servers(1), room.laptop
    users_own = laptop.host.path(KNOWN_HOSTS).read_text()

    def log_in(instance):
        words = (instance, server.address, USER, KEY)
        return laptop.host.run(sys.executable, "-c", LOG_IN, *words).stdout.strip()

    assert log_in("i-1") == "in"
    make_key(server.host, HOST_KEY)
    server.start_sshd()
    assert (log_in("i-1"), log_in("i-2")) == ("host_key_changed", "in")
    assert laptop.host.path(KNOWN_HOSTS).read_text() == users_own
