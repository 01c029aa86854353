"""A server for `forward`: `port_server.py ADDRESS PORT`. A connection's first line asks."""

import hashlib
import os
import socket
import socketserver
import struct
import sys


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        match self.rfile.readline().split():
            case [b"who"]:
                names = ("NODEAGENT_NODE", "NODEAGENT_ATTEMPT")
                self.wfile.write(" ".join(os.environ[name] for name in names).encode())
            case [b"digest"]:  # It answers only after a half-close.
                self.wfile.write(hashlib.file_digest(self.rfile, "sha256").digest())
            case [b"echo"]:
                while data := self.rfile.read1():
                    self.wfile.write(data)
            case [b"reset"]:
                self.connection.setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                )
                os.close(self.connection.detach())
            case [b"exit", code]:
                os._exit(int(code))


class Server(socketserver.ThreadingTCPServer):
    address_family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET
    allow_reuse_address = daemon_threads = True
    request_queue_size = 512


Server((sys.argv[1], int(sys.argv[2])), Handler).serve_forever()
