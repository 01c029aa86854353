"""Finding the tunnels that `ray env` has left running. Only their user can enter their folder."""

import contextlib
import json
import socket
from pathlib import Path

from nodeagent.ctl.screen import Json
from nodeagent.errors import Refusal
from nodeagent.ssh.login_folder import login_folder, name_for

_ENDS_WITHIN = 10.0


def control_socket(cluster: str, token: str) -> Path:
    return login_folder() / f"{_prefix(cluster)}{name_for(token)[:10]}"


def ask_tunnel(control: Path, within: float) -> Json | None:
    """None if it is not running, or cannot reach its cluster."""
    with contextlib.suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(within)
        connection.connect(str(control))
        with connection.makefile("rb") as answer:
            return json.load(answer)
    return None


def end_tunnels(cluster: str) -> None:
    """For a cluster that is down. Each looks for itself, as another cluster may have that name."""
    with contextlib.suppress(Refusal):  # With no folder there is no tunnel.
        for control in login_folder().glob(f"{_prefix(cluster)}*"):
            if control.is_socket():
                ask_tunnel(control, _ENDS_WITHIN)


def _prefix(cluster: str) -> str:
    return f"ray{name_for(cluster)[:5]}"
