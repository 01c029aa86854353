"""A process that `run` starts gets what it would get from the submitter's shell."""

import json
import os
import pty
import resource
import shutil
import subprocess
import sys
import venv

import pytest

from nodeagent.client.connection import route
from nodeagent.errors import Refusal
from tests.agents.rig import assert_refused

SHOW = "import os, sys; print(sys.prefix, os.getcwd())"


@pytest.fixture
def project(tmp_path):
    """A folder with train.py and a venv."""
    venv.create(tmp_path / "env", symlinks=True)
    (tmp_path / "train.py").write_text(SHOW)
    return tmp_path


def activated(project):
    env = {"VIRTUAL_ENV": f"{project}/env", "PATH": f"{project}/env/bin:{os.environ['PATH']}"}
    return {"cwd": project, "env": env}


def variables(text):
    return dict(entry.split("=", 1) for entry in text.split("\0") if entry)


def test_it_runs_in_the_current_folder_with_the_active_venv(trio, project):
    words = ("run", "--node", "n2", "--", "python", "train.py")
    assert trio[0].ctl(*words, **activated(project)) == f"{project}/env {project}"


def test_an_upload_runs_with_the_venv_in_a_folder_of_its_own(trio, project):
    (project / ".gitignore").write_text("env\n")
    words = ("run", "--upload", ".", "--", "python", "train.py")
    prefix, folder = trio[0].ctl(*words, **activated(project)).split()
    assert prefix == f"{project}/env" and "/work/" in folder and folder != str(project)


def test_no_other_python_runs_where_the_venv_is_gone(trio, project):
    blocker, _ = trio[0].start_sleeper(gpus=2, node="n1")
    words = ("run", "-d", "--gpus", 1, "--node", "n1", "--", "sh", "-c", "python3 train.py")
    job = trio[0].ctl(*words, **activated(project))
    shutil.rmtree(project / "env")
    trio[0].ctl("cancel", blocker)
    ended = trio[0].await_state(job, "failed")
    assert ended["reason"]["code"] == "no_environment" and trio[0].output(job) == ""
    assert f"n1 has no {project}/env/bin/python" in ended["reason"]["message"]


@pytest.mark.parametrize("umask", [0o077, 0o002])
def test_it_has_the_submitters_umask_and_soft_limits(trio, umask):
    def prepare():
        os.umask(umask)
        resource.setrlimit(resource.RLIMIT_STACK, (32 << 20, resource.RLIM_INFINITY))

    words = ("run", "--", "sh", "-c", "umask; ulimit -s")
    assert trio[0].ctl(*words, preexec_fn=prepare).split() == [f"{umask:04o}", "32768"]


def test_it_has_the_shells_variables_but_not_its_secrets_or_its_login(trio):
    own = {"LR": "0.1", "TOKENIZERS_PARALLELISM": "0", "NCCL_SOCKET_IFNAME": "ib", "B": "shell"}
    own |= {"RANK": "16", "MAX_TOKEN": "512", "DATA": "abfss://set@account/x"}
    hidden = {"HF_TOKEN": "x", "DB": "postgres://ann:pw@db/x", "SSH_AUTH_SOCK": "/run/s"}
    hidden |= {"TMPDIR": "/no/such/folder", "DSN": "host=db password=x"}
    replaced = {"MASTER_PORT": "1", "CUDA_VISIBLE_DEVICES": "1", "WANDB_API_KEY": "named"}
    words = ("run", "-e", "B=flag", "-e", "WANDB_API_KEY", "--", "env", "-0")
    env = variables(trio[0].ctl(*words, env=own | hidden | replaced))
    assert env.items() >= (own | {"B": "flag", "WANDB_API_KEY": "named"}).items()
    assert not env.keys() & hidden.keys()
    assert env["MASTER_PORT"] != "1" and env["CUDA_VISIBLE_DEVICES"] == ""
    assert "TOKENIZERS" not in json.dumps(trio[0].jobs())


def test_a_person_is_told_which_secrets_stay_behind(trio):
    ours, theirs = pty.openpty()
    with trio[0].spawn_ctl("run", "-d", "--", "true", env={"A_TOKEN": "x"}, stderr=theirs) as ctl:
        ctl.communicate()
    said = os.read(ours, 4096).decode()
    os.close(ours), os.close(theirs)
    assert "A_TOKEN" in said and "-e NAME" in said
    secrets = {"A_TOKEN": "x", "B_TOKEN": "y"}
    said = trio[0].try_ctl("run", "-d", "--", "printenv", "B_TOKEN", env=secrets).stderr
    assert "B_TOKEN" in said and "A_TOKEN" not in said


def test_input_from_a_file_is_refused_unless_a_loop_is_reading_it(trio, tmp_path):
    (tmp_path / "list").write_text("a\nb\n")
    with open(tmp_path / "list", "rb", buffering=0) as file:
        for code in (2, 0):
            with trio[0].spawn_ctl("run", "-d", "--", "wc", stdin=file) as ctl:
                assert ("does not get your input" in ctl.communicate()[1]) == bool(code)
            assert ctl.returncode == code
            file.read(2)


def test_a_job_file_and_no_inherit_take_nothing(trio, project):
    script = "echo $PWD ${VIRTUAL_ENV:-none} $(umask)"
    (project / "job.yaml").write_text(f"command: {script}\n")
    options = activated(project) | {"umask": 0o077}
    job = json.loads(trio[0].ctl("apply", "--json", "job.yaml", **options))["id"]
    expected = f"{os.path.expanduser('~')} none 0022"
    assert trio[0].ctl("logs", "-f", job) == expected
    assert trio[0].ctl("run", "--no-inherit", "--", "sh", "-c", script, **options) == expected

    (project / "job.yaml").write_text("command: env\ninherited: {umask: 0}\n")
    assert_refused(trio[0].try_ctl("apply", project / "job.yaml"), "unknown key", code=2)


@pytest.mark.parametrize(
    "inherited",
    [
        [],
        {"umask": 512},
        {"limits": {"rtprio": 99}},
        {"programs": ["python"]},
        {"folder": {"x": 1}},
    ],
)
def test_the_api_refuses_what_no_shell_would_send(trio, inherited):
    with pytest.raises(Refusal, match="inherited: "):
        trio[0].client.post(route("jobs"), {"command": ["true"], "inherited": inherited})


def test_lines_run_in_bash_and_the_first_that_fails_ends_the_job(trio, project):
    def run(script):
        body = {"command": script, "workdir": str(project)}
        job = trio[0].client.post(route("jobs"), body)["id"]
        ended = trio[0].await_job(job, lambda it: it["ended_at"])
        return ended["exit_code"], trio[0].output(job).split()

    here = [f"{project}/env", str(project)]
    assert run("source env/bin/activate\npython3 train.py") == (0, here)
    code, words = run("source elsewhere/bin/activate\necho next")
    assert code == 1 and "next" not in words
    assert run("false; [[ -d env ]] && echo {a,b}") == (0, ["a", "b"])


def test_a_script_without_its_first_line_runs_as_in_a_shell(trio, tmp_path):
    (tmp_path / "go").write_text('echo "[$1]"\n')
    (tmp_path / "go").chmod(0o755)
    assert subprocess.check_output(["bash", "-c", "./go 'a b'"], cwd=tmp_path) == b"[a b]\n"
    assert trio[0].ctl("run", "--", "./go", "a b", cwd=tmp_path) == "[a b]"


def test_one_host_has_torchruns_variables_and_each_task_a_port_of_its_own(trio):
    agent = trio[0]
    job = agent.submit("env -0; exec sleep 600", gpus=2, node="n3")
    others = [agent.submit("env -0; exec sleep 600", node="n3", env={"NODE_RANK": "5"})]
    env, other = (
        variables(agent.output(agent.await_job(it, lambda _, it=it: agent.output(it))["id"]))
        for it in (job, *others)
    )
    agent.ctl("cancel", job, *others)
    agent.await_state(job, "cancelled")
    assert env.items() >= {
        "PET_NNODES": "1", "PET_NPROC_PER_NODE": "2", "PET_NODE_RANK": "0", "NODE_RANK": "0",
        "MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": env["MASTER_PORT"],
        "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo",
    }.items()  # fmt: skip
    assert other["MASTER_PORT"] != env["MASTER_PORT"]
    assert (other["PET_NPROC_PER_NODE"], other["PET_NODE_RANK"]) == ("1", "5")


def test_a_gangs_own_port_wins_under_both_names(trio):
    script = "echo $NODE_RANK $MASTER_PORT $PET_MASTER_PORT"
    words = ("run", "--nodes", 2, "-e", "MASTER_PORT=1234", "--", "sh", "-c", script)
    assert sorted(trio[0].ctl(*words).splitlines()) == ["[0] 0 1234 1234", "[1] 1 1234 1234"]


def test_stop_signal_reaches_the_program(trio):
    code = "import signal as s; s.signal(10, lambda *_: print('saved')); print('up'); s.pause()"
    job = trio[0].ctl("run", "-d", "--stop-signal", "usr1", "--", sys.executable, "-c", code)
    trio[0].await_job(job, lambda _: trio[0].output(job))
    trio[0].ctl("cancel", job)
    trio[0].await_state(job, "cancelled")
    assert trio[0].output(job).split() == ["up", "saved"]
    assert_refused(trio[0].try_ctl("run", "--stop-signal", "KILL", "--", "true"), "catch", code=2)


def test_a_script_for_slurm_is_refused_with_the_flags_to_use(trio, tmp_path):
    (tmp_path / "job.sbatch").write_text(
        "#!/bin/bash\n#SBATCH --gres=gpu:2\necho $NODEAGENT_GPUS\n"
    )
    before = len(trio[0].jobs())
    refused = trio[0].try_ctl("run", "--", "bash", "job.sbatch", cwd=tmp_path)
    assert_refused(refused, "add `--gpus 2`", code=2)
    assert len(trio[0].jobs()) == before
    gpus = trio[0].ctl("run", "--gpus", 2, "--", "bash", "job.sbatch", cwd=tmp_path)
    assert gpus.count("GPU-") == 2
