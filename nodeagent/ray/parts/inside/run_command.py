"""Runs a command beside Ray's worker, in the environment that `ray start` had.

Standard input has a line of JSON, and then `size` bytes of a tar file to run in. When it closes,
the command is stopped: that works through `docker exec`, which passes on no signal. An empty first
word stands for this Python, which has Ray. A request for a shell is handed over to `shell.py`.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import time

EXPECTED_VARIABLE = "NODEAGENT_EXPECTED_FILES"
"""JSON from a laptop: the digest of its own copy of each file that the command names."""
_GRACE_SECONDS = 5
_NOT_RUN = 125
_HERE = os.path.dirname(os.path.abspath(__file__))


def _main() -> int:
    with open(os.path.join(_HERE, "context")) as file:
        context = json.load(file)
    request = json.loads(sys.stdin.buffer.readline())
    request["command"][0] = request["command"][0] or sys.executable
    env = {**context["env"], **request["env"]}
    # `/opt/venv/bin/ray start` activates nothing, yet `python` must be the one that has Ray.
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), env.get("PATH", os.defpath)])
    if "shell" in request:
        run_shell = runpy.run_path(os.path.join(_HERE, "shell.py"))["run"]
        run_shell(env, context["cwd"], request["shell"]["terminal"])
    if not request["size"]:
        return _run(request["command"], env, context["cwd"])
    with tempfile.TemporaryDirectory(prefix="nodeagent-driver-") as folder:
        _unpack(request["size"], folder)
        # As `ray job submit --working-dir` does, so that tasks on other hosts find these files.
        job = {"runtime_env": {"working_dir": folder}}
        env.setdefault("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps(job))
        env.setdefault("RAY_OVERRIDE_JOB_RUNTIME_ENV", "1")
        return _run(request["command"], env, folder)


def _unpack(size: int, folder: str) -> None:
    with subprocess.Popen(["tar", "-xo", "-C", folder], stdin=subprocess.PIPE) as tar:
        assert tar.stdin is not None
        while size and (chunk := sys.stdin.buffer.read(min(size, 1 << 20))):
            tar.stdin.write(chunk)
            size -= len(chunk)
    if size or tar.returncode:
        sys.exit("The upload could not be unpacked beside Ray's worker.")


def digest_of(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def _stale_files(expected: dict[str, str], folder: str) -> list[str]:
    """One that is missing or cannot be read is left for the command to complain of."""
    stale = []
    for name, digest in expected.items():
        path = os.path.join(folder, os.path.expanduser(name))
        with contextlib.suppress(OSError):
            if os.path.isfile(path) and digest_of(path) != digest:
                stale.append(os.path.normpath(path))
    return stale


def _run(command: list[str], env: dict[str, str], folder: str) -> int:
    if stale := _stale_files(json.loads(env.pop(EXPECTED_VARIABLE, "{}")), folder):
        for path in dict.fromkeys(stale):
            print(f"{path} on {env['NODEAGENT_NODE']} differs from your copy.", file=sys.stderr)
        print(
            "The command was not run. To send your folder along, add `--upload .`.\n"
            "If file_mounts puts it at that very path, `nodeagentctl up` sends your changes.",
            file=sys.stderr,
        )
        return _NOT_RUN
    try:
        child = subprocess.Popen(
            command, env=env, cwd=folder, stdin=subprocess.DEVNULL, start_new_session=True
        )
    except OSError as error:
        print(f"Cannot run {command[0]} beside Ray's worker: {error.strerror}.", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126

    def send(number: int) -> None:
        with contextlib.suppress(OSError):
            os.killpg(child.pid, number)

    def stop_when_input_ends() -> None:
        while os.read(0, 4096):
            pass
        send(signal.SIGTERM)
        time.sleep(_GRACE_SECONDS)
        send(signal.SIGKILL)

    threading.Thread(target=stop_when_input_ends, daemon=True).start()
    code = child.wait()
    send(signal.SIGKILL)
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(_main())
