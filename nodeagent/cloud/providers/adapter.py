"""The rules that hold in every cloud.

- An instance is ours only by the tags that it was launched with. Nothing else is listed or ended.
- A host has at most one instance that is on. A launch that finds a rival gives its own up.
- A stopped instance serves only its own host, and only with the config that it was launched with.
  Any other is left as it is, since its disk may hold results.
"""

import dataclasses
import hashlib
import importlib
import json
import os
import re
import subprocess
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from nodeagent.cloud.providers import tags
from nodeagent.cloud.providers.cloud import (
    Cloud,
    Json,
    LaunchRequest,
    ProviderInstance,
    node_configs,
    tries,
)
from nodeagent.cloud.records import (
    CloudError,
    CloudNodeType,
    CloudSpec,
    Instance,
    InstanceShape,
    InstanceState,
)

MESSAGE_CHARACTERS = 800
_CLOUDS = {"aws": "AwsCloud", "azure": "AzureCloud"}
_STOPPING_SECONDS = 600
_RIVAL_SECONDS = 10


class Adapter:
    """It answers the parent's requests, each in a thread of its own."""

    def __init__(self, on_host: bool) -> None:
        self._on_host = on_host
        self._lock = threading.Lock()
        self._clouds: dict[tuple[str, str], Cloud] = {}
        self._host_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._kind: type[Cloud] | None = None

    def answer(
        self, method: str, spec: CloudSpec, arguments: tuple[Any, ...]
    ) -> tuple[Any, tuple[str, str] | None]:
        """The result, or else the failure's code and message."""
        try:
            return getattr(self, method)(spec, *arguments), None
        except BaseException as error:  # noqa: BLE001 - the parent gets it
            failure = self._explain(error)
            message = " ".join(failure.message.split())
            for secret in spec.secrets():
                message = message.replace(secret, "[secret]")
            if len(message) > MESSAGE_CHARACTERS:
                message = f"{message[: MESSAGE_CHARACTERS - 3]}..."
            return None, (failure.code, message)

    def shapes(self, spec: CloudSpec) -> dict[str, InstanceShape]:
        cloud = self._cloud(spec)
        return {
            name: dataclasses.replace(shape, keeps_disk=shape.keeps_disk and _keeps_stopped(cloud))
            for name, shape in cloud.shapes(_config_for_ray(spec)).items()
        }

    def instances(self, spec: CloudSpec) -> list[Instance]:
        cloud = self._cloud(spec)
        listed = [
            dataclasses.replace(each.instance, keeps_disk=each.can_stop and _keeps_stopped(cloud))
            for each in cloud.listing()
        ]
        return sorted(listed, key=lambda instance: (instance.host, instance.id))

    def login_key(self, spec: CloudSpec) -> str | None:
        auth = json.loads(spec.auth) | {"ssh_user": spec.ssh_user}
        key = _named_key(auth) or self._cloud(spec).default_key(auth)
        return key if key and os.path.exists(key) else None

    def prepare(self, spec: CloudSpec, launch_key: str) -> tuple[CloudSpec, str, list[str]]:
        cloud, config = self._cloud(spec), _config_for_ray(spec)
        if key := _named_key(config["auth"]):
            _public_half(key, config["auth"])  # A bad one is refused before anything is made.
            config["auth"]["ssh_private_key"] = key
        else:
            config["auth"].pop("ssh_private_key", None)
        remarks: list[str] = []
        config = cloud.bootstrap(config, remarks)
        key, made = config["auth"]["ssh_private_key"], node_configs(config)
        prepared = dataclasses.replace(
            spec,
            provider=json.dumps(config["provider"]),
            node_types=tuple(
                dataclasses.replace(each, node_config=json.dumps(made[each.name], default=str))
                for each in spec.node_types
            ),
            owner_key=_public_half(key, config["auth"]),
            launch_key=launch_key.strip(),
        )
        return prepared, key, remarks

    def start(self, spec: CloudSpec, host: str, launch: str) -> Instance:
        cloud, node_type = self._cloud(spec), spec.type_of(host)
        if node_type is None:
            raise CloudError("bad_cloud_file", f"No node type has a host named {host}.")
        request = _request(spec, node_type, host, launch)
        with self._lock:
            turn = self._host_locks[host]
        with turn:
            found = _usable(cloud, host, request.tags[tags.CONFIG])
            if found is None:
                return _settle_with_rivals(cloud, cloud.launch(request).instance)
            if found.is_on:
                return found
            cloud.restart(found.id, launch)
            return dataclasses.replace(found, state=InstanceState.PENDING, launch=launch)

    def stop(self, spec: CloudSpec, ids: list[str], terminate: bool) -> None:
        cloud = self._cloud(spec)
        ours = {each.instance.id: each for each in cloud.listing()}
        if foreign := [each for each in ids if each not in ours and cloud.is_foreign(each)]:
            raise CloudError(
                "not_ours",
                f"Nothing was ended, since the tags of cluster {spec.cluster} are not on "
                f"{', '.join(foreign)}.",
            )

        def end(listed: ProviderInstance) -> None:
            keep = listed.can_stop and _keeps_stopped(cloud) and not terminate
            if not listed.is_ending and (listed.instance.is_on or not keep):
                cloud.end(listed.instance.id, terminate=not keep)

        # One that the cloud refuses to end must not keep the others running.
        with ThreadPoolExecutor(32) as threads:
            orders = [threads.submit(end, ours[each]) for each in ours.keys() & ids]
        for order in orders:
            order.result()
        cloud.remove_leftovers()

    def _cloud(self, spec: CloudSpec) -> Cloud:
        with self._lock:
            if self._kind is None:
                self._kind = _load(spec.kind)
            if (key := (spec.cluster, spec.provider)) not in self._clouds:
                provider = json.loads(spec.provider) | {"type": spec.kind}
                self._clouds[key] = self._kind(spec.cluster, provider, self._on_host)
            return self._clouds[key]

    def _explain(self, error: BaseException) -> CloudError:
        """Ray raises its own errors while it handles the SDK's, so those are looked for first."""
        cause: BaseException | None = error
        while cause is not None:
            if isinstance(cause, CloudError) and cause.code != "ray_gave_up":
                return cause
            if self._kind and (failure := self._kind.explain(cause)):
                return failure
            cause = cause.__cause__ or cause.__context__
        if isinstance(error, CloudError | ValueError | AssertionError) and str(error):
            return CloudError("bad_cloud_file", f"Ray's node provider refuses the file: {error}")
        return CloudError("cloud_error", f"Ray's node provider failed: {error!r}")


def _load(kind: str) -> type[Cloud]:
    try:
        module = importlib.import_module(f"nodeagent.cloud.providers.{kind}")
        from ray.autoscaler._private.cli_logger import cli_logger
    except ImportError as error:
        message = f"{sys.executable} lacks the libraries for {kind}: {error}."
        raise CloudError("cloud_libraries", message) from None

    def abort(message: str = "", *arguments: object, **options: object) -> None:
        """Ray's own prints the message, and raises an error that lacks it."""
        text = message.format(*arguments) if arguments else message
        raise CloudError("ray_gave_up", re.sub(r"\x1b\[[0-9;]*m", "", text))

    cli_logger.abort = abort
    cloud: type[Cloud] = getattr(module, _CLOUDS[kind])
    return cloud


def _config_for_ray(spec: CloudSpec) -> Json:
    node_types = {
        each.name: {"node_config": json.loads(each.node_config), "max_workers": len(each.hosts)}
        for each in spec.node_types
    }
    return {
        "cluster_name": tags.name_for_ray(spec.cluster),
        "provider": json.loads(spec.provider) | {"type": spec.kind},
        "auth": json.loads(spec.auth) | {"ssh_user": spec.ssh_user},
        "available_node_types": node_types,
        "head_node_type": spec.node_types[0].name,
    }


def _keeps_stopped(cloud: Cloud) -> bool:
    return bool(cloud.provider.get("cache_stopped_nodes", True))


def _named_key(auth: Json) -> str | None:
    key = auth.get("ssh_private_key")
    return os.path.abspath(os.path.expanduser(key)) if key else None


def _public_half(key: str, auth: Json) -> str:
    """Without its comment. That of a key with a passphrase is in the file beside it."""
    command = ["ssh-keygen", "-y", "-P", "", "-f", key]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    text, beside = done.stdout, Path(auth.get("ssh_public_key") or f"{key}.pub").expanduser()
    if "passphrase" in done.stderr and beside.is_file():
        text = beside.read_text(errors="replace")
    if found := re.match(r"[\w@.-]+ AAAA[\w+/=]+", text):
        return found[0]
    cause = "".join(done.stderr.strip().splitlines()[-1:])
    if "passphrase" in cause:
        cause = f"it has a passphrase, so its public half must be in {beside}"
    raise CloudError("bad_cloud_file", f"Cannot use the SSH key {key}: {cause}.")


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _request(spec: CloudSpec, node_type: CloudNodeType, host: str, launch: str) -> LaunchRequest:
    if not spec.owner_key:
        raise CloudError("bad_cloud_file", "The account has not been prepared; run `up`.")
    node_config = json.loads(node_type.node_config)
    # The cloud gives keys only at the first boot, so an instance is of no use without the one that
    # opens it. The leading hosts are opened by the laptop.
    key = spec.owner_key if node_type.leads else spec.launch_key
    subnets = {"SubnetIds": sorted(node_config.get("SubnetIds", ()))}
    given = {
        tags.CLUSTER: spec.cluster,
        tags.HOST: host,
        tags.LAUNCH: launch,
        tags.NODE_TYPE: node_type.name,
        tags.LEADS: json.dumps(node_type.leads),
        tags.CONFIG: _digest(node_config | subnets, spec.ssh_user, key.split()[:2]),
        "ray-node-name": f"{spec.cluster}-{host}",
        "ray-node-type": "head" if node_type.leads else "worker",
    }
    token = _digest(spec.cluster, host, launch)
    return LaunchRequest(spec, node_config, given, node_type.leads, token)


def _usable(cloud: Cloud, host: str, config: str) -> Instance | None:
    """The host's instance that is on, or else one that is stopped and may be started again."""
    for _ in tries(_STOPPING_SECONDS):
        listed = cloud.listing(host)
        on = [each.instance for each in listed if each.instance.is_on]
        kept = [each.instance for each in listed if each.config == config and not each.is_ending]
        found = min(on or kept, key=lambda instance: instance.id, default=None)
        if found is None or found.state is not InstanceState.STOPPING:
            return found
    raise CloudError("cloud_timeout", f"The instance of {host} is still stopping.")


def _settle_with_rivals(cloud: Cloud, made: Instance) -> Instance:
    """Another process may have launched for the same host. Each terminates only what it made.

    The higher id gives way at once. The lower does so later, as its rival may never have seen it.
    """
    for is_last in tries(_RIVAL_SECONDS):
        listed = [each.instance for each in cloud.listing(made.host)]
        on = {each.id: each for each in listed if each.is_on}
        made = on.pop(made.id, made)
        if not on:
            break
        if min(on) < made.id or is_last:
            cloud.end(made.id, terminate=True)
            return on[min(on)]
    return made
