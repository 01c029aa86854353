"""A stand-in for the way from a laptop to a host: it counts bytes, and can be slow or break."""

import contextlib
import queue
import socket
import threading
import time

from nodeagent.client.connection import AgentConnection
from nodeagent.socket_path import short_path


class Link:
    def __init__(self, path, agent):
        self.path, self.agent = str(path), agent
        self.client = AgentConnection(self.path)
        self.up = self.down = 0
        self.rate = None
        """Bytes a second towards the agent, behind a buffer with no bound, as SSH's nearly is."""
        self.faults = []
        """Pairs of a condition on the next data, and what happens as that cuts the connection."""
        self._listener = socket.socket(socket.AF_UNIX)
        with short_path(self.path) as name:
            self._listener.bind(name)
        self._listener.listen()
        _start(self._accept)

    def close(self):
        self.client.close()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def cost_of(self, action):
        """The bytes that pass both ways, and the result."""
        before, result = self.up + self.down, action()
        return self.up + self.down - before, result

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                _start(self._serve, self._listener.accept()[0])

    def _serve(self, near):
        with near, socket.socket(socket.AF_UNIX) as far, contextlib.suppress(OSError):
            with short_path(self.agent.socket) as name:
                far.connect(name)
            buffer = queue.SimpleQueue()
            threads = [
                _start(self._pump, near, buffer.put, "up", (near, far)),
                _start(self._drain, buffer, far),
            ]
            self._pump(far, near.sendall, "down", (near, far))
            buffer.put(b"")
            for thread in threads:
                thread.join()

    def _pump(self, source, write, direction, both):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if self.faults and self.faults[0][0](data):
                    self.faults.pop(0)[1]()
                    break
                setattr(self, direction, getattr(self, direction) + len(data))
                write(data)
        for each in both:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _drain(self, buffer, far):
        with contextlib.suppress(OSError):
            while data := buffer.get():
                far.sendall(data)
                if self.rate:
                    time.sleep(len(data) / self.rate)


def _start(work, *arguments):
    (thread := threading.Thread(target=work, args=arguments, daemon=True)).start()
    return thread
