"""A cluster.yaml is edited while Ray is at work."""

import os

import pytest

from tests.system.ray.rig import (
    NO_DASHBOARD,
    PATIENCE,
    SMALL,
    VENV,
    Witness,
    start_commands,
)
from tests.system.ray.test_access import listening
from tests.system.testbed.sshd import USER
from tests.waiting import wait_for

TYPO = "python -m pip install --no-index numpyy"


def said(done):
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    "docker", [False, pytest.param(True, marks=pytest.mark.variant)], ids=["bare", "docker"]
)
def test_an_edit_is_tried_first_restarts_only_what_it_must_and_asks_before_it_ends_work(
    lab, docker
):
    head, worker = lab.add_servers(2, docker)
    for server in lab.servers:
        server.host.run("chown", USER, f"/home/{USER}/.bashrc")
    model = lab.network.folder / "model.py"
    model.write_text("old\n")
    lab.join()
    keys = {"file_mounts": {"~/model.py": str(model)}, "setup_commands": ["echo one >> ~/log"]}
    lab.apply(**keys)
    witness = Witness(lab, worker)

    def pids():
        return lab.workers(), lab.vital(head, "gcs_server")

    def read(name):
        words = ("ray", "submit", "--node", worker.name, "--", "sh", "-c", f"cat ~/{name}")
        return worker.agent.ctl(*words).split()

    before = pids()
    model.write_text("new\n")
    done = lab.try_apply(**keys | {"setup_commands": [*keys["setup_commands"], TYPO]})
    assert done.returncode == 1
    assert "setup_commands[2] exited with 1" in said(done) and "numpyy" in said(done)
    assert "The last change was not applied" in worker.agent.ctl("ray", "status")
    assert (pids(), read("model.py")) == (before, ["old"])

    keys["setup_commands"].append("echo two >> ~/log")
    lab.apply(**keys)
    assert (pids(), read("model.py"), read("log")[-2:]) == (before, ["new"], ["one", "two"])

    # Only its trial shows that Ray's processes would lack the variable.
    exporting = [*keys["setup_commands"], "echo export WORD=set >> ~/.bashrc"]
    for edit, cause in (
        ({"worker_start_ray_commands": ["ray start --num-cpus=1"]}, "worker on gpu1 and gpu2."),
        ({"setup_commands": exporting}, "since the setup changes WORD"),
    ):
        done = lab.try_apply(**keys | edit)
        assert done.returncode == 1
        for words in (cause, witness.job, "the actor Counter named counter", "add --yes"):
            assert words in said(done)
    done = lab.try_apply("--yes", **keys | {"worker_start_ray_commands": ["ray start --nm-cpus=1"]})
    assert "worker_start_ray_commands[1] exited with 2" in said(done)
    witness.assert_unharmed()
    assert pids() == before

    keys["setup_commands"] = exporting
    lab.apply("--yes", **keys)
    assert lab.python(worker, "import os; print(os.environ['WORD'])") == "set"
    assert lab.workers()[worker.name] != before[0][worker.name]
    if docker:
        names = worker.host.run("docker", "ps", "--all", "--format={{.Names}}").stdout
        assert sorted(names.split()) == ["ray_node", "ray_node-head"]


@pytest.mark.variant
def test_a_terminal_is_asked_and_only_a_yes_ends_the_work(lab):
    (server,) = lab.add_servers(1)
    lab.join()
    lab.apply()
    witness, keys = Witness(lab, server), start_commands()
    keys["worker_start_ray_commands"][-1] += " --min-worker-port=31015 --max-worker-port=31999"

    def apply(answer):
        keyboard, terminal = os.openpty()
        with open(keyboard, "w") as typed, open(terminal) as stdin:
            print(answer, file=typed, flush=True)
            with server.agent.spawn_ctl("apply", lab.write_file(**keys), stdin=stdin) as command:
                asked = command.communicate(timeout=PATIENCE)[1]
        assert "the actor Counter named counter" in asked and "End that work?" in asked
        return command.returncode

    assert apply("n") == 1
    witness.assert_unharmed()
    assert apply("y") == 0
    server.agent.await_state(witness.job, "failed")


@pytest.mark.variant
def test_an_edit_through_up_is_as_safe(lab):
    laptop, (server,) = lab.room.laptop, lab.add_servers(1)

    def up(*flags, **keys):
        laptop.write_cluster_file(server, **start_commands() | keys)
        return laptop.ctl("up", "cluster.yaml", *flags)

    assert up().returncode == 0
    witness, raylets = Witness(lab, server), lab.workers()
    done = up(setup_commands=[TYPO])
    assert done.returncode == 1 and "setup_commands[1] exited with 1" in said(done)
    assert up(setup_commands=["echo one >> ~/log"]).returncode == 0
    assert set(server.shell("cat log").stdout.split()) == {"one"}

    smaller = {"worker_start_ray_commands": [f"ray start --address=$RAY_HEAD_IP:6379 {SMALL}"]}
    done = up(**smaller)
    assert done.returncode == 1 and witness.job in said(done) and "add --yes" in said(done)
    witness.assert_unharmed()
    assert lab.workers() == raylets

    assert up("--yes", **smaller).returncode == 0
    assert lab.raylets(server) and lab.workers() != raylets


@pytest.mark.variant
def test_a_script_with_its_own_venv_starts_ray_and_only_a_change_of_it_restarts_ray(lab):
    (server,) = lab.add_servers(1)
    server.host.write(f"/home/{USER}/.bashrc", "")
    code = lab.network.folder / "code"
    code.mkdir()
    start = f"{VENV}/bin/ray start {SMALL}"
    (code / "start.sh").write_text(
        f"[ $RAY_HEAD_IP ] || exec {start} --head {NO_DASHBOARD} --dashboard-host=0.0.0.0\n"
        f"{start} --address=$RAY_HEAD_IP:6379\n"
    )
    lab.join()
    keys = dict.fromkeys(start_commands()) | {
        "file_mounts": {"~/code": str(code)},
        "setup_commands": ["sh code/start.sh"],
    }
    lab.apply(**keys)
    wait_for(lambda: listening(server, 8265) == {"0.0.0.0"}, "the dashboard's port to open")
    raylets = lab.workers()
    # A plain job's command has the variables of a task.
    which = "import ray, shutil; print(ray.get(ray.remote(shutil.which).remote('python')))"
    assert lab.python(server, which) == f"{VENV}/bin/python"

    (code / "model.py").write_text("new\n")
    lab.apply(**keys)
    assert server.host.path(f"/home/{USER}/code/model.py").exists()
    assert lab.workers() == raylets

    # With no work in Ray there is nothing to ask.
    (code / "start.sh").write_text((code / "start.sh").read_text() + "exit 3\n")
    assert lab.try_apply(**keys).returncode == 1
    assert lab.workers() != raylets
    assert "setup_commands[1] exited with 3" in server.agent.ctl("ray", "status")
