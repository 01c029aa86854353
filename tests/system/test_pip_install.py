"""Installing with pip and pipx. They download, so they are kept out of `make test`."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.agents.rig import ROOT
from tests.test_portability import CLIENT_PACKAGES, IMPORT_ALL


def run(*command, **options):
    clean = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(command, env=clean, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    """The working tree's files, as a repository of their own."""
    folder = tmp_path / "checkout"
    shutil.copytree(ROOT / "nodeagent", folder / "nodeagent", ignore=lambda *_: ["__pycache__"])
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    run("git", "init", "--quiet", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run(
        "git", "-c", "user.name=test", "-c", "user.email=test@invalid", "commit", "-qm.", cwd=folder
    )
    return folder


@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.variant)])
def test_the_installed_commands_work_without_the_checkout(checkout, tmp_path, source):
    requirement = f"git+file://{checkout}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, checkout)
        (requirement,) = tmp_path.glob("nodeagent-*.whl")
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv/bin"
    run(programs / "pip", "install", "--quiet", requirement)
    shutil.rmtree(checkout)

    (tmp_path / "job.yaml").write_text("command: echo hello\ngpus: 2\n")
    assert "2 GPUs" in run(programs / "nodeagentctl", "check", "job.yaml", cwd=tmp_path)
    assert "went on as the same process" in run(programs / "nodeagent", "demo", cwd=tmp_path)


@pytest.mark.timeout(600)
def test_pipx_installs_a_client_that_needs_none_of_the_agents_libraries(checkout, tmp_path):
    """The markers are read as on macOS, by a copy in which they name another platform."""
    project = checkout / "pyproject.toml"
    project.write_text(project.read_text().replace("== 'linux'", "== 'elsewhere'"))
    places = (f"PIPX_HOME={tmp_path}/pipx", f"PIPX_BIN_DIR={tmp_path}/bin")
    # Without its name, pipx would build the package a second time to learn that.
    package = ("--pip-args=--no-compile", f"nodeagent @ {checkout.as_uri()}")
    run("env", *places, "pipx", "install", "--python", sys.executable, *package)
    shutil.rmtree(checkout)

    python = tmp_path / "pipx/venvs/nodeagent/bin/python"
    assert not list(python.parents[1].glob("lib/*/site-packages/pyroute2"))
    run(python, "-c", IMPORT_ALL, *CLIENT_PACKAGES, cwd=tmp_path)
    (tmp_path / "job.yaml").write_text("command: echo hello\ngpus: 2\n")
    assert "2 GPUs" in run(tmp_path / "bin/nodeagentctl", "check", "job.yaml", cwd=tmp_path)
