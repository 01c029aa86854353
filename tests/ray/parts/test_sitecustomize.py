"""What Python does with our folder on its path, in a program of the user's."""

import os
import subprocess
import sys
from pathlib import Path

from nodeagent.ray.parts import inside

OURS = str(Path(inside.__file__).parent)


def python(code, *path):
    env = {"PYTHONPATH": os.pathsep.join(map(str, path)), "NODEAGENT_RAY_HEAD_START": "1"}
    done = subprocess.run([sys.executable, "-Bc", code], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_the_users_own_modules_are_not_hidden(tmp_path):
    for name in ("sitecustomize", "load"):
        (tmp_path / f"{name}.py").write_text(f"print('their {name}')")
    assert python("import load", OURS, tmp_path).stdout == "their sitecustomize\ntheir load\n"


def test_a_ray_that_cannot_be_amended_runs_as_it_is(tmp_path):
    (folder := tmp_path / "ray/dashboard/modules/job").mkdir(parents=True)
    (folder / "job_head.py").write_text("WORD = 'as it is'")
    (tmp_path / "nodeagent_job_head.py").symlink_to(f"{OURS}/nodeagent_job_head.py")
    code = "from ray.dashboard.modules.job import job_head; print(job_head.WORD)"
    done = python(code, OURS, tmp_path)
    assert done.stdout == "as it is\n"
    assert "cannot amend this Ray's ray.dashboard.modules.job.job_head" in done.stderr
