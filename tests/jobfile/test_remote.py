"""What a job means when it comes from a machine whose files the hosts lack."""

import os
import sys
from dataclasses import dataclass, field

import pytest

from nodeagent.client import left_variables, preparation
from nodeagent.client.preparation import JobPreparer
from nodeagent.document.reader import read_document
from nodeagent.errors import Refusal
from nodeagent.jobfile import remote_variables
from nodeagent.jobfile.reader import job_file_from


@dataclass
class Account:
    has: set = field(default_factory=lambda: {"/home/ann", "/home/ann/data"})
    asked: int = 0

    def node(self):
        return "gpu-01"

    def home(self):
        self.asked += 1
        return "/home/ann"

    def lacks(self, path):
        self.asked += 1
        return path not in self.has


@pytest.fixture
def account():
    return Account()


@pytest.fixture
def laptop(tmp_path, monkeypatch):
    """Its home has data, notes, a venv and the current folder. A disk lies outside."""
    for name in ("ann/data/a", "ann/notes/a", "ann/venv/bin/python", "disk/a", "ann/proj/pkg/m.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch(0o755)
    (tmp_path / "ann/proj/train.py").write_text("os.environ.get('LR'), os.environ['PATH'], EPOCHS")
    for name in set(os.environ) - {"PATH"}:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "ann"))
    monkeypatch.chdir(tmp_path / "ann/proj")
    return tmp_path


@pytest.fixture
def said():
    return []


@pytest.fixture
def prepare(laptop, account, said, monkeypatch):
    monkeypatch.setattr(preparation, "remote_account", lambda *_: account)
    monkeypatch.setattr(left_variables, "login_folder", lambda: laptop)
    monkeypatch.setattr(
        remote_variables, "_OF_A_DESKTOP", remote_variables._OF_A_DESKTOP + "PYTEST_*"
    )

    def filled(value):
        if isinstance(value, list):
            return list(map(filled, value))
        return value.replace("@", str(laptop)) if isinstance(value, str) else value

    def prepare(**keys):
        keys = {key: filled(value) for key, value in {"command": ["true"], **keys}.items()}
        return JobPreparer(None, said.append, as_flags=True).prepare(keys)[0]

    return prepare


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (
            {"command": ["python", "train.py"]},
            ["train.py is on this", "--upload .", "--no-inherit"],
        ),
        ({"command": ["python", "-m", "pkg.m"]}, ["pkg/m.py", "--upload ."]),
        ({"command": "cd pkg && python m.py"}, ["pkg is on this", "--upload ."]),
        ({"command": ["pip", "install", "."]}, ["--upload ."]),
        ({"command": ["python", "train.py"], "image": "i"}, ["--upload .", "the image's own"]),
        ({"command": ["train.py"], "entrypoint": "python", "image": "i"}, ["--upload ."]),
        ({"command": ["python", "@/ann/proj/train.py"], "upload": "."}, ["a relative path"]),
        ({"command": ["python", "@/ann/proj/train.py"], "image": "i"}, ["a relative path"]),
        ({"command": ["tool", "--out=@/ann/new"]}, ["write /home/ann/new"]),
        (
            {"command": ["@/ann/venv/bin/python", "-V"]},
            ["a program of this", "'~/venv/bin/python'"],
        ),
        ({"command": [sys.executable, "-V"]}, ["a program of this"]),
        ({"workdir": "."}, ["workdir: . is on this", "--upload ."]),
        ({"workdir": "@/ann/proj"}, ["write '~/proj' in quotes"]),
        ({"workdir": "~bob/proj"}, ["its absolute path"]),
        ({"image": "i", "volume": ["./pkg:/pkg"]}, ["./pkg is on this"]),
        ({"image": "i", "volume": ["./pkg:/pkg"], "inherit": False}, ["./pkg is on this"]),
        ({"image": "i", "volume": ["@/ann/data:/data"]}, ["write '~/data' in quotes"]),
        ({"image": "i", "volume": ["@/ann/new:/data"]}, ["write '~/new' in quotes"]),
        ({"image": "i", "volume": ["~/notes:/notes"]}, ["gpu-01 has no /home/ann/notes"]),
        ({"image": "i", "volume": ["@/disk:/disk"]}, ["gpu-01 has no /"]),
    ],
)
def test_this_machines_files_are_refused_with_the_remedy(prepare, keys, words):
    with pytest.raises(Refusal) as refused:
        prepare(**keys)
    assert refused.value.code == "invalid_job"
    assert all(word in refused.value.message for word in words), refused.value.message


def test_a_host_with_the_same_paths_does_not_run_its_stale_copy(prepare, account, laptop):
    account.has |= {f"{laptop}/ann", f"{laptop}/ann/proj", f"{laptop}/ann/proj/train.py"}
    for keys in (
        {"command": ["python", "@/ann/proj/train.py"]},
        {"workdir": "@/ann/proj"},
        {"image": "i", "volume": ["@/ann/proj:/work"]},
    ):
        with pytest.raises(Refusal, match="is on this machine"):
            prepare(**keys)
        assert prepare(**keys, inherit=False)
    assert prepare(workdir="@/ann/only-there")["workdir"] == f"{laptop}/ann/only-there"


def test_a_tilde_is_the_home_on_the_hosts(prepare):
    assert prepare(workdir="~/data", command=["python", "train.py"])["workdir"] == "/home/ann/data"
    volumes = prepare(image="i", volume=["~/data:/data:ro", "~/new:/new", "cache:/c"])["volume"]
    assert volumes == ["/home/ann/data:/data:ro", "/home/ann/new:/new", "cache:/c"]
    for command in (["~/venv/bin/python", "-V", "~/x"], ("~/venv/bin/python", "-V", "~/x")):
        assert prepare(command=command)["command"] == ["/home/ann/venv/bin/python", "-V", "~/x"]


@pytest.mark.parametrize(
    "keys",
    [
        {"command": ["nvidia-smi"], "gpus": 1},
        {"command": ["python", "train.py"], "upload": "."},
        {"command": ["python", "train.py"], "inherit": False},
        {"command": ["/bin/sh", "-c", ". ~/venv/bin/activate; python ~/train.py > /dev/null"]},
        {"command": ["python", "train.py"], "image": "i", "workdir": "/app"},
        {"image": "i", "volume": ["/only/on/hosts:/data"]},
    ],
)
def test_a_plain_job_takes_nothing_of_the_shell_and_asks_no_host(prepare, account, said, keys):
    assert set(prepare(**keys)) <= set(keys) | {"command"}
    assert (account.asked, said) == (0, [])


def test_variables_that_the_job_reads_are_passed_on(prepare, said, monkeypatch):
    for name in ("LR", "EPOCHS", "SEED", "UNUSED"):
        monkeypatch.setenv(name, "1")
    body = prepare(command="python train.py --seed $SEED --in $HOME", upload=".")
    assert body["env"] == {"LR": "1", "SEED": "1"}
    assert said[0] == "Passing on LR and SEED from this shell." and "EPOCHS and UNUSED." in said[1]
    said.clear()
    monkeypatch.delenv("SEED")
    command = ["python", "train.py"]
    assert prepare(command=command, upload=".", env=["LR=2"])["env"] == {"LR": "2"}
    assert "env" not in prepare(command=command, upload=".", inherit=False)
    assert "env" not in prepare(command=command, upload=".", image="i")
    assert said == []
    assert prepare(command=command, workdir="/the/hosts/copy")["env"] == {"LR": "1"}


def test_a_variable_that_stays_is_named_when_it_is_new(prepare, said, laptop, monkeypatch):
    def told(**keys):
        said.clear()
        prepare(**keys)
        return [text.partition(": ")[2].partition(". If the job does")[0] for text in said]

    for name in ("FOO", "A", "B", "C", "D", "E", "EDITOR", "https_proxy", "MY_PASSWORD"):
        monkeypatch.setenv(name, "hunter2")
    assert (told(), told()) == (["A, B, C, D, E and FOO"], [])
    assert "hunter2" not in (laptop / "left-variables").read_text()
    monkeypatch.setenv("CONFIG", f"{laptop}/ann/notes/a")
    assert (told(), told()) == (["CONFIG"], [])
    assert (told(env=["FOO"]), told()) == ([], ["FOO"])


def test_variables_of_its_modules_and_libraries_are_passed_on(prepare, laptop, monkeypatch):
    files = {
        "main.py": "import os, pkg.m as m\nfrom pkg import (\n    other,\n)",
        "pkg/m.py": "from .deep import x\nimport main",
        "pkg/deep.py": "os.getenv('DEPTH')",
        "pkg/other.py": "os.environ['WIDTH']",
        "pkg/unused.py": "os.environ['UNUSED']",
    }
    for name, text in files.items():
        (laptop / "ann/proj" / name).write_text(text)
    passed = {"DEPTH": "3", "WIDTH": "4", "CUDA_LAUNCH_BLOCKING": "1", "HF_HOME": "/on/hosts"}
    ours = {"CUDA_HOME": str(laptop), "HF_ENDPOINT": "http://localhost:80", "UNUSED": "1"}
    for name, value in (passed | ours | {"CUDA_VISIBLE_DEVICES": "0", "TF_VAR_db": "x"}).items():
        monkeypatch.setenv(name, value)
    assert prepare(command=["python", "main.py"], upload=".")["env"] == passed


def test_secrets_and_this_machines_paths_stay(prepare, said, laptop, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "abc")
    monkeypatch.setenv("WANDB_API_KEY", "abc")
    monkeypatch.setenv("DATA", f"{laptop}/ann/data")
    assert "env" not in prepare(command="echo $HF_TOKEN $DATA")
    assert said == ["Not passed on from this machine: DATA and HF_TOKEN. Use -e NAME."]


def test_the_active_environment_and_paths_in_variables_are_pointed_out(prepare, said, monkeypatch):
    monkeypatch.setenv("VIRTUAL_ENV", venv := os.path.expanduser("~/venv"))
    monkeypatch.setenv("PATH", f"{venv}/bin")
    prepare(command=["python", "-V"], env=["DATA=@/ann/data"])
    assert len(said) == 2 and "in DATA." in said[0] and "the host's python" in said[1]


def test_a_job_file_follows_the_same_rules(laptop, account):
    def read(text):
        (path := laptop / "ann/proj/job.yaml").write_text(text)
        return job_file_from(read_document(path), path, account=account)

    with pytest.raises(Refusal, match=r"job.yaml:2: command: train.py is on .*`upload: .`"):
        read("gpus: 1\ncommand: python train.py\n")
    with pytest.raises(Refusal, match=r"job.yaml:2: volumes: ./pkg is on this machine"):
        read("image: i\nvolumes: [./pkg:/pkg]\n")
    (laptop / "ann/.env").write_text("A=1\n")
    job = read("command: python train.py\nworkdir: ~/data\nenv_file: ~/.env\n")
    assert (job.spec.launch.workdir, job.spec.launch.env) == ("/home/ann/data", {"A": "1"})
    assert read("command: python train.py\nupload: ~/proj\n").upload == laptop / "ann/proj"
