"""The child's script: __main__.py DESCRIPTOR host|laptop. `cloud/child.py` has the protocol."""

import contextlib
import importlib.util
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any


def _load_nodeagent() -> None:
    """By its path, since the folder around it may hold other versions of Ray's dependencies."""
    path = Path(__file__).parents[2] / "__init__.py"
    spec = importlib.util.spec_from_file_location("nodeagent", path)
    assert spec and spec.loader
    sys.modules["nodeagent"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def main(descriptor: int, on_host: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # What Ctrl-C means is for the parent to say.
    os.set_inheritable(descriptor, False)
    os.environ |= {
        "RAY_USAGE_STATS_ENABLED": "0",
        "BOTO_MAX_RETRIES": "3",
        "BOTO_CREATE_MAX_RETRIES": "1",
    }
    _load_nodeagent()
    from nodeagent.cloud.providers.adapter import Adapter

    # From here on errors travel in answers, and what the libraries log may hold secrets.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    adapter, connection, sending = Adapter(on_host), Connection(descriptor), threading.Lock()

    def answer(number: int, *request: Any) -> None:
        outcome = adapter.answer(*request)
        with sending:
            connection.send((number, *outcome))

    with contextlib.suppress(EOFError, OSError):
        while True:
            threading.Thread(target=answer, args=connection.recv()).start()
    os._exit(0)  # The parent is gone, and nothing may be launched in its name.


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2] == "host")
