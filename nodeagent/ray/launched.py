"""The file from which `up` launched these hosts, as far as a later `apply` has to know it.

It outlives the Ray cluster, as the hosts do.
"""

from dataclasses import dataclass

from nodeagent.cloud.records import CloudSpec, InstanceShape
from nodeagent.codec import Extension
from nodeagent.errors import Refusal
from nodeagent.ray.config import digest
from nodeagent.state.replica import SnapshotState
from nodeagent.wording import listed

NEEDS_UP = "needs_up"


@dataclass(frozen=True, slots=True)
class LaunchedFile:
    name: str
    digests: dict[str, str]
    """Of what only `up` can change. The ledger's own CloudSpec has what the cloud has added."""
    shapes: dict[str, InstanceShape]

    def require_same(self, spec: CloudSpec | None) -> None:
        now = digests_of(spec) if spec else {"provider": ""}
        changed = [key for key, it in now.items() if self.digests.get(key, it) != it]
        if changed:
            raise Refusal(
                NEEDS_UP,
                f"`up` launched the hosts of {self.name}, and this file changes {listed(changed)}, "
                "which `apply` cannot do; run `nodeagentctl up` with it. Nothing was changed.",
            )


LAUNCHED: Extension[LaunchedFile | None] = Extension(
    SnapshotState, "ray_launched", LaunchedFile | None, None, level=2
)


def digests_of(spec: CloudSpec) -> dict[str, str]:
    """By the words for each in a refusal. `spec` is as the reader gives it."""
    leading, *workers = spec.node_types
    found = {
        "provider": digest(spec.for_hosts().provider),
        "auth.ssh_user": digest(spec.ssh_user),
        "max_workers": digest(spec.max_workers),
        "nodeagent.takeover": digest(len(leading.hosts)),
        "the node types": digest(leading.name, sorted(each.name for each in workers)),
    }
    for each in spec.node_types:
        found[f"the node_config of {each.name}"] = digest(each.node_config)
    for each in workers:
        found[f"the min_workers of {each.name}"] = digest(each.least)
        found[f"the max_workers of {each.name}"] = digest(len(each.hosts))
    return found
