"""Logging in and running commands, against a real sshd on loopback."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nodeagent.ssh.client import SshClient
from nodeagent.ssh.config import SshTarget
from nodeagent.ssh.errors import HostError
from nodeagent.ssh.shell import RemoteShell
from tests.agents.rig import environment, free_port
from tests.ssh_home import path_with_ssh_at_home
from tests.system.conftest import require
from tests.waiting import wait_for

# Its own /run, since sshd needs a folder there.
_SSHD = 'mount -t tmpfs none /run && mkdir /run/sshd && exec "$0" -D -f "$1" -E "$2"'
_SSHD_CONFIG = """ListenAddress 127.0.0.1:{port}
HostKey {folder}/host
HostKey {folder}/host_ecdsa
AuthorizedKeysFile {folder}/user.pub {folder}/locked.pub
KexAlgorithms curve25519-sha256
MaxAuthTries 3
SetEnv HOME={folder}
StrictModes no
UsePAM no
"""


def keygen(path, *options):
    command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", path, *options]
    subprocess.run(command, check=True)


class Sshd:
    def __init__(self, folder):
        self.folder, self.port, self.log = folder, free_port("127.0.0.1"), folder / "log"
        self.name = f"[127.0.0.1]:{self.port}"
        for name in ("host", "other", "user", "spare1", "spare2"):
            keygen(folder / name)
        keygen(folder / "host_ecdsa", "-t", "ecdsa", "-b", "384")
        keygen(folder / "locked", "-N", "open sesame", "-a", "1")
        self.keys = {path.stem: path.read_text().strip() for path in folder.glob("*.pub")}
        listing = subprocess.check_output(["ssh-keygen", "-lf", folder / "host.pub"], text=True)
        self.fingerprint = listing.split()[1]
        (folder / "config").write_text(_SSHD_CONFIG.format(port=self.port, folder=folder))

    def listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def logins(self):
        return self.log.read_text().count("Accepted publickey")


@pytest.fixture(scope="module")
def sshd(tmp_path_factory):
    require("sshd", "ssh", "unshare")
    sshd = Sshd(tmp_path_factory.mktemp("sshd"))
    words = [shutil.which("sshd"), sshd.folder / "config", sshd.log]
    with subprocess.Popen(["unshare", "--mount", "sh", "-c", _SSHD, *words]) as process:
        try:
            wait_for(sshd.listens, "sshd")
            yield sshd
        finally:
            process.terminate()


class User:
    """Has a home in which gpu1, gpu2... lead to the sshd, and types `answers` when asked."""

    def __init__(self, home, sshd):
        self.home, self.sshd = home, sshd
        self.answers, self.questions, self.remarks = [], [], []
        self._turn = threading.Lock()
        (home / ".ssh").mkdir()
        shutil.copy(sshd.folder / "user", home / ".ssh/id_ed25519")
        self.known_hosts = home / ".ssh/known_hosts"
        self.known_hosts.write_text(f"{sshd.name} {sshd.keys['host']}\n")
        self.configure("")

    def configure(self, text, newline="\n"):
        text += f"\nHost *\n HostName 127.0.0.1\n Port {self.sshd.port}\n"
        text += f" IdentityFile {self.home}/.ssh/id_ed25519\n"
        text += f" UserKnownHostsFile {self.known_hosts}\n"
        (self.home / ".ssh/config").write_text(text, newline=newline)

    @property
    def can_ask(self):
        return bool(self.answers or self.questions)

    def turn(self):
        return self._turn

    def ask(self, *lines, secret=False):
        self.questions.append("\n".join(lines))
        return self.answers.pop(0)

    def remark(self, text):
        self.remarks.append(text)

    def client(self, accept_new=False):
        return contextlib.closing(SshClient(self, accept_new))

    def log_in(self, *hosts, accept_new=False, **auth):
        with self.client(accept_new) as client, ThreadPoolExecutor() as threads:
            shells = [RemoteShell(client, SshTarget(host, **auth)) for host in hosts or ["gpu1"]]
            list(threads.map(RemoteShell.connect, shells))
        return shells[0].config

    def failure(self, *hosts, **options):
        with pytest.raises(HostError) as caught:
            self.log_in(*hosts, **options)
        return caught.value


@pytest.fixture
def user(tmp_path, monkeypatch, sshd):
    monkeypatch.setenv("PATH", path_with_ssh_at_home(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    return User(tmp_path, sshd)


def processes_with(text):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            found += [path.parent.name] * (os.fsencode(text) in path.read_bytes())
    return found


def test_commands_share_one_login_and_their_words_stay_text(user, sshd):
    user.configure(
        "RemoteCommand false\nRequestTTY force\nControlPersist 1h\nForkAfterAuthentication yes\n"
    )
    before = sshd.logins()
    with user.client() as client:
        shell = RemoteShell(client, SshTarget("gpu1"))
        assert shell.run(["echo", "$(id); 'a'"]).output == b"$(id); 'a'\n"
        result = shell.run(["sh", "-c", "cat; exit 3"], b"\n~.\0" * 100_000)
        assert (result.code, result.output) == (3, b"\n~.\0" * 100_000)
        assert sshd.logins() == before + 1
        with pytest.raises(HostError, match="The SSH session was lost"):
            shell.run(["sh", "-c", "kill $PPID; cat"])
        assert shell.run(["true"]).code == 0
    assert not client.processes.folder.parent.exists()
    wait_for(lambda: not processes_with(client.processes.folder), "every ssh to end")


def test_nothing_is_left_after_the_program_is_killed(user):
    user.configure("Host gpu1\n ProxyJump gate\n")
    program = """
import os, types
from nodeagent.ssh.client import SshClient
from nodeagent.ssh.config import SshTarget, read_config
client = SshClient(types.SimpleNamespace(can_ask=False))
client.log_in(read_config(SshTarget("gpu1")))
print(client.processes.folder.parent, flush=True)
os.read(0, 1)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], env=environment(), **pipes) as process:
        folder = Path(process.stdout.readline().strip())
        assert folder.stat().st_mode & 0o777 == 0o700 and processes_with(folder)
        process.kill()
    wait_for(lambda: not folder.exists() and not processes_with(folder), "all of it to go")


@pytest.mark.parametrize(
    "text",
    [
        "gpu1 {host}",
        "gpu1 {host}\r\n",
        "  gpu0,gpu1\t{host} caf\udce9\n",
        "# old\nhalf a line\n|1|broken {host}\ngpu1 {other}\ngpu? {host}\n",
        "GPU1 {host}\n",
        "gpu1 {host_ecdsa}\n",
    ],
    ids=["plain", "windows", "list", "broken-lines", "capitals", "another-kind-of-key"],
)
def test_known_hosts_as_people_keep_it_vouches_for_the_host(user, sshd, text):
    user.known_hosts.write_text(text.format(**sshd.keys), errors="surrogateescape")
    user.configure("Host gpu1\n HostKeyAlias gpu1\n")
    user.log_in("gpu1")
    assert user.failure("other").code == "host_key_unknown"


@pytest.mark.parametrize(
    ("text", "accept_new", "code"),
    [
        ("", False, "host_key_unknown"),
        ("gpu*,!gpu1 {host}\n", False, "host_key_unknown"),
        ("gpu1 {other}\n", True, "host_key_changed"),
    ],
    ids=["unknown", "excepted", "changed"],
)
def test_a_key_that_is_refused_is_shown_and_not_recorded(user, sshd, text, accept_new, code):
    user.known_hosts.write_text(text := text.format(**sshd.keys))
    user.configure("HostKeyAlias gpu1\n")
    error = user.failure(accept_new=accept_new)
    assert error.code == code and sshd.fingerprint in error.message + error.output.decode()
    assert user.known_hosts.read_text() == text


def test_a_changed_key_is_refused_whatever_the_configuration_says_also_on_a_jump_host(user, sshd):
    user.known_hosts.write_text(f"gate {sshd.keys['other']}\n")
    user.configure(
        "StrictHostKeyChecking no\nHost gate\n HostKeyAlias gate\nHost gpu1\n ProxyJump gate"
    )
    error = user.failure()
    assert error.code == "host_key_changed" and error.message.startswith(
        "The jump host gate failed"
    )
    assert f"Offending ED25519 key in {user.known_hosts}:1" in error.output.decode()


def test_a_revoked_key_is_not_trusted(user, sshd):
    with user.known_hosts.open("a") as file:
        file.write(f"@revoked * {sshd.keys['host']} perdue en février\n")
    assert user.failure(accept_new=True).code == "host_key_refused"


@pytest.mark.parametrize("hashed", ["no", "yes"])
def test_an_accepted_key_gets_a_line_of_its_own(user, sshd, hashed):
    user.known_hosts.write_text(old := f"gpu2 {sshd.keys['other']}")
    user.configure(f"HashKnownHosts {hashed}\nStrictHostKeyChecking no\n")
    user.log_in()
    assert user.remarks == [
        f"Permanently added '{sshd.name}' (ED25519) to the list of known hosts."
    ]
    first, second = user.known_hosts.read_text().splitlines()
    assert first == old and second.startswith(f"{sshd.name} ") == (hashed == "no")

    def is_known(name):
        search = ["ssh-keygen", "-F", name, "-f", user.known_hosts]
        return sshd.keys["host"] in subprocess.run(search, capture_output=True, text=True).stdout

    assert is_known(sshd.name) and not is_known("127.0.0.1")


def test_each_question_is_asked_once_for_all_hosts(user, sshd):
    user.known_hosts.write_text("")
    user.answers = ["no"]
    assert user.failure("gpu1", "gpu2").code == "host_key_unknown"
    assert len(user.questions) == 1
    assert user.known_hosts.read_text() == ""

    key = sshd.folder / "locked"
    (user.home / ".ssh/id_ed25519").unlink()
    user.answers, user.questions = ["perhaps", "yes", "open barley", "open sesame"], []
    user.log_in("gpu1", "gpu2", "gpu3", key=key)
    trust, again, *passphrases = user.questions
    assert trust == again and sshd.name in trust and sshd.fingerprint in trust
    assert passphrases == [f"Enter passphrase for key '{key}': "] * 2


def test_a_passphrase_gets_three_tries(user, sshd):
    (user.home / ".ssh/id_ed25519").unlink()
    user.answers, key = ["open barley"] * 4, sshd.folder / "locked"
    error = user.failure("gpu1", "gpu2", key=key)
    assert error.code == "key_refused" and str(key) in error.message
    assert len(user.questions) == 3


def test_no_passphrase_is_asked_for_a_key_that_the_host_refuses_or_in_batch_mode(user, sshd):
    user.answers, key = ["open sesame"], sshd.folder / "locked"
    keygen(user.home / "unwelcome", "-N", "open sesame", "-a", "1")
    user.log_in(key=user.home / "unwelcome")
    (user.home / ".ssh/id_ed25519").unlink()
    user.configure("BatchMode yes")
    assert f"{key} is encrypted, so load it with `ssh-add`" in user.failure(key=key).message
    assert user.questions == []


def test_a_named_key_gets_its_turn_however_many_the_ssh_agent_has(user, sshd, monkeypatch):
    monkeypatch.setenv("SSH_AUTH_SOCK", str(path := user.home / "agent"))
    with subprocess.Popen(["ssh-agent", "-D", "-a", path], stdout=subprocess.DEVNULL) as agent:
        try:
            wait_for(path.exists, "the SSH agent")
            keys = [sshd.folder / name for name in ("other", "spare1", "spare2")]
            subprocess.run(["ssh-add", "-q", *keys], check=True)
            user.log_in()
        finally:
            agent.terminate()


def test_the_keys_that_were_tried_are_named_with_any_that_cannot_be_used(user, sshd):
    (key := user.home / ".ssh/id_ed25519").chmod(0o644)
    error = user.failure(key=sshd.folder / "other")
    assert error.code == "key_refused"
    assert error.message.startswith("root@127.0.0.1: Permission denied (")
    assert error.message.endswith(f"Tried {sshd.folder}/other and {key}.")
    assert f'Load key "{key}": bad permissions' in error.output.decode()


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_configuration_says_how_to_reach_a_host(user, sshd, newline):
    (user.home / "my keys").mkdir()
    (user.home / ".ssh/id_ed25519").rename(user.home / "my keys/root@127.0.0.1")
    user.known_hosts.rename(user.home / ".ssh/my hosts")
    text = f"""IdentityFile "{user.home}/my keys/%r@%h"
IdentitiesOnly yes
UserKnownHostsFile {user.home}/.ssh/more "{user.home}/.ssh/my hosts"
GlobalKnownHostsFile none
ConnectTimeout 30
Host gpu*
    ProxyJump outer,root@inner:{sshd.port}
Host inner
    User nobody-at-all
    Port 1
"""
    user.configure(text, newline)
    before = sshd.logins()
    config = user.log_in("gpu1", "gpu2")
    assert (config.hostname, config.port, config.user) == ("127.0.0.1", sshd.port, "root")
    assert config.connect_within == 30
    assert sshd.logins() == before + 4, "each jump host is logged in to once"


def test_a_jump_host_that_was_lost_is_logged_in_to_again(user):
    user.configure("Host gpu1\n ProxyJump gate\n")
    with user.client() as client:
        shell = RemoteShell(client, SshTarget("gpu1"))
        master = shell.connect()
        [jump] = client._jumps.values()
        client.processes.stop(jump.process)
        master.process.wait(30)
        assert shell.run(["echo", "back"]).output == b"back\n"


def test_the_cluster_file_beats_the_configuration(user, sshd):
    key = user.home / 'my "100%h" key'
    (user.home / ".ssh/id_ed25519").rename(key)
    user.configure("User nobody-at-all\nProxyJump gate\n")
    note = user.home / "note"
    proxy = (
        f"sh -c 'echo %h %p 100%% >{note}; exec ssh -i {sshd.folder}/user -F none -W %h:%p -p %p"
    )
    proxy += f" -o UserKnownHostsFile={user.known_hosts} %h'"
    user.log_in(user="root", key=key, proxy_command=proxy)
    assert note.read_text() == f"127.0.0.1 {sshd.port} 100%\n"


def test_a_host_that_cannot_be_reached_has_its_cause(user):
    error = user.failure(proxy_command="sh -c 'echo no tunnel today >&2'")
    assert error.code == "no_route" and error.output.startswith(b"no tunnel today\n")
    user.configure("Host a\n ProxyJump b\nHost b\n ProxyJump a\n")
    assert "ProxyJump leads in a circle" in user.failure("a").message


@pytest.mark.parametrize(
    "name", ["-oProxyCommand=touch ran", "fe80::1%$(touch ran)", "a;touch ran"]
)
def test_a_name_is_never_an_option_or_shell_syntax(user, monkeypatch, name):
    monkeypatch.chdir(user.home)
    user.configure('Match exec "true %h %r"\nProxyCommand true %h %r\n')
    assert "is not a host's name" in user.failure(name).message
    assert "is not a user's name" in user.failure(user=name).message
    assert not Path("ran").exists()


def test_a_wrong_line_of_the_configuration_is_named(user):
    user.configure("Host *\n    Prot 22\n")
    error = user.failure()
    assert error.code == "ssh_config" and b"line 2: Bad configuration option: prot" in error.output


def test_with_no_configuration_an_unknown_host_is_asked_about(user, sshd):
    (user.home / ".ssh/config").write_text(f"UserKnownHostsFile {user.home}/none\n")
    user.answers = ["no"]
    assert user.failure("127.0.0.1", port=sshd.port).code == "host_key_unknown"
    assert len(user.questions) == 1


def test_a_missing_ssh_is_named(user, monkeypatch):
    with user.client() as client, pytest.raises(HostError, match="Install OpenSSH's client"):
        monkeypatch.setenv("PATH", str(user.home))
        RemoteShell(client, SshTarget("gpu1"))
