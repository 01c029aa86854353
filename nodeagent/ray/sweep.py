"""Removing what a Ray cluster has left on a host that it no longer uses."""

import os
import subprocess
from pathlib import Path

from nodeagent.errors import Refusal
from nodeagent.exec.docker.activation import STOPPED, Activation
from nodeagent.exec.tree import remove_tree
from nodeagent.ray.folder import LABEL, ClusterFolder

_DOCKER_SECONDS = 20


def sweep(folder: ClusterFolder, docker_socket: Path | None) -> None:
    """Blocks. The folder goes last, so a sweep that fails is tried again."""

    def docker(*words: str) -> list[str]:
        try:
            if Activation(str(docker_socket)).is_stopped():
                raise OSError(f"Docker is down: {STOPPED}")
            done = subprocess.run(
                ["docker", *words],
                env=os.environ | {"DOCKER_HOST": f"unix://{docker_socket}"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=_DOCKER_SECONDS,
                check=True,
            )
        except (OSError, subprocess.SubprocessError) as error:
            cause = (getattr(error, "stderr", None) or str(error)).strip()
            message = f"Ray has stopped, but its containers are not removed yet: {cause}"
            raise Refusal("docker_down", message) from None
        return done.stdout.split()

    if folder.uses_docker.exists() and (
        containers := docker("ps", "--all", "--quiet", f"--filter=label={LABEL}={folder.path.name}")
    ):
        docker("rm", "--force", "--volumes", *containers)
    remove_tree(folder.path)
