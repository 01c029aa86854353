"""The job of `ray submit FILE SCRIPT`. To the agents it is a driver with an upload."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from nodeagent.errors import Refusal
from nodeagent.ray.parts.inside import run_script

_PYTHON = "python3"
"""The folder of Ray's own Python comes first on a driver's PATH. /usr/bin may have no `python`."""
_RUNNER = ".run-script"


@contextlib.contextmanager
def script_job(keys: Mapping[str, Any], in_docker: bool) -> Iterator[dict[str, Any]]:
    """`keys` are those of a driver, whose command is the script and its arguments."""
    script, *arguments = keys["command"]
    if os.path.isdir(script):
        remedy = "name a script in it, and send the folder with --upload"
        raise Refusal("invalid_job", f"{script}: is a folder; {remedy}.")
    if not os.path.exists(script):
        remedy = "to run a command that is on the cluster, write `ray submit FILE -- COMMAND`"
        raise Refusal("invalid_job", f"{script}: there is no such script here; {remedy}.")
    if "upload" in keys:
        yield {**keys, "command": [_PYTHON, _within(keys["upload"], script), *arguments]}
        return
    name = os.path.basename(script)
    with tempfile.TemporaryDirectory(prefix="nodeagent-script-") as folder:
        Path(folder, name).write_bytes(_read(script))
        shutil.copyfile(run_script.__file__, Path(folder, _RUNNER))
        docker = [f"{run_script.IN_DOCKER_VARIABLE}=1"] if in_docker else []
        yield {
            **keys,
            # With -I, a script named signal.py is not what the runner imports.
            "command": [_PYTHON, "-I", _RUNNER, name, *arguments],
            "env": [*keys.get("env", ()), *docker],
            "upload": folder,
        }


def _read(script: str) -> bytes:
    try:
        return Path(script).read_bytes()
    except OSError as error:
        raise Refusal("invalid_job", f"{script}: cannot be read ({error.strerror}).") from None


def _within(upload: str, script: str) -> str:
    """The script's path in the upload. It may be a link, which the upload keeps."""
    path = Path(os.path.realpath(os.path.dirname(script) or "."), os.path.basename(script))
    folder = os.path.realpath(os.path.expanduser(upload))
    if not path.is_relative_to(folder):
        raise Refusal("invalid_job", f"{script}: is not in {upload}, which --upload sends.")
    return f"./{path.relative_to(folder)}"
