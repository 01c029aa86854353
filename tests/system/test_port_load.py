"""The leader's cluster port under strangers that idle, stall, replay or send nonsense."""

import contextlib
import random
import socket
import ssl
from pathlib import Path

from nodeagent.client.connection import route
from nodeagent.net import handshake
from nodeagent.net.address import Address
from nodeagent.net.certificates import make_contexts
from nodeagent.net.connection import MAX_FRAME, MAX_HELLO
from nodeagent.net.datagrams import Sealer
from nodeagent.net.echo import MARK
from nodeagent.net.keys import KeyRing
from nodeagent.net.token import JoinToken
from tests.agents.rig import lines_of
from tests.system.test_api_load import descriptors, favour, peak_mib  # noqa: F401 - a fixture
from tests.waiting import wait_for

MAX_GROWTH_MIB = 64


class Callers(contextlib.ExitStack):
    def __init__(self, address):
        super().__init__()
        self._address = address

    def open(self, data=b""):
        caller = self.enter_context(socket.socket())
        caller.settimeout(60)
        caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        caller.connect((self._address.host, self._address.port))
        with contextlib.suppress(ConnectionError):
            caller.sendall(data)
        return caller


class Session:
    """A TLS client that trusts any server, and keeps a recording of what it sent."""

    def __init__(self, caller, keys):
        context = make_contexts(keys).dialling
        context.verify_mode = ssl.CERT_NONE
        self.flights = []
        self._caller, self._in, self._out = caller, ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._in, self._out)
        self._complete(self._tls.do_handshake)

    def ask(self, data):
        """What the agent says next, which is nothing if it hangs up."""
        self._tls.write(data)
        try:
            return self._complete(lambda: self._tls.read(65536))
        except (ssl.SSLError, ConnectionError):
            return b""

    def _complete(self, step):
        while True:
            with contextlib.suppress(ssl.SSLWantReadError):
                return step()
            if self._out.pending:
                self.flights.append(self._out.read())
                self._caller.sendall(self.flights[-1])
            data = self._caller.recv(65536)
            self._in.write(data) if data else self._in.write_eof()


def length(count):
    return count.to_bytes(4, "big")


def framed(body):
    return length(len(body)) + body


def await_hang_up(caller):
    with contextlib.suppress(ConnectionError):
        while caller.recv(65536):
            pass


def send_bad_datagrams(address, token, noise):
    """An echo is answered if it gets in, and answers keep their order."""
    member = Sealer(token.cluster_id, KeyRing((token.key,)))
    outsiders = [
        Sealer(token.cluster_id, KeyRing.generate()),
        Sealer("another", KeyRing((token.key,))),
    ]
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.settimeout(60)
        udp.connect((address.host, address.port))

        def echo():
            nonce = noise.randbytes(8)
            udp.send(sent := member.seal(address, MARK + b"?" + nonce))
            while (opened := member.open(udp.recv(2000), address)).answer:
                udp.send(opened.answer[1])
            assert opened.payload == MARK + b"!" + nonce
            return sent

        echo()
        recorded = echo()
        # In rounds that fit the socket's buffer, so that the agent reads every one.
        for _ in range(200):
            udp.send(recorded + bytes(noise.choice([1, 1200, 20_000])))
            for _ in range(5):
                udp.send(recorded)
                udp.send(recorded[: noise.randrange(len(recorded))])
                udp.send(noise.randbytes(noise.randrange(1300)))
                udp.send(b"\x01" + noise.randbytes(200))
                udp.send(noise.choice(outsiders).seal(address, MARK + b"?" + bytes(8)))
            echo()


def test_no_stranger_gets_in_exhausts_the_leader_or_causes_an_election(cluster):
    leader, other, _ = cluster.form(3)
    favour(leader)
    address, noise = Address.parse(leader.bind), random.Random(1)
    token = JoinToken.parse(leader.client.get(route("token"))["token"])
    keys, version = KeyRing((token.key,)), handshake.WIRE_VERSION
    hello = framed(
        handshake.HELLO.encode(handshake.Hello(version, version, token.cluster_id, "guest", b"1"))
    )
    head, memory = leader.status()["head"], peak_mib(leader)
    logged = {agent: len(lines_of(agent.log)) for agent in cluster}

    def open_descriptors():
        return len(list(Path(f"/proc/{leader.process.pid}/fd").iterdir()))

    def still_serves():
        """A log that is read on another host takes a new connection to this port."""
        assert other.output(job) == "here\n"
        assert open_descriptors() < handshake.MAX_STRANGERS + 100
        assert peak_mib(leader) - memory < MAX_GROWTH_MIB

    job = leader.submit("echo here", node=leader.name)
    leader.await_state(job, "succeeded")
    send_bad_datagrams(address, token, noise)

    with Callers(address) as callers:
        member = Session(callers.open(), keys)
        assert handshake.HELLO.decode(member.ask(hello)[4:]).accepted
        opening, recording = member.flights[0], b"".join(member.flights)
        nonsense = b"".join(framed(noise.randbytes(noise.randrange(200))) for _ in range(500))
        assert member.ask(nonsense + length(MAX_FRAME + 1)) == b""
        for first in (length(MAX_HELLO + 1), framed(hello[4:-1]), framed(noise.randbytes(99))):
            assert Session(callers.open(), keys).ask(first) == b""
        for _ in range(20):
            assert Session(callers.open(), KeyRing.generate()).ask(hello) == b""
            await_hang_up(callers.open(recording))
            await_hang_up(callers.open(noise.randbytes(200_000)))
            cut = callers.open(recording[: noise.randrange(len(recording))])
            cut.shutdown(socket.SHUT_WR)
            await_hang_up(cut)
        still_serves()

    with Callers(address) as callers:
        # A handshake message that claims to be long, and stops just short of its end.
        long = b"\x01\x01\xff\x00" + bytes(7 * 16_000)
        pieces = (long[at : at + 16_000] for at in range(0, len(long), 16_000))
        bulky = b"".join(b"\x16\x03\x01" + len(it).to_bytes(2, "big") + it for it in pieces)
        for data, count in ((b"", 2000), (opening[:50], 500), (bulky, 400), (opening, 600)):
            crowd = [callers.open(data) for _ in range(count)]
            await_hang_up(crowd[-handshake.MAX_STRANGERS - 1])
            still_serves()

        # The oldest strangers end their handshakes all at once, which is the most work in a turn.
        crowd = [callers.open(opening[:-1]) for _ in range(handshake.MAX_STRANGERS)]
        other.output(job)
        for caller in crowd:
            with contextlib.suppress(ConnectionError):
                caller.send(opening[-1:])
        still_serves()
    wait_for(lambda: open_descriptors() < 100, "the strangers' descriptors to be closed")

    for agent in cluster:
        status = agent.status()
        assert (status["leader"], status["head"]["epoch"]) == (leader.name, head["epoch"])
        assert [node["state"] for node in status["nodes"]] == ["alive"] * 3
        news = lines_of(agent.log)[logged[agent] :]
        assert len(news) < 15 and not [line for line in news if "leader" in line], news
