"""EC2 and IAM from moto, on a host of a test network, which has no route out."""

import contextlib
from dataclasses import dataclass
from multiprocessing.managers import BaseManager
from pathlib import Path

from tests.waiting import wait_for

ROOT = Path(__file__).parents[3]
MOTO_PYTHON = ROOT / ".venv-moto/bin/python"
LAPTOP, ROLE = "laptop", "role"
REGION = "us-west-2"
IMAGE, BARE_IMAGE = "ami-0123456789abcdef0", "ami-0fedcba9876543210"
"""Where instances boot, the first has the package."""
_PORT = 5000


@dataclass(frozen=True)
class Listed:
    """An instance as the cloud itself knows it, whatever its tags."""

    id: str
    state: str
    """running, stopped or terminated"""
    type: str
    image: str
    spot: bool
    has_role: bool
    private_ip: str
    public_ip: str | None
    tags: dict
    user_data: str
    public_key: str
    """Of its key pair."""


class _Controls(BaseManager):
    pass


_Controls.register("ec2")


class MotoCloud:
    """It ends with the network. Clients run on any host there, with `environment()`.

    As in EC2, the role may not use IAM, and passes itself on only if its policies allow that.
    """

    def __init__(self, network):
        assert MOTO_PYTHON.exists(), "run `make .venv-moto/has-moto`"
        self.host = network.add_host("ec2")
        self.endpoint = f"http://{self.host.address}:{_PORT}"
        socket = self.host.folder / "controls.sock"
        server = self.host.spawn(
            *(MOTO_PYTHON, "-P", Path(__file__).with_name("moto_server.py")),
            *(self.host.address, _PORT, socket),
            log="moto",
            env={
                "AWS_EC2_METADATA_DISABLED": "true",
                "MOTO_EC2_LOAD_DEFAULT_AMIS": "false",
                "MOTO_IAM_LOAD_MANAGED_POLICIES": "true",
            },
        )
        controls = _Controls(str(socket), b"")

        def connected():
            assert server.poll() is None, (self.host.folder / "moto.log").read_text()
            with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
                controls.connect()
                return True

        wait_for(connected, "moto to start", 120)
        self._ec2 = controls.ec2()
        self._ec2._close.cancel()  # It would say goodbye to a server that is long gone.

    def environment(self, who=LAPTOP):
        """Made-up credentials. Without `who`, there are none."""
        variables = {"AWS_ENDPOINT_URL": self.endpoint, "AWS_EC2_METADATA_DISABLED": "true"}
        if who:
            variables |= {"AWS_ACCESS_KEY_ID": who.upper(), "AWS_SECRET_ACCESS_KEY": "made-up"}
        return variables

    # What it knows

    def instances(self, state=None):
        """Without `state`, every one that was ever launched, oldest first."""
        listed = [Listed(**each) for each in self._ec2.instances()]
        return [each for each in listed if state in (None, each.state)]

    def requests(self, action=None):
        """Each one's parameters, with `who`, `from` and the answer's `status`."""
        return [each for each in self._ec2.requests() if action in (None, each.get("Action"))]

    # What goes wrong

    def deny(self, who, actions=("RunInstances", "StartInstances")):
        self._ec2.deny(who, actions)

    def allow(self, who):
        self._ec2.deny(who, ())

    def sell_out(self, what):
        """No capacity for "spot", or for one instance type. None ends that."""
        self._ec2.sell_out(what)

    def hold(self, what="answer"):
        """Until `release`, a launch is made but not answered. A held "request" is made late."""
        self._ec2.hold(what)

    def held(self):
        """How many launches wait."""
        return self._ec2.held()

    def release(self):
        self._ec2.release()

    # What others do

    def terminate(self, instance_id):
        self._ec2.terminate(instance_id)

    def launch_stranger(self, tags):
        return self._ec2.launch(REGION, "ami-0aaaaaaaaaaaaaaaa", tags)

    def import_key_pair(self, name, public_key):
        self._ec2.import_key_pair(REGION, name, public_key)

    def make_rays_role(self):
        """As an earlier `ray up` would have. Ray sleeps for 30 s when it makes that itself."""
        self._ec2.make_role("ray-autoscaler-v1")
