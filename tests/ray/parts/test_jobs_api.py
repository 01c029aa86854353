"""A real HTTP client, the forwarder's hold on the Jobs API, and a head that is lost on cue."""

import asyncio
import contextlib
from socket import socketpair

import aiohttp
import pytest
from aiohttp import web

from nodeagent.forwarding.http_messages import HELD_BYTES
from nodeagent.ray.parts import jobs_api
from nodeagent.ray.parts.log_position import LogPosition

TOKEN = {"Authorization": "Bearer right"}
LOG = "".join(f"línea {number}\n" for number in range(30_000))


class Head:
    """Answers as Ray does. `faults` says what befalls the next requests of each kind."""

    def __init__(self):
        self.jobs, self.starts, self.is_up = {}, 0, True
        self.faults = {"submit": [], "tail": [], "status": []}
        self.app = web.Application(middlewares=[self.check_token], client_max_size=4 * HELD_BYTES)
        self.app.router.add_post("/api/jobs/", self.submit)
        self.app.router.add_get("/api/jobs/{job}", self.status)
        self.app.router.add_get("/api/jobs/{job}/logs/tail", self.tail)
        self.app.router.add_route("*", "/{rest:.*}", self.echo)

    @web.middleware
    async def check_token(self, request, handler):
        if request.headers.get("Authorization") != TOKEN["Authorization"]:
            return web.Response(status=401, text="no token")
        return await handler(request)

    def fault(self, kind):
        return self.faults[kind].pop(0) if self.faults[kind] else None

    async def submit(self, request):
        name, fault = (
            (await request.json()).get("submission_id") or self.starts,
            self.fault("submit"),
        )
        if fault == "starting":
            return web.Response(status=500, text="No available agent to submit job.")
        reply = web.json_response({"job_id": name, "submission_id": name})
        if name in self.jobs:
            reply = web.Response(status=500, text=f"Job with submission_id {name} already exists.")
        elif fault != "lost before":
            self.jobs[name], self.starts = "RUNNING", self.starts + 1
        if fault:
            request.transport.abort()
        return reply

    async def status(self, request):
        if self.fault("status"):
            request.transport.abort()
        status = self.jobs.get(request.match_info["job"])
        return web.json_response({"status": status}, status=200 if status else 404)

    async def tail(self, request):
        if request.match_info["job"] not in self.jobs:
            return web.Response(status=404, text="no such job")
        socket, (fault, end) = web.WebSocketResponse(), self.fault("tail") or (None, len(LOG))
        await socket.prepare(request)
        step = 70_000 if fault is None else 997
        for start in range(0, end, step):
            await socket.send_str(LOG[start : min(start + step, end)])
        if fault == "forgets":
            self.jobs.clear()
        elif fault != "closes":
            self.jobs["one"] = "SUCCEEDED"
        if fault in ("cut", "forgets"):
            request.transport.close()
        return socket

    async def echo(self, request):
        return web.Response(body=await request.read() or request.path.encode())


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(jobs_api, "ASK_AGAIN_AFTER", 0.001)

    async def serve(scenario):
        head = Head()
        runner = web.AppRunner(head.app)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()

        @contextlib.asynccontextmanager
        async def connect():
            if not head.is_up:
                raise ConnectionRefusedError
            reader, writer = await asyncio.open_connection(*runner.addresses[0])
            with contextlib.closing(writer):
                yield reader, writer

        async def carry(reader, writer):
            with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
                await jobs_api.carry_to_dashboard((reader, writer), connect)

        server = await asyncio.start_server(carry, "127.0.0.1", 0)
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        with contextlib.closing(server):
            async with aiohttp.ClientSession(url, headers=TOKEN) as client:
                await scenario(head, client)
        await runner.cleanup()

    return lambda scenario: asyncio.run(serve(scenario))


async def followed(client):
    async with client.ws_connect("/api/jobs/one/logs/tail", compress=15) as socket:
        await socket.ping(b"there?")
        text = "".join([message.data async for message in socket])
        assert socket.close_code == 1000
    return text


@pytest.mark.parametrize("named", [{}, {"submission_id": "a b/ü"}])
@pytest.mark.parametrize(
    "faults", [["lost before"], ["lost after"], ["starting", "lost after"] * 2]
)
def test_a_submission_whose_answer_is_lost_starts_one_job(run, named, faults):
    async def scenario(head, client):
        head.faults["submit"] = list(faults)
        reply = await client.post("/api/jobs/", json={"entrypoint": "true", **named})
        assert (reply.status, head.starts) == (200, 1)
        assert list(head.jobs) == [(await reply.json())["submission_id"]]
        assert named.get("submission_id") in (None, *head.jobs)

    run(scenario)


def test_an_id_that_was_taken_before_is_still_refused(run):
    async def scenario(head, client):
        head.jobs["one"], head.faults["submit"] = "RUNNING", ["lost after"]
        reply = await client.post("/api/jobs/", json={"entrypoint": "true", "submission_id": "one"})
        assert (reply.status, head.starts) == (500, 0)

    run(scenario)


def test_a_followed_log_loses_and_doubles_nothing_however_its_heads_end(run):
    async def scenario(head, client):
        head.jobs["one"], head.faults["status"] = "RUNNING", [None, None, "lost"]
        head.faults["tail"] = [("closes", 5000), ("closes", 100), ("ends", 9000), ("cut", 20_001)]
        assert await followed(client) == LOG

    run(scenario)


def test_a_log_whose_job_the_new_head_does_not_know_ends_with_a_note(run):
    async def scenario(head, client):
        head.jobs["one"], head.faults["tail"] = "RUNNING", [("forgets", 8)]
        note = "\n[nodeagent: Ray's head now answers 404 for this job]\n"
        assert await followed(client) == LOG[:8] + note

    run(scenario)


def test_it_is_ray_that_refuses_a_caller_without_the_token(run):
    async def scenario(head, client):
        head.jobs["one"], wrong = "RUNNING", {"Authorization": "Bearer wrong"}
        for path in ("/api/jobs/one", "/index.html"):
            assert (await client.get(path, headers=wrong)).status == 401
        assert (await client.post("/api/jobs/", json={"a": 1}, headers=wrong)).status == 401
        with pytest.raises(aiohttp.WSServerHandshakeError, match="401"):
            await client.ws_connect("/api/jobs/one/logs/tail", headers=wrong)

    run(scenario)


def test_other_requests_and_long_bodies_pass_as_they_are(run):
    async def scenario(head, client):
        assert await (await client.get("/api/jobsx")).text() == "/api/jobsx"
        for size in (1, HELD_BYTES, 3 * HELD_BYTES):
            reply = await client.put("/api/packages/gcs/a.zip", data=b"x" * size)
            assert await reply.read() == b"x" * size

    run(scenario)


def test_a_dashboard_that_stays_away_is_told_in_a_sentence(run, monkeypatch):
    monkeypatch.setattr(jobs_api, "HOLD_FOR", 0.01)

    async def scenario(head, client):
        head.is_up = False
        reply = await client.get("/api/version")
        assert (reply.status, "nodeagentctl ray status" in await reply.text()) == (503, True)

    run(scenario)


def test_a_gap_in_a_log_is_told_only_to_a_caller_who_lacks_that_part():
    gap = b"[nodeagent: the log up to byte 4 is only on a lost host]\n"
    for had, expected in ((b"01", [gap, b"4567"]), (b"012345", [b"", b"67"])):
        position = LogPosition()
        position.news_in(had)
        position.rewind()
        assert [position.news_in(message) for message in (gap, b"4567")] == expected


def test_a_jobs_own_line_that_looks_like_a_note_counts_as_its_log():
    position, lines = LogPosition(), [b"one\n", b"[nodeagent: x]\n", b"two\n"]
    assert [position.news_in(line) for line in lines] == lines
    position.rewind()
    assert position.news_in(b"".join(lines) + b"three\n") == b"three\n"


def test_a_head_that_takes_a_request_and_stays_silent_gives_a_503(monkeypatch):
    monkeypatch.setattr(jobs_api, "HOLD_FOR", 0.1)
    monkeypatch.setattr(jobs_api, "_ANSWERS_WITHIN", 0.1)

    async def ask():
        (caller, front), (paused, back) = socketpair(), socketpair()

        @contextlib.asynccontextmanager
        async def connect():
            head = await asyncio.open_connection(sock=back.dup())
            with contextlib.closing(head[1]):
                yield head

        with caller, paused, back:
            caller.sendall(b"GET /api/jobs/ HTTP/1.1\r\n\r\n")
            streams = await asyncio.open_connection(sock=front)
            with contextlib.closing(streams[1]):
                await jobs_api.carry_to_dashboard(streams, connect)
            return caller.recv(100)

    assert asyncio.run(ask()).startswith(b"HTTP/1.1 503")
