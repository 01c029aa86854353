"""CloudAccount, with Ray's real provider and Azure's real SDK, against our stand-in for ARM."""

import contextlib
import dataclasses
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nodeagent.cloud import libraries
from nodeagent.cloud.records import Instance, InstanceShape, InstanceState
from tests.system.cloud.account_laptop import (
    WatchedAccount,
    failure_of,
    libraries_on,
    make_key,
    spec_of,
)
from tests.system.cloud.azure_arm import LOCATION, ZONES
from tests.system.cloud.azure_cloud import AZURE_VENV, AzureStandIn
from tests.system.cloud.moto_cloud import LAPTOP, ROLE
from tests.system.conftest import require
from tests.system.testbed import Network
from tests.waiting import wait_for

pytestmark = pytest.mark.variant  # Azure's libraries are a large download.

GIB = 2**30
PROVIDER = {"location": LOCATION, "resource_group": "research"}


def vm(size="Standard_D2s_v3", **more):
    tags = {"team": "vision", "Nodeagent-Cluster": "other"}
    return {"azure_arm_parameters": {"vmSize": size, "imageOffer": "ubuntu", **more}, "tags": tags}


def file_of(cluster, auth=(), provider=PROVIDER, head=None):
    spot = {"priority": "Spot", "billingProfile": {"maxPrice": -1}}
    workers = {
        "cpu": vm(availability_zone="none"),
        "gpu": vm("Standard_NC4as_T4_v3", **spot),
        "kept": vm(**spot, evictionPolicy="Deallocate"),
    }
    return spec_of("azure", cluster, provider, dict(auth), head or vm(), **workers)


class Subscription:
    """With a cluster named `lab` that a laptop has prepared."""

    def __init__(self, cloud, folder, stack):
        self.cloud, self.folder, self._stack, self._opened = cloud, folder, stack, 0
        self.launch_key = make_key(folder / "launch")
        secret = (folder / "launch").read_text()
        self.laptop = self.open(dataclasses.replace(file_of("lab"), launch_secret=secret))
        self.before = self.laptop.instances(), self.laptop.login_key(), self.laptop.shapes()
        self.changes_before = len(cloud.requests()) - len(cloud.requests("GET"))
        self.spec, self.key = self.laptop.prepare(self.launch_key)

    def libraries(self, who):
        self._opened += 1
        folder, environment = self.folder / f"machine-{self._opened}", self.cloud.environment(who)
        return libraries_on(self.cloud.host, folder, "azure", AZURE_VENV, environment)

    def open(self, spec, who=LAPTOP):
        return self._stack.enter_context(WatchedAccount(spec, self.libraries(who)))

    def listed(self, instance):
        return next(each for each in self.cloud.instances() if each.id == instance.id)


@pytest.fixture(scope="module")
def subscription(tmp_path_factory):
    require("ip", "nsenter", "openssl", "ssh-keygen")
    with Network() as network, AzureStandIn(network) as cloud, contextlib.ExitStack() as stack:
        yield Subscription(cloud, tmp_path_factory.mktemp("azure"), stack)


@pytest.fixture
def lab(subscription):
    """Each test ends by showing that nothing of a VM's is left."""
    yield subscription
    cloud, laptop = subscription.cloud, subscription.laptop
    cloud.release()
    cloud.allow(LAPTOP)
    cloud.sell_out()
    cloud.limit_spot_cores(None)
    laptop.stop(laptop.instances(), terminate=True)
    assert cloud.parts() == []


def test_looking_changes_nothing_and_works_before_there_is_a_resource_group(lab):
    instances, key, shapes = lab.before
    assert (instances, key, lab.changes_before) == ([], None, 0)
    assert shapes["head"] == InstanceShape("Standard_D2s_v3", False, 2, 8 * GIB, keeps_disk=True)
    assert shapes["gpu"] == InstanceShape("Standard_NC4as_T4_v3", True, 4, 28 * GIB, gpus=1)
    assert shapes["kept"].keeps_disk
    assert lab.laptop.login_key() == lab.key


def test_a_spot_vm_has_both_keys_and_no_identity_and_an_eviction_leaves_nothing(lab):
    started = lab.laptop.start("gpu-1", "first")
    listed = lab.listed(started)
    assert [lab.laptop.start("gpu-1", "second")] == lab.laptop.instances() == [started]
    assert started == Instance(
        *(listed.id, "gpu-1", "gpu", InstanceState.RUNNING, "first"),
        spot=True,
        private_ip=listed.private_ip,
        address=listed.public_ip,
    )
    assert listed.spot and not listed.has_role
    assert listed.public_key.splitlines() == [lab.spec.owner_key, lab.launch_key]
    assert (listed.tags["team"], listed.tags["ray-cluster-name"]) == ("vision", "nodeagent-lab")
    assert "Nodeagent-Cluster" not in listed.tags
    assert "PRIVATE KEY" not in json.dumps(lab.cloud.requests())

    lab.cloud.evict(started.id)
    assert lab.laptop.instances() == lab.cloud.parts() == []
    assert lab.laptop.start("gpu-1", "third").id != started.id


def test_a_deallocated_vm_is_started_again_for_its_own_host(lab):
    plain, spot, kept = (lab.laptop.start(host, "a") for host in ("cpu-1", "gpu-2", "kept-1"))
    lab.cloud.evict(kept.id)
    lab.laptop.stop([plain, spot])
    wanted = {plain.id: "stopped", kept.id: "stopped"}
    wait_for(lambda: {e.id: e.state for e in lab.laptop.instances()} == wanted, "the eviction", 60)
    assert lab.laptop.start("kept-2", "b").id != kept.id
    assert lab.laptop.start("kept-1", "c").id == kept.id
    assert [(each.state, each.launch) for each in lab.laptop.of("kept-1")] == [("running", "c")]


def test_a_quota_and_a_denial_are_quoted(lab):
    lab.cloud.limit_spot_cores(3)
    assert failure_of(lab.laptop.start, "gpu-3", "a") == (
        "cloud_quota",
        "Azure refused: QuotaExceeded: Operation could not be completed as it results in exceeding "
        "approved LowPriorityCores quota. Additional details - Location: westus2, Current Limit: "
        "3, Current Usage: 0, Additional Required: 4. Submit a request for Quota increase at the "
        "portal",
    )
    lab.cloud.deny(LAPTOP)
    code, message = failure_of(lab.laptop.start, "cpu-2", "a")
    assert code == "cloud_denied" and "AuthorizationFailed: The client 'laptop' does not" in message


def test_a_zone_without_capacity_leaves_nothing_and_the_next_is_tried(lab):
    lab.cloud.sell_out(*ZONES)
    assert failure_of(lab.laptop.start, "gpu-4", "a") == (
        "cloud_no_capacity",
        "Azure refused: ZonalAllocationFailed: Allocation failed. "
        "We do not have sufficient capacity for the requested VM size.",
    )
    assert lab.cloud.parts() == []
    lab.cloud.sell_out(ZONES[0])
    assert lab.laptop.start("gpu-4", "b").is_on
    assert len(lab.cloud.parts()) == 4


def test_a_deployment_that_outlives_its_launcher_is_neither_repeated_nor_leaked(lab):
    lab.cloud.hold()
    with ThreadPoolExecutor(1) as thread:
        lost = thread.submit(failure_of, lab.laptop.start, "gpu-5", "a")
        wait_for(lab.cloud.held, "the deployment")
        os.kill(lab.laptop.child_pid, signal.SIGKILL)
        lost.result()
    pending = lab.laptop.start("gpu-5", "b")
    assert (pending.state, pending.launch, lab.cloud.held()) == ("pending", "a", 1)
    lab.laptop.stop([])
    assert len(lab.cloud.parts()) == 2

    lab.cloud.sell_out(*ZONES)
    lab.cloud.release()
    assert [each.id for each in lab.laptop.instances()] == [pending.id]


def test_a_nic_and_an_address_whose_vm_was_never_made_are_deleted(lab):
    lab.cloud.hold()
    with ThreadPoolExecutor(1) as thread:
        failed = thread.submit(failure_of, lab.laptop.start, "cpu-3", "a")
        wait_for(lab.cloud.held, "the deployment")
        os.kill(lab.laptop.child_pid, signal.SIGKILL)
        failed.result()
    lab.cloud.arm.held.clear()
    lab.cloud.arm.of_kind("deployments")[-1]["properties"]["provisioningState"] = "Canceled"
    assert len(lab.cloud.parts()) == 2
    lab.laptop.stop([])
    assert lab.cloud.parts() == []


def test_the_head_launches_by_its_identity_and_keeps_it_through_another_up(lab, monkeypatch):
    monkeypatch.setattr(libraries, "HOST_FOLDER", lab.libraries(ROLE))
    with WatchedAccount(lab.spec, libraries.HOST_FOLDER) as head:
        standby = head.start("head-2", "a")
    assert lab.listed(standby).has_role and not lab.listed(standby).spot
    deployment = lab.cloud.requests("PUT")[-1]
    assert deployment["who"] == ROLE
    assert deployment["body"]["properties"]["parameters"]["zones"]["value"] == ZONES[:1]

    deletions = lab.cloud.requests("DELETE")
    again, _ = lab.open(file_of("lab", {"ssh_private_key": str(lab.key)})).prepare(lab.launch_key)
    assert json.loads(again.provider) == json.loads(lab.spec.provider)
    assert again.node_types == lab.spec.node_types
    assert lab.cloud.requests("DELETE") == deletions


def test_a_resource_group_keeps_its_owners_tags(lab):
    [group] = lab.cloud.arm.of_kind("resourcegroups")
    group["tags"] = {"cost-center": "12", "team": "speech"}
    tagged = file_of("tagged", provider=PROVIDER | {"tags": {"team": "vision"}})
    lab.open(tagged).prepare(lab.launch_key)
    [group] = lab.cloud.arm.of_kind("resourcegroups")
    assert group["tags"] == {"cost-center": "12", "team": "vision"}


def test_listing_often_stays_within_azures_limit_for_one_vm_and_shows_a_change(lab):
    def reads():
        path = f"/{started.id}/instanceView"
        return sum(each["path"].endswith(path) for each in lab.cloud.requests("GET"))

    started, began = lab.laptop.start("cpu-4", "a"), time.monotonic()
    before = reads()
    assert [lab.laptop.instances() for _ in range(5)] == [[started]] * 5
    assert reads() - before <= 1 + (time.monotonic() - began) / 15

    other = lab.open(lab.spec)
    lab.laptop.stop([started])
    assert [each.state for each in lab.laptop.instances()] == ["stopped"]
    other.start("cpu-4", "b")
    assert [each.state for each in lab.laptop.instances()] == ["running"]


def test_another_clusters_vm_in_the_group_is_neither_listed_nor_ended(lab):
    hidden = PROVIDER | {"use_internal_ips": True}
    other = lab.open(file_of("lab2", provider=hidden))
    other.prepare(lab.launch_key)
    theirs = other.start("cpu-1", "a")
    assert theirs.address == theirs.private_ip and lab.listed(theirs).public_ip is None
    assert lab.laptop.instances() == []
    assert failure_of(lab.laptop.stop, [theirs], True)[0] == "not_ours"
    other.stop([theirs], terminate=True)


@pytest.mark.parametrize(
    ("who", "change", "code", "words"),
    [
        (None, {}, "cloud_credentials", "No Azure subscription is known"),
        (None, {"provider": PROVIDER | {"subscription_id": "1"}}, "cloud_credentials", "az login"),
        (LAPTOP, {"head": vm("Standard_X")}, "bad_cloud_file", "westus2 has no vmSize Standard_X"),
        (LAPTOP, {"head": vm(diskSize=1)}, "cloud_error", "InvalidTemplate: The template param"),
    ],
)
def test_what_is_missing_is_named(lab, who, change, code, words):
    account = lab.open(file_of("wrong", **change), who)
    failure = failure_of(lambda: account.prepare(lab.launch_key) and account.start("head-1", "a"))
    assert failure[0] == code and words in failure[1]
