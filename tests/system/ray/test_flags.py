"""What `check` says of a flag of `ray start` is what happens to it in real Ray."""

import json
import re
import subprocess

from nodeagent.exec.keeper.processes import read_proc
from nodeagent.ray.file import rayflags
from tests.jobfile.test_archive import fill
from tests.system.ray.rig import NO_DASHBOARD, PATIENCE, SMALL, VENV

LIST_FLAGS = """
import json, ray
from ray.scripts.scripts import start
flags = {it.opts[-1]: bool(it.is_flag or it.count) for it in start.params}
print(json.dumps([ray.__version__, flags]))
"""
# Each value can be told in the arguments of Ray's processes, if it gets that far.
VALUES = {
    **{flag: 21001 + number for number, flag in enumerate(rayflags.SHARED_PORTS)},
    **dict.fromkeys(("--port", "--redis-shard-ports", *rayflags.REMOVED), 21099),
    **dict.fromkeys(("--redis-username", "--redis-password", "--autoscaling-config"), "unheeded"),
    "--address": "unheeded:21099",
    "--node-ip-address": "198.18.255.254",
    "--include-dashboard": "true",
    "--system-config": """'{"unheeded": 1}'""",
    "--resources": """'{"on-head": 1}'""",
}
DRIVER = """
import ray
ray.init()
@ray.remote(num_cpus=0, resources={"on-head": 1})
def load():
    from data import loader
    return loader.WORD
print(f"<result>{ray.get(load.remote())}</result>")
"""


def test_the_flags_that_check_knows_are_those_of_ray():
    version, flags = json.loads(subprocess.check_output([VENV / "bin/python", "-c", LIST_FLAGS]))
    assert version.startswith(f"{rayflags.RAY_VERSION}.")
    ours = dict.fromkeys(rayflags.SWITCHES, True) | dict.fromkeys(rayflags.WITH_VALUES, False)
    assert ours == flags
    assert not rayflags.REMOVED.keys() & flags


def test_an_old_file_with_every_flag_that_check_warns_of_runs_without_them(lab):
    (server,) = lab.add_servers(1)
    lab.join()
    head, worker = (
        [
            flag if flag == "--head" else f"{flag}={VALUES[flag]}"
            for flag in (*it, *rayflags.REMOVED)
        ]
        for it in (rayflags.CHANGED_FOR_HEAD, rayflags.CHANGED_FOR_WORKER)
    )
    done = lab.apply(
        cluster_name="a100.lab / ü",
        head_start_ray_commands=[f"ray start --head {SMALL} {NO_DASHBOARD} {' '.join(head)}"],
        worker_start_ray_commands=[f"ray start {SMALL} {' '.join(worker)}"],
    )
    for role, words in (("head", head), ("worker", worker)):
        for word in words:
            assert f"{role}_start_ray_commands[1]: {word.partition('=')[0]} " in done.stderr
    commands = (read_proc(pid, "cmdline") for pid in server.host.pids())
    of_ray = b"\n".join(each for each in commands if b"/site-packages/ray/" in each)
    assert b"gcs_server" in of_ray
    assert not re.findall(rb"\S*(?:unheeded|198\.18\.255\.254|[=:]210[0-9]{2}\b)", of_ray)
    server.agent.ctl("logs", "a100.lab / ü-head")

    # Ray reads .gitignore too, and knows nothing of what git tracks.
    files = {".gitignore": "data/", "data/loader.py": "WORD = 'tracked'", "driver.py": DRIVER}
    code = fill(lab.network.folder / "code", files)
    subprocess.run("git init -q && git add --force .", shell=True, cwd=code, check=True)
    words = ("ray", "submit", "--upload", code, "--", "python", "driver.py")
    assert "<result>tracked</result>" in server.agent.ctl(*words, timeout=PATIENCE)
