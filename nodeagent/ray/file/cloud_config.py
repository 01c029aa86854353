"""`provider`, `auth` and `node_config`, which go to the cloud as they are."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from nodeagent import values
from nodeagent.ray.file import keys
from nodeagent.ray.file.section import Section, filled, is_placeholder, placeholder
from nodeagent.textfile import nearest

CloudConfig = dict[str, Any]

_AZURE_IMAGE = {
    "imagePublisher": "microsoft-dsvm",
    "imageOffer": "ubuntu-2204",
    "imageSku": "2204-gen2",
    "imageVersion": "latest",
}
_AZURE_VM = {"vmSize": "Standard_D2s_v3", **_AZURE_IMAGE}
_AWS_DISK = {"DeviceName": "/dev/sda1", "Ebs": {"VolumeSize": 256}}
DEFAULT_HEAD: dict[str, CloudConfig] = {
    "aws": {"InstanceType": "m5.large", "BlockDeviceMappings": [_AWS_DISK]},
    "azure": {"azure_arm_parameters": _AZURE_VM | {"availability_zone": "none"}},
}
DEFAULT_WORKER: dict[str, CloudConfig] = {
    "aws": {"InstanceType": "m5.large", "InstanceMarketOptions": {"MarketType": "spot"}},
    "azure": {"azure_arm_parameters": _AZURE_VM | {"priority": "Spot"}},
}
"""These two are Ray's own, for a file with no node types."""

_NEEDED_OF_PROVIDER = {
    "aws": {"region": "us-west-2"},
    "azure": {"location": "westus2", "resource_group": "ray-cluster"},
}
_AZURE_SPOT = ("priority", "evictionPolicy", "billingProfile")
_FREE_TEXT = ("UserData", "TagSpecifications", "tags", "aws_credentials")
_EC2_WHOLE = ("VolumeSize", "Iops", "Throughput", "DeviceIndex")
_EC2_TEXT = ("MaxPrice", "Value")
_BLANK_ID = re.compile(r"[a-z]+-[xX]{3,}")


def as_json(config: CloudConfig) -> str:
    """The same for the same values, in whichever order the file has them."""
    return json.dumps(config, sort_keys=True, separators=(",", ":"))


def typed_map(entry: Section, typed_file: Any) -> CloudConfig:
    """`typed_file` is the whole file, with numbers and booleans where YAML has them."""
    if not entry.members():
        return {}
    for step in entry.path:
        typed_file = typed_file[step]
    return dict(typed_file)


def read_provider(provider: Section, kind: str, typed_file: Any) -> CloudConfig:
    for key, example in _NEEDED_OF_PROVIDER[kind].items():
        _require(provider, key, example)
    _refuse_placeholders(provider)
    config = typed_map(provider, typed_file) | {"type": kind}
    ignored = keys.TOO_DEEP | keys.CLOUD_PROVIDER_IGNORED
    for key, member in provider.members().items():
        if key in keys.CLOUD_PROVIDER_SWITCHES:
            # In quotes, "false" would be true to the cloud's library.
            config[key] = member.read(values.switch)
        elif key in ignored:
            member.warn(f"is ignored: {ignored[key]}")
        elif key not in keys.CLOUD_PROVIDER and (near := nearest(key, keys.CLOUD_PROVIDER, 0.85)):
            member.warn(f"is not a key that Ray knows; did you mean {near}?")
    return {key: it for key, it in config.items() if it is not None and key not in ignored}


def read_auth(auth: Section, ssh_user: str) -> CloudConfig:
    public_key = auth["ssh_public_key"].read(filled)
    given = {key: auth[key].read(values.text) for key in ("ssh_private_key", "ssh_proxy_command")}
    given |= {"ssh_user": ssh_user, "ssh_public_key": public_key}
    return {key: text.strip() for key, text in given.items() if text}


def read_node_config(entry: Section, kind: str, typed_file: Any) -> CloudConfig:
    if kind == "aws":
        _require(entry, "InstanceType", "m5.large")
    else:
        _require(entry["azure_arm_parameters"], "vmSize", "Standard_D2s_v3")
    _refuse_placeholders(entry)
    config = typed_map(entry, typed_file)
    if kind == "aws":
        return {key: _as_ec2_takes(key, it) for key, it in config.items()}
    arm = config.get("azure_arm_parameters")
    if isinstance(arm, dict) and not arm.keys() & {"imageId", *_AZURE_IMAGE}:
        # Older releases of Ray filled it in, and their files leave it out.
        return config | {"azure_arm_parameters": _AZURE_IMAGE | arm}
    return config


def _as_ec2_takes(key: str, value: Any) -> Any:
    """boto3 converts nothing, and people quote a disk's size, or leave a price unquoted."""
    if isinstance(value, dict):
        return {name: _as_ec2_takes(name, it) for name, it in value.items()}
    if isinstance(value, list):
        return [_as_ec2_takes(key, it) for it in value]
    if key in _EC2_WHOLE and isinstance(value, str) and re.fullmatch("[0-9]{1,9}", value):
        return int(value)
    return str(value) if key in _EC2_TEXT and type(value) in (int, float) else value


def on_demand(config: CloudConfig, entry: Section) -> CloudConfig:
    """For the head and the standbys, which spot could take all at once."""
    why = "is left out for the head and the standbys, which are never spot instances"
    market, arm = config.get("InstanceMarketOptions"), config.get("azure_arm_parameters")
    if isinstance(market, dict) and str(market.get("MarketType", "spot")).lower() == "spot":
        entry["InstanceMarketOptions"].warn(why)
        return {key: it for key, it in config.items() if key != "InstanceMarketOptions"}
    if isinstance(arm, dict) and str(arm.get("priority")).lower() in ("spot", "low"):
        entry["azure_arm_parameters"]["priority"].warn(why)
        regular = {key: it for key, it in arm.items() if key not in _AZURE_SPOT}
        return config | {"azure_arm_parameters": regular}
    return config


def machine_of(config: Mapping[str, Any]) -> str:
    """Such as "m5.large, spot"."""
    arm, market = config.get("azure_arm_parameters"), config.get("InstanceMarketOptions")
    if isinstance(arm, dict):
        size, terms = arm.get("vmSize"), arm.get("priority")
    else:
        size = config.get("InstanceType")
        terms = market.get("MarketType") if isinstance(market, dict) else None
    return f"{size}, spot" if str(terms).lower() == "spot" else str(size)


def _require(section: Section, key: str, example: str) -> None:
    if section[key].given:
        section[key].read(filled)
    else:
        keys.refuse_missing(section, key, f"`up` needs it, such as '{key}: {example}'")


def _refuse_placeholders(section: Section) -> None:
    for entry in _texts(section):
        text = str(entry.value).strip()
        if is_placeholder(text) or _BLANK_ID.fullmatch(text):
            entry.refuse(placeholder(text).message)


def _texts(section: Section) -> Iterator[Section]:
    if isinstance(section.value, dict):
        for key, member in section.members().items():
            yield from () if key in _FREE_TEXT else _texts(member)
    elif isinstance(section.value, list):
        for item in section.items():
            yield from _texts(item)
    elif section.given and "\n" not in str(section.value).strip():
        yield section
