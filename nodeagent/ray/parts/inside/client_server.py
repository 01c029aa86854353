"""`client_server.py NODE_ID` is Ray Client's server for that worker, on a free port of loopback.

It says which port once it has it, so that no other user's program can get there first.
"""

from __future__ import annotations

import importlib
import os
import sys
import threading
import time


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
