"""What a laptop runs needs nothing that only Linux has. tests/system/laptop runs every command."""

import os
import socket
import subprocess
import sys

from tests.agents.rig import ROOT, environment

NOT_LINUX = f"{ROOT}/tests/not_linux:{ROOT}"
CLIENT_PACKAGES = (
    "client",
    "ctl",
    "document",
    "jobfile",
    "ssh",
    "ray.cli",
    "ray.file",
    "ray.launcher",
)
IMPORT_ALL = """
import importlib, pkgutil, sys
from nodeagent import nodeagentctl
nodeagentctl.cli.list_commands(None)
for package in (importlib.import_module(f"nodeagent.{name}") for name in sys.argv[1:]):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        if module.name != "nodeagent.ray.file.job_options":  # Only the agent reads those.
            importlib.import_module(module.name)
"""


def off_linux(*words, **options):
    env = environment(PYTHONPATH=NOT_LINUX)
    return subprocess.run(
        [sys.executable, *map(str, words)], env=env, capture_output=True, text=True, **options
    )


def test_every_module_of_the_client_imports():
    done = off_linux("-c", IMPORT_ALL, *CLIENT_PACKAGES)
    assert done.returncode == 0, done.stderr


def test_the_agent_says_that_it_needs_linux():
    done = off_linux("-m", "nodeagent", "run")
    assert done.returncode == 1 and "only on Linux" in done.stderr
    assert "nodeagentctl connect" in done.stderr and "Traceback" not in done.stderr


def test_a_long_socket_path_and_the_umask_need_no_proc(tmp_path, monkeypatch):
    (folder := tmp_path / ("long" * 30)).mkdir()
    program = """
import os, socket, sys
from nodeagent.files import current_umask
from nodeagent.socket_path import short_path
with short_path(sys.argv[1]) as name:
    socket.socket(socket.AF_UNIX).connect(name)
print(sys.platform, os.path.lexists(name), oct(current_umask()), oct(os.umask(0)))
"""
    monkeypatch.chdir(folder)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("s")
        listener.listen()
        done = off_linux("-c", program, os.path.abspath("s"), umask=0o027)
    assert (done.stderr, done.stdout) == ("", "darwin False 0o27 0o27\n")
