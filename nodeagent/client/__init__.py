"""The Python client of the HTTP API. Start with `Client`; docs/client.md is the guide."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nodeagent.client.client import Client, PartlySubmitted
    from nodeagent.client.handle import JobHandle
    from nodeagent.client.records import (
        AttemptInfo,
        CancelledInfo,
        ClusterStatus,
        ExposedInfo,
        GpuInfo,
        HeadInfo,
        JobInfo,
        LastLinesInfo,
        NodeInfo,
        ReasonInfo,
        ResultsInfo,
        StoryInfo,
        TaskInfo,
        TaskStoryInfo,
        UsageInfo,
    )
    from nodeagent.errors import Refusal
else:

    def __getattr__(name):
        """Loads on first use, since `nodeagentctl status` needs only the connection."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = {"Client": ".client", "PartlySubmitted": ".client"}
        home |= {"JobHandle": ".handle", "Refusal": "..errors"}
        return getattr(importlib.import_module(home.get(name, ".records"), __name__), name)


__all__ = [
    "AttemptInfo", "CancelledInfo", "Client", "ClusterStatus", "ExposedInfo", "GpuInfo", "HeadInfo",
    "JobHandle", "JobInfo", "LastLinesInfo", "NodeInfo", "PartlySubmitted", "ReasonInfo", "Refusal",
    "ResultsInfo", "StoryInfo", "TaskInfo", "TaskStoryInfo", "UsageInfo",
]  # fmt: skip
