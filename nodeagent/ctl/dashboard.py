"""`dashboard`: a browser's proxy to the agent's socket, on loopback, read-only, behind a token.

It runs as the user, so the agent gives the page that user's rights and no more. The token is never
a cookie, which a browser would also send to every other port on this host.
"""

import contextlib
import json
import re
import secrets
import socket
import socketserver
import threading
from collections.abc import Sequence
from email.message import Message
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qs

import click

from nodeagent.client.connection import AgentConnection, AgentGone, route
from nodeagent.ctl.screen import remark, say
from nodeagent.errors import Refusal

USUAL_PORT = 7848
MAX_CONNECTIONS = 64
SILENCE_SECONDS = 10.0
_FOR_THE_PAGE = re.compile(
    r"/v1/(status|events|jobs|nodes/[\w.%-]+|jobs/\w+(/logs)?)(\?[\w=&]*)?", re.ASCII
)
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'",
    "Content-Type": "application/json",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


@click.command()
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="PORT",
    help=f"Where to listen on 127.0.0.1. The default is {USUAL_PORT}, or any if that is taken.",
)
@click.pass_obj
def dashboard(client: AgentConnection, port: int | None) -> None:
    """Print the address of a live page of the cluster, and serve it until Ctrl-C.

    The page shows what you may see with other commands, and changes nothing.
    """
    with client.open("GET", route("dashboard")):
        pass
    with _listen(client, [USUAL_PORT, 0] if port is None else [port]) as proxy:
        port = proxy.server_address[1]
        say(f"http://127.0.0.1:{port}/?token={proxy.token}")
        tunnel = f"ssh -NL {port}:127.0.0.1:{port} {socket.gethostname()}"
        remark(f"Open that in a browser. From another machine, first run `{tunnel}`.")
        remark("Ctrl-C closes it.")
        proxy.serve_forever()


class DashboardProxy(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, client: AgentConnection, port: int) -> None:
        self.client, self.token = client, secrets.token_urlsafe(24)
        self._slots = threading.Semaphore(MAX_CONNECTIONS)
        super().__init__(("127.0.0.1", port), _RequestHandler)

    def process_request(self, request: Any, client_address: Any) -> None:
        self._slots.acquire()
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        super().shutdown_request(request)
        self._slots.release()


def _listen(client: AgentConnection, ports: Sequence[int]) -> DashboardProxy:
    """On the first of `ports` that is free."""
    for port in ports:
        try:
            return DashboardProxy(client, port)
        except OSError as error:
            cause = error.strerror
    raise Refusal("port_in_use", f"Cannot listen on 127.0.0.1:{port} ({cause}); try --port 0.")


class _RequestHandler(BaseHTTPRequestHandler):
    server: DashboardProxy
    timeout = SILENCE_SECONDS

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # The browser has gone.
            super().handle()

    def log_message(self, *_: object) -> None:
        """A request's line may hold the token."""

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if path == "/":
            target, offered = route("dashboard"), parse_qs(query).get("token", [""])[0]
        else:
            target = self.path
            offered = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if not secrets.compare_digest(offered.encode(), self.server.token.encode()):
            message = "The token is wrong; open the address that `nodeagentctl dashboard` printed."
            self._refuse(403, Refusal("forbidden", message))
        elif path != "/" and not _FOR_THE_PAGE.fullmatch(target):
            self._refuse(404, Refusal("not_found", "The dashboard has no such route."))
        else:
            self._relay(target)

    def _relay(self, target: str) -> None:
        begun = False
        try:
            with self.server.client.open("GET", target) as response:
                self._begin(200, response.headers)
                begun = True
                while data := response.read1(64 * 1024):
                    self.wfile.write(data)
        except Refusal as refusal:
            if not begun:
                self._refuse(502 if isinstance(refusal, AgentGone) else 409, refusal)

    def _begin(self, status: int, own: Message) -> None:
        self.send_response(status)
        for name, value in _HEADERS.items():
            self.send_header(name, own.get(name, value))
        self.end_headers()

    def _refuse(self, status: int, refusal: Refusal) -> None:
        self._begin(status, Message())
        error = {"code": refusal.code, "message": refusal.message}
        self.wfile.write(json.dumps({"error": error}).encode())
