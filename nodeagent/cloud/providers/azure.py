"""Azure. Ray's provider bootstraps, and writes each VM's deployment.

It finds a VM only once that exists, swallows failures to stop or delete one, and leaves what a
failed or evicted VM had. So deploying, listing, starting and stopping are done here.
"""

import contextlib
import copy
import functools
import hashlib
import os
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

from azure.core.exceptions import HttpResponseError, ResourceNotFoundError
from azure.identity import DefaultAzureCredential, ManagedIdentityCredential
from ray.autoscaler._private import util as ray_util
from ray.autoscaler._private._azure import config as ray_config
from ray.autoscaler._private._azure import node_provider as ray_provider

from nodeagent.cloud.providers import azure_errors, azure_template, tags
from nodeagent.cloud.providers.cloud import (
    Cloud,
    Json,
    LaunchRequest,
    ProviderInstance,
    node_configs,
    required,
    tagged_instance,
    tries,
)
from nodeagent.cloud.records import CloudError, InstanceShape, InstanceState

# One that its own system has shut down is "stopped", and is still paid for until it is deallocated.
_STATES = {
    "running": InstanceState.RUNNING,
    "stopping": InstanceState.RUNNING,
    "stopped": InstanceState.RUNNING,
    "deallocating": InstanceState.STOPPING,
    "deallocated": InstanceState.STOPPED,
}
_UNDER_WAY = ("Accepted", "Running")
_DEPLOYMENT_SECONDS = 900
# Azure keeps a NIC for three minutes for a VM that it has failed to make.
_RESERVED_SECONDS = 240
# Azure allows 12 reads a minute of one VM, which `up` and the head share.
_POWER_SECONDS = 15
# In the prepared `provider`, by vmSize. The head's role ends at its resource group, and Azure lists
# sizes only for a whole subscription.
_ZONES = "zones_of_sizes"
_CLIENTS = {
    (module, name): getattr(module, name)
    for module, name in (
        (ray_provider, "ComputeManagementClient"),
        (ray_provider, "NetworkManagementClient"),
        (ray_provider, "ResourceManagementClient"),
        (ray_config, "ResourceManagementClient"),
        (ray_config, "DeploymentsMgmtClient"),
    )
}


class AzureCloud(Cloud):
    def __init__(self, cluster: str, provider: Json, on_host: bool) -> None:
        self._group = required(provider, "resource_group", "`provider`")
        self._location = required(provider, "location", "`provider`")
        subscription = provider.get("subscription_id") or _default_subscription()
        super().__init__(cluster, provider | {"subscription_id": subscription}, on_host)
        _set_up_clients(provider.get("msi") if on_host else None)
        self._ray = ray_provider.AzureNodeProvider(self.provider, tags.name_for_ray(cluster))
        self._vms = self._ray.compute_client.virtual_machines
        self._nics = self._ray.network_client.network_interfaces
        self._addresses = self._ray.network_client.public_ip_addresses
        self._deployments = self._ray.deployments_client.deployments
        self._powers: dict[str, tuple[float, object, str]] = {}

    explain = staticmethod(azure_errors.explain)

    def shapes(self, config: Json) -> dict[str, InstanceShape]:
        shapes = {}
        for name, parameters in _arm_parameters(config).items():
            size = self._size(parameters["vmSize"])
            facts = {each.name: each.value for each in size.capabilities}
            priority, policy = parameters.get("priority"), parameters.get("evictionPolicy")
            shapes[name] = InstanceShape(
                instance_type=size.name,
                spot=_is_spot(priority),
                cpus=int(facts.get("vCPUsAvailable") or facts["vCPUs"]),
                memory=int(float(facts["MemoryGB"]) * 2**30),
                gpus=int(facts.get("GPUs", 0)),
                keeps_disk=_can_stop(priority, policy),
            )
        return shapes

    def bootstrap(self, config: Json, remarks: list[str]) -> Json:
        sizes = sorted({each["vmSize"] for each in _arm_parameters(config).values()})
        zones = {each: sorted(self._size(each).location_info[0].zones or ()) for each in sizes}
        # Ray's is the same for all clusters of a group, and it then mixes up their networks.
        unique = hashlib.sha256(f"{self._group}/{self.cluster}".encode()).hexdigest()[:6]
        config["provider"] = {"unique_id": unique, **self.provider, _ZONES: zones}
        if "ssh_private_key" not in config["auth"]:
            config["auth"] = ray_config._configure_key_pair(copy.deepcopy(config))["auth"]
        if in_use := self._made_before():
            config["provider"] |= in_use
        else:
            # Ray writes the group anew, which would take its owner's tags away.
            config["provider"]["tags"] = self._group_tags() | self.provider.get("tags", {})
            config = ray_config._configure_resource_group(config)
        config["provider"].pop("tags", None)
        return config

    def default_key(self, auth: Json) -> str | None:
        facts = ("azure", None, self._location, self._group, auth["ssh_user"])
        return str(ray_util.generate_ssh_key_paths(ray_util.generate_ssh_key_name(*facts))[1])

    def listing(self, host: str | None = None) -> list[ProviderInstance]:
        """A deployment counts as its VM until that exists. They are read first, to miss none."""
        listed = {}
        for state in _UNDER_WAY:
            wanted = f"provisioningState eq '{state}'"
            for each in self._ours(self._deployments.list_by_resource_group, host, filter=wanted):
                instance = tagged_instance(f"{each.name}0", InstanceState.PENDING, each.tags)
                listed[instance.id] = ProviderInstance(instance, each.tags[tags.CONFIG], False)
        if vms := self._ours(self._vms.list, host):
            parts = self._ours(self._nics.list, host) + self._ours(self._addresses.list, host)
            by_id = {each.id.lower(): each for each in parts}
            with ThreadPoolExecutor(8) as threads:
                powers = list(threads.map(lambda vm: self._power_of(vm, fresh=bool(host)), vms))
            for vm, power in zip(vms, powers, strict=True):
                if power is not None:
                    listed[vm.name] = self._listed(vm, power, by_id)
        return list(listed.values())

    def is_foreign(self, instance_id: str) -> bool:
        with contextlib.suppress(ResourceNotFoundError):
            return not tags.are_ours(self._vms.get(self._group, instance_id).tags, self.cluster)
        return False

    def launch(self, request: LaunchRequest) -> ProviderInstance:
        deployment = self._written_by_ray(request)
        *others, last = deployment["properties"]["parameters"]["zones"]["value"] or [None]
        for zone in others:
            try:
                return self._launch_in(zone, deployment, request)
            except HttpResponseError as error:
                if (failure := self.explain(error)) and failure.code != "cloud_no_capacity":
                    raise
        return self._launch_in(last, deployment, request)

    def restart(self, instance_id: str, launch: str) -> None:
        self._vms.begin_start(self._group, instance_id).result()
        given = self._vms.get(self._group, instance_id).tags | {tags.LAUNCH: launch}
        self._vms.begin_update(self._group, instance_id, {"tags": given}).result()
        self._powers.pop(instance_id, None)

    def end(self, instance_id: str, terminate: bool) -> None:
        # A deployment that is under way would make the VM after it was deleted.
        for is_last in tries(_DEPLOYMENT_SECONDS):
            if self._state_of(instance_id.removesuffix("0")) not in _UNDER_WAY:
                break
            if is_last:
                raise CloudError("cloud_timeout", f"Azure is still making {instance_id}.")
        order = self._vms.begin_delete if terminate else self._vms.begin_deallocate
        with contextlib.suppress(ResourceNotFoundError):
            order(self._group, instance_id, polling=False)
        self._powers.pop(instance_id, None)

    def remove_leftovers(self) -> None:
        for is_last in tries(_RESERVED_SECONDS):
            try:
                return self._remove_unattached()
            except HttpResponseError as error:
                if is_last or "NicReservedForAnotherVm" not in str(error):
                    raise

    def _remove_unattached(self) -> None:
        for kind, holder in (
            (self._nics, "virtual_machine"),
            (self._addresses, "ip_configuration"),
        ):
            for each in self._ours(kind.list):
                deployment = re.sub(r"-(nic-public|nic|ip)0$", "", each.name)
                if getattr(each, holder) or self._state_of(deployment) in _UNDER_WAY:
                    continue
                with contextlib.suppress(ResourceNotFoundError):
                    # Its deployment may have ended since the listing.
                    if not getattr(kind.get(self._group, each.name), holder):
                        kind.begin_delete(self._group, each.name).result()

    def _group_tags(self) -> Json:
        with contextlib.suppress(ResourceNotFoundError):
            return dict(self._ray.resource_client.resource_groups.get(self._group).tags or {})
        return {}

    def _made_before(self) -> Json | None:
        """Ray's bootstrap takes the identity's role away and grants it anew, which takes minutes to
        come into force. So it is not run while a leading host has that identity."""
        for vm in self._ours(self._vms.list):
            identities = list(vm.identity.user_assigned_identities or ()) if vm.identity else []
            if vm.tags.get(tags.LEADS) != "true" or len(identities) != 1:
                continue
            if identities[0].lower().endswith(self.provider.get("msi_name", "").lower()):
                name = vm.network_profile.network_interfaces[0].id.rpartition("/")[2]
                nic = self._nics.get(self._group, name)
                subnet, group = nic.ip_configurations[0].subnet, nic.network_security_group
                return (
                    {"msi": identities[0], "nsg": group.id, "subnet": subnet.id} if group else None
                )
        return None

    def _written_by_ray(self, request: LaunchRequest) -> Json:
        written: Json = {}

        def keep(parameters: Json, **names: str) -> object:
            written.update(parameters)
            return SimpleNamespace(wait=lambda timeout: None)

        ray = copy.copy(self._ray)
        ray.deployments_client = SimpleNamespace(deployments=SimpleNamespace(create_or_update=keep))
        ray._get_zones_for_vm_size = lambda size, location: self.provider[_ZONES][size]
        config, spec = copy.deepcopy(request.node_config), request.spec
        config["tags"] = {
            k: v for k, v in config.get("tags", {}).items() if not tags.is_reserved(k)
        }
        config["azure_arm_parameters"] |= {
            "adminUsername": spec.ssh_user,
            "publicKey": spec.owner_key,
        }
        ray._create_node(config, request.tags, 1)
        return written

    def _launch_in(
        self, zone: str | None, written: Json, request: LaunchRequest
    ) -> ProviderInstance:
        """The name is the same for each try of a launch, so that it makes one VM."""
        host = request.tags[tags.HOST]
        stem = re.sub(r"[^a-z0-9]+", "-", f"{self.cluster}-{host}".lower())[-36:].lstrip("-")
        name = f"{stem}-{request.token[:10]}{zone or ''}"
        identity = request.leads or ray_config._is_shared_msi(self.provider)
        deployment = azure_template.amended(written, name, zone, request.keys, identity)
        try:
            self._deployments.begin_create_or_update(self._group, name, deployment).result()
        except HttpResponseError:
            if self._has_failed(name):
                self._vms.begin_delete(self._group, f"{name}0").result()
                with contextlib.suppress(HttpResponseError):  # The next `stop` tries again.
                    self._remove_unattached()
            raise
        for listed in self.listing(host):
            if listed.instance.id == f"{name}0":
                return listed
        raise CloudError("cloud_no_capacity", f"Azure took {name}0 away as soon as it was made.")

    def _has_failed(self, deployment: str) -> bool:
        with contextlib.suppress(HttpResponseError):
            return self._state_of(deployment) == "Failed"
        return False

    def _state_of(self, deployment: str) -> str | None:
        with contextlib.suppress(ResourceNotFoundError):
            state = self._deployments.get(self._group, deployment).properties.provisioning_state
            return str(getattr(state, "value", state))
        return None

    def _ours(self, list_in_group: Any, host: str | None = None, **options: str) -> list[Any]:
        try:
            found = list(list_in_group(self._group, **options))
        except ResourceNotFoundError as error:
            if "ResourceGroupNotFound" not in str(error):
                raise
            return []
        ours = [each for each in found if tags.are_ours(each.tags, self.cluster)]
        return [each for each in ours if host in (None, each.tags[tags.HOST])]

    def _power_of(self, vm: Any, fresh: bool) -> str | None:
        """None if it is gone. An answer is used again while the listing shows no change."""
        if vm.provisioning_state in ("Creating", "Deleting"):
            return ""
        now, seen = time.monotonic(), (vm.provisioning_state, vm.tags.get(tags.LAUNCH))
        until, seen_before, power = self._powers.get(vm.name, (now, None, ""))
        if fresh or now >= until or seen != seen_before:
            try:
                codes = [
                    s.code for s in self._vms.instance_view(self._group, vm.name).statuses or ()
                ]
            except ResourceNotFoundError:
                return None
            power = next((c.split("/")[1] for c in codes if c.startswith("PowerState/")), "")
            self._powers[vm.name] = now + _POWER_SECONDS, seen, power
        return power

    def _listed(self, vm: Any, power: str, parts: Json) -> ProviderInstance:
        is_ending = vm.provisioning_state == "Deleting"
        state = InstanceState.STOPPING if is_ending else _STATES.get(power, InstanceState.PENDING)
        private = public = None
        if nic := parts.get(vm.network_profile.network_interfaces[0].id.lower()):
            private = nic.ip_configurations[0].private_ip_address
            reference = nic.ip_configurations[0].public_ip_address
            if reference and reference.id.lower() in parts:
                public = parts[reference.id.lower()].ip_address
        is_inside = self.provider.get("use_internal_ips", False)
        instance = tagged_instance(
            *(vm.name, state, vm.tags),
            spot=_is_spot(vm.priority),
            private_ip=private,
            address=public or (private if is_inside else None),
        )
        can_stop = _can_stop(vm.priority, vm.eviction_policy)
        return ProviderInstance(instance, vm.tags.get(tags.CONFIG, ""), can_stop, is_ending)

    @functools.cached_property
    def _sizes(self) -> Json:
        wanted = f"location eq '{self._location.replace(' ', '').lower()}'"
        skus = self._ray.compute_client.resource_skus.list(filter=wanted)
        return {each.name.lower(): each for each in skus if each.resource_type == "virtualMachines"}

    def _size(self, name: str) -> Any:
        if name.lower() not in self._sizes:
            raise CloudError("bad_cloud_file", f"{self._location} has no vmSize {name}.")
        return self._sizes[name.lower()]


def _set_up_clients(identity: str | None) -> None:
    """Ray asks three clouds' metadata services where it runs, and its bootstrap knows only `az`.

    A host names its identity, since a subscription's policy may give each VM another as well.
    """
    if identity:
        credential = ManagedIdentityCredential(identity_config={"resource_id": identity})
    else:
        credential = DefaultAzureCredential(
            exclude_shared_token_cache_credential=True,
            exclude_managed_identity_credential=True,
            process_timeout=60,
        )
    ray_provider.get_cloud_from_metadata_requests = lambda: None
    ray_provider.DefaultAzureCredential = ray_config.AzureCliCredential = lambda **_: credential
    options: Json = {"polling_interval": 5, "connection_timeout": 10, "read_timeout": 60}
    if url := os.environ.get("AZURE_RESOURCE_MANAGER_URL", "").rstrip("/"):
        options |= {"base_url": url, "credential_scopes": [f"{url}/.default"]}
    for (module, name), client in _CLIENTS.items():
        setattr(module, name, functools.partial(client, **options))


def _default_subscription() -> str:
    """Ray's way needs all of the `az` command's libraries in our Python."""
    if given := os.environ.get("AZURE_SUBSCRIPTION_ID"):
        return given
    command = ["az", "account", "show", "--query", "id", "--output", "tsv"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    raise CloudError(
        "cloud_credentials",
        "No Azure subscription is known. Run `az login`, or put `subscription_id` in `provider`.",
    )


def _arm_parameters(config: Json) -> dict[str, Json]:
    """By node type."""
    found = {}
    for name, node_config in node_configs(config).items():
        found[name] = required(node_config, "azure_arm_parameters", f"the `node_config` of {name}")
        required(found[name], "vmSize", f"the `azure_arm_parameters` of {name}")
    return found


def _is_spot(priority: str | None) -> bool:
    return (priority or "").lower() in ("spot", "low")


def _can_stop(priority: str | None, eviction_policy: str | None) -> bool:
    return not _is_spot(priority) or (eviction_policy or "").lower() == "deallocate"
