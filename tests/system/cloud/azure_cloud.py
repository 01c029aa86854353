"""The stand-in for Azure, served to its real SDK on a host of a test network."""

import json
import os
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.system.cloud.azure_arm import ResourceManager, kind_of
from tests.system.cloud.moto_cloud import LAPTOP, ROLE
from tests.system.testbed import kernel

AZURE_VENV = Path(__file__).parents[3] / ".venv-azure"
SUBSCRIPTION = "00000000-0000-0000-0000-000000000001"
_PORT = 8443
_AZ = f"""#!/bin/sh
case "$*" in
'account show '*) echo {SUBSCRIPTION} ;;
'account get-access-token '*) echo '{{"accessToken": "{LAPTOP}", "expires_on": 4102444800}}' ;;
*) exit 2 ;;
esac
"""


class AzureStandIn:
    """A context manager, used as MotoCloud is. A laptop logs in with `az`, and a VM by identity.

    A client on a disk of its own needs `files` written there.
    """

    def __init__(self, network):
        assert AZURE_VENV.exists(), "run `make .venv-azure/has-azure`"
        self.host, self.arm = network.add_host("arm"), ResourceManager()
        self.endpoint = f"https://{self.host.address}:{_PORT}"
        self._certificate, key = self.host.folder / "arm.pem", self.host.folder / "arm.key"
        kernel.run(
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=arm"),
            *("-addext", f"subjectAltName=IP:{self.host.address}"),
            *("-keyout", key, "-out", self._certificate),
        )
        self._az = self.host.folder / "azure-cli/az"
        self._az.parent.mkdir()
        self._az.write_text(_AZ)
        self._az.chmod(0o755)
        self.files = {str(self._certificate): self._certificate.read_text()}

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self._certificate, key)
        self._server = self.host.call(_Server, (self.host.address, _PORT), _Handler)
        self._server.socket = context.wrap_socket(
            self._server.socket, server_side=True, do_handshake_on_connect=False
        )
        self._server.cloud = self

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()

    def environment(self, who=LAPTOP):
        """The SDK asks IDENTITY_ENDPOINT in place of the metadata service, so it is always set."""
        variables = {
            "AZURE_RESOURCE_MANAGER_URL": self.endpoint,
            "REQUESTS_CA_BUNDLE": str(self._certificate),
            "IDENTITY_ENDPOINT": f"{self.endpoint}/identity",
            "IDENTITY_HEADER": ROLE if who == ROLE else "none",
        }
        if who == LAPTOP:
            variables["PATH"] = f"{self._az.parent}:{os.environ['PATH']}"
        return variables

    # What it knows

    def instances(self, state=None):
        """Without `state`, every VM that was ever made. `image` is its imageId or imageOffer."""
        with self.arm.lock:
            return [each for each in self.arm.ever.values() if state in (None, each.state)]

    def parts(self):
        """The names of the VMs, disks, NICs and public addresses that exist."""
        kinds = ("virtualmachines", "disks", "networkinterfaces", "publicipaddresses")
        with self.arm.lock:
            return [e["name"] for key, e in self.arm.resources.items() if kind_of(key) in kinds]

    def requests(self, method=None):
        """Each one's `who`, `method`, `path` and `body`."""
        with self.arm.lock:
            return [each for each in self.arm.requests if method in (None, each["method"])]

    # What goes wrong

    def deny(self, who):
        self.arm.denied.add(who)

    def allow(self, who):
        self.arm.denied.discard(who)

    def limit_spot_cores(self, cores):
        self.arm.spot_cores = cores

    def sell_out(self, *zones):
        """No spot capacity in those."""
        self.arm.sold_out = zones

    def hold(self):
        """Until `release`, a VM's deployment stays under way."""
        self.arm.held = []

    def held(self):
        return len(self.arm.held)

    def release(self):
        with self.arm.lock:
            self.arm.release()

    def evict(self, name):
        with self.arm.lock:
            self.arm.evict(name)


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def server_bind(self):
        self.socket.bind(self.server_address)  # Its own also asks DNS for a name.


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        url, cloud = urlsplit(self.path), self.server.cloud
        path = "/" + unquote(url.path).strip("/")
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        if path == "/identity":
            token = {"access_token": ROLE, "expires_on": int(time.time()) + 86400}
            # As on a VM that has several identities.
            is_known = self.headers["X-IDENTITY-HEADER"] == ROLE and "mi_res_id=" in url.query
            status, answer = (200, token) if is_known else (400, {"message": "Identity not found"})
            data = json.dumps(answer).encode()
        else:
            who = self.headers["Authorization"].removeprefix("Bearer ")
            with cloud.arm.lock:
                request = (self.command, path, dict(parse_qsl(url.query)), body)
                status, answer = cloud.arm.answer(who, *request)
                data = b"" if answer is None else json.dumps(answer).encode()
        self.send_response(status)
        if status == 201:
            self.send_header("Azure-AsyncOperation", f"{cloud.endpoint}{path}/status")
        self.send_header("retry-after-ms", "50")
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_PUT = do_POST = do_PATCH = do_DELETE = answer

    def log_message(self, *arguments):
        pass
