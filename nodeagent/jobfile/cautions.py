"""What is valid in a job, but probably not what its author meant."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from nodeagent.jobfile.problems import KeyProblem
from nodeagent.model.spec import JobSpec


def cautions(document: Mapping[str, object], spec: JobSpec, base: Path) -> Iterator[KeyProblem]:
    """`document` is as it was typed, before `resolve`."""
    launch = spec.launch
    env = document.get("env")
    for name, value in env.items() if isinstance(env, dict) else ():
        if value is None and re.fullmatch(r"\w+", name):
            yield KeyProblem(
                "env", f'{name} has no value, so it is not set; write "" for empty', name
            )
    for name, value in launch.env.items():
        if re.search(r"\$\{\w+\}|\$[A-Z_]*(PATH|HOME|PWD|USER)\b", value):
            yield KeyProblem("env", f"the $ in the value of {name} is not expanded", name)
    if "CUDA_VISIBLE_DEVICES" in launch.env:
        yield KeyProblem("env", "CUDA_VISIBLE_DEVICES is set by nodeagent; ask for GPUs with gpus")
    if len(launch.command) == 1 and " " in launch.command[0] and launch.entrypoint is None:
        yield KeyProblem(
            "command", "is one word with spaces in it; split the list, or use a string"
        )
    if any(re.match("[\u2013\u2014][A-Za-z-]", word) for word in launch.command):
        yield KeyProblem(
            "command", "has a word that starts with a long dash; an option needs - or --"
        )
    for mount in launch.mounts:
        if "/" not in mount.source and os.path.exists(base / mount.source):
            advice = f"write ./{mount.source} for the path beside this file"
            key = "volume" if document.get("volume") else "volumes"
            yield KeyProblem(key, f"{mount.source} names a Docker volume; {advice}")
    if launch.shm_size is not None and launch.ipc == "host":
        yield KeyProblem("shm_size", "has no effect with ipc host")
    if spec.service and spec.retries:
        yield KeyProblem("retries", "has no effect on a service, which is always restarted")
