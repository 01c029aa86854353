"""What the adapter needs of each cloud, beside Ray's node provider for it."""

import abc
import itertools
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from nodeagent.cloud.providers import tags
from nodeagent.cloud.records import CloudError, CloudSpec, Instance, InstanceShape, InstanceState

Json = dict[str, Any]
"""A part of a cluster.yaml, or of a cloud's request or answer."""


@dataclass(frozen=True, slots=True)
class ProviderInstance:
    instance: Instance
    config: str
    """The digest of what it was launched with."""
    can_stop: bool
    """It can be stopped, and started again with its disk."""
    is_ending: bool = False
    """It is being terminated."""


@dataclass(frozen=True, slots=True)
class LaunchRequest:
    spec: CloudSpec
    node_config: Json
    tags: dict[str, str]
    leads: bool
    token: str
    """A digest, the same for each try of one launch."""

    @property
    def keys(self) -> list[str]:
        return [key for key in (self.spec.owner_key, self.spec.launch_key) if key]


class Cloud(abc.ABC):
    """One cluster's part of one account. A `config` is a cluster.yaml, as Ray takes it."""

    def __init__(self, cluster: str, provider: Json, on_host: bool) -> None:
        self.cluster, self.provider = cluster, provider

    @staticmethod
    @abc.abstractmethod
    def explain(error: BaseException) -> CloudError | None:
        """The cloud's own words, if the error is one of its SDK's."""

    @abc.abstractmethod
    def shapes(self, config: Json) -> dict[str, InstanceShape]:
        """`keeps_disk` says only whether the type can be stopped."""

    @abc.abstractmethod
    def bootstrap(self, config: Json, remarks: list[str]) -> Json:
        """Gives the config with what was made filled in, `auth.ssh_private_key` too."""

    @abc.abstractmethod
    def default_key(self, auth: Json) -> str | None:
        """The private key file that `bootstrap` would use if the file names none."""

    @abc.abstractmethod
    def listing(self, host: str | None = None) -> list[ProviderInstance]:
        """Our instances, or only those of one host."""

    @abc.abstractmethod
    def is_foreign(self, instance_id: str) -> bool:
        """Whether it exists, and lacks our tags."""

    @abc.abstractmethod
    def launch(self, request: LaunchRequest) -> ProviderInstance: ...

    @abc.abstractmethod
    def restart(self, instance_id: str, launch: str) -> None: ...

    @abc.abstractmethod
    def end(self, instance_id: str, terminate: bool) -> None: ...

    def remove_leftovers(self) -> None:  # noqa: B027 - most clouds leave none
        """Deletes what failed launches have left, other than instances."""


def tagged_instance(
    instance_id: str, state: InstanceState, given: Mapping[str, str], **facts: Any
) -> Instance:
    launch, leads = given.get(tags.LAUNCH, ""), given.get(tags.LEADS) == "true"
    host, node_type = given[tags.HOST], given[tags.NODE_TYPE]
    return Instance(instance_id, host, node_type, state, launch, leads, **facts)


def node_configs(config: Json) -> dict[str, Json]:
    return {name: each["node_config"] for name, each in config["available_node_types"].items()}


def required(section: Json, key: str, place: str) -> Any:
    if not section.get(key):
        raise CloudError("bad_cloud_file", f"The file needs `{key}` in {place}.")
    return section[key]


def tries(seconds: float) -> Iterator[bool]:
    """Pauses ever longer between tries, and says of each whether it is the last."""
    deadline = time.monotonic() + seconds
    for number in itertools.count():
        is_last = time.monotonic() >= deadline
        yield is_last
        if is_last:
            return
        time.sleep(min(0.2 * 2 ** min(number, 5), 5))
