"""Steady requests to `model_server.py`. Nothing is ever sent again, so every failure shows."""

import http.client
import threading
import time
import uuid
from dataclasses import dataclass

from tests.waiting import wait_for


@dataclass
class Call:
    id: str
    sent_at: float
    ended_at: float = 0.0
    version: str | None = None
    host: str | None = None
    copy: tuple = ()
    error: str | None = None


def call(connection, seconds=0.0, headers=None):
    made = Call(f"{seconds}s-{uuid.uuid4().hex}", time.monotonic())
    try:
        connection.request("GET", f"/{seconds}/{made.id}", headers=headers or {})
        answer = connection.getresponse()
        body = answer.read().decode()
        if answer.status == 200:
            made.version, made.host, *_ = made.copy = tuple(body.split())
        else:
            made.error = f"{answer.status} {body}"
    except (OSError, http.client.HTTPException) as error:
        made.error = repr(error)
        connection.close()
    made.ended_at = time.monotonic()
    return made


def get(caller, host, port, seconds=0.0):
    def once():
        connection = http.client.HTTPConnection(host.address, port, timeout=90)
        return call(connection, seconds, {"Connection": "close"})

    return caller.call(once)


def await_port(caller, hosts, port):
    def accepts(host):
        with caller.socket() as probe:
            return probe.connect_ex((host.address, port)) == 0

    wait_for(lambda: all(map(accepts, hosts)), "the port to open on every host")


class Load:
    """To each host, one client that keeps its connection and one that makes one per request."""

    def __init__(self, caller, hosts, port):
        await_port(caller, hosts, port)
        self.calls, self.reconnections, self._over = [], 0, threading.Event()
        self._threads = [
            threading.Thread(target=caller.call, args=(self._keep_calling, host, port, keeps))
            for host in hosts
            for keeps in (True, False)
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *error):
        self._over.set()
        for thread in self._threads:
            thread.join()

    @property
    def failures(self):
        return [each for each in self.calls if each.error]

    def await_copies(self, version, count):
        """Answers from that many copies of the version, to requests that are yet to be sent."""
        now = time.monotonic()

        def copies():
            return {it.copy for it in self.calls if it.sent_at > now and it.version == version}

        wait_for(lambda: len(copies()) >= count, f"{count} copies of {version} to answer", 90)

    def _keep_calling(self, host, port, keeps):
        connection, kept = http.client.HTTPConnection(host.address, port, timeout=90), None
        while not self._over.is_set():
            self.calls.append(call(connection, 0.05, {} if keeps else {"Connection": "close"}))
            self.reconnections += keeps and kept not in (None, connection.sock)
            kept = connection.sock
        connection.close()
