"""EC2. Ray's provider bootstraps and launches.

It lists no stopped instances, would reuse one for any host, and tries the next zone even when a
launch may have worked. So listing, starting, stopping and the choice of subnet are done here.
"""

import base64
import dataclasses
import gzip
import itertools
import json
import os
import re
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import boto3
import botocore.config
import botocore.exceptions as boto_errors
import botocore.session
from ray.autoscaler._private.aws import config as ray_config
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider

from nodeagent.cloud.providers import aws_images, tags, user_data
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

T = TypeVar("T")
_MIB = 2**20
_STATES = {
    "pending": InstanceState.PENDING,
    "running": InstanceState.RUNNING,
    "stopping": InstanceState.STOPPING,
    "shutting-down": InstanceState.STOPPING,
    "stopped": InstanceState.STOPPED,
}
_FAILURES = {
    "cloud_denied": r"Unauthorized.*|AccessDenied.*|AuthFailure\..+|OptInRequired|Blocked",
    "cloud_credentials": r"AuthFailure|InvalidClientTokenId|SignatureDoesNotMatch|.*Expired.*",
    "cloud_no_capacity": r"Insufficient.*Capacity|UnfulfillableCapacity|SpotMaxPriceTooLow",
    "cloud_quota": r"(?!Request).*(Limit|Count)Exceeded",
}
# Nothing was launched, and another zone may do better.
_OF_ONE_ZONE = rf"{_FAILURES['cloud_no_capacity']}|Unsupported|InsufficientFreeAddressesInSubnet"
_PASSING = r"RequestLimitExceeded|InternalError|InternalFailure|(Service)?Unavailable"
# A new instance may be unknown for a while, and cannot be stopped until it runs.
_TOO_EARLY = r"InvalidInstanceID\.NotFound|IncorrectInstanceState"
# EC2 learns of a new role late, at times later than Ray waits. Another name may be mistyped.
_NEW_ROLE = r"InvalidParameterValue(?=: .*instance-profile/ray-autoscaler-)"
_RETRY_SECONDS = 120
_LISTING_LAG_SECONDS = 120
_PASS_ROLE = "nodeagent-pass-role"
# In the prepared `provider`, by node type. In `node_config`, a new image would outdate instances.
_DEFAULT_IMAGES = "default_images"


class AwsCloud(Cloud):
    def __init__(self, cluster: str, provider: Json, on_host: bool) -> None:
        super().__init__(cluster, provider, on_host)
        self._region = required(provider, "region", "`provider`")
        session = botocore.session.get_session()
        session.set_default_client_config(
            botocore.config.Config(connect_timeout=10, read_timeout=30, max_pool_connections=32)
        )
        boto3.setup_default_session(botocore_session=session)
        # Ray keeps its clients for ever, and one that is made without credentials never gets any.
        given = provider.get("aws_credentials") or {}
        if "aws_access_key_id" not in given and session.get_credentials() is None:
            raise boto_errors.NoCredentialsError
        self._ray = AWSNodeProvider(
            provider | {"cache_stopped_nodes": False}, tags.name_for_ray(cluster)
        )
        self._ec2 = self._ray.ec2.meta.client
        self._lock = threading.Lock()
        self._recent: dict[str, tuple[float, ProviderInstance]] = {}

    @staticmethod
    def explain(error: BaseException) -> CloudError | None:
        if isinstance(error, boto_errors.ClientError):
            name, words = _code_of(error), error.response.get("Error", {}).get("Message") or ""
            words = re.sub(r"Encoded authorization failure message: \S+", "", words)
            codes = (code for code, names in _FAILURES.items() if re.fullmatch(names, name))
            message = f"AWS refused {error.operation_name}: {name}: {words}"
            return CloudError(next(codes, "cloud_error"), message)
        if isinstance(error, boto_errors.ConnectionError | boto_errors.HTTPClientError):
            return CloudError("cloud_unreachable", f"AWS does not answer: {error}")
        if isinstance(error, boto_errors.ParamValidationError):
            words = re.sub(r", must be one of: .*", ".", str(error))
            return CloudError("bad_cloud_file", f"AWS's SDK refuses the file: {words}")
        if isinstance(error, boto_errors.BotoCoreError):
            if re.search("Credential|Token|Profile", type(error).__name__):
                hint = "Give them as for the `aws` command, or by the instance's role."
                message = f"There are no usable AWS credentials ({error}). {hint}"
                return CloudError("cloud_credentials", message)
            return CloudError("cloud_error", f"AWS's SDK failed: {error}")
        return None

    def shapes(self, config: Json) -> dict[str, InstanceShape]:
        wanted = node_configs(self._resolved(config, []))
        facts = self._instance_types(wanted)
        return {name: _shape(each, facts[name]) for name, each in wanted.items()}

    def bootstrap(self, config: Json, remarks: list[str]) -> Json:
        config = self._resolved(config, remarks)
        for node_config in node_configs(config).values():
            # Refused now if there is no room for the keys. With it, Ray asks for no KeyName.
            user_data.with_keys(node_config.setdefault("UserData", ""), "", [])
        images = self._default_images(node_configs(config), remarks)
        for name, settings in images.items():
            node_configs(config)[name]["ImageId"] = settings["ImageId"]  # Or Ray looks for its own.
        config = AWSNodeProvider.bootstrap_config(config)
        for name in images:
            del node_configs(config)[name]["ImageId"]
        config["provider"][_DEFAULT_IMAGES] = images
        if profile := config["head_node"].get("IamInstanceProfile"):
            leading = config["available_node_types"][config["head_node_type"]]
            leading["node_config"]["IamInstanceProfile"] = profile
            if leading["max_workers"] > 1:
                self._let_role_pass_itself(config, profile["Arn"].rpartition("/")[2], remarks)
        return config

    def default_key(self, auth: Json) -> str | None:
        stem = self.provider.get("key_pair", {}).get("key_name")
        names = {each["KeyName"] for each in self._ec2.describe_key_pairs()["KeyPairs"]}
        for number in itertools.count():
            name, path = ray_config.key_pair(number, self._region, stem)
            if (name in names) == os.path.exists(path):
                break
        return str(path) if name in names else None

    def listing(self, host: str | None = None) -> list[ProviderInstance]:
        """EC2 lists a launch only after a while, so our own recent ones are added."""
        described = self._describe_tagged()
        listed = {
            each["InstanceId"]: self._listed(each)
            for each in described
            if each["State"]["Name"] in _STATES and tags.are_ours(_tags_of(each), self.cluster)
        }
        ended = {each["InstanceId"] for each in described} - listed.keys()
        with self._lock:
            for instance_id, (until, last) in list(self._recent.items()):
                if instance_id in ended or until < time.monotonic():
                    del self._recent[instance_id]
                else:
                    self._recent[instance_id] = until, listed.setdefault(instance_id, last)
        return [each for each in listed.values() if host in (None, each.instance.host)]

    def is_foreign(self, instance_id: str) -> bool:
        found = self._describe("instance-id", instance_id)
        return any(not tags.are_ours(_tags_of(each), self.cluster) for each in found)

    def launch(self, request: LaunchRequest) -> ProviderInstance:
        image = self.provider.get(_DEFAULT_IMAGES, {}).get(request.tags[tags.NODE_TYPE], {})
        config = request.node_config | image
        data = user_data.with_keys(config["UserData"], request.spec.ssh_user, request.keys)
        theirs = [
            each | {"Tags": [t for t in each.get("Tags", ()) if not tags.is_reserved(t["Key"])]}
            for each in config.get("TagSpecifications", ())
        ]
        config = config | {"UserData": data, "TagSpecifications": [e for e in theirs if e["Tags"]]}
        *others, last = config["SubnetIds"][: 1 if "NetworkInterfaces" in config else None]
        for subnet in others:
            try:
                return self._launch_in(subnet, config, request)
            except boto_errors.ClientError as error:
                if not re.fullmatch(_OF_ONE_ZONE, _code_of(error)):
                    raise
        return self._launch_in(last, config, request)

    def restart(self, instance_id: str, launch: str) -> None:
        self._ec2.create_tags(Resources=[instance_id], Tags=[{"Key": tags.LAUNCH, "Value": launch}])
        impatient = self._ray.ec2_fail_fast.meta.client
        _retrying(_PASSING, lambda: impatient.start_instances(InstanceIds=[instance_id]))

    def end(self, instance_id: str, terminate: bool) -> None:
        order = self._ec2.terminate_instances if terminate else self._ec2.stop_instances
        _retrying(f"{_PASSING}|{_TOO_EARLY}", lambda: order(InstanceIds=[instance_id]))
        with self._lock:
            if instance_id in self._recent:
                until, last = self._recent[instance_id]
                stopping = dataclasses.replace(last.instance, state=InstanceState.STOPPING)
                last = dataclasses.replace(last, instance=stopping, is_ending=terminate)
                self._recent[instance_id] = until, last

    def _instance_types(self, configs: dict[str, Json]) -> dict[str, Json]:
        """What EC2 says of each node type's."""
        names = {
            name: required(each, "InstanceType", f"the `node_config` of {name}")
            for name, each in configs.items()
        }
        answer = self._ec2.describe_instance_types(InstanceTypes=sorted({*names.values()}))
        known = {each["InstanceType"]: each for each in answer["InstanceTypes"]}
        if missing := ", ".join(sorted(names.values() - known.keys())):
            raise CloudError("bad_cloud_file", f"{self._region} has no instance type {missing}.")
        return {name: known[each] for name, each in names.items()}

    def _default_images(self, configs: dict[str, Json], remarks: list[str]) -> dict[str, Json]:
        lacking = {name: each for name, each in configs.items() if aws_images.is_missing(each)}
        if not lacking:
            return {}
        alive = [each for each in self._describe_tagged() if each["State"]["Name"] in _STATES]
        in_use, chosen = {each["ImageId"] for each in alive}, {}
        for name, facts in self._instance_types(lacking).items():
            image = aws_images.default_image(self._ec2, name, facts, in_use)
            chosen[name] = aws_images.settings_for(image, lacking[name])
            remarks.append(f"{name} has no ImageId, so it gets {image['ImageId']}, {image['Name']}")
            if "BlockDeviceMappings" in chosen[name]:
                remarks.append(
                    f"{name} gets a disk as large as that image, more than its VolumeSize"
                )
        return chosen

    def _resolved(self, config: Json, remarks: list[str]) -> Json:
        """With launch templates read in, and without what would launch behind our back."""
        given = node_configs(config)
        config = ray_config._configure_from_launch_template(config)
        for name, node_config in node_configs(config).items():
            if "UserData" in node_config.keys() - given[name].keys():
                data = base64.b64decode(node_config["UserData"])
                data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
                node_config["UserData"] = data.decode()
            if "SubnetId" in node_config:  # Ray would put a subnet of its choice in its place.
                node_config.setdefault("SubnetIds", [node_config.pop("SubnetId")])
            if not _is_spot(node_config):
                continue
            if name == config["head_node_type"]:
                # The file's own are gone by now. A launch cannot take a template's away.
                raise CloudError(
                    "bad_cloud_file",
                    "The head's launch template asks for spot instances. The head and the "
                    "standbys cannot be spot, so give their type another template.",
                )
            options = node_config["InstanceMarketOptions"].get("SpotOptions") or {}
            if options.get("SpotInstanceType") == "persistent":
                options.pop("ValidUntil", None)
                options |= {
                    "SpotInstanceType": "one-time",
                    "InstanceInterruptionBehavior": "terminate",
                }
                remarks.append(
                    f"{name} gets one-time spot requests: persistent ones relaunch after `down`"
                )
        return config

    @staticmethod
    def _let_role_pass_itself(config: Json, profile: str, remarks: list[str]) -> None:
        """Ray's role may launch only instances that have no role, and a standby needs this one."""
        iam = ray_config._client("iam", config)
        found = iam.get_instance_profile(InstanceProfileName=profile)["InstanceProfile"]
        for role in found["Roles"]:
            statement = {
                "Effect": "Allow",
                "Action": "iam:PassRole",
                "Resource": role["Arn"],
                "Condition": {"StringEquals": {"iam:PassedToService": "ec2.amazonaws.com"}},
            }
            policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
            name = role["RoleName"]
            try:
                iam.put_role_policy(RoleName=name, PolicyName=_PASS_ROLE, PolicyDocument=policy)
            except boto_errors.ClientError as error:
                remarks.append(
                    f"the head can replace a lost standby only if the role {name} has "
                    f"iam:PassRole for itself, which could not be granted ({_code_of(error)})"
                )

    def _launch_in(self, subnet: str, config: Json, request: LaunchRequest) -> ProviderInstance:
        # EC2 refuses a token that comes again with other parameters.
        config = config | {"SubnetIds": [subnet], "ClientToken": f"{request.token}-{subnet}"[:64]}
        passing = f"{_PASSING}|{_NEW_ROLE}"
        made = _retrying(passing, lambda: self._ray.create_node(config, request.tags, 1))
        described = next(iter(made.values())).meta.data
        if described["State"]["Name"] not in ("pending", "running"):
            message = f"The instance of this launch, {described['InstanceId']}, has already ended."
            raise CloudError("cloud_error", message)
        given = [{"Key": key, "Value": value} for key, value in request.tags.items()]
        listed = self._listed(described | {"Tags": given})
        with self._lock:
            self._recent[listed.instance.id] = time.monotonic() + _LISTING_LAG_SECONDS, listed
        return listed

    def _describe_tagged(self) -> list[Json]:
        name = re.sub(r"[\\*?]", "?", self.cluster)  # A filter takes these for wildcards.
        return self._describe(f"tag:{tags.CLUSTER}", name)

    def _describe(self, name: str, value: str) -> list[Json]:
        paginator = self._ec2.get_paginator("describe_instances")
        pages = paginator.paginate(Filters=[{"Name": name, "Values": [value]}])
        return list(pages.search("Reservations[].Instances[]"))

    def _listed(self, described: Json) -> ProviderInstance:
        given, state = _tags_of(described), described["State"]["Name"]
        private, spot = described.get("PrivateIpAddress"), described.get("InstanceLifecycle")
        is_inside = self.provider.get("use_internal_ips", False)
        instance = tagged_instance(
            described["InstanceId"],
            _STATES[state],
            given,
            spot=spot == "spot",
            private_ip=private or None,
            address=(private if is_inside else described.get("PublicIpAddress")) or None,
        )
        can_stop = not instance.spot and described.get("RootDeviceType") != "instance-store"
        return ProviderInstance(
            instance, given.get(tags.CONFIG, ""), can_stop, is_ending=state == "shutting-down"
        )


def _retrying(names: str, call: Callable[[], T]) -> T:
    """Raises the SDK's own error, which Ray hides behind another."""
    lost = 0
    for is_last in tries(_RETRY_SECONDS):
        try:
            return call()
        except (boto_errors.ConnectionError, boto_errors.HTTPClientError):
            lost += 1
            if is_last or lost == 3:
                raise
        except (boto_errors.ClientError, CloudError) as error:
            cause = error.__context__ if isinstance(error, CloudError) else error
            if not isinstance(cause, boto_errors.ClientError):
                raise
            words = cause.response.get("Error", {}).get("Message")
            if is_last or not re.match(f"({names}):", f"{_code_of(cause)}: {words}"):
                raise cause from None
    raise AssertionError("the last try returns or raises")


def _code_of(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code", ""))


def _tags_of(described: Json) -> dict[str, str]:
    return {tag["Key"]: tag["Value"] for tag in described.get("Tags", ())}


def _is_spot(node_config: Json) -> bool:
    return bool((node_config.get("InstanceMarketOptions") or {}).get("MarketType") == "spot")


def _shape(node_config: Json, facts: Json) -> InstanceShape:
    gpus = [g for g in facts.get("GpuInfo", {}).get("Gpus", ()) if g["Manufacturer"] == "NVIDIA"]
    cpus, options = facts["VCpuInfo"]["DefaultVCpus"], node_config.get("CpuOptions", {})
    if {"CoreCount", "ThreadsPerCore"} <= options.keys():
        cpus = options["CoreCount"] * options["ThreadsPerCore"]
    return InstanceShape(
        instance_type=facts["InstanceType"],
        spot=_is_spot(node_config),
        cpus=cpus,
        memory=facts["MemoryInfo"]["SizeInMiB"] * _MIB,
        gpus=sum(gpu["Count"] for gpu in gpus),
        gpu_model=gpus[0]["Name"] if gpus else None,
        gpu_memory=gpus[0]["MemoryInfo"]["SizeInMiB"] * _MIB if gpus else None,
        keeps_disk=not _is_spot(node_config),
    )
