"""More of Ray from a laptop. CI has the main scenes in test_use.py."""

import json
import re
import shlex

import pytest

from tests.system.ray.from_laptop import FromLaptop
from tests.system.ray.rig import ACTIVATE, NO_DASHBOARD, PATIENCE, start_commands
from tests.system.testbed.sshd import KEY, USER
from tests.waiting import wait_for

TASK = """
import ray, socket
ray.init()
def name():
    import helper
    return f"{helper.WORD} on {socket.gethostname()}"
print(f"<{ray.get(ray.remote(name).remote())}>")
"""
BROKEN_DASHBOARD = """
import sys
class Broken:
    def find_spec(self, name, *_):
        if name == "ray.dashboard.http_server_head":
            raise ImportError("no wheel")
sys.meta_path.insert(0, Broken())
"""
CLIENT = """
import os, ray, socket
ray.init(os.environ["NODEAGENT_RAY_CLIENT"])
print(f"<{ray.get(ray.remote(lambda: socket.gethostname()).remote())}>")
"""


@pytest.mark.variant
def test_a_script_in_docker_ray_client_and_what_to_type_next(lab):
    (server,) = lab.add_servers(1, docker=True)
    laptop = FromLaptop(lab)
    laptop.up(**start_commands(head=""))
    laptop.assert_a_script_runs_as_with_ray("/root")
    laptop.write("task.py", TASK)
    done = laptop.ctl("ray", "submit", "cluster.yaml", "task.py", "--start")
    assert "<imported on gpu1>" in done.stdout and "No service changes" in done.stderr

    laptop.write("app/bin/wait.py", "import time; print(open('note').read()); time.sleep(600)")
    laptop.write("app/note", "uploaded")
    done = laptop.ctl("ray", "submit", "cluster.yaml", "-d", "--upload", "app", "app/bin/wait.py")
    follow, stop = (shlex.split(it) for it in re.findall(r"`(.*?)`", done.stderr))
    follower, output = laptop.spawn("follower", laptop.laptop.command(*follow))
    wait_for(lambda: "uploaded" in output(), "the script's output", PATIENCE)
    assert laptop.ctl(*stop[1:]).returncode == 0
    follower.wait(PATIENCE)
    server.agent.await_state(done.stdout.strip(), "cancelled")

    def with_env(command):
        return laptop.host.run(*laptop.with_env(command), timeout=PATIENCE).stdout

    laptop.write("client.py", CLIENT)
    assert "<gpu1>" in with_env("python client.py")
    assert "DRIVER" in with_env("ray job list")
    assert "ALIVE" in with_env("ray list nodes")

    # What led in through sudo must not serve a command that has only this user's rights.
    laptop.write(".ssh/config", f"IdentityFile {KEY}\n")
    done = laptop.ctl("--ssh", f"{USER}@{server.address}", "ray", "status")
    assert done.returncode == 1 and f"{USER} may not use" in done.stderr

    server.host.run("groupadd", "nodeagent")
    server.agent.stop()
    server.agent.start()
    assert laptop.ctl("ray", "status", "cluster.yaml").returncode == 0
    assert f"Added {USER} to the group" in laptop.ctl("up", "cluster.yaml").stderr
    assert laptop.ctl("connect", f"{USER}@{server.address}").returncode == 0
    job = laptop.ctl("ray", "submit", "-d", "--", "true").stdout.strip()
    assert server.agent.job(job)["owner"] == USER
    assert laptop.ctl("ray", "submit", "--", "python", "helper.py").returncode == 0
    laptop.assert_old_code_is_not_run()
    done = laptop.ctl("ray", "submit", "--", "python", "task.py")
    assert done.returncode == 2 and "task.py is on this machine" in done.stderr
    assert json.loads(laptop.ctl("ray", "env", "--json").stdout) == laptop.variables()
    laptop.assert_down_ends_the_tunnel()


@pytest.mark.variant
@pytest.mark.parametrize(
    ("flags", "said"),
    [("", "dashboard ended with ImportError: no wheel; see"), (NO_DASHBOARD, "dashboard is off")],
    ids=["dead", "off"],
)
def test_a_user_is_told_why_there_is_no_dashboard(lab, flags, said):
    (server,) = lab.add_servers(1)
    server.host.write("/tmp/site/sitecustomize.py", BROKEN_DASHBOARD)
    server.host.write(f"/home/{USER}/.bashrc", f"{ACTIVATE} PYTHONPATH=/tmp/site\n")
    laptop = FromLaptop(lab)
    laptop.up(**start_commands(head=flags))
    assert laptop.ctl("ray", "status", "cluster.yaml").stdout.count(said) == 1
    assert said in laptop.ctl("ray", "env", "cluster.yaml").stderr
    assert (said in str(server.agent.status()["warnings"])) == (not flags)
