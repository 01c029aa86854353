"""Installing with pip and pipx. They download, so they are kept out of `make test`."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from zipfile import ZipFile

import pytest

from tests.agents.rig import ROOT
from tests.test_portability import CLIENT_PACKAGES, IMPORT_ALL


def run(*command, **options):
    clean = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(command, env=clean, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def make_venv(folder):
    """It borrows our pip, which takes longer to install than we do."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "pip").symlink_to(Path(find_spec("pip").origin).parent)
    (folder / "bin/pip").touch()


def check_out(folder):
    """The working tree's files, as a repository of their own."""
    shutil.copytree(ROOT / "nodeagent", folder / "nodeagent", ignore=lambda *_: ["__pycache__"])
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    run("git", "init", "--quiet", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run(
        "git", "-c", "user.name=test", "-c", "user.email=test@invalid", "commit", "-qm.", cwd=folder
    )
    return folder


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    checkout = check_out(folder / "checkout")
    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, checkout)
    shutil.rmtree(checkout)
    (built,) = folder.glob("nodeagent-*.whl")
    return built


@pytest.mark.timeout(600)
@pytest.mark.variant
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_commands_work_without_the_checkout(wheel, tmp_path, source):
    checkout = tmp_path / "checkout"
    requirement = wheel if source == "wheel" else f"git+file://{check_out(checkout)}"
    make_venv(tmp_path / "venv")
    programs = tmp_path / "venv/bin"
    run(programs / "python", "-m", "pip", "install", "--quiet", "--no-compile", requirement)
    shutil.rmtree(checkout, ignore_errors=True)

    (tmp_path / "job.yaml").write_text("command: echo hello\ngpus: 2\n")
    assert "2 GPUs" in run(programs / "nodeagentctl", "check", "job.yaml", cwd=tmp_path)
    assert "went on as the same process" in run(programs / "nodeagent", "demo", cwd=tmp_path)


@pytest.mark.timeout(600)
def test_pipx_installs_a_client_that_needs_none_of_the_agents_libraries(wheel, tmp_path):
    """The markers are read as on macOS, by a copy in which they name another platform."""
    with ZipFile(wheel) as original, ZipFile(elsewhere := tmp_path / wheel.name, "w") as copy:
        for name in original.namelist():
            content = original.read(name)
            if name.endswith("/METADATA"):
                content = re.sub(rb"== .linux.", b"== 'elsewhere'", content)
            copy.writestr(name, content)
    places = (f"PIPX_HOME={tmp_path}/pipx", f"PIPX_BIN_DIR={tmp_path}/bin")
    make_venv(tmp_path / "pipx/shared")  # Where pipx keeps its pip.
    options = ("--python", sys.executable, "--pip-args=--no-compile")
    run("env", *places, "pipx", "install", *options, elsewhere)

    python = tmp_path / "pipx/venvs/nodeagent/bin/python"
    assert not list(python.parents[1].glob("lib/*/site-packages/pyroute2"))
    run(python, "-c", IMPORT_ALL, *CLIENT_PACKAGES, cwd=tmp_path)
    (tmp_path / "job.yaml").write_text("command: echo hello\ngpus: 2\n")
    assert "2 GPUs" in run(tmp_path / "bin/nodeagentctl", "check", "job.yaml", cwd=tmp_path)
