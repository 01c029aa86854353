"""The SSH key with which the head logs in to the instances that it launches."""

import subprocess
import tempfile
from pathlib import Path

from nodeagent.errors import Refusal


def make_launch_key() -> tuple[str, str]:
    """The public half, and the private one. RSA is the kind that every cloud and image takes."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "key")
        command = ["ssh-keygen", "-q", "-t", "rsa", "-N", "", "-C", "nodeagent-launch", "-f", path]
        try:
            subprocess.run(list(map(str, command)), check=True, input=b"", capture_output=True)
        except (OSError, subprocess.CalledProcessError) as error:
            message = f"OpenSSH's `ssh-keygen` is needed here, and failed: {error}"
            raise Refusal("ssh_config", message) from None
        return path.with_suffix(".pub").read_text().strip(), path.read_text()
