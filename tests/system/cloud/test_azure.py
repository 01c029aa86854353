"""An Azure spot file, from a laptop, on our stand-in for Azure and hosts that boot."""

import json

import pytest

from tests.system.cloud.azure_arm import LOCATION
from tests.system.cloud.azure_cloud import AZURE_VENV, AzureStandIn
from tests.system.cloud.hypervisor import Hypervisor
from tests.system.cloud.moto_cloud import IMAGE
from tests.system.cloud.rig import FILE, CloudLab
from tests.system.cloud.test_aws import CPUS_BY_HOST, HEADS, file_with, words

pytestmark = pytest.mark.variant  # Azure's libraries are a large download.

OFFER = "ubuntu-2204"


@pytest.fixture
def azure(network, images, release):
    with (
        AzureStandIn(network) as cloud,
        Hypervisor(network, cloud, {OFFER: images[IMAGE]}) as hypervisor,
    ):
        hypervisor.shared += cloud.files
        yield CloudLab(network, cloud, hypervisor, release.deb, {"azure": AZURE_VENV.resolve()})


def spot_vm():
    image = {"imagePublisher": "microsoft-dsvm", "imageOffer": OFFER, "imageSku": "2204-gen2"}
    terms = {"priority": "Spot", "billingProfile": {"maxPrice": -1}}
    size = {"vmSize": "Standard_D2s_v3"}
    return {"azure_arm_parameters": size | image | {"imageVersion": "latest"} | terms}


def test_spot_workers_come_once_the_quota_allows_and_are_replaced_when_evicted(azure):
    cloud = azure.cloud
    workers = {"node_config": spot_vm(), "resources": {"CPU": 2}, "min_workers": 3}
    document = file_with(spot=workers)
    document["provider"] = {"type": "azure", "location": LOCATION, "resource_group": "research"}
    document["available_node_types"]["head"]["node_config"] = spot_vm()
    azure.write(document)

    cloud.limit_spot_cores(4)
    assert "LowPriorityCores" in words(azure.up(code=1))
    azure.ctl("connect", FILE)
    azure.until(lambda: len(azure.ours("running")) == len(HEADS) + 2, "the quota is used up")
    assert "LowPriorityCores" in words(azure.ctl("status", code=None))
    cloud.limit_spot_cores(100)
    head = azure.await_workers(3)["head"]

    azure.laptop.host.cut()
    evicted = next(each for each in azure.ours("running") if each.spot)
    cloud.evict(evicted.id)
    azure.until(lambda: len(azure.ours("running")) == len(HEADS) + 3, "another VM is made")
    azure.await_workers(3)
    azure.laptop.host.reconnect()
    running = azure.ours("running")
    cpus = {each.private_ip: 2 for each in running if each.spot}
    azure.until(lambda: azure.python(CPUS_BY_HOST) == cpus, "Ray has just those workers")
    assert [each.has_role for each in running] == [not each.spot for each in running]
    assert len(azure.ours()) == len(HEADS) + 4
    told = json.dumps(cloud.requests())
    assert azure.machine(head).ctl("token").stdout.strip() not in told
    assert "PRIVATE KEY" not in told

    azure.ctl("down", FILE, "--yes", "--terminate")
    assert cloud.parts() == []
