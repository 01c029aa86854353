"""`dashboard`: a browser's proxy to the agent's socket, on loopback, read-only, behind a token.

It runs as the user, so the agent gives the page that user's rights and no more. The token is never
a cookie, which a browser would also send to every other port on this host.

The page itself holds nothing of the cluster. So it is served with any token, and from a copy while
the agent is away, and it is the page that says what is wrong.
"""

import contextlib
import json
import re
import secrets
import socket
import socketserver
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qs

import click

from nodeagent.client.connection import AgentConnection, AgentGone, route
from nodeagent.ctl.screen import remark, say
from nodeagent.errors import Refusal
from nodeagent.frames import NEXT_HEADER, PARTIAL_HEADER, TIME_HEADER

USUAL_PORT = 7848
MAX_CONNECTIONS = 64
SILENCE_SECONDS = 10.0
PAGE_WITHIN = 2.0
ANSWER_WITHIN = 15.0
_FOR_THE_PAGE = re.compile(
    r"/v1/(status|events|jobs|usage(/series)?|nodes/[\w.%-]+|jobs/\w[\w.-]*(/logs|/tasks|/grid)?)"
    r"(\?[\w=&%+.*-]*)?",
    re.ASCII,
)
_OLD_TOKEN = (
    "This address has no token, or that of an earlier `nodeagentctl dashboard`. "
    "Open the one that it printed last, and this tab will follow."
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
    page = _fetch_page(client, ANSWER_WITHIN)
    with _listen(client, page, [USUAL_PORT, 0] if port is None else [port]) as proxy:
        port = proxy.server_address[1]
        say(f"http://127.0.0.1:{port}/?token={proxy.token}")
        tunnel = f"ssh -NL {port}:127.0.0.1:{port} {socket.gethostname()}"
        hint = "" if client.is_remote else f" From another machine, first run `{tunnel}`."
        remark(f"Open that in a browser.{hint}")
        remark("Ctrl-C closes it.")
        proxy.serve_forever()


@dataclass(frozen=True, slots=True)
class _Page:
    headers: Message
    html: bytes


def _fetch_page(client: AgentConnection, timeout: float) -> _Page:
    with client.open("GET", route("dashboard"), timeout=timeout) as response:
        return _Page(response.headers, response.read())


class DashboardProxy(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, client: AgentConnection, page: _Page, port: int) -> None:
        self.client, self.page, self.token = client, page, secrets.token_urlsafe(24)
        self._slots = threading.Semaphore(MAX_CONNECTIONS)
        super().__init__(("127.0.0.1", port), _RequestHandler)

    def process_request(self, request: Any, client_address: Any) -> None:
        self._slots.acquire()
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        super().shutdown_request(request)
        self._slots.release()


def _listen(client: AgentConnection, page: _Page, ports: Sequence[int]) -> DashboardProxy:
    """On the first of `ports` that is free."""
    for port in ports:
        try:
            return DashboardProxy(client, page, port)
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
            self._send_page(parse_qs(query).get("token", [""])[0])
        elif not self._is_token(self.headers.get("Authorization", "").removeprefix("Bearer ")):
            self._refuse(403, Refusal("old_token", _OLD_TOKEN))
        elif not _FOR_THE_PAGE.fullmatch(self.path):
            self._refuse(404, Refusal("not_found", "The dashboard has no such route."))
        else:
            self._relay(self.path)

    def _is_token(self, offered: str) -> bool:
        return secrets.compare_digest(offered.encode(), self.server.token.encode())

    def _send_page(self, token: str) -> None:
        if self._is_token(token):
            with contextlib.suppress(Refusal):  # An agent that was upgraded has a newer one.
                self.server.page = _fetch_page(self.server.client, PAGE_WITHIN)
        page = self.server.page
        self._begin(200 if self._is_token(token) else 403, page.headers)
        self.wfile.write(page.html)

    def _relay(self, target: str) -> None:
        begun = False
        try:
            with self.server.client.open("GET", target, timeout=ANSWER_WITHIN) as response:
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
        for name in (NEXT_HEADER, PARTIAL_HEADER, TIME_HEADER):
            if name in own:
                self.send_header(name, own[name])
        self.end_headers()

    def _refuse(self, status: int, refusal: Refusal) -> None:
        self._begin(status, Message())
        error = {"code": refusal.code, "message": refusal.message}
        self.wfile.write(json.dumps({"error": error}).encode())
