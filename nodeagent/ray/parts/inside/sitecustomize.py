"""Python runs this as it starts, in a head's processes and in those of an old Ray's worker.

It has some of Ray's modules amended when they are imported. One that cannot be is left as it is.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_AMENDMENTS = {
    # Ray's module: the variable that asks for the amendment, and our module.
    "ray._private.node": ("NODEAGENT_RAY_TEMP_DIR", "nodeagent_own_node"),
    "ray.dashboard.modules.job.job_agent": ("NODEAGENT_RAY_HEAD_START", "nodeagent_job_agent"),
    "ray.dashboard.modules.job.job_head": ("NODEAGENT_RAY_HEAD_START", "nodeagent_job_head"),
    "ray.util.client.server.proxier": ("NODEAGENT_RAY_HEAD_START", "nodeagent_client_server"),
}


class _AmendingFinder:
    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        variable, ours = _AMENDMENTS.get(name, ("", ""))
        if not ours or variable not in os.environ:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            run = loader.exec_module

            def run_and_amend(module: ModuleType) -> None:
                run(module)
                try:
                    importlib.import_module(ours).amend(module)
                except Exception as error:  # noqa: BLE001 - none of this is Ray's public API
                    print(f"nodeagent cannot amend this Ray's {name}: {error!r}", file=sys.stderr)

            loader.exec_module = run_and_amend
        return spec


def _make_way() -> None:
    """Our folder's other files must hide no module, nor this one the user's of the same name."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    theirs = PathFinder.find_spec("sitecustomize")
    if theirs is not None and theirs.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(theirs)
        theirs.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AmendingFinder())
    _make_way()
