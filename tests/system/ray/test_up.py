"""`up` and `down` from a laptop with no agent, over real sshd."""

import json
import os
import pty
import select
import signal
import sys
import termios

import pytest

from tests.system.conftest import require
from tests.system.ray.rig import pids_named, start_commands, without_forks
from tests.system.testbed import kernel
from tests.system.testbed.sshd import HOST_KEY, KEY, KNOWN_HOSTS, SUDOERS, USER, Room, make_key
from tests.waiting import wait_for

# For tests of all that comes before Ray: a host that prints this has joined, and has the file.
REACHED = "the file has arrived"
WITHOUT_RAY = {"initialization_commands": [f"echo {REACHED}; false"]}


@pytest.fixture
def room(network, cluster):
    require("sshd", "ssh", "sudo")
    return Room(network, cluster)


def up(laptop, *options):
    """Gives what it printed on the way, and the first failure of each host that has one."""
    done = laptop.ctl("up", "cluster.yaml", "--json", *options)
    answer = json.loads(done.stdout)
    assert done.returncode == (0 if answer["ready"] else 1)
    failures = {}
    for failure in answer["failures"]:
        failures.setdefault(failure["host"], failure)
        if REACHED in failure["output"]:
            failures[failure["host"]] = {"code": REACHED}
    return done.stderr, failures


def codes(failures):
    return {host: failure["code"] for host, failure in failures.items()}


def members(server):
    return {node["name"] for node in server.agent.status()["nodes"]}


def test_each_bad_host_is_named_with_its_cause_and_joins_once_mended(room, network):
    laptop, nowhere = room.laptop, network.spare_address()
    servers = head, good, refusing, unknown, changed, powerless = room.add_servers(6)
    refusing.authorize()
    laptop.host.write(KNOWN_HOSTS, "")
    laptop.trust(head, good, refusing, changed, powerless)
    changed.host_key = make_key(changed.host, HOST_KEY)
    changed.start_sshd()
    sudoers = powerless.host.path(SUDOERS).read_text()
    powerless.host.write(SUDOERS, sudoers.replace("NOPASSWD: ", ""), 0o440)
    laptop.write_cluster_file(*servers, nowhere, **WITHOUT_RAY)

    said, failures = up(laptop)
    assert codes(failures) == {
        head.address: REACHED,
        good.address: REACHED,
        refusing.address: "key_refused",
        unknown.address: "host_key_unknown",
        changed.address: "host_key_changed",
        powerless.address: "no_sudo",
        nowhere: "no_route",
    }
    denied = f"{USER}@{refusing.address}: Permission denied (publickey). Tried {KEY}."
    assert f"{refusing.address}: connecting: {denied}" in said
    assert f"{nowhere}: connecting: ssh: connect to host {nowhere} port 22: No route to" in said
    assert "    | sudo: a password is required" in said
    assert members(head) == {head.name, good.name}

    refusing.authorize(laptop.public_key)
    powerless.host.write(SUDOERS, sudoers, 0o440)
    laptop.write_cluster_file(*servers, **WITHOUT_RAY)
    _, failures = up(laptop, "--accept-new-host-keys")
    assert codes(failures) == {server.address: REACHED for server in servers} | {
        changed.address: "host_key_changed"
    }
    assert members(head) == {server.name for server in servers if server is not changed}
    assert "Accepted" not in (changed.host.folder / "sshd.log").read_text()

    def ssh_trusts(server):
        ssh = ("ssh", "-o", "BatchMode=yes", "-i", KEY, server.address, "true")
        return laptop.host.run(*laptop.command(*ssh), check=False).returncode == 0

    assert ssh_trusts(unknown) and not ssh_trusts(changed)
    [remedy] = [line for line in failures[changed.address]["output"] if "ssh-keygen" in line]
    laptop.host.run(*laptop.command("sh", "-c", remedy))
    assert changed.address not in laptop.host.path(KNOWN_HOSTS).read_text()


def test_the_heads_host_may_join_last_and_down_is_safe_to_repeat(room):
    head, *workers = room.add_servers(3)
    head.stop_sshd()
    room.laptop.write_cluster_file(head, *workers, **WITHOUT_RAY)
    _, failures = up(room.laptop)
    assert failures.pop(head.address)["message"].endswith("port 22: Connection refused")
    assert codes(failures) == {worker.address: REACHED for worker in workers}

    head.start_sshd()
    _, failures = up(room.laptop)
    assert codes(failures) == {server.address: REACHED for server in room.servers}
    assert members(head) == {server.name for server in room.servers}

    done = room.laptop.ctl("down", "cluster.yaml")
    assert (done.returncode, done.stdout) == (0, "lab is down; 3 hosts confirmed.\n")
    done = room.laptop.ctl("down", "cluster.yaml")
    assert (done.returncode, done.stdout) == (0, "lab is not running.\n")


def test_it_logs_in_as_ssh_would(room):
    laptop = room.laptop
    servers = gate, inner, proxied = room.add_servers(3)
    gate.start_sshd(port=2222)
    inner.host.drop_from(laptop.host)
    proxied.host.drop_from(laptop.host)
    inner.host.write(f"/home/{USER}/.bashrc", "printf 'Welcome'; echo 'No conda here' >&2\n")
    laptop.host.write(
        "/root/.ssh/config",
        f"Include hosts.conf\nHost gate\n HostName {gate.address}\n Port 2222\n"
        f"Host * !proxied\n User {USER}\n",
    )
    laptop.host.write(
        "/root/.ssh/hosts.conf",
        f"Host inner\n HostName {inner.address}\n ProxyJump gate\n"
        f"Host proxied\n HostName {proxied.address}\n ProxyCommand ssh -W %h:%p gate\n",
    )
    laptop.environment["SSH_AUTH_SOCK"] = socket = "/run/ssh-agent.sock"
    laptop.host.spawn("ssh-agent", "-D", "-a", socket)
    wait_for(laptop.host.path(socket).exists, "the SSH agent")
    laptop.host.run(*laptop.command("ssh-add", KEY))
    laptop.host.path(KEY).unlink()
    # With the SSH agent forwarded, any root on a host could log in as the user elsewhere.
    gate.host.write(f"/home/{USER}/.bashrc", 'echo "agent=$SSH_AUTH_SOCK" >>logins\n')
    with laptop.host.path("/root/.ssh/config").open("a") as config:
        config.write(" ForwardAgent yes\n")
    laptop.write_cluster_file("gate", "inner", "proxied", auth={}, **WITHOUT_RAY)

    _, failures = up(laptop)
    assert codes(failures) == dict.fromkeys(("gate", "inner", "proxied"), REACHED)
    assert members(gate) == {server.name for server in servers}
    assert set(gate.shell("cat logins").stdout.split()) == {"agent="}
    assert "Accepted publickey for root" in (proxied.host.folder / "sshd.log").read_text()


def test_a_terminal_is_asked_once_about_new_hosts_and_once_for_the_passphrase(room):
    laptop, servers = room.laptop, room.add_servers(2)
    public_key = make_key(laptop.host, KEY, "-N", "open sesame", "-t", "ecdsa", "-m", "PEM")
    for server in servers:
        server.authorize(public_key)
    laptop.host.write(KNOWN_HOSTS, "")
    laptop.write_cluster_file(*servers)
    terminal, its_end = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), its_end)
    command = laptop.command("nodeagentctl", "down", "cluster.yaml")
    process, screen = laptop.host.spawn(*command, **streams), bytearray()

    def shows(text, times=1):
        def look():
            while select.select([terminal], [], [], 0)[0]:
                screen.extend(os.read(terminal, 4096))
            return screen.count(text) >= times

        wait_for(look, f"{text} on the terminal")

    try:
        shows(b"Trust it?")
        os.write(terminal, b"all\n")
        shows(b"Enter passphrase")
        os.write(terminal, b"open barley\n")
        shows(b"Enter passphrase", times=2)
        os.write(terminal, b"open sesame\n")
        shows(b"lab is not running.")
        assert process.wait(30) == 0
        assert (screen.count(b"Trust it?"), screen.count(b"Enter passphrase")) == (1, 2)

        process = laptop.host.spawn(*command, **streams)
        shows(b"Enter passphrase", times=3)
        assert list(laptop.host.path("/tmp").glob("nodeagent-*/ssh"))
        [pid] = without_forks(pids_named(laptop.host, os.path.basename(sys.executable)))
        os.kill(pid, signal.SIGINT)
        assert process.wait(30) == 128 + signal.SIGINT
        assert termios.tcgetattr(its_end)[3] & termios.ECHO
        assert not pids_named(laptop.host, "ssh")
        assert not list(laptop.host.path("/tmp").glob("nodeagent-*/ssh"))
    finally:
        print(screen.decode())
        os.close(terminal)
        os.close(its_end)
    assert b"open " not in screen
    assert len(laptop.host.path(KNOWN_HOSTS).read_text().splitlines()) == 2

    done = laptop.ctl("down", "cluster.yaml")
    assert done.returncode == 1 and f"{KEY} is encrypted, so load it with `ssh-add`" in done.stderr


@pytest.mark.variant
def test_up_repairs_then_changes_nothing_and_down_names_a_host_that_did_not_confirm(lab):
    laptop = lab.room.laptop
    servers = head, good, bad = lab.add_servers(3, gpus=1)
    private_key = laptop.host.path(KEY).read_text()
    laptop.host.write("/root/project/setup.sh", 'ls ~/data && echo "$USER" >>~/setups\n')
    laptop.host.write("/root/project/deploy", private_key, 0o600)
    laptop.write_cluster_file(
        *servers,
        file_mounts={"~/project": "project"},
        setup_commands=["true", "sh ~/project/setup.sh"],
        **start_commands(),
    )
    for server in (head, good):
        server.shell("mkdir data")

    done = laptop.ctl("up", "cluster.yaml")
    assert done.returncode == 1, done.stderr
    assert done.stderr.splitlines()[-4:] == [
        f"{bad.address}: standby, worker: setup_commands[2] exited with 2",
        f"    | ls: cannot access '/home/{USER}/data': No such file or directory",
        "    | The command was: sh ~/project/setup.sh",
        f"1 host failed ({bad.address}). Mend that, and run this again.",
    ]
    assert f"lab is partly up: Ray workers 2 of 3, with the head on {head.name}." in done.stdout
    first = lab.workers(head, good)
    assert all(first.values()) and not lab.raylets(bad)

    bad.shell("mkdir data")
    done = laptop.ctl("up", "cluster.yaml")
    assert done.returncode == 0 and "lab is up: Ray workers 3 of 3" in done.stdout, done.stderr
    assert lab.workers(head, good) == first

    def state():
        jobs = {job["id"]: [task["attempt"] for task in job["tasks"]] for job in head.agent.jobs()}
        setups = [server.shell("cat setups").stdout for server in servers]
        return jobs, setups, lab.workers(), lab.vital(head, "gcs_server")

    before = state()
    done = laptop.ctl("up", "cluster.yaml")
    assert done.returncode == 0 and "No service changes" in done.stderr, done.stderr
    assert state() == before and set(good.shell("cat setups").stdout.split()) == {USER}

    def files_with(text, *hosts):
        folders = [host.folder for host in hosts]
        return kernel.run("grep", "-rlF", "--", text, *folders, check=False).stdout.split()

    secret = private_key.splitlines()[3]
    assert len(files_with(secret, laptop.host)) == 2
    assert files_with(secret, *(server.host for server in servers)) == []

    laptop.host.cut()
    gpus = "import ray; ray.init(); print(ray.cluster_resources()['GPU'])"
    assert lab.python(bad, gpus) == "3.0"
    laptop.host.reconnect()

    bad.host.cut()
    head.stop_sshd()
    done = laptop.ctl("down", "cluster.yaml", "--json")
    answer = json.loads(done.stdout)
    assert done.returncode == 1 and f"Ray may still run on {bad.name}." in done.stderr
    assert set(answer["confirmed"]) == {head.name, good.name}
    assert [host["node"] for host in answer["unconfirmed"]] == [bad.name]
    assert not any(pids_named(server.host, "raylet") for server in (head, good))
    assert lab.raylets(bad)

    bad.host.reconnect()
    wait_for(lambda: not lab.raylets(bad), "Ray to stop on the host that is back", 60)
