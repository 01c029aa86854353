"""Reaching a cluster over SSH: who gets in, and by which way."""

import contextlib
import json
import os
import pty
import re
import shutil
import signal
import subprocess

import pytest

from nodeagent.client.connection import SYSTEM_SOCKET
from tests.agents.rig import assert_refused
from tests.system.testbed.sshd import HOST_KEY, make_key
from tests.waiting import wait_for


def node_of(done):
    assert done.returncode == 0, done
    return json.loads(done.stdout)["node"]


def logins(server, user):
    return (server.host.folder / "sshd.log").read_text().count(f"publickey for {user} ")


def hide_agent(server):
    """From those who log in. Killing it would cost an election."""
    server.host.path(SYSTEM_SOCKET).unlink()


@pytest.fixture
def bob(lab):
    """With no login and no cluster. His SSH configuration is undone afterwards."""
    lab.bob.out("disconnect")
    yield lab.bob
    lab.bob.path(".ssh/config").unlink(missing_ok=True)
    if not (link := lab.gpu1.host.path(SYSTEM_SOCKET)).is_symlink():
        link.symlink_to(lab.gpu1.agent.socket)
    lab.network.heal()
    lab.bob.out("disconnect")
    lab.connect(lab.bob)


@contextlib.contextmanager
def sshd_with(server, *lines):
    config = server.host.path("/etc/ssh/sshd_config")
    usual = config.read_text()
    config.write_text("\n".join([*lines, usual]))
    try:
        server.start_sshd()
        yield
    finally:
        config.write_text(usual)
        server.start_sshd()


def test_a_user_outside_the_group_is_refused_with_its_name(lab):
    assert_refused(lab.carol.ctl("connect", "gpu1"), "gpu1", "carol is not in the group nodeagent")
    assert_refused(lab.carol.ctl("status"), "No agent", "nodeagentctl connect")


def test_a_user_who_has_just_been_added_to_the_group_gets_in_at_once(lab):
    host = lab.gpu1.host
    try:
        hide_agent(lab.gpu1)  # So carol's login stays, as before the agent is installed.
        assert_refused(lab.carol.ctl("--ssh", "gpu1", "status"), "No agent")
    finally:
        host.path(SYSTEM_SOCKET).symlink_to(lab.gpu1.agent.socket)
    host.run("gpasswd", "--add", "carol", "nodeagent")
    try:
        assert node_of(lab.carol.ctl("--ssh", "gpu1", "status", "--json")) == "gpu1"
    finally:
        host.run("gpasswd", "--delete", "carol", "nodeagent")
        lab.carol.out("disconnect")


def test_a_program_that_outlives_an_edit_of_its_alias_misleads_nobody(lab, bob):
    """Its next login must not be kept as the old host's, nor make it another user."""
    program = """
import sys
from nodeagent.client import Client, Refusal
client = Client(ssh="lab")
while sys.stdin.readline():
    try:
        print(client.status().node, flush=True)
    except Refusal as refusal:
        print(refusal.message, flush=True)
"""

    def asked_after(config):
        bob.write(".ssh/config", f"Host lab\n{config}\n")
        bob.out("disconnect")
        print(file=python.stdin, flush=True)
        return python.stdout.readline().strip()

    python = bob.spawn(*lab.python, "-c", program, stdin=subprocess.PIPE)
    assert asked_after("HostName gpu1") == "gpu1"
    assert asked_after("HostName gpu2") == "gpu2"
    bob.write(".ssh/config", "Host lab\nHostName gpu1\n")
    assert node_of(bob.ctl("--ssh", "lab", "status", "--json")) == "gpu1"
    lab.gpu2.authorize(bob.public_key)
    try:
        assert "you would be root, not bob" in asked_after("HostName gpu2\nUser root")
    finally:
        lab.gpu2.authorize(lab.laptop.public_key)


def test_one_login_serves_commands_and_programs_that_start_at_once(lab):
    program = """
import multiprocessing, os
from concurrent.futures import ThreadPoolExecutor
from nodeagent.client import Client
client = Client(ssh=["bob@gpu3"])
with ThreadPoolExecutor(4) as threads:
    nodes = set(threads.map(lambda _: client.status().node, range(8)))
with multiprocessing.get_context("fork").Pool(2) as pool:
    nodes |= {status.node for status in pool.map(Client.status, [client] * 4)}
if (child := os.fork()) == 0:
    os._exit(client.status().node != "gpu3")
print(*nodes, os.waitpid(child, 0)[1], client.submit(command=["id", "-un"]).wait())
"""
    before = logins(lab.gpu3, "bob")
    python = lab.bob.spawn(*lab.python, "-c", program)
    commands = [
        lab.bob.spawn("nodeagentctl", "run", "--", "id", "-un", env={"NODEAGENT_SSH": "gpu3"})
        for _ in range(2)
    ]
    # These would not end if the login had kept their pipes.
    assert [command.communicate()[0] for command in commands] == ["bob\n"] * 2
    assert python.communicate() == ("gpu3 0 0\n", "")
    assert logins(lab.gpu3, "bob") == before + 1


def test_hosts_behind_a_jump_host_are_reached_as_the_first_one_is(lab, bob):
    """Only gpu3, as the jump host, is within reach, and only its key and gpu1's are known."""
    gpu1, gpu2, gpu3 = lab.servers
    bob.write(
        ".ssh/config",
        f"Host door\nHostName {gpu3.address}\n"
        f"Host lab\nHostName {gpu1.address}\nProxyJump door\n"
        "Host *\nGlobalKnownHostsFile /dev/null\nUserKnownHostsFile ~/.ssh/few\n",
    )
    bob.write(".ssh/few", f"{gpu3.address} {gpu3.host_key}\n")
    lab.network.partition([lab.laptop.host], [gpu1.host, gpu2.host])
    assert_refused(bob.ctl("connect", "lab"), "Host key verification failed", "SHA256:")
    before = logins(gpu3, "bob")
    assert "Permanently added" in bob.ctl("connect", "--accept-new-host-keys", "lab").stderr
    hide_agent(gpu1)
    turned = bob.ctl("status", "--json")
    assert node_of(turned) == "gpu2"
    assert "gpu1: No agent is listening at /run/nodeagent/agent.sock" in turned.stderr
    assert logins(gpu3, "bob") == before, "the jump host was logged in to again"
    assert bob.out("disconnect") == "Forgot the cluster. Ended 3 logins."
    assert_refused(bob.ctl("connect"), "No cluster is remembered")


@pytest.mark.variant
def test_a_login_through_a_proxy_command_outlives_ctrl_c_and_is_made_again_if_killed(lab, bob):
    proxy = "ProxyCommand ssh -W %h:%p gpu3\nLocalForward 9999 localhost:22\nRemoteCommand false\n"
    bob.write(".ssh/config", f"Host lab\nHostName {lab.gpu1.address}\nHost lab lost\n{proxy}")
    assert_refused(bob.ctl("connect", "lost"), "lost: The proxy command failed", "forwarding")
    before = logins(lab.gpu1, "bob")
    first = bob.spawn("nodeagentctl", "--ssh", "lab", "events", "-f")
    assert first.stdout.readline()
    os.killpg(first.pid, signal.SIGINT)
    assert first.wait() == 130
    assert node_of(bob.ctl("--ssh", "lab", "status", "--json")) == "gpu1"
    assert logins(lab.gpu1, "bob") == before + 1

    checked = bob.run("sh", "-c", "ssh -S /tmp/nodeagent-ssh-$(id -u)/*/c -O check host")
    bob.run("kill", "-KILL", re.search(r"pid=(\d+)", checked.stderr)[1])
    assert node_of(bob.ctl("--ssh", "lab", "status", "--json")) == "gpu1"
    assert logins(lab.gpu1, "bob") == before + 2


@pytest.mark.variant
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_command_that_is_ended_while_it_logs_in_leaves_nothing(lab, bob, ending):
    def running():
        return bob.run("ps", "-u", "bob", "-o", "comm=").stdout.split()

    bob.write(".ssh/config", "Host stuck\nProxyCommand sleep 600\nConnectTimeout 600\n")
    command = bob.spawn("nodeagentctl", "connect", "stuck")
    wait_for(lambda: "sleep" in running(), "the login to begin")
    os.killpg(command.pid, ending)
    assert command.communicate() == ("", "")
    wait_for(lambda: not {"ssh", "sleep"} & set(running()), "the login to end")


@pytest.mark.variant
def test_a_host_whose_key_has_changed_is_passed_over(lab, bob):
    lab.connect(bob)
    make_key(lab.gpu2.host, f"{HOST_KEY}.new")
    config = lab.gpu2.host.path("/etc/ssh/sshd_config")
    usual = config.read_text()
    config.write_text(usual.replace(HOST_KEY, f"{HOST_KEY}.new"))
    bob.write(".ssh/config", "StrictHostKeyChecking no\n")
    try:
        lab.gpu2.start_sshd()
        before = logins(lab.gpu2, "bob")
        hide_agent(lab.gpu1)
        assert node_of(bob.ctl("status", "--json")) == "gpu3"
        assert logins(lab.gpu2, "bob") == before
    finally:
        config.write_text(usual)
        lab.gpu2.start_sshd()


@pytest.mark.variant
def test_a_hosts_own_configuration_beats_the_first_hosts(lab, bob):
    bob.write(".ssh/config", "Host gpu2\nPort 2222\n")
    lab.connect(bob)
    try:
        lab.gpu2.start_sshd(2222)
        hide_agent(lab.gpu1)
        assert node_of(bob.ctl("status", "--json")) == "gpu2"
    finally:
        lab.gpu2.start_sshd()
    bob.write(".ssh/config", "Host gpu2\nHostName gpu3\n")
    assert node_of(bob.ctl("--ssh", "gpu2", "status", "--json")) == "gpu3"


@pytest.mark.variant
@pytest.mark.parametrize("setting", ["DisableForwarding yes", "AllowTcpForwarding no"])
def test_an_sshd_that_forwards_nothing_is_used_through_sessions(lab, bob, setting):
    bashrc = lab.gpu2.host.path("/home/bob/.bashrc")
    usual = bashrc.read_text()
    bashrc.write_text("echo Welcome\n")
    try:
        with sshd_with(lab.gpu2, setting, "MaxSessions 3"):
            script = "sleep 1; echo done"
            output = bob.out("--ssh", "gpu2", "run", "--array", "5", "--", "sh", "-c", script)
            assert sorted(output.splitlines()) == [f"[{rank}] done" for rank in range(5)]
            assert node_of(bob.ctl("--ssh", "gpu2", "status", "--json")) == "gpu2"
    finally:
        bashrc.write_text(usual)


@pytest.mark.variant
def test_the_socket_is_found_where_the_hosts_own_commands_find_it(lab, bob):
    odd = lab.gpu2.host.path("/run/an: [odd] %u ${HOME} path")
    odd.symlink_to(lab.gpu3.agent.socket)
    with sshd_with(lab.gpu2, 'SetEnv "NODEAGENT_SOCKET=/run/an: [odd] %u ${HOME} path"'):
        assert node_of(bob.ctl("--ssh", "gpu2", "status", "--json")) == "gpu3"
    assert not list(lab.laptop.host.path("/tmp").glob("nodeagent-ssh-2002/*/relayed"))


@pytest.mark.variant
def test_a_password_is_asked_once_for_each_host_and_only_on_a_terminal(lab, bob):
    def on_terminal(*words):
        ctty = (shutil.which("setsid"), "--ctty", "--wait")
        return bob.spawn(*ctty, "nodeagentctl", *words, stdin=theirs, start_new_session=False)

    def answer(host):
        shown = b""
        while not shown.endswith(f"bob@{host}'s password: ".encode()):
            shown += terminal.read(100)
        assert b"sesame" not in shown
        terminal.write(b"sesame\n")

    bob.write(".ssh/config", "PubkeyAuthentication no\n")
    ours, theirs = pty.openpty()
    with contextlib.ExitStack() as stack:
        terminal = stack.enter_context(open(ours, "r+b", buffering=0))
        stack.callback(os.close, theirs)
        for server in (lab.gpu1, lab.gpu2):
            server.host.run("chpasswd", input="bob:sesame\n")
            stack.enter_context(sshd_with(server, "PasswordAuthentication yes"))
        assert_refused(bob.ctl("connect", "gpu1"), "gpu1", "Permission denied", "on a terminal")
        connecting = on_terminal("connect", "gpu1")
        answer("gpu1")
        assert connecting.communicate()[0].startswith("Connected to lab as bob")
        assert node_of(bob.ctl("status", "--json")) == "gpu1"

        watching = on_terminal("status", "--watch", "--json")
        assert json.loads(watching.stdout.readline())["node"] == "gpu1"
        lab.gpu1.agent.kill()
        answer("gpu2")
        assert "gpu2" in (json.loads(line)["node"] for line in watching.stdout)
        watching.kill()
    lab.restore()
    assert "Failed password" not in (lab.gpu2.host.folder / "sshd.log").read_text()
