"""Runs the script of `ray submit FILE SCRIPT` as Ray's own command does: from the home folder.

It travels in the upload, beside the script. From there the script finds `file_mounts` by `~`, by a
relative path, beside `__file__` and with `import`. Ray would overwrite a file of the script's name.
This copy has the job's id in its name, and goes when the script ends.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys

IN_DOCKER_VARIABLE = "NODEAGENT_SCRIPT_IN_DOCKER"
_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def _main(script: str, *arguments: str) -> int:
    upload, home, env = os.getcwd(), os.path.expanduser("~"), dict(os.environ)
    # The upload is no `working_dir`, in which Ray's tasks would miss the mounts.
    if os.path.basename(upload) in env.get(_JOB_CONFIG, ""):
        del env[_JOB_CONFIG]
        env.pop("RAY_OVERRIDE_JOB_RUNTIME_ENV", None)
    env["PWD"] = _image_folder(home) if env.pop(IN_DOCKER_VARIABLE, None) else home
    stem, suffix = os.path.splitext(script)
    copy = os.path.join(home, f"{stem}-{env['NODEAGENT_JOB_ID']}{suffix}")
    # The script gets these too, as one of our process group.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    try:
        try:
            _copy_privately(script, copy)
            path = copy
        except OSError:
            path = os.path.join(upload, script)
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [home, env.get("PYTHONPATH")]))
        code = subprocess.call([sys.executable, path, *arguments], cwd=env["PWD"], env=env)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(copy)
    return code if code >= 0 else 128 - code


def _image_folder(home: str) -> str:
    """Where `docker exec` starts. A start command may have left it."""
    try:
        return os.readlink("/proc/1/cwd")
    except OSError:
        return os.environ.get("PWD", home)


def _copy_privately(source: str, target: str) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
    with open(source, "rb") as original, open(os.open(target, flags, 0o600), "wb") as copy:
        shutil.copyfileobj(original, copy)


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
