"""OpenSSH's own clients on the laptop, led into jobs by `ssh-proxy`.

The laptop logs in to gpu1, and the jobs are on gpu2. The image has no sshd, nor any C library.
"""

import io
import os
import re
import socket
import subprocess
import tarfile

import pytest

from nodeagent.client.connection import route
from nodeagent.errors import Refusal
from tests import release
from tests.system.testbed import BUSYBOX
from tests.system.testbed.interior import ROOT
from tests.system.testbed.sshd import KEY
from tests.waiting import wait_for

AWKWARD = 'it\'s "$HOME" `id` \\\nEND\n'
SSH_FAILED = 255
SOCKS_PORT = 21080
FROM_THIS_TREE = {"PYTHONPATH": str(ROOT)}
KINDS = ("process", "container")

# As VS Code's does, it installs a server in the home, leaves it running, and stays connected.
EDITOR_SCRIPT = """
mkdir -p ~/.vscode-server && echo "served in $NODEAGENT_JOB_ID" > ~/.vscode-server/index.html
busybox httpd -p 127.0.0.1:21081 -h ~/.vscode-server && echo listeningOn==21081==
"""
# VS Code's rule: a server is used again if the one last started has this path in its command line.
SERVER_SCRIPT = """
folder="$HOME/.vscode-server"
mkdir -p "$folder" && cd "$folder" && touch pid.txt
if ! grep -qsF "$folder/code-server" "/proc/$(cat pid.txt)/cmdline"; then
  sh -c 'echo $$ > pid.txt; sleep 600; :' "$folder/code-server" >/dev/null 2>&1 </dev/null &
  until [ "$(cat pid.txt)" = $! ]; do sleep 0.02; done
fi
pwd -P && cat pid.txt && grep -z ^NODEAGENT_JOB_ID= "/proc/$(cat pid.txt)/environ" | tr -d '\\0'
"""
ECHO_ON_A_SOCKET = """
import socket
server = socket.socket(socket.AF_UNIX)
server.bind("/tmp/editor.sock")
server.listen()
print("listening", flush=True)
client = server.accept()[0]
client.send(client.recv(100).upper())
"""


@pytest.fixture(scope="module")
def jobs(shared_lab):
    """alice's, by kind, which is also each one's name."""
    lab, alice = shared_lab, shared_lab.alice
    lab.with_docker(lab.gpu2)
    for person in (alice, lab.bob):
        person.write(".ssh/config", person.out("ssh-config") + "\n")
        person.environment |= FROM_THIS_TREE
    alice.write("edited/train.py", "print(1)\n")
    run = ("run", "-d", "--node", "gpu2", "--gpus", 1, "--upload", ".", "-e", f"it={AWKWARD}")
    started = {
        kind: alice.out(*run, "--name", kind, *more, "--", "sleep", "1h", cwd="edited")
        for kind, more in zip(KINDS, ((), ("--image", BUSYBOX)), strict=True)
    }
    for job in started.values():
        lab.gpu1.agent.await_state(job, "running")
    yield started
    for job in started.values():
        end(lab, job)
    for person in (alice, lab.bob):
        person.path(".ssh/config").unlink()
        del person.environment["PYTHONPATH"]


@pytest.fixture
def root(lab):
    """Runs a program as the laptop's root, who is an admin of the cluster."""
    laptop = lab.laptop
    stanza = laptop.ctl("--ssh", "root@gpu1", "ssh-config").stdout
    laptop.host.write("/root/.ssh/config", f"{stanza}Host gpu1\n    IdentityFile {KEY}\n")
    yield lambda *words: laptop.host.run(
        *laptop.command(f"PYTHONPATH={ROOT}", *words), check=False, timeout=120
    )
    laptop.host.path("/root/.ssh/config").unlink()


def end(lab, job):
    lab.gpu1.agent.client.post(route("jobs", job, "cancel"))
    lab.gpu1.agent.await_job(job, lambda it: it["state"] not in ("running", "stopping"))


def start(lab, **keys):
    """A job of root's on gpu2."""
    job = lab.gpu1.agent.submit("exec sleep 600", node="gpu2", stop_grace=1, **keys)
    lab.gpu1.agent.await_state(job, "running")
    return job


def results_of(lab, job):
    with lab.gpu1.agent.client.open("GET", route("jobs", job, "files")) as answer:
        archive = io.BytesIO(answer.read())
    with tarfile.open(fileobj=archive) as results:
        return [os.path.basename(it.name) for it in results if it.isfile()]


def hang_up(lab):
    """Ends the session before sshd's input ends, as a laptop's long sleep does."""
    proxy = lab.laptop.host.run("pgrep", "-nf", " ssh-proxy --login ").stdout.strip()
    lab.laptop.host.run("kill", "-HUP", proxy)


def assert_refused(done, *words):
    assert (done.returncode, done.stdout) == (SSH_FAILED, ""), done
    assert all(word in done.stderr.splitlines()[0] for word in words), done.stderr


def test_an_editor_connects_several_times_at_once_and_reaches_its_server(lab, jobs):
    alice, host = lab.alice, "container.nodeagent"
    editor = alice.spawn("ssh", "-T", "-D", SOCKS_PORT, host, "sh", stdin=subprocess.PIPE)
    other = alice.spawn("ssh", host, "ls -d /tmp/nodeagent-sshd-*")
    editor.stdin.write(EDITOR_SCRIPT)
    editor.stdin.flush()
    assert editor.stdout.readline() == "listeningOn==21081==\n", editor.stderr.read()
    assert len(other.communicate()[0].split()) == 1

    with alice.host.socket() as socks:
        socks.connect(("127.0.0.1", SOCKS_PORT))
        socks.sendall(b"\x04\x01" + (21081).to_bytes(2) + socket.inet_aton("127.0.0.1") + b"\0")
        assert socks.recv(8)[1] == 0x5A
        socks.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert socks.makefile().read().endswith(f"served in {jobs['container']}\n")


def test_each_job_in_one_home_has_an_editors_server_of_its_own(lab, jobs):
    alice, first = lab.alice, jobs["process"]
    second = alice.out("run", "-d", "--node", "gpu2", "--", "sleep", "1h")
    lab.gpu1.agent.await_state(second, "running")
    try:
        servers = [
            alice.run("ssh", "-T", f"{job}.nodeagent", *shell, input=SERVER_SCRIPT).stdout.split()
            for job, shell in ((first, ["sh"]), (second, ["bash"]), (second, []))
        ]
    finally:
        end(lab, second)
    folders, pids, owners = zip(*servers, strict=True)
    assert owners == tuple(f"NODEAGENT_JOB_ID={job}" for job in (first, second, second))
    assert set(folders) == {"/home/alice/.vscode-server"} and pids[1] == pids[2]


@pytest.mark.parametrize("kind", ["process", pytest.param("container", marks=pytest.mark.variant)])
def test_a_closed_window_hangs_up_on_the_shell_and_spares_nohup(lab, jobs, kind):
    def runs(pid):
        look = ("ls", f"/proc/{pid}/cwd/")
        return lab.gpu1.agent.try_ctl("exec", jobs[kind], "--", *look).returncode == 0

    # It speaks only once it ignores the signal.
    nohup = """sh -c 'trap "" HUP; echo $PPID $$ started; exec sleep 600 >/dev/null 2>&1'"""
    typed = f"{nohup} & sleep 600\n"
    ssh = lab.alice.spawn("ssh", "-tt", f"{kind}.nodeagent", stdin=subprocess.PIPE)
    print(typed, file=ssh.stdin, flush=True)
    lines = (re.search(r"(\d+) (\d+) started", line) for line in ssh.stdout)
    shell, spared = next(filter(None, lines)).groups()
    hang_up(lab)
    wait_for(lambda: not runs(shell), "the shell to end", 60)
    assert runs(spared)


@pytest.mark.parametrize("kind", KINDS)
def test_a_command_gets_what_the_task_has(lab, jobs, kind):
    look = "id; pwd; umask; ulimit -n; cat /proc/self/cgroup; grep SigIgn /proc/self/status"
    look += "; env | sort; exit 7"
    done = lab.alice.run("ssh", f"{kind}.nodeagent", look)
    assert (done.returncode, done.stderr) == (7, "")
    beside = lab.alice.ctl("exec", jobs[kind], "--", "sh", "-c", look).stdout
    differing = set(done.stdout.splitlines()) ^ set(beside.splitlines())
    assert {line.split("=")[0] for line in differing} <= {"SHELL", "SHLVL", "SSH_CONNECTION", "_"}
    gpus = r"CUDA_VISIBLE_DEVICES=\d" if kind == "process" else "NVIDIA_VISIBLE_DEVICES=GPU-[^,]+"
    assert re.search(f"\n{gpus}\n", done.stdout) and done.stdout.startswith("uid=2001(alice) ")


@pytest.mark.parametrize("kind", KINDS)
def test_a_shell_has_a_terminal_and_the_tasks_folder(lab, jobs, kind):
    typed = 'tty; cat train.py; echo "on $TERM"; printf %s "$it" | wc -c; exit 3\n'
    host = ("-l", "corp\\nancy", f"{kind}.task0.nodeagent")
    done = lab.alice.run("ssh", "-tt", *host, input=typed, env={"TERM": "vt220"})
    assert done.returncode == 3
    for shown in ("/dev/pts/", "print(1)", "on vt220", f"\n{len(AWKWARD)}\n"):
        assert shown in done.stdout


@pytest.mark.parametrize("kind", KINDS)
def test_scp_copies_both_ways(lab, jobs, kind):
    alice, content = lab.alice, os.urandom(3 << 20)
    alice.path("weights").write_bytes(content)
    assert alice.run("scp", "weights", f"{kind}.nodeagent:").returncode == 0
    assert alice.run("scp", f"{kind}.nodeagent:~/weights", f"from-{kind}").returncode == 0
    assert alice.path(f"from-{kind}").read_bytes() == content
    assert results_of(lab, jobs[kind]) == ["weights"]


def test_only_the_owner_and_admins_get_in(lab, jobs, root):
    for job in jobs.values():
        assert_refused(lab.bob.run("ssh", f"alice@{job}.nodeagent", "id"), "belongs to alice")
        assert root("ssh", f"{job}.nodeagent", "id -un").stdout == "alice\n"


def test_a_connection_outlives_its_agents_and_ends_with_the_job(lab, root):
    """The job is root's, whose sshd wants a folder and a user that the image lacks."""
    job = start(lab, image=BUSYBOX, env={"HOME": "/root"})
    script = "id -u; mkdir -p ~/.vscode-server; touch ~/.vscode-server/token notes; cat"
    command = lab.laptop.command(f"PYTHONPATH={ROOT}", "ssh", f"{job}.nodeagent", script)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with lab.laptop.host.spawn(*command, **pipes) as ssh:
        assert ssh.stdout.readline() == "0\n"
        lab.gpu2.agent.kill()
        print("typed meanwhile", file=ssh.stdin, flush=True)
        lab.gpu2.agent.start()
        assert ssh.stdout.readline() == "typed meanwhile\n"
        end(lab, job)
        assert ssh.wait(60) != 0
    assert_refused(root("ssh", f"{job}.nodeagent", "true"), job, "not running")
    # The working folder is /, which holds the home and the lent sshd.
    assert results_of(lab, job) == ["notes"]


@pytest.mark.parametrize("login", ["", "a:b", "a\nroot", "$(id)"])
def test_a_login_name_that_is_no_name_is_refused(lab, jobs, login):
    with pytest.raises(Refusal, match="login: "):
        lab.gpu1.agent.client.post(route("jobs", jobs["process"], "sshd", login=login))


def test_what_a_host_lacks_is_named(lab, jobs):
    host = lab.gpu2.host
    host.run("mount", "--bind", "/dev/null", "/usr/sbin/sshd")
    try:
        done = lab.alice.run("ssh", "process.nodeagent", "true")
    finally:
        host.run("umount", "/usr/sbin/sshd")
    assert_refused(done, "gpu2 has no sshd", "apt install openssh-server")


@pytest.mark.variant
def test_a_host_without_nss_wrapper_is_named(lab, jobs):
    host = lab.gpu2.host
    library = host.run("sh", "-c", "realpath /usr/lib/*/libnss_wrapper.so").stdout.strip()
    host.run("mount", "--bind", "/dev/null", library)
    try:
        done = lab.alice.run("ssh", "container.nodeagent", "true")
    finally:
        host.run("umount", library)
    assert_refused(done, "gpu2", "apt install libnss-wrapper")


@pytest.mark.variant
def test_an_image_without_a_shell_is_named(lab, root):
    job = start(lab, image=BUSYBOX)
    lab.gpu1.agent.ctl("exec", job, "--", "rm", "/bin/sh")
    assert_refused(root("ssh", f"{job}.nodeagent", "true"), BUSYBOX, "has no /bin/sh")
    end(lab, job)


@pytest.mark.variant
def test_an_account_may_be_locked_or_not_listed(lab, jobs, root):
    process, container = start(lab), start(lab, image=BUSYBOX, user="1234")
    assert root("ssh", f"{container}.nodeagent", "id -u").stdout == "1234\n"
    lab.gpu2.host.run("usermod", "--lock", "root")
    try:
        assert root("ssh", "-tt", f"{process}.nodeagent", "id -u").stdout == "0\n"
    finally:
        lab.gpu2.host.run("usermod", "--password", "*", "root")
    for job in (process, container):
        end(lab, job)


@pytest.mark.variant
def test_sh_may_be_bash_in_which_the_jobs_uid_variable_is_read_only(lab, root):
    job, host = start(lab, env={"UID": "7"}), lab.gpu2.host
    host.run("mount", "--bind", "/bin/bash", "/bin/dash")
    try:
        done = root("ssh", f"{job}.nodeagent", "echo $NODEAGENT_JOB_ID")
    finally:
        end(lab, job)
        host.run("umount", "--lazy", "/bin/dash")
    assert (done.stdout, done.stderr) == (f"{job}\n", "")


@pytest.mark.variant
def test_rsync_sftp_and_a_forward_to_a_unix_socket(lab, jobs):
    alice, host = lab.alice, "process.nodeagent"
    alice.write("synced/echo.py", ECHO_ON_A_SOCKET)
    assert alice.run("rsync", "-a", "synced", f"{host}:/tmp/").returncode == 0
    assert "echo.py" in alice.run("sftp", "-b-", host, input="ls /tmp/synced\n").stdout
    forward = ("-L", "21082:/tmp/editor.sock", host, "/usr/bin/python3 /tmp/synced/echo.py")
    assert alice.spawn("ssh", *forward).stdout.readline() == "listening\n"
    with alice.host.socket() as client:
        client.connect(("127.0.0.1", 21082))
        client.sendall(b"hello")
        assert client.recv(100) == b"HELLO"


@pytest.mark.variant
def test_a_connection_outlives_the_host_that_it_leads_through(lab, jobs):
    ssh = lab.alice.spawn("ssh", "process.nodeagent", "echo in; cat", stdin=subprocess.PIPE)
    assert ssh.stdout.readline() == "in\n"
    lab.gpu1.host.power_cut()
    assert ssh.communicate("typed meanwhile\n", timeout=120)[0] == "typed meanwhile\n"
    assert ssh.returncode == 0


@pytest.mark.variant
def test_nothing_is_left_of_a_connection_whose_client_is_killed(lab, jobs):
    def servers():
        return lab.gpu2.host.run("pgrep", "-f", "^/usr/sbin/sshd -i|nodeagent-ssh[d]$", check=False)

    ssh = lab.alice.spawn("ssh", "process.nodeagent", "echo in; sleep 600")
    assert ssh.stdout.readline() == "in\n"
    held = lab.gpu2.host.path(f"/proc/{servers().stdout.split()[0]}/fd")
    assert all(os.readlink(held / number).endswith("(deleted)") for number in "34567")
    ssh.kill()
    wait_for(lambda: not servers().stdout, "sshd to end")


@pytest.mark.variant
def test_a_forwarded_agent_is_private_and_its_socket_goes_with_a_hang_up(lab, jobs):
    host, ssh = lab.gpu2.host, ("ssh", "-A", "process.nodeagent", "echo $SSH_AUTH_SOCK; cat")
    client = lab.alice.spawn("ssh-agent", *ssh, stdin=subprocess.PIPE)
    folder = host.path(client.stdout.readline().strip()).parent
    assert folder.stat().st_mode & 0o777 == 0o700
    # sshd is slow to see the end of its input, as on a busy host.
    sshd = host.run("pgrep", "-nu", "alice", "^sshd").stdout.strip()
    host.run("kill", "-STOP", sshd)
    hang_up(lab)
    wait_for(lambda: host.run("pgrep", "-f", "nodeagent-ssh[d]$", check=False).returncode, "a kill")
    host.run("kill", "-CONT", sshd, check=False)
    wait_for(lambda: not folder.exists(), "the agent's socket to go")


@pytest.mark.variant
def test_what_a_login_left_running_ends_with_a_process_job(lab, root):
    job = start(lab)
    pid = root("ssh", f"{job}.nodeagent", "setsid sleep 600 >/dev/null 2>&1 & echo $!").stdout
    process = lab.gpu2.host.path(f"/proc/{int(pid)}")
    # This login outlasts the end of the first one's session.
    assert root("ssh", f"{job}.nodeagent", f"kill -0 {pid}").returncode == 0
    end(lab, job)
    assert not process.exists()


@pytest.mark.variant
def test_an_agent_of_the_last_release_is_named(cluster, tmp_path):
    new, old = cluster.add(), cluster.add()
    old.program = (*release.install(tmp_path / "release"), "-m", "nodeagent")
    cluster.form()
    job, _ = new.start_sleeper(node=old.name)
    for agent, cause in ((new, f"newer nodeagent on {old.name}"), (old, "too old")):
        done = agent.try_ctl("ssh-proxy", "--login", "me", job)
        assert done.returncode == 1 and cause in done.stderr, done
