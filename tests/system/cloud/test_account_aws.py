"""CloudAccount, with Ray's real provider and boto3, against moto."""

import base64
import contextlib
import dataclasses
import email
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import TCPServer
from urllib.parse import parse_qsl

import pytest
import yaml

from nodeagent.cloud import account as account_module
from nodeagent.cloud import libraries
from nodeagent.cloud.records import Instance, InstanceShape, InstanceState
from tests.system.cloud.account_laptop import (
    WatchedAccount,
    failure_of,
    libraries_on,
    make_key,
    spec_of,
)
from tests.system.cloud.moto_cloud import IMAGE, LAPTOP, REGION, ROLE, MotoCloud
from tests.system.conftest import require
from tests.system.testbed import Network
from tests.waiting import wait_for

GIB = 2**30
SECRET = "wJalrXUtnFEMI-made-up"
PLAIN = {"InstanceType": "m5.xlarge", "ImageId": IMAGE}
SPOT = {"InstanceMarketOptions": {"MarketType": "spot"}}
PERSISTENT = {"SpotInstanceType": "persistent", "InstanceInterruptionBehavior": "stop"}
USER_TAGS = {"team": "vision", "nodeagent-cluster": "other", "ray-cluster-name": "lab"}
WORKERS = {
    "cpu": PLAIN
    | {
        "UserData": "#!/bin/sh\necho größe > /etc/motd\n",
        "TagSpecifications": [
            {
                "ResourceType": "instance",
                "Tags": [{"Key": key, "Value": value} for key, value in USER_TAGS.items()],
            }
        ],
    },
    "gpu": {
        "InstanceType": "g4dn.12xlarge",
        "ImageId": IMAGE,
        "InstanceMarketOptions": {"MarketType": "spot", "SpotOptions": PERSISTENT},
    },
}


class Lab:
    """One account in moto, and a cluster named `lab` that a laptop has prepared there."""

    def __init__(self, network, folder, stack):
        self.cloud, self.folder, self._stack, self._opened = MotoCloud(network), folder, stack, 0
        self.boto(
            "iam = boto3.client('iam'); name = 'ray-autoscaler-v1'\n"  # Or Ray sleeps for 30 s.
            "if not iam.list_instance_profiles()['InstanceProfiles']:\n"
            "    iam.create_instance_profile(InstanceProfileName=name)\n"
            "    iam.create_role(RoleName=name, AssumeRolePolicyDocument='{}')\n"
            "    iam.add_role_to_instance_profile(InstanceProfileName=name, RoleName=name)"
        )
        self.owner_key, self.launch_key = make_key(folder / "owner"), make_key(folder / "launch")
        self.launch_secret = (folder / "launch").read_text()
        self.laptop = self.open(
            dataclasses.replace(self.file("lab", **WORKERS), launch_secret=self.launch_secret),
            who=None,
        )
        self.spec, self.key = self.laptop.prepare(self.launch_key)

    def file(self, cluster, head=PLAIN, auth=None, provider=(), **workers):
        credentials = {"aws_access_key_id": LAPTOP.upper(), "aws_secret_access_key": SECRET}
        provider = {
            "region": REGION,
            "availability_zone": f"{REGION}a,{REGION}b",
            "aws_credentials": credentials,
            **dict(provider),
        }
        auth = {"ssh_private_key": str(self.folder / "owner")} if auth is None else auth
        return spec_of("aws", cluster, provider, auth, head, **workers)

    def libraries(self, who, **environment):
        self._opened += 1
        folder = self.folder / f"machine-{self._opened}"
        environment = self.cloud.environment(who) | environment
        return libraries_on(self.cloud.host, folder, "aws", ".venv-ray", environment)

    def open(self, spec, who=LAPTOP, **environment):
        return self._stack.enter_context(WatchedAccount(spec, self.libraries(who, **environment)))

    def boto(self, code):
        environment = self.cloud.environment() | {"AWS_DEFAULT_REGION": REGION}
        python = Path(__file__).parents[3] / ".venv-ray/bin/python"
        return self.cloud.host.run(python, "-c", f"import boto3\n{code}", env=environment).stdout

    def listed(self, instance):
        return next(each for each in self.cloud.instances() if each.id == instance.id)

    def launches(self, host):
        return [each for each in self.cloud.requests("RunInstances") if host in each.values()]


@pytest.fixture(scope="module")
def shared_lab(tmp_path_factory):
    require("ip", "nsenter", "ssh-keygen")
    with Network() as network, contextlib.ExitStack() as stack:
        yield Lab(network, tmp_path_factory.mktemp("lab"), stack)


@pytest.fixture
def lab(shared_lab):
    yield shared_lab
    shared_lab.cloud.release()
    shared_lab.cloud.allow(LAPTOP)
    shared_lab.cloud.sell_out(None)
    for each in shared_lab.cloud.instances():
        if each.state != "terminated":
            shared_lab.cloud.terminate(each.id)


def is_alive(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def test_shapes_are_what_the_cloud_says(lab):
    shapes = lab.laptop.shapes()
    assert shapes["head"] == InstanceShape("m5.xlarge", False, 4, 16 * GIB, keeps_disk=True)
    assert shapes["gpu"] == InstanceShape("g4dn.12xlarge", True, 48, 192 * GIB, 4, "T4", 16 * GIB)


def test_a_launch_carries_our_tags_and_both_keys_and_no_secret(lab):
    started = lab.laptop.start("cpu-1", "first")
    listed = lab.listed(started)
    assert lab.laptop.instances() == [
        Instance(
            *(listed.id, "cpu-1", "cpu", InstanceState.RUNNING, "first"),
            private_ip=listed.private_ip,
            address=listed.public_ip,
        )
    ]
    [request] = [each for each in lab.launches("cpu-1") if "first" in each.values()]
    assert {"nodeagent-cluster", "nodeagent-host", "nodeagent-launch"} < set(request.values())
    assert [listed.tags[key] for key in USER_TAGS] == ["vision", "lab", "nodeagent-lab"]
    assert not listed.has_role

    data = base64.b64decode(request["UserData"])
    theirs, ours, _ = email.message_from_bytes(data).get_payload()
    assert theirs.get_payload(decode=True).decode() == WORKERS["cpu"]["UserData"]
    keys = yaml.safe_load(ours.get_payload())["ssh_authorized_keys"]
    assert keys == [lab.owner_key, lab.launch_key]
    sent = json.dumps(lab.cloud.requests()) + data.decode()
    sent += Path(f"/proc/{lab.laptop.child_pid}/cmdline").read_text()
    assert not [each for each in (SECRET, "PRIVATE KEY") if each in sent]
    assert lab.spec.launch_secret == lab.launch_secret
    assert lab.key == lab.laptop.login_key() == lab.folder / "owner"


def test_a_host_gets_one_instance_however_often_it_is_started(lab):
    with ThreadPoolExecutor(4) as threads:
        started = list(threads.map(lab.laptop.start, ["cpu-2"] * 4, "abcd"))
    assert len({each.id for each in started}) == len(lab.cloud.instances("running")) == 1


def test_a_stopped_instance_serves_only_its_own_host(lab):
    kept, spot = lab.laptop.start("cpu-3", "a"), lab.laptop.start("gpu-1", "a")
    assert {it.id: it.keeps_disk for it in lab.laptop.instances()} == {
        kept.id: True,
        spot.id: False,
    }
    lab.laptop.stop([kept, spot])
    assert (lab.listed(kept).state, lab.listed(spot).state) == ("stopped", "terminated")
    assert [(each.id, each.state) for each in lab.laptop.instances()] == [(kept.id, "stopped")]

    assert lab.laptop.start("cpu-4", "b").id != kept.id
    assert lab.laptop.start("cpu-3", "c").id == kept.id
    assert [(each.state, each.launch) for each in lab.laptop.of("cpu-3")] == [("running", "c")]
    lab.laptop.stop([kept, spot], terminate=True)
    assert lab.listed(kept).state == "terminated"


def test_a_spot_request_is_never_persistent(lab):
    assert lab.laptop.start("gpu-2", "a").spot
    [request] = lab.launches("gpu-2")
    assert request["InstanceMarketOptions.SpotOptions.SpotInstanceType"] == "one-time"
    assert "gpu gets one-time spot requests" in lab.laptop.said[0]


def test_nothing_without_our_tags_is_listed_or_ended(lab):
    ours = lab.laptop.start("cpu-5", "a")
    tags = lab.listed(ours).tags
    strangers = [
        lab.cloud.launch_stranger({"ray-cluster-name": "lab", "ray-node-type": "worker"}),
        lab.cloud.launch_stranger(tags | {"nodeagent-cluster": "lab2"}),
    ]
    assert [each.id for each in lab.laptop.instances()] == [ours.id]
    for stranger in strangers:
        both = [ours, dataclasses.replace(ours, id=stranger)]
        code, message = failure_of(lab.laptop.stop, both, True)
        assert code == "not_ours" and stranger in message
    assert len(lab.cloud.instances("running")) == 3


def test_a_refusal_is_quoted_and_only_a_lack_of_capacity_tries_another_zone(lab):
    lab.cloud.deny(LAPTOP)
    code, message = failure_of(lab.laptop.start, "cpu-6", "a")
    assert code == "cloud_denied" and len(lab.launches("cpu-6")) == 1
    assert message.startswith("AWS refused RunInstances: UnauthorizedOperation: You are not auth")
    assert message.endswith("no identity-based policy allows the ec2:RunInstances action.")

    lab.cloud.allow(LAPTOP)
    lab.cloud.sell_out("spot")
    assert failure_of(lab.laptop.start, "gpu-3", "a") == (
        "cloud_no_capacity",
        "AWS refused RunInstances: InsufficientInstanceCapacity: "
        "There is no Spot capacity available that matches your request.",
    )
    failure_of(lab.laptop.start, "gpu-3", "a")
    tried = [(each["SubnetId"], each["ClientToken"]) for each in lab.launches("gpu-3")]
    assert len(set(tried)) == 2 and tried[:2] == tried[2:]


def test_the_head_launches_a_standby_with_its_role_and_a_rival_gives_way(lab, monkeypatch):
    monkeypatch.setattr(libraries, "HOST_FOLDER", lab.libraries(ROLE))
    assert SECRET not in lab.spec.for_hosts().provider
    with WatchedAccount(lab.spec, libraries.HOST_FOLDER) as head, ThreadPoolExecutor(2) as threads:
        standby = lab.listed(head.start("head-2", "a"))
        assert standby.has_role and not standby.spot
        assert [each["who"] for each in lab.launches("head-2")] == [ROLE]

        lab.cloud.hold("request")
        both = [threads.submit(each.start, "cpu-7", "a") for each in (head, lab.laptop)]
        wait_for(lambda: lab.cloud.held() == 2, "both launches")
        lab.cloud.release()
        ids = {each.result().id for each in both}
        assert ids == {each.id for each in head.of("cpu-7")} and len(ids) == 1


def test_a_launch_whose_answer_is_lost_with_the_child_is_found_again(lab):
    lab.cloud.hold("answer")
    with ThreadPoolExecutor(1) as thread:
        lost = thread.submit(failure_of, lab.laptop.start, "cpu-8", "a")
        wait_for(lab.cloud.held, "the launch")
        os.kill(lab.laptop.child_pid, signal.SIGKILL)
        assert "ended with status -9" in lost.result()[1]
    lab.cloud.release()
    assert [lab.laptop.start("cpu-8", "a").id] == [e.id for e in lab.cloud.instances("running")]


def test_an_outdated_stopped_instance_is_left_and_listed(lab):
    old = lab.laptop.start("cpu-9", "a")
    lab.laptop.stop([old])
    edited = lab.open(lab.file("lab", cpu=PLAIN, provider={"cache_stopped_nodes": False}))
    edited.prepare(lab.launch_key)
    new = edited.start("cpu-9", "b")
    assert {e.id: e.state for e in edited.instances()} == {old.id: "stopped", new.id: "running"}
    assert not any(it.keeps_disk for it in (edited.shapes()["cpu"], *edited.instances()))
    edited.stop([new])
    assert (lab.listed(old).state, lab.listed(new).state) == ("stopped", "terminated")


@pytest.mark.variant
def test_a_call_ends_at_its_deadline_and_at_close(lab, monkeypatch):
    account = lab.open(lab.spec)
    account.instances()
    frozen = account.child_pid
    os.kill(frozen, signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(account_module, "READ_SECONDS", 0.2)
        assert failure_of(account.instances)[0] == "cloud_timeout"
    wait_for(lambda: not is_alive(frozen), "the frozen child's end")

    lab.cloud.hold("answer")
    with ThreadPoolExecutor(1) as thread:
        cut = thread.submit(failure_of, account.start, "cpu-1", "b")
        wait_for(lab.cloud.held, "the launch", 60)
        account.close()
        assert cut.result()[0] == failure_of(account.instances)[0] == "cloud_closed"
    assert not is_alive(account.child_pid)


@pytest.mark.variant
def test_the_child_dies_with_its_parent(lab):
    folder = lab.libraries(LAPTOP)
    program = (
        "import pickle, sys; from nodeagent.cloud.account import CloudAccount\n"
        "CloudAccount(*pickle.load(sys.stdin.buffer)).start('cpu-1', 'c')"
    )
    lab.cloud.hold("answer")
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE) as parent:
        try:
            parent.stdin.write(pickle.dumps((lab.spec, folder)))
            parent.stdin.flush()
            wait_for(lab.cloud.held, "the launch", 60)
        finally:
            parent.kill()
    wait_for(lambda: not is_alive(int((folder / "pid").read_text())), "the child's end")


@pytest.mark.variant
def test_a_bare_file_gets_rays_key_pair(lab):
    account = lab.open(lab.file("bare", auth={}))
    assert account.login_key() is None and account.instances() == []
    spec, key = account.prepare(lab.launch_key)
    assert key == account.login_key() == account.folder / f".ssh/ray-autoscaler_{REGION}.pem"
    listed = lab.listed(account.start("head-1", "a"))
    assert spec.owner_key.split() == listed.public_key.split()[:2]


@pytest.mark.variant
def test_rays_role_may_pass_only_itself_and_only_where_there_are_standbys(lab):
    granted = lab.cloud.requests("PutRolePolicy")[0]
    assert json.loads(granted["PolicyDocument"])["Statement"] == [
        {
            "Effect": "Allow",
            "Action": "iam:PassRole",
            "Resource": "arn:aws:iam::123456789012:role/ray-autoscaler-v1",
            "Condition": {"StringEquals": {"iam:PassedToService": "ec2.amazonaws.com"}},
        }
    ]
    lab.cloud.deny(LAPTOP, ["PutRolePolicy"])
    account = lab.open(spec := lab.file("modest"))
    account.prepare(lab.launch_key)
    assert "iam:PassRole for itself, which could not be granted (AccessDenied)" in account.said[0]
    assert account.start("head-1", "a").is_on

    tried = lab.cloud.requests("PutRolePolicy")
    head = dataclasses.replace(spec.node_types[0], hosts=("head-1",))
    lab.open(dataclasses.replace(spec, node_types=(head,))).prepare(lab.launch_key)
    assert lab.cloud.requests("PutRolePolicy") == tried


@pytest.mark.variant
def test_a_launch_template_keeps_its_user_data_but_cannot_make_the_head_spot(lab):
    script = "#!/bin/sh\ntouch /from-template\n"
    data = PLAIN | SPOT | {"UserData": base64.b64encode(script.encode()).decode()}
    lab.boto(
        "boto3.client('ec2').create_launch_template("
        f"LaunchTemplateName='cheap', LaunchTemplateData={data})"
    )
    cheap = {"LaunchTemplate": {"LaunchTemplateName": "cheap"}}
    account = lab.open(lab.file("template", cheap=cheap))
    account.prepare(lab.launch_key)
    assert script in lab.listed(account.start("cheap-1", "a")).user_data
    code, message = failure_of(lab.open(lab.file("template", head=cheap)).shapes)
    assert code == "bad_cloud_file" and "launch template asks for spot" in message


@pytest.mark.variant
@pytest.mark.parametrize(
    ("change", "code", "words"),
    [
        ({"provider": {"aws_credentials": {}}}, "cloud_credentials", "Unable to locate cred"),
        ({"provider": {"region": ""}}, "bad_cloud_file", "`region` in `provider`"),
        ({"provider": {"availability_zone": "z"}}, "bad_cloud_file", "No usable subnets matching"),
        ({"auth": {"ssh_private_key": "/no/key"}}, "bad_cloud_file", "/no/key: No such file"),
        ({"head": PLAIN | {"InstanceTipe": 1}}, "bad_cloud_file", 'input: "InstanceTipe".'),
        ({"head": PLAIN | {"UserData": os.urandom(20000).hex()}}, "bad_cloud_file", "EC2 takes"),
    ],
)
def test_what_is_wrong_with_a_file_is_named(lab, change, code, words):
    account = lab.open(lab.file("wrong", **change), who=None)
    failure = failure_of(lambda: account.prepare(lab.launch_key) and account.start("head-1", "a"))
    assert failure[0] == code and words in failure[1]


@pytest.mark.variant
def test_refusals_that_ray_hides_and_a_dead_endpoint_are_named(lab):
    lab.cloud.deny(LAPTOP, ["GetInstanceProfile"])
    code, message = failure_of(lab.open(lab.file("denied")).prepare, lab.launch_key)
    assert code == "cloud_denied" and "GetInstanceProfile: AccessDenied: User: arn:" in message

    endpoint = f"http://{lab.cloud.host.address}:1"
    code, message = failure_of(lab.open(lab.spec, AWS_ENDPOINT_URL=endpoint).instances)
    assert code == "cloud_unreachable" and endpoint in message


class Front(BaseHTTPRequestHandler):
    """Passes requests on to moto, unless its server has a `canned` answer for the action."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        form = dict(parse_qsl(body.decode()))
        self.server.seen.append(form)
        if canned := self.server.canned.get(form["Action"]):
            status, data = canned.pop(0)
        else:
            with contextlib.closing(HTTPConnection(self.server.moto)) as moto:
                moto.request("POST", "/", body, self.headers)
                answer = moto.getresponse()
                status, data = answer.status, answer.read()
        self.send_response(status)
        self.end_headers()
        self.wfile.write(data)


@pytest.fixture
def front(lab):
    with lab.cloud.host.call(TCPServer, ("127.0.0.1", 0), Front) as server:
        server.moto, server.seen, server.canned = lab.cloud.endpoint.removeprefix("http://"), [], {}
        server.url = f"http://127.0.0.1:{server.server_address[1]}"
        lab.cloud.host.call(lambda: threading.Thread(target=server.serve_forever).start())
        yield server
        server.shutdown()


def images(*days):
    """Amazon's list, with the image `ami-DAY` for each of those days."""
    items = "".join(
        f"<item><imageId>ami-{day}</imageId><name>Base {day}</name>"
        f"<creationDate>2026-12-{day}T00:00:00.000Z</creationDate><blockDeviceMapping>"
        "<item><deviceName>/dev/sda1</deviceName><ebs><volumeSize>75</volumeSize></ebs></item>"
        "<item><deviceName>/dev/sdb</deviceName><virtualName>ephemeral0</virtualName></item>"
        "</blockDeviceMapping></item>"
        for day in days
    )
    answer = f"<DescribeImagesResponse><imagesSet>{items}</imagesSet></DescribeImagesResponse>"
    return 200, answer.encode()


def refusal(status, code, words="Its words."):
    error = f"<Error><Code>{code}</Code><Message>{words}</Message></Error>"
    return status, f"<Response><Errors>{error}</Errors></Response>".encode()


def test_a_file_without_an_image_gets_a_current_one_and_keeps_its_stopped_instances(lab, front):
    def prepared(*days):
        front.canned["DescribeImages"] = [images(*days)] * 2
        return account.prepare(lab.launch_key)[0]

    disk = {"DeviceName": "/dev/sda1", "Ebs": {"VolumeSize": 50}}
    head = {"InstanceType": "m5.xlarge", "BlockDeviceMappings": [disk]}
    arm = {"InstanceType": "g5g.xlarge", "ImageId": "latest_dlami"}
    file = lab.file("plain", head, arm=arm, named=PLAIN)
    account = lab.open(file, AWS_ENDPOINT_URL=front.url)
    first = prepared(11, 13, 12)
    asked = [each for each in front.seen if each["Action"] == "DescribeImages"]
    assert [(each["Owner.1"], each["Filter.1.Value.1"]) for each in asked] == [
        ("amazon", f"Deep Learning {kind} OSS Nvidia Driver GPU AMI (Ubuntu 22.04) *")
        for kind in ("Base", "ARM64 Base")
    ]
    assert account.said == [
        "head has no ImageId, so it gets ami-13, Base 13",
        "head gets a disk as large as that image, more than its VolumeSize",
        "arm has no ImageId, so it gets ami-13, Base 13",
    ]
    kept = account.start("head-1", "a")
    launch = lab.launches("head-1")[-1]
    assert (launch["ImageId"], launch["BlockDeviceMapping.1.Ebs.VolumeSize"]) == ("ami-13", "75")
    account.stop([kept])

    account._spec = file  # As the next `up` reads it, without the cost of another child.
    assert prepared(13, 14) == first
    account._spec = file
    assert prepared(14).node_types == first.node_types  # Amazon has withdrawn ours.
    assert account.start("head-1", "b").id == kept.id
    made = [lab.listed(account.start(host, "b")).image for host in ("arm-1", "named-1")]
    assert made == ["ami-14", IMAGE]


@pytest.mark.variant
@pytest.mark.parametrize(
    ("machine", "cause"),
    [("p3dn.24xlarge", "has no driver for the V100."), ("m5.large", f"22.04) *' in {REGION}.")],
)
def test_a_type_that_no_default_image_suits_is_refused_before_anything_is_made(lab, machine, cause):
    groups = lab.cloud.requests("CreateSecurityGroup")
    account = lab.open(lab.file("unsuited", old={"InstanceType": machine}))
    code, message = failure_of(account.prepare, lab.launch_key)
    assert code == "bad_cloud_file" and message.startswith("old needs an `ImageId`")
    assert message.endswith(cause) and lab.cloud.requests("CreateSecurityGroup") == groups


@pytest.mark.variant
def test_a_launch_waits_for_ec2_to_learn_of_rays_role_but_not_of_a_mistyped_one(lab, front):
    def unknown(name):
        words = (
            f"Value (arn:aws:iam::123456789012:instance-profile/{name}) for parameter "
            "iamInstanceProfile.arn is invalid. Invalid IAM Instance Profile ARN"
        )
        return refusal(400, "InvalidParameterValue", words)

    front.canned["RunInstances"] = [unknown("mistyped"), *[unknown("ray-autoscaler-v1")] * 2]
    account = lab.open(lab.spec, AWS_ENDPOINT_URL=front.url)
    assert "instance-profile/mistyped" in failure_of(account.start, "head-3", "a")[1]
    assert account.start("head-3", "b").is_on and not front.canned["RunInstances"]


@pytest.mark.variant
def test_throttling_a_late_listing_and_a_quota(lab, front):
    nothing = b"<DescribeInstancesResponse><reservationSet/></DescribeInstancesResponse>"
    front.canned = {
        "RunInstances": [refusal(503, "RequestLimitExceeded"), refusal(500, "InternalError")],
        "DescribeInstances": [(200, nothing)] * 4,
        "StopInstances": [refusal(400, "IncorrectInstanceState")],
    }
    account = lab.open(lab.spec, AWS_ENDPOINT_URL=front.url)
    made = account.start("cpu-1", "d")
    assert [account.start("cpu-1", "e")] == account.instances() == [made]
    assert not front.canned["DescribeInstances"]
    first, *again = [each for each in front.seen if each["Action"] == "RunInstances"]
    assert again == [first, first]
    account.stop([made])
    assert lab.listed(made).state == "stopped"

    for name in ("VcpuLimitExceeded", "MaxSpotInstanceCountExceeded"):
        front.canned["RunInstances"] = [refusal(400, name)]
        words = f"AWS refused RunInstances: {name}: Its words."
        assert failure_of(account.start, "gpu-1", "d") == ("cloud_quota", words)
    front.canned["RunInstances"] = [refusal(400, f"Bad{SECRET}{'!' * 5000}")]
    _, message = failure_of(account.start, "gpu-1", "d")
    assert "Bad[secret]!" in message and len(message) == 800


@pytest.mark.variant
def test_a_key_with_a_passphrase_needs_its_public_half(lab, tmp_path):
    public = make_key(tmp_path / "key", "a passphrase")
    account = lab.open(lab.file("locked", auth={"ssh_private_key": str(tmp_path / "key")}))
    (tmp_path / "key.pub").rename(tmp_path / "away")
    assert "its public half must be in" in failure_of(account.prepare, lab.launch_key)[1]
    (tmp_path / "away").rename(tmp_path / "key.pub")
    assert account.prepare(lab.launch_key)[0].owner_key == public
