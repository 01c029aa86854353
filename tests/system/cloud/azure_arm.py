"""A stand-in for Azure Resource Manager: what it keeps, and how it answers.

It was written from Azure's documentation and SDK, and from errors that users have published.
"""

import itertools
import json
import re
import threading
import uuid
from ipaddress import ip_network

from tests.system.cloud.azure_templates import InvalidTemplate, Template
from tests.system.cloud.moto_cloud import ROLE, Listed

LOCATION = "westus2"
SIZES = {"Standard_D2s_v3": (2, 8, 0), "Standard_NC4as_T4_v3": (4, 28, 1)}
ZONES = ["1", "2"]
_PRIVATE, _PUBLIC = ip_network("198.18.128.0/17"), ip_network("198.19.128.0/17")
_VM, _NIC, _ADDRESS, _DISK = "virtualmachines", "networkinterfaces", "publicipaddresses", "disks"


class Refused(Exception):
    def __init__(self, status, code, message, *details):
        self.status = status
        self.error = {"code": code, "message": message, "details": list(details)}


def kind_of(resource_id):
    return resource_id.split("/")[-2].lower()


class ResourceManager:
    """Resources are kept by their ids in lower case. Whoever calls holds `lock`."""

    def __init__(self):
        self.lock = threading.RLock()
        self.resources, self.requests, self.ever = {}, [], {}
        self.denied, self.spot_cores, self.sold_out = set(), None, ()
        self.held = None
        """While it is a list, VMs' deployments wait there, with only their NIC and address made."""
        self._power, self._numbers = {}, itertools.count(4)

    def answer(self, who, method, path, query, body):
        """The status and the body."""
        self.requests.append({"who": who, "method": method, "path": path, "body": body})
        try:
            return self._route(who, method, path, query, body)
        except Refused as refusal:
            return refusal.status, {"error": refusal.error}

    def of_kind(self, kind):
        return [each for key, each in self.resources.items() if kind_of(key) == kind.lower()]

    def release(self):
        held, self.held = self.held or [], None
        for finish in held:
            finish()

    def evict(self, name):
        [vm] = [each for each in self.of_kind(_VM) if each["name"] == name]
        if vm["properties"]["evictionPolicy"] == "Deallocate":
            self._switch(vm, "deallocated")
        else:
            self.delete(vm["id"])

    def add(self, resource):
        self.resources[resource["id"].lower()] = resource
        return resource

    def delete(self, resource_id):
        resource = self._get(resource_id)
        properties = resource.get("properties", {})
        if properties.get("virtualMachine") or properties.get("ipConfiguration"):
            raise Refused(400, "InUse", f"{resource_id} is in use and cannot be deleted.")
        del self.resources[resource_id.lower()]
        if kind_of(resource_id) == _VM:
            self._switch(resource, None)
            disk = properties["storageProfile"]["osDisk"]
            self._let_go({"id": disk["managedDisk"]["id"], "properties": disk}, "virtualMachine")
            self._let_go(properties["networkProfile"]["networkInterfaces"][0], "virtualMachine")
        elif kind_of(resource_id) == _NIC and (address := self._address_of(resource)):
            self._let_go(address, "ipConfiguration")

    def _let_go(self, reference, holder):
        del self._get(reference["id"])["properties"][holder]
        if reference.get("properties", {}).get("deleteOption") == "Delete":
            self.delete(reference["id"])

    def _route(self, who, method, path, query, body):
        key, last = path.lower(), path.lower().rpartition("/")[2]
        if who in self.denied and method != "GET":
            message = f"The client '{who}' does not have authorization to perform action over "
            raise Refused(403, "AuthorizationFailed", f"{message}scope '{path}'.")
        if last == "skus":
            if who == ROLE:  # It has only its resource group.
                message = "The client has no authorization for 'Microsoft.Compute/skus/read'."
                raise Refused(403, "AuthorizationFailed", message)
            return 200, {"value": [_sku(name) for name in SIZES]}
        if last == "microsoft.network":
            return 200, {"resourceTypes": []}
        if method == "PUT" and kind_of(key) == "resourcegroups":
            return 200, self.add({"id": path, "name": last, **body})
        group = self.resources.get("/".join(key.split("/")[:5]))
        if group is None:
            raise Refused(404, "ResourceGroupNotFound", "Resource group could not be found.")
        if method == "PUT" and kind_of(key) == "deployments":
            return 201, self._deploy(group, path, body)
        if method == "GET" and last in (_VM, _NIC, _ADDRESS, "deployments", "resources"):
            return 200, {"value": self._list(group, last, query.get("$filter", ""))}
        if last in ("instanceview", "start", "deallocate", "status"):
            return 200, self._act(self._get(key.rpartition("/")[0]), last)
        if method == "DELETE":
            if key in self.resources:
                self.delete(key)
            return 204, None
        if method == "PATCH":
            self._get(key)["tags"] = body["tags"]
            self._switch(self._get(key), self._power[key])
        return 200, self._get(key)

    def _get(self, resource_id):
        if resource_id.lower() not in self.resources:
            raise Refused(404, "ResourceNotFound", f"The resource {resource_id} was not found.")
        return self.resources[resource_id.lower()]

    def _list(self, group, kind, wanted):
        if kind == "resources":
            kind = re.search(r"/(\w+)'$", wanted)[1]
        found = [e for e in self.of_kind(kind) if e["id"].lower().startswith(group["id"].lower())]
        if part := re.search(r"substringof\('(\w+)'", wanted):
            return [each for each in found if part[1] in each["name"]]
        if state := re.fullmatch(r"provisioningState eq '(\w+)'", wanted):
            return [each for each in found if each["properties"]["provisioningState"] == state[1]]
        return found

    def _act(self, resource, action):
        properties = resource["properties"]
        if action == "status":
            return {"status": properties["provisioningState"], "error": properties.get("error")}
        if action == "instanceview":
            codes = [f"ProvisioningState/{properties['provisioningState'].lower()}"]
            power = self._power.get(resource["id"].lower())
            return {
                "statuses": [{"code": c} for c in codes + [f"PowerState/{power}"] * bool(power)]
            }
        self._switch(resource, "running" if action == "start" else "deallocated")
        return None

    def _deploy(self, group, path, body):
        def find(resource_id):
            """An identity is asked for before it is made."""
            return {"principalId": str(uuid.uuid5(uuid.NAMESPACE_URL, resource_id))}

        try:
            template = Template(body["properties"], group, find)
            made = list(template.resources())
        except InvalidTemplate as error:
            raise Refused(400, "InvalidTemplate", str(error)) from None
        vms = [each for each in made if kind_of(each["id"]) == _VM]
        for vm in vms:
            self._check_quota(vm)
        state = {"provisioningState": "Running", "outputs": template.outputs()}
        name = path.rpartition("/")[2]
        deployment = {"id": path, "name": name, "tags": body.get("tags"), "properties": state}
        for each in sorted(made, key=lambda each: kind_of(each["id"]) != _ADDRESS):
            if each not in vms and each["id"].lower() not in self.resources:
                self._make_part(each)

        def finish():
            errors = [error for vm in vms if (error := self._make_vm(vm))]
            state["provisioningState"] = "Failed" if errors else "Succeeded"
            if errors:
                message = "At least one resource deployment operation failed."
                state["error"] = {"code": "DeploymentFailed", "message": message, "details": errors}

        answer = json.loads(json.dumps(self.add(deployment)))
        if vms and self.held is not None:
            self.held.append(finish)
        else:
            finish()
        return answer

    def _check_quota(self, vm):
        def cores(vm):
            properties = vm["properties"]
            size = properties["hardwareProfile"]["vmSize"]
            return SIZES[size][0] if properties["priority"] == "Spot" else 0

        used = sum(map(cores, self.of_kind(_VM)))
        if self.spot_cores is not None and cores(vm) and used + cores(vm) > self.spot_cores:
            message = (
                "Operation could not be completed as it results in exceeding approved "
                f"LowPriorityCores quota. Additional details - Location: {LOCATION}, Current "
                f"Limit: {self.spot_cores}, Current Usage: {used}, Additional Required: "
                f"{cores(vm)}. Submit a request for Quota increase at https://aka.ms/{'%22' * 200}"
            )
            outer = "The template deployment is not valid. See inner errors for details."
            inner = {"code": "QuotaExceeded", "message": message}
            raise Refused(400, "InvalidTemplateDeployment", outer, inner)

    def _make_part(self, part):
        properties = self.add(part).setdefault("properties", {})
        if kind_of(part["id"]) == _ADDRESS:
            properties["ipAddress"] = str(_PUBLIC[next(self._numbers)])
        elif kind_of(part["id"]) == _NIC:
            settings = properties["ipConfigurations"][0]["properties"]
            settings["privateIPAddress"] = str(_PRIVATE[next(self._numbers)])
            if address := settings.pop("publicIpAddress", None):
                settings["publicIPAddress"] = address
                self._get(address["id"])["properties"]["ipConfiguration"] = {"id": part["id"]}

    def _make_vm(self, vm):
        """Gives the error, if there is one. As in Azure, the VM then exists, and has failed."""
        if vm["id"].lower() in self.resources:
            return None
        properties, holder = self.add(vm)["properties"], {"virtualMachine": {"id": vm["id"]}}
        self._nic_of(vm)["properties"] |= holder
        disk = f"{vm['id'].rsplit('/', 2)[0]}/{_DISK}/{vm['name']}_OsDisk"
        properties["storageProfile"]["osDisk"]["managedDisk"]["id"] = disk
        self.add({"id": disk, "name": disk.rpartition("/")[2], "properties": dict(holder)})
        if properties["priority"] == "Spot" and (vm["zones"] or ZONES)[0] in self.sold_out:
            properties["provisioningState"] = "Failed"
            words = (
                "Allocation failed. We do not have sufficient capacity for the requested VM size."
            )
            failure = {
                "code": "ResourceDeploymentFailure",
                "message": "The resource operation completed with terminal state 'Failed'.",
                "details": [{"code": "ZonalAllocationFailed", "message": words}],
            }
            return {"code": "Conflict", "message": json.dumps({"error": failure})}
        properties["provisioningState"] = "Succeeded"
        self._switch(vm, "running")
        return None

    def _nic_of(self, vm):
        return self._get(vm["properties"]["networkProfile"]["networkInterfaces"][0]["id"])

    def _address_of(self, nic):
        return nic["properties"]["ipConfigurations"][0]["properties"].get("publicIPAddress")

    def _switch(self, vm, power):
        self._power[vm["id"].lower()] = power
        properties, nic = vm["properties"], self._nic_of(vm)
        address, image = self._address_of(nic), properties["storageProfile"]["imageReference"]
        keys = properties["osProfile"]["linuxConfiguration"]["ssh"]["publicKeys"]
        self.ever[vm["name"]] = Listed(
            id=vm["name"],
            state={"running": "running", "deallocated": "stopped", None: "terminated"}[power],
            type=properties["hardwareProfile"]["vmSize"],
            image=image.get("id") or image["offer"],
            spot=properties["priority"] == "Spot",
            has_role="identity" in vm,
            private_ip=nic["properties"]["ipConfigurations"][0]["properties"]["privateIPAddress"],
            public_ip=address and self._get(address["id"])["properties"]["ipAddress"],
            tags=vm["tags"],
            user_data="",
            public_key="\n".join(key["keyData"] for key in keys),
        )


def _sku(name):
    facts = zip(("vCPUs", "MemoryGB", "GPUs"), SIZES[name], strict=True)
    return {
        "resourceType": "virtualMachines",
        "name": name,
        "locationInfo": [{"location": LOCATION, "zones": ZONES}],
        "capabilities": [{"name": key, "value": str(value)} for key, value in facts if value],
    }
