"""What `up` sends with a cloud file: what it has prepared, and what the cloud has said."""

import base64
from dataclasses import dataclass

from nodeagent import values
from nodeagent.cloud.records import CloudSpec, InstanceShape
from nodeagent.codec import Codec, Malformed


@dataclass(frozen=True, slots=True)
class CloudLaunch:
    spec: CloudSpec
    shapes: dict[str, InstanceShape]
    """By the names of `spec.node_types`."""


_CLOUD_LAUNCH: Codec[CloudLaunch] = Codec(CloudLaunch)


def pack(launch: CloudLaunch) -> str:
    return base64.b64encode(_CLOUD_LAUNCH.encode(launch)).decode()


def unpack(packed: object) -> CloudLaunch:
    """Raises BadValue, which quotes nothing, since it may hold a private key."""
    try:
        return _CLOUD_LAUNCH.decode(base64.b64decode(values.text(packed), validate=True))
    except (Malformed, ValueError):
        raise values.BadValue("is not what `nodeagentctl up` sends") from None
