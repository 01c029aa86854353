"""Who gets through to Ray from a laptop's loopback, and what Ray is sent."""

import asyncio
import contextlib
import socket

import pytest

from nodeagent.errors import Refusal
from nodeagent.ray.cli.gateway import RayGateway

TOKEN = "7" * 64


class Ray:
    """A dashboard that, like one before 2.52, asks for nothing."""

    def __init__(self):
        self.heard, self.refusal = [], None
        self.gateway = RayGateway(TOKEN, self._connect, self._connect)

    @contextlib.asynccontextmanager
    async def _connect(self):
        if self.refusal:
            raise self.refusal
        async with _served(self._answer) as pair:
            yield pair

    async def _answer(self, reader, writer):
        self.heard.append((await reader.readuntil(b"\r\n\r\n")).decode())
        status = b"500 Error" if "authentication_mode" in self.heard[-1] else b"200 OK"
        writer.write(b"HTTP/1.1 %s\r\nContent-Length: 0\r\n\r\n" % status)
        writer.close()

    def ask(self, path, *headers):
        async def exchange():
            async with _served(self.gateway.carry_http) as (reader, writer):
                writer.write("\r\n".join([f"GET {path} HTTP/1.1", *headers, "", ""]).encode())
                return (await reader.read()).decode()

        return asyncio.run(exchange())


@contextlib.asynccontextmanager
async def _served(handler):
    ours, theirs = [await asyncio.open_connection(sock=end) for end in socket.socketpair()]
    serving = asyncio.create_task(handler(*theirs))
    with contextlib.closing(ours[1]):
        yield ours
    await serving


@pytest.mark.parametrize("path", ["/api/jobs/", "/static/main.js"])
def test_the_secret_is_swapped_for_the_token(path):
    ray = Ray()
    secret = ray.gateway.secret
    for reply in (
        ray.ask(path, f"Authorization: Bearer {secret}"),
        ray.ask(path, f"authorization: Bearer {TOKEN}"),
        ray.ask(f"/{secret}{path}", f"Referer: http://127.0.0.1/{secret}/", "Cookie: other=1"),
    ):
        assert reply.startswith("HTTP/1.1 200")
    sent = f"GET {path} HTTP/1.1\r\nauthorization: Bearer {TOKEN}\r\nconnection: close\r\n\r\n"
    assert ray.heard == [sent] * 3


def test_nothing_else_gets_through_though_ray_would_take_it():
    ray, earlier = Ray(), Ray().gateway.secret
    assert asyncio.run(ray.gateway.asks_for_token()) is False
    ray.heard.clear()
    for reply in (
        ray.ask("/api/jobs/"),
        ray.ask("/api/jobs/", f"Authorization: Bearer {earlier}"),
        ray.ask(f"/{earlier}/api/jobs/"),
        ray.ask("/api/jobs/", "Authorization: Bearer "),
    ):
        assert reply.startswith("HTTP/1.1 401") and "nodeagentctl ray env" in reply
    assert ray.ask(f"/{ray.gateway.secret}/api/authenticate").startswith("HTTP/1.1 403")
    assert f"location: /{ray.gateway.secret}/\r\n" in ray.ask(f"/{ray.gateway.secret}")
    assert not ray.heard


def test_a_cause_that_will_not_pass_is_told_at_once():
    ray = Ray()
    ray.refusal = Refusal("no_ray_cluster", "There is no Ray cluster here.")
    reply = ray.ask(f"/{ray.gateway.secret}/api/jobs/")
    assert reply.startswith("HTTP/1.1 502") and reply.endswith("There is no Ray cluster here.\n")
