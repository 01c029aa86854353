"""moto's server, with the refusals and delays that EC2 has and moto lacks.

It runs on the Python of .venv-moto, and `MotoCloud` starts it: moto_server.py ADDRESS PORT SOCKET.
"""

import io
import itertools
import logging
import re
import sys
import threading
from ipaddress import ip_network
from multiprocessing.managers import BaseManager
from xml.sax.saxutils import escape

from moto.core import DEFAULT_ACCOUNT_ID as ACCOUNT
from moto.ec2.models import ec2_backends, elastic_network_interfaces, vpcs
from moto.iam.access_control import IAMPolicy, PermissionResult
from moto.iam.models import iam_backends
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug import Request, Response
from werkzeug.serving import make_server

PRIVATE, PUBLIC = "198.18.128.0/17", ip_network("198.19.128.0/17")
PRINCIPALS = {
    "laptop": f"arn:aws:iam::{ACCOUNT}:user/trainer",
    "role": f"arn:aws:sts::{ACCOUNT}:assumed-role/ray-autoscaler-v1/i-0123456789abcdef0",
}
LAUNCHES = ("RunInstances", "StartInstances")


def use_the_test_beds_addresses():
    """moto's own belong to somebody."""

    def create_default_vpc(backend):
        vpc = backend.create_vpc(cidr_block=PRIVATE, is_default=True)
        for zone in backend.describe_availability_zones():
            backend.create_default_subnet(zone.name)
        return vpc

    vpcs.VPCBackend.create_default_vpc = create_default_vpc
    numbers = itertools.count(1)
    elastic_network_interfaces.random_public_ip = lambda: str(PUBLIC[next(numbers)])


def error(status, code, message, service="ec2"):
    entry = f"<Error><Code>{code}</Code><Message>{escape(message)}</Message></Error>"
    if service == "ec2":
        body = f"<Response><Errors>{entry}</Errors><RequestID>0</RequestID></Response>"
    else:
        body = f"<ErrorResponse>{entry}</ErrorResponse>"
    return Response(body, status, mimetype="text/xml")


def denial(who, action, resource):
    return (
        f"User: {PRINCIPALS[who]} is not authorized to perform: {action} on resource: {resource} "
        f"because no identity-based policy allows the {action} action."
    )


def unauthorized(who, action, resource):
    message = (
        f"You are not authorized to perform this operation. {denial(who, action, resource)} "
        f"Encoded authorization failure message: {'JUmMphVKvdVL-B83WorEP2n5_lOkl7LJT5E' * 18}"
    )
    return error(403, "UnauthorizedOperation", message)


def may_pass(role):
    """Whether the role's policies let it launch another instance with that same role."""
    policies = [*role.policies.values(), *role.managed_policies.values()]
    verdicts = [IAMPolicy(each).is_action_permitted("iam:PassRole", role.arn) for each in policies]
    return PermissionResult.PERMITTED in verdicts


def all_instances():
    for backend in list(ec2_backends[ACCOUNT].values()):
        for reservation in backend.reservations.values():
            yield from reservation.instances


class Ec2:
    """A WSGI application. Tests call its other public methods through a socket."""

    def __init__(self):
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._changed = threading.Condition()  # moto is not made for threads
        self._denied, self._sold_out, self._requests = {}, None, []
        self._hold, self._held = None, 0

    def __call__(self, environ, start_response):
        request = Request(environ)
        environ["wsgi.input"] = io.BytesIO(request.get_data())
        form = request.form
        scope = re.search(r"Credential=(\w+)/\d+/([\w-]+)/(\w+)/", environ["HTTP_AUTHORIZATION"])
        who, region, service = scope[1].lower(), scope[2], scope[3]
        action = form.get("Action")
        with self._changed:
            self._wait_if_held(action, "request")
            response = self._refusal(who, region, service, form)
            if response is None:
                response = Response.from_app(self._moto, environ, buffered=True)
            self._requests.append(
                {"who": who, "from": request.remote_addr, "status": response.status_code}
                | form.to_dict()
            )
            if response.status_code == 200:
                self._wait_if_held(action, "answer")
        return response(environ, start_response)

    def _wait_if_held(self, action, what):
        if action in LAUNCHES and self._hold == what:
            self._held += 1
            self._changed.wait_for(lambda: self._held == 0)

    def _refusal(self, who, region, service, form):
        action = form.get("Action")
        if who not in PRINCIPALS:
            return error(401, "AuthFailure", "AWS was not able to validate the access credentials")
        if service == "iam" and (who == "role" or action in self._denied.get(who, ())):
            return error(403, "AccessDenied", denial(who, f"iam:{action}", "*"), service)
        if action in self._denied.get(who, ()):
            return unauthorized(who, f"ec2:{action}", f"arn:aws:ec2:{region}:{ACCOUNT}:instance/*")
        if action == "RunInstances":
            return self._launch_refusal(who, form)
        if action == "StopInstances":
            for instance in all_instances():
                if instance.id in form.values() and instance.lifecycle == "spot":
                    message = (
                        f"You can't stop the Spot Instance '{instance.id}' because it is "
                        "associated with a one-time Spot Instance request."
                    )
                    return error(400, "UnsupportedOperation", message)
        return None

    def _launch_refusal(self, who, form):
        wanted = form.get("IamInstanceProfile.Arn"), form.get("IamInstanceProfile.Name")
        if who == "role" and any(wanted):
            for profile in iam_backends[ACCOUNT]["aws"].instance_profiles.values():
                for role in profile.roles if {profile.arn, profile.name} & {*wanted} else ():
                    if not may_pass(role):
                        return unauthorized(who, "iam:PassRole", role.arn)
        is_spot = "InstanceMarketOptions.MarketType" in form
        if self._sold_out == "spot" and is_spot:
            message = "There is no Spot capacity available that matches your request."
        elif self._sold_out == form.get("InstanceType", ""):
            message = (
                f"We currently do not have sufficient {self._sold_out} capacity in the "
                "Availability Zone you requested."
            )
        else:
            return None
        return error(500, "InsufficientInstanceCapacity", message)

    # For tests

    def deny(self, who, actions):
        self._denied[who] = actions

    def sell_out(self, what):
        self._sold_out = what

    def hold(self, what):
        self._hold = what

    def held(self):
        return self._held

    def release(self):
        with self._changed:
            self._hold, self._held = None, 0
            self._changed.notify_all()

    def requests(self):
        with self._changed:
            return list(self._requests)

    def instances(self):
        with self._changed:
            return [self._describe(instance) for instance in all_instances()]

    def _describe(self, instance):
        key_pair = instance.ec2_backend.key_pairs.get(instance.key_name)
        return {
            "id": instance.id,
            "state": instance.state,
            "type": instance.instance_type,
            "image": instance.image_id,
            "spot": instance.lifecycle == "spot",
            "has_role": bool(instance.iam_instance_profile),
            "private_ip": instance.private_ip,
            "public_ip": instance.public_ip,
            "tags": {tag["key"]: tag["value"] for tag in instance.get_tags()},
            "user_data": instance.user_data.decode() if instance.user_data else "",
            "public_key": key_pair.public_key if key_pair else "",
        }

    def import_key_pair(self, region, name, public_key):
        with self._changed:
            ec2_backends[ACCOUNT][region].import_key_pair(name, public_key.encode(), {})

    def make_role(self, name):
        with self._changed:
            iam = iam_backends[ACCOUNT]["aws"]
            iam.create_role(name, "{}", "/", None, "", [], None)
            iam.create_instance_profile(name, "/", [name])

    def launch(self, region, image, tags):
        with self._changed:
            backend = ec2_backends[ACCOUNT][region]
            subnet = backend.get_default_subnets()[f"{region}a"]
            options = {"subnet_id": subnet.id, "is_instance_type_default": True}
            made = backend.run_instances(image, 1, None, [], tags={"instance": tags}, **options)
            return made.instances[0].id

    def terminate(self, instance_id):
        with self._changed:
            next(each for each in all_instances() if each.id == instance_id).terminate()


def main(address, port, socket_path):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    use_the_test_beds_addresses()
    ec2 = Ec2()
    web = make_server(address, int(port), ec2, threaded=True)
    threading.Thread(target=web.serve_forever, daemon=True).start()
    BaseManager.register("ec2", lambda: ec2)
    BaseManager(socket_path, b"").get_server().serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
