"""Ray Client's server, on a host that other clusters use too.

Run with a node's id, it is the server for that worker, on a free port of loopback. It says which
port once it has it, so that no other user's program can get there first.
"""

from __future__ import annotations

import collections
import importlib
import os
import socket
import sys
import threading
import time
from typing import Any

_SESSIONS_STARTING_AT_ONCE = 128


def amend(proxier: Any) -> None:
    """Holds a session's port from the moment it is chosen.

    Every Ray picks the lowest free port from 23000, and leaves it free for the seconds until the
    session's process has started. Two clusters would then connect to one session.
    """
    held: collections.deque[socket.socket] = collections.deque(maxlen=_SESSIONS_STARTING_AT_ONCE)

    def hold_a_port(manager: object, family: int = socket.AF_INET) -> int:
        holder = socket.socket(family)
        holder.bind(("", 0))
        # Only now, so that the kernel chose a port that no one shares. It lets the session listen.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.append(holder)
        return int(holder.getsockname()[1])

    proxier.ProxyManager._get_unused_port = hold_a_port


def _main(node_id: str) -> None:
    address = os.environ["RAY_ADDRESS"]
    state = importlib.import_module("ray._private.state").GlobalState()
    options = importlib.import_module("ray._private.services")._get_gcs_client_options(address)
    state._initialize_global_state(options)
    node = next(node for node in state.node_table() if node["NodeID"] == node_id)
    state.disconnect()
    agent = f"http://{node['NodeManagerAddress']}:{node['RuntimeEnvAgentPort']}"
    sys.argv[1:] = [
        *(f"--address={address}", "--host=127.0.0.1", "--port=0", "--mode=proxy"),
        f"--runtime-env-agent-address={agent}",
    ]
    amend(importlib.import_module("ray.util.client.server.proxier"))
    threading.Thread(target=_tell_port, daemon=True).start()
    importlib.import_module("ray.util.client.server.server").main()


def _tell_port() -> None:
    # Ray brings it along.
    me = importlib.import_module("psutil").Process()
    while not (ports := [it.laddr.port for it in me.connections() if it.status == "LISTEN"]):
        time.sleep(0.1)
    os.write(1, f"\nRay Client's server has port {ports[0]}.\n".encode())


if __name__ == "__main__":
    _main(sys.argv[1])
