"""Real Ray on the test bed's servers, with and without Docker."""

import io
import json
import os
import shutil
import signal
import tarfile
import urllib.parse
from pathlib import Path

import yaml

from nodeagent.client.connection import route
from nodeagent.errors import Refusal
from nodeagent.exec.keeper import processes
from tests.system.testbed.interior import ROOT
from tests.system.testbed.sshd import USER, Room
from tests.waiting import wait_for

VENV = Path(os.environ.get("RAY_VENV", ROOT / ".venv-ray")).resolve()
IMAGE = "testbed/ray:latest"
PROGRAMS = Path(__file__).with_name("programs")
SMALL = "--object-store-memory=100000000"
ACTIVATE = f"export PATH={VENV}/bin:$PATH RAY_USAGE_STATS_ENABLED=0"
# The dashboard is a dozen processes, which cost more than all the rest of a head.
NO_DASHBOARD = "--include-dashboard=false"
PATIENCE = 180
# Ray's threads print whenever they like, even a traceback while the interpreter exits.
_MARK_OWN_LINES = """
def print(*words):
    __import__("os").write(1, f"<own>{' '.join(map(str, words))}</own>\\n".encode())
"""


def borrowed_folders():
    """The image is a shell of a few files, whose programs are the machine's."""
    python = (VENV / "bin/python").resolve().parents[1]
    return sorted({Path("/usr"), VENV, python} - {Path("/")})


def import_image(engine, name=IMAGE, files=None):
    archive = io.BytesIO()
    texts = {
        "etc/passwd": "root:x:0:0::/root:/bin/bash\n",
        "root/.bashrc": f"{ACTIVATE}\n",
        **(files or {}),
    }
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for folder, mode in (("tmp", 0o1777), ("root", 0o755)):
            entry = tarfile.TarInfo(folder)
            entry.type, entry.mode = tarfile.DIRTYPE, mode
            tar.addfile(entry)
        for link in ("bin", "lib", "lib64", "sbin"):
            entry = tarfile.TarInfo(link)
            entry.type, entry.linkname = tarfile.SYMTYPE, f"usr/{link}"
            tar.addfile(entry)
        for path, text in texts.items():
            entry = tarfile.TarInfo(path)
            entry.size, entry.mode = len(text.encode()), 0o755
            tar.addfile(entry, io.BytesIO(text.encode()))
    query = urllib.parse.urlencode({"fromSrc": "-", "repo": name})
    engine.request("POST", f"/images/create?{query}", archive.getvalue())


def docker_section(*options):
    mounts = [f"-v {folder}:{folder}:ro" for folder in borrowed_folders()]
    return {
        "image": IMAGE,
        "container_name": "ray_node",
        "pull_before_run": False,
        "run_options": [*mounts, *options],
    }


def start_commands(head=NO_DASHBOARD):
    return {
        "head_start_ray_commands": [
            "ray stop",
            f"ray start --head --port=6379 --object-manager-port=8076 {SMALL} {head} "
            "--autoscaling-config=~/ray_bootstrap_config.yaml",
        ],
        "worker_start_ray_commands": [
            "ray stop",
            f"ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076 {SMALL} "
            """--num-cpus=2 --resources='{"'$(hostname)'": 10}'""",
        ],
    }


def pids_named(host, name):
    return {pid for pid in host.pids() if _name_of(pid) == name}


def without_forks(pids):
    """A child has its parent's name and arguments until it has started its own program."""
    return {each.pid for each in filter(None, map(processes.find, pids)) if each.parent not in pids}


def _name_of(pid):
    found = processes.find(pid)
    alive = found is not None and not found.dead
    return alive and processes.read_proc(pid, "comm").decode().strip()


class Lab:
    """Servers named gpu1, gpu2... A worker has a Ray resource with its host's name."""

    def __init__(self, network, cluster, shared=()):
        assert (VENV / "bin/ray").exists(), f"Ray is not in {VENV}; run `make .venv-ray/has-ray`"
        self.network, self.cluster = network, cluster
        self.room = Room(network, cluster, shared=[*borrowed_folders(), *shared])
        self.servers, self.docker = self.room.servers, False

    def __getitem__(self, name):
        return next(server for server in self.servers if server.name == name)

    def add_servers(self, count, docker=False, gpus=0, **settings):
        self.docker |= docker
        servers = self.room.add_servers(count, gpus, docker, **settings)
        for server in servers:
            for home in (f"/home/{USER}", "/root"):
                server.host.write(f"{home}/.bashrc", f"{ACTIVATE}\n")
            if docker:
                import_image(server.host.engine)
        return servers

    def join(self):
        first, *others = (server.agent for server in self.servers)
        token = first.client.post(route("init"), {"name": "lab"})["token"]
        for agent in others:
            agent.client.post(route("join"), {"token": token})
        self.cluster.await_health()

    def write_file(self, **keys):
        """The first server is `head_ip`."""
        head, *workers = self.servers
        addresses = {"head_ip": head.address, "worker_ips": [each.address for each in workers]}
        document = {
            "cluster_name": "lab",
            "provider": {"type": "local", **addresses},
            "auth": {"ssh_user": USER},
            **({"docker": docker_section()} if self.docker else {}),
            **start_commands(),
        }
        path = self.network.folder / "cluster.yaml"
        path.write_text(yaml.safe_dump(document | keys))
        return path

    def try_apply(self, *flags, **keys):
        path = self.write_file(**keys)
        return self.servers[-1].agent.try_ctl("apply", *flags, path, timeout=PATIENCE)

    def apply(self, *flags, **keys):
        done = self.try_apply(*flags, **keys)
        assert done.returncode == 0, f"{done.stdout}\n{done.stderr}\n{self.logs()}"
        return done

    # Looking

    def await_ray(self, condition, what, witness=None):
        seen = [None]

        def check():
            try:
                seen[0] = (witness or self.servers[-1]).agent.client.get(route("ray"))
            except Refusal as refusal:
                seen[0] = refusal.message
                return None
            return condition(seen[0]) and seen[0]

        try:
            return wait_for(check, what, PATIENCE, interval=0.2)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{json.dumps(seen[0])}\n{self.logs()}") from None

    def await_ready(self, witness=None):
        return self.await_ray(lambda ray: ray["ready"], "every part to be ready", witness)

    def raylets(self, server, head=False):
        """The worker's, or the head's."""
        folder = b"/ray-head/session" if head else b"/ray/session"
        own = without_forks(pids_named(server.host, "raylet"))
        return {pid for pid in own if folder in processes.read_proc(pid, "cmdline")}

    def workers(self, *servers):
        return {server.name: self.raylets(server) for server in servers or self.servers}

    def vital(self, server, name):
        """The head's `gcs_server`, `raylet` or `redis`."""
        if name == "raylet":
            return self.raylets(server, head=True)
        if name == "redis":
            commands = ((pid, processes.read_proc(pid, "cmdline")) for pid in server.host.pids())
            return {pid for pid, command in commands if command.startswith(b"redis-server ")}
        return pids_named(server.host, name)

    def kill(self, pids):
        for pid in pids:
            processes.signal_each(list(filter(None, [processes.find(pid)])), signal.SIGKILL)

    def logs(self):
        texts = []
        for server in self.servers:
            for log in sorted(server.agent.state.glob("exec/attempts/*/log.[0-9]*")):
                tail = log.read_bytes()[-2500:].decode(errors="replace")
                texts.append(f"--- {server.name} {log.parent.name}\n{tail}")
        return "\n".join(texts)

    # Using Ray

    def submit(self, server, program, *words, options=()):
        """Starts one of `programs/` as a driver on `server`, and gives the job's id."""
        upload = self.network.folder / "programs"
        if not upload.exists():
            shutil.copytree(PROGRAMS, upload, ignore=shutil.ignore_patterns("__pycache__"))
        flags = ("-d", "--node", server.name, "--upload", upload, *options)
        return server.agent.ctl("ray", "submit", *flags, "--", "python", program, *words)

    def python(self, server, code, options=()):
        """Runs a driver to its end, and gives the last line that `code` itself printed.

        With no `server`, nodeagent chooses one.
        """
        agent, place = (server or self.servers[0]).agent, ("--node", server.name) if server else ()
        words = (
            "ray",
            "submit",
            *place,
            *options,
            "--",
            "python",
            "-c",
            f"{_MARK_OWN_LINES}\n{code}",
        )
        done = agent.try_ctl(*words, timeout=PATIENCE)
        assert done.returncode == 0, f"{done.stdout}\n{done.stderr}\n{self.logs()}"
        return done.stdout.rpartition("<own>")[2].partition("</own>")[0]


class Witness:
    """A driver with a detached actor and a running task, all on one server."""

    def __init__(self, lab, server):
        self._agent, self._lab = server.agent, lab
        self.job = lab.submit(server, "witness.py", server.name)
        self.first = self.await_word(lambda word: True)

    def words(self):
        lines = self._agent.output(self.job).splitlines(keepends=True)
        return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("\n")]

    def await_word(self, condition):
        def heard():
            words = self.words()
            if self._agent.job(self.job)["state"] == "failed":
                raise AssertionError(f"{self._agent.output(self.job)}\n{self._lab.logs()}")
            return words and condition(words[-1]) and words[-1]

        return wait_for(heard, "the driver's next word", PATIENCE, interval=0.5)

    def assert_unharmed(self):
        """A task that is defined from now on finishes, and nothing has started afresh."""
        begun = self.words()[-1]["round"] + 1
        word = self.await_word(lambda word: word["round"] > begun)
        assert word["pids"] == self.first["pids"]
        assert word["count"] == word["round"]
        assert word["task_running"]
