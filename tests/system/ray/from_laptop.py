"""Scenes on a laptop that has a cluster.yaml and Ray, but no agent, and has not run `connect`.

The file's `ssh_user` may use sudo, and is not in the agent's group.
"""

import json
import re
import shlex
import urllib.error
import urllib.request

from nodeagent.exec.keeper.processes import read_proc
from tests.system.ray.rig import PATIENCE, VENV, docker_section
from tests.system.testbed.sshd import USER
from tests.waiting import wait_for

SCRIPT = """
import json, os, sys, helper
paths = ("data/note", "~/data/note", os.path.join(os.path.dirname(__file__), "data/note"))
notes = [open(os.path.expanduser(path)).read() for path in paths]
print(json.dumps([sys.argv[1:], os.getcwd(), helper.WORD, notes, sys.prefix]))
sys.exit(3)
"""
COUNT = """
n=0
until [ -e /tmp/enough ]; do n=$((n + 1)); echo "count $n."; sleep 0.3; done
echo "counted to $n"
"""


class FromLaptop:
    def __init__(self, lab):
        self._lab, self.laptop, self.host = lab, lab.room.laptop, lab.room.laptop.host
        self.ctl = self.laptop.ctl

    def write(self, path, text):
        self.host.write(f"/root/{path}", text)

    def up(self, mounts=None, **keys):
        self.write("data/note", "mounted")
        self.write("helper.py", "WORD = 'imported'\n")
        mounts = {"~/data": "data", "~/helper.py": "helper.py", **(mounts or {})}
        docker = {"docker": docker_section("--workdir /root")} if self._lab.docker else {}
        self.laptop.write_cluster_file(*self._lab.servers, file_mounts=mounts, **docker | keys)
        done = self.ctl("up", "cluster.yaml", timeout=PATIENCE)
        assert done.returncode == 0, self._lab.logs()
        assert "nodeagentctl ray submit cluster.yaml script.py" in done.stdout
        assert f"nodeagentctl connect {USER}@{self._lab.servers[0].address}" in done.stdout

    def assert_a_script_runs_as_with_ray(self, home):
        self.write("my script.py", SCRIPT)
        done = self.ctl("ray", "submit", "cluster.yaml", "my script.py", "--lr", "--", "-p", "$a b")
        seen = [["--lr", "-p", "$a b"], home, "imported", ["mounted"] * 3, str(VENV)]
        assert (done.returncode, json.loads(done.stdout)) == (3, seen)
        assert not [it for s in self._lab.servers for it in s.host.path(home).glob("my script*")]

    def assert_old_code_is_not_run(self):
        words = ("ray", "submit", "cluster.yaml", "--", "python", "helper.py")
        assert self.ctl(*words).returncode == 0
        self.write("helper.py", "WORD = 'changed'\n")
        done = self.ctl(*words)
        assert done.returncode == 125 and re.search(r"/helper.py on gpu\d differs", done.stdout)

    def assert_attach_gives_a_shell(self):
        attach = self.laptop.command("nodeagentctl", "ray", "attach", "cluster.yaml")
        done = self.host.run(*attach, input="cat ~/data/note; exit 4\n", check=False, timeout=150)
        assert (done.returncode, done.stdout) == (4, "mounted"), done.stderr

    def with_env(self, command):
        script = f'eval "$(nodeagentctl ray env cluster.yaml)"; PATH={VENV}/bin:$PATH; {command}'
        return self.laptop.command("PYTHONUNBUFFERED=1", "sh", "-c", script)

    def variables(self):
        return json.loads(self.ctl("ray", "env", "cluster.yaml", "--json").stdout)

    def tunnels(self):
        return [p for p in self.host.pids() if b"background_tunnel" in read_proc(p, "cmdline")]

    def fetch(self, address, token=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def get():
            try:
                with opener.open(urllib.request.Request(address, None, headers), None, 150) as got:
                    return got.status, got.read().decode()
            except urllib.error.HTTPError as error:
                with error:
                    return error.code, error.read().decode()

        return self.host.call(get)

    def serve_dashboard(self):
        return _Dashboard(self)

    def submit_with_rays_own_command(self):
        return _Counter(self, self._lab.servers)

    def assert_down_ends_the_tunnel(self):
        variables = self.variables()
        assert len(self.tunnels()) == 1
        # `ray job` prints its address.
        assert variables["RAY_AUTH_TOKEN"] not in variables["RAY_API_SERVER_ADDRESS"]
        assert variables["RAY_AUTH_TOKEN"] not in self.ctl("ray", "token", "cluster.yaml").stdout
        assert self.ctl("ray", "down", "cluster.yaml").returncode == 0
        wait_for(lambda: not self.tunnels(), "the tunnel to end")
        log = self.host.run("sh", "-c", "cat /tmp/nodeagent-ssh-0/ray*.log").stdout
        assert "Traceback" not in log and "Unclosed" not in log, log

    def spawn(self, name, command):
        """Gives the process, and a function for its output."""
        process = self.host.spawn(*command, log=name)
        return process, lambda: (self.host.folder / f"{name}.log").read_text(errors="replace")


class _Dashboard:
    def __init__(self, laptop):
        self._fetch = laptop.fetch
        command = laptop.laptop.command(*shlex.split("nodeagentctl ray dashboard cluster.yaml"))
        process, output = laptop.spawn("dashboard", command)

        def printed():
            assert process.poll() is None, output()
            return re.search(r"http://127\.0\.0\.1:8265/\w+/", output())

        self.address = wait_for(printed, "the dashboard's address", PATIENCE)[0]
        self.assert_answers()
        assert self._fetch("http://127.0.0.1:8265/api/jobs/")[0] == 401

    def assert_answers(self):
        status, text = self._fetch(f"{self.address}api/version")
        assert status == 200 and "ray_version" in text, text
        assert "<title>Ray Dashboard" in self._fetch(self.address)[1]


class _Counter:
    """An attached `ray job submit`."""

    def __init__(self, laptop, servers):
        self._servers = servers
        laptop.write("app/count.sh", COUNT)
        submit = "cd app; exec ray job submit --working-dir . -- sh count.sh"
        self._process, self._output = laptop.spawn("counter", laptop.with_env(submit))

    def _counted(self):
        return [int(number) for number in re.findall(r"count (\d+)\.", self._output())]

    def assert_goes_on(self):
        def more():
            assert self._process.poll() is None, self._output()
            return len(self._counted()) > before

        before = len(self._counted())
        wait_for(more, "a new line of `ray job submit`", PATIENCE, interval=0.2)

    def assert_it_ends_with_no_line_lost_or_doubled(self):
        for server in self._servers:
            if server.host.powered:
                server.host.write("/tmp/enough", "")
        assert self._process.wait(PATIENCE) == 0, self._output()
        last = int(re.search(r"counted to (\d+)", self._output())[1])
        assert self._counted() == list(range(1, last + 1)) and "succeeded" in self._output()
