"""Amendments to the ARM deployment that Ray's provider writes for a VM."""

import copy

from nodeagent.cloud.providers.cloud import Json

_VM = "Microsoft.Compute/virtualMachines"
_DELETED_WITH_IT = {"deleteOption": "Delete"}


def amended(deployment: Json, name: str, zone: str | None, keys: list[str], identity: bool) -> Json:
    """For one VM, `name` and a 0, whose disk, NIC and address go with it, also at an eviction.

    Ray gives every VM the identity that may change the whole resource group.
    """
    deployment = copy.deepcopy(deployment)
    template, given = deployment["properties"]["template"], deployment["properties"]["parameters"]
    template["parameters"]["publicKeys"] = {"type": "array"}
    path = f"/home/{given['adminUsername']['value']}/.ssh/authorized_keys"
    given |= {
        "vmName": {"value": name},
        "zones": {"value": [zone] if zone else []},
        "publicKeys": {"value": [{"path": path, "keyData": key} for key in keys]},
    }
    deployment["tags"] = given["vmTags"]["value"]
    for resource in template["resources"]:
        resource["tags"] = "[parameters('vmTags')]"
        properties = resource["properties"]
        for each in properties.get("ipConfigurations", ()):
            if address := each["properties"].get("publicIpAddress"):
                address["properties"] = _DELETED_WITH_IT
        if resource["type"] == _VM:
            properties["storageProfile"]["osDisk"] |= _DELETED_WITH_IT
            properties["networkProfile"]["networkInterfaces"][0]["properties"] = _DELETED_WITH_IT
            profile = properties["osProfile"]
            profile["linuxConfiguration"]["ssh"]["publicKeys"] = "[parameters('publicKeys')]"
            del profile["adminPassword"]  # Ray's is the public key, which is no secret.
            if not identity:
                del resource["identity"]
    return deployment
