"""The image for a node type that names none.

Ray's own is an Ubuntu 18.04. Files that rely on it count on pip, Docker and NVIDIA's driver, which
Canonical's images lack, and on a `pip install` outside a venv, which Ubuntu 24.04 refuses.
"""

from collections.abc import Set
from typing import Any

from nodeagent.cloud.providers.cloud import Json
from nodeagent.cloud.records import CloudError

_NAMES = {
    "x86_64": "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 22.04) *",
    "arm64": "Deep Learning ARM64 Base OSS Nvidia Driver GPU AMI (Ubuntu 22.04) *",
}
# NVIDIA's open driver begins with the T4.
_TOO_OLD = ("K520", "K80", "M60", "V100")


def is_missing(node_config: Json) -> bool:
    return str(node_config.get("ImageId") or "").lower() in ("", "latest_dlami")


def default_image(ec2: Any, node_type: str, facts: Json, in_use: Set[str]) -> Json:
    """One that the cluster's instances have, so that all have one driver, or else the newest.

    `facts` are what EC2 says of the instance type.
    """

    def refusal(cause: str) -> CloudError:
        return CloudError("bad_cloud_file", f"{node_type} needs an `ImageId`, since {cause}.")

    for gpu in facts.get("GpuInfo", {}).get("Gpus", ()):
        if gpu["Name"] in _TOO_OLD:
            raise refusal(f"the default image has no driver for the {gpu['Name']}")
    known = _NAMES.keys() & facts["ProcessorInfo"]["SupportedArchitectures"]
    if not known:
        raise refusal(f"there is no default image for {facts['InstanceType']}")
    name = _NAMES[known.pop()]
    filters = [{"Name": "name", "Values": [name]}, {"Name": "state", "Values": ["available"]}]
    images = ec2.describe_images(Owners=["amazon"], Filters=filters)["Images"]
    if not images:
        raise refusal(f"Amazon has no image named '{name}' in {ec2.meta.region_name}")
    found: Json = max(images, key=lambda image: (image["ImageId"] in in_use, image["CreationDate"]))
    return found


def settings_for(image: Json, node_config: Json) -> Json:
    """What a launch lays over `node_config`. EC2 refuses a disk that is smaller than its image."""
    least = {
        each["DeviceName"]: each["Ebs"]["VolumeSize"]
        for each in image["BlockDeviceMappings"]
        if "Ebs" in each
    }

    def grown(disk: Json) -> Json:
        size, needed = disk.get("Ebs", {}).get("VolumeSize"), least.get(disk.get("DeviceName"), 0)
        if isinstance(size, int) and size < needed:
            return disk | {"Ebs": disk["Ebs"] | {"VolumeSize": needed}}
        return disk

    given = node_config.get("BlockDeviceMappings") or []
    disks = [grown(each) for each in given]
    return {"ImageId": image["ImageId"]} | (
        {} if disks == given else {"BlockDeviceMappings": disks}
    )
