"""A service for tests. It listens on loopback alone, and SIGTERM ends it in mid-request.

`GET /SECONDS/ID` notes the id in $LOG, waits, and answers with the version, host and attempt.
"""

import os
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NAMES = ("VERSION", "NODEAGENT_NODE", "NODEAGENT_TASK", "NODEAGENT_ATTEMPT")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        _, seconds, request = self.path.split("/")
        with open(os.environ["LOG"], "a") as log:
            log.write(f"{request} {os.environ['NODEAGENT_NODE']}\n")
        time.sleep(float(seconds))
        body = " ".join(os.environ[name] for name in NAMES).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *words):
        pass


if __name__ == "__main__":
    while not os.path.exists(os.environ.get("GATE", "/")):
        time.sleep(0.05)
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
