"""Every command and every call of the Python client, from a laptop whose Python is not Linux's."""

import copy
import json
import re
import shlex
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import click
import pytest

from nodeagent.client import Client, JobHandle
from nodeagent.nodeagentctl import cli
from tests.client.test_guide import TRAIN, examples
from tests.test_portability import NOT_LINUX
from tests.waiting import wait_for

PYTHON = ("env", f"PYTHONPATH={NOT_LINUX}", sys.executable, "-P")
CTL = (*PYTHON, "-m", "nodeagent.nodeagentctl")
RUN_ON_A_HOST = {"relay"}
"""`up` and `down` start it there."""
OTHER_CALLS = """
client = Client(ssh=["root@gpu-01"])
job = client.submit(command=["sleep", "600"], array=2, gpus=64)
print(job.hold().held, job.release().held, job.set_priority(3).priority)
print(job.cancel_tasks(1).state, [task.state for task in job.tasks()], job.explain().story.gang)
print(client.cancel_mine().jobs, job.wait(), job.rerun(cancelled=True).cancel().state)
print([use.owner for use in client.usage("1h")])
client.close()
"""
OTHER_OUTPUT = "True False 3\npending ['pending', 'cancelled'] False\n1 125 cancelled\n['root']\n"


class Mac:
    """A person whose commands run in tests/not_linux's Python."""

    def __init__(self, person, *options):
        self.person, self._options, self.used = person, options, set()

    def through(self, *options):
        other = copy.copy(self)
        other._options = options
        return other

    def __call__(self, *words, code=0, **options):
        """Gives both its outputs."""
        done = self.person.run(*CTL, *self._options, *self._note(words), **options)
        assert done.returncode == code, done
        return (done.stdout + done.stderr).strip()

    def json(self, *words, **options):
        done = self.person.run(*CTL, *self._options, *self._note(words), "--json", **options)
        return json.loads(done.stdout)

    def spawn(self, *words):
        return self.person.spawn(*CTL, *self._options, *self._note(words))

    def _note(self, words):
        self.used.update([words[0], " ".join(map(str, words[:2]))])
        return words


@pytest.fixture
def mac(lab):
    return Mac(lab.alice)


@pytest.fixture
def spare(lab):
    """A host in no cluster, which lets alice in as root. What admins do must not reach the lab."""
    (server,) = lab.add_servers("gpu-01")
    server.authorize(lab.alice.public_key)
    yield server
    server.host.power_cut()


def every_command():
    for name in cli.list_commands(None):
        group = cli.commands[name]
        leaves = group.commands if isinstance(group, click.Group) else [""]
        yield from (f"{name} {leaf}".strip() for leaf in leaves)


@pytest.mark.timeout(600)
def test_every_command_and_every_call_works(lab, mac, spare):
    root = mac.through("--ssh", "root@gpu-01")
    bobs = Mac(lab.bob)  # His `disconnect` ends none of alice's logins.
    with ThreadPoolExecutor() as threads:
        in_the_lab = threads.submit(work_with_jobs, lab.bob, bobs)
        assert "gpu-01 founded the cluster own" in root("init", "--name", "own")
        use_the_python_client(lab.alice)
        without_ray = threads.submit(meet_no_ray, lab.alice, root)
        look_after_the_cluster(mac, root)
        without_ray.result()
        change_the_host(spare, mac, root)
        in_the_lab.result()
    unused = set(every_command()) - RUN_ON_A_HOST - mac.used - bobs.used
    assert unused == set(), "run these here too"


def use_the_python_client(alice):
    guide, output = examples()
    alice.write("guide/train.py", TRAIN)
    program = guide + OTHER_CALLS
    env = {"NODEAGENT_SSH": "root@gpu-01"}
    done = alice.run(*PYTHON, "-c", program, cwd="guide", env=env)
    assert (done.stdout, done.returncode) == (output + OTHER_OUTPUT, 0)
    members = [*vars(Client).items(), *vars(JobHandle).items()]
    calls = {name for name, it in members if callable(it) and not name.startswith("_")}
    assert calls - set(re.findall(r"\.(\w+)\(", program)) == set(), "call these here too"


def look_after_the_cluster(mac, root):
    assert "--ssh root@HOST" in mac("token", code=1)
    assert "gpu-01 has no user named alcie" in root("cap", "alcie", 1)
    assert "max_timeout is 1h" in root("policy", "max_timeout", "1h")
    assert "gpu-01 is head" in root("head", "move", "gpu-01")
    assert "is drained" in root("gpu", "drain", "gpu-01:1")
    assert "takes work again" in root("gpu", "resume", "gpu-01:1")
    assert "is draining" in root("node", "drain", "gpu-01")
    assert "takes work again" in root("node", "resume", "gpu-01")
    assert "still answers" in root("node", "forget", "gpu-01", code=1)
    assert "notify" in root("notify", "test", code=1)
    assert root.json("doctor")["findings"]
    pool = {"kind": "pool", "name": "rack", "hosts": ["off"], "start": "true", "stop": "true"}
    root.person.write("pools/rack.json", json.dumps(pool))
    assert "Pool rack created" in root("apply", "pools/rack.json")
    assert root.json("pool", "show", "rack")["hosts"][0]["name"] == "off"
    assert "is removed" in root("pool", "remove", "rack")
    assert "The new key is on 1 host" in root("key", "rotate")


def meet_no_ray(alice, root):
    """Each reaches the agent. Real Ray takes too long to start for a second time."""
    for word in ("status", "token", "env", "dashboard", "attach"):
        assert "no Ray cluster" in root("ray", word, code=125 if word == "attach" else 1)
    assert "no Ray cluster" in root("ray", "submit", "--", "true", code=125)
    assert "Ray is not running" in root("ray", "down")
    provider = {"type": "local", "head_ip": "gpu-01", "worker_ips": []}
    file = {"cluster_name": "r", "provider": provider, "auth": {"ssh_user": "root"}}
    alice.write("guide/cluster.yaml", json.dumps(file))
    assert "gpu-01" in root("check", "guide/cluster.yaml")
    assert "epoch 2" in root("ray", "logs", "guide/cluster.yaml", "first")
    assert "had already ended" in root("ray", "cancel", "guide/cluster.yaml", "first")
    assert "r is not running" in root("down", "guide/cluster.yaml")
    alice.write("guide/cluster.yaml", json.dumps(file | {"auth": {"ssh_user": "nobody"}}))
    assert "nobody" in root("up", "guide/cluster.yaml", code=1)


def change_the_host(spare, mac, root):
    token = root("token")
    for way in (mac, mac.through("--ssh", "root@gpu-01,gpu1")):
        assert "name exactly one" in way("leave", code=2)
    for words in (["init"], ["join", token], ["recover"], ["key", "rotate", "--by-hand"]):
        assert "name exactly one" in mac(*words, code=2)
    assert "gpu-01 is already in the cluster own" in root("join", "-", input=token)
    assert "Saved the cluster" in root("backup", "guide/saved")
    assert "gpu-01 is the only node" in root("leave", code=1)
    spare.agent.kill()
    shutil.rmtree(spare.agent.state)
    spare.agent.start()
    assert "The cluster own is recovered" in root("recover", "--from", "guide/saved", "--yes")
    assert "first" in root("jobs", "--name", "first")


def work_with_jobs(bob, mac):
    bob.write("guide/train.py", TRAIN)
    assert "Forgot the cluster" in mac("disconnect")
    assert "Connected to lab as bob" in mac("connect", "gpu1")
    assert "lab, seen from gpu1" in mac("status")
    script = "python3 train.py | tee losses"
    assert "epoch 2" in mac("run", "--name", "tee", "--upload", "guide", "--", "sh", "-c", script)
    assert "epoch 2" in mac("logs", "tee") and "succeeded" in mac("explain", "tee")
    assert mac.json("results", "tee")
    mac("cp", "tee:losses", "guide/losses")
    assert "epoch 2" in bob.path("guide/losses").read_text()
    mac("wait", again := mac.json("rerun", "tee")["id"])
    mac("rm", again)

    bob.write("guide/web.yaml", "command: python3 -m http.server 8391\nupload: .\nnode: gpu2")
    assert "created" in mac("apply", "guide/web.yaml")
    wait_for(lambda: mac.json("explain", "web")["state"] == "running", "the job to start")
    assert "epoch 2" in mac("exec", "web", "--", "cat", "losses")
    forward = mac.spawn("forward", "web", "8391")
    port = re.search(r":(\d+)", forward.stdout.readline())[1]
    assert "epoch 2" in fetch(bob, f"http://127.0.0.1:{port}/losses")
    in_terminal = shlex.join([*CTL, "run", "-it", "--", "tty"])
    assert "/dev/pts/" in bob.run("script", "-qec", in_terminal, "/dev/null").stdout
    bob.write("guide/ssh_config", mac("ssh-config"))
    through_the_proxy = ("ssh", "-F", "guide/ssh_config", "web.nodeagent", "cat losses")
    assert "epoch 2" in bob.run(*PYTHON[:2], *through_the_proxy).stdout
    mac.used.add("ssh-proxy")
    dashboard = mac.spawn("dashboard")
    assert "nodeagent" in fetch(bob, re.search(r"http://\S+", dashboard.stdout.readline())[0])

    waiting = mac("run", "-d", "--after", "web", "--", "true")
    assert "held" in mac("hold", waiting) and "released" in mac("release", waiting)
    assert "priority" in mac("priority", waiting, 2)
    assert waiting in mac("jobs", "--mine", "--state", "pending", "--since", "1h")
    assert "Cancelled" in mac("cancel", "--mine")
    assert mac.json("events") and isinstance(mac.json("usage"), list)


def fetch(person, url):
    program = """
import sys, urllib.request as web
print(web.build_opener(web.HTTPCookieProcessor).open(sys.argv[1]).read().decode())
"""
    return person.run(sys.executable, "-c", program, url).stdout
