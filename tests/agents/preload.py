"""What `nodeagent run` imports, in its order, for the process that `forked.py` forks from."""

import importlib

from nodeagent.daemon import interpreter

with interpreter.sparing_imports():
    for module in ("nodeagent.agent", "nodeagent.daemon.journal", "tests.agents.forked"):
        importlib.import_module(module)
