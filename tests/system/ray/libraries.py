"""Ray Train, Tune and Serve at work in a lab, for tests and benchmarks."""

import http.client
import json
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from tests.system.ray.rig import PATIENCE, VENV
from tests.waiting import wait_for

SERVE_PORT = 31009
"""Of the first cluster."""


def has_libraries():
    return all(any(VENV.glob(f"lib/*/site-packages/{name}")) for name in ("torch", "uvicorn"))


class Training:
    """`train.py` or `tune.py`, with a worker or a trial on each of `servers` at first."""

    def __init__(self, lab, program, driver, servers):
        self._lab, self._agent = lab, driver.agent
        self.folder = Path(tempfile.mkdtemp(dir=lab.network.folder))
        self.folder.chmod(0o777)
        self._names = [server.name for server in servers]
        self.job = lab.submit(driver, program, self.folder, *self._names)

    def steps(self):
        files = (self.folder / server.name for server in self._lab.servers)
        lines = (it for file in files if file.exists() for it in file.read_text().splitlines(True))
        steps = (json.loads(line) for line in lines if line.endswith("\n"))
        return sorted(steps, key=lambda step: step["at"])

    def await_checkpoints(self):
        def done():
            return {it["process"][0] for it in self.steps() if it["epoch"] >= 2} == {*self._names}

        self._await(done, "two epochs on each host")

    def await_new_process(self, after):
        """Its first step."""
        old = [step["process"] for step in self.steps() if step["at"] < after]
        return self._await(
            lambda: next((it for it in self.steps() if it["process"] not in old), None),
            "a step in a new process",
        )

    def stop(self):
        self._agent.ctl("cancel", self.job)
        wait_for(lambda: self._agent.job(self.job)["state"] == "cancelled", "its end", PATIENCE)

    def _await(self, condition, what):
        def check():
            assert self._agent.job(self.job)["state"] != "failed"
            return condition()

        try:
            return wait_for(check, what, PATIENCE, interval=0.5)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self._agent.output(self.job)}") from None


def start_serve(lab, driver, servers, word="hello", options=()):
    """With a replica on each of `servers`. It answers with `word` and its host's name."""
    job = lab.submit(driver, "serve.py", word, *(each.name for each in servers), options=options)
    ended = driver.agent.await_job(job, lambda job: job["ended_at"], timeout=PATIENCE)
    assert ended["state"] == "succeeded", driver.agent.output(job)


def get(host, ip, port, path="/"):
    """From the test bed's `host`: the body, or the error or status as an exception."""

    def ask():
        connection = http.client.HTTPConnection(ip, port, timeout=60)
        try:
            connection.request("GET", path)
            reply = connection.getresponse()
            body = reply.read().decode()
            return body if reply.status == 200 else http.client.HTTPException(reply.status, body)
        except (OSError, http.client.HTTPException) as error:
            return error
        finally:
            connection.close()

    return host.call(ask)


@dataclass(frozen=True)
class Request:
    host: str
    began: float
    seconds: float
    answer: str | Exception


class Callers:
    """While it is entered, each of `servers` keeps asking its own loopback."""

    def __init__(self, servers, port):
        self.requests, self._port, self._done = [], port, threading.Event()
        self._threads = [threading.Thread(target=self._ask, args=[each]) for each in servers]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        for thread in self._threads:
            thread.join()

    @property
    def failed(self):
        return [each for each in self.requests if isinstance(each.answer, Exception)]

    def _ask(self, server):
        while not self._done.wait(0.05):
            began = time.time()
            answer = get(server.host, "127.0.0.1", self._port)
            self.requests.append(Request(server.name, began, time.time() - began, answer))


def await_replicas(lab, driver, count, without):
    """Until Serve's controller has that many running, with none on the server `without`."""
    lab.python(driver, _AWAIT_REPLICAS.format(count=count, ip=without.address))


_AWAIT_REPLICAS = """
import time, ray, ray.serve
ray.init(log_to_driver=False)
def running():
    details = ray.serve.context._get_global_client().get_serve_details()
    replicas = details["applications"]["default"]["deployments"]["answer"]["replicas"]
    proxies = [it["status"] for it in details["proxies"].values()]
    ips = [it["node_ip"] for it in replicas if it["state"] == "RUNNING"]
    return len(ips) == {count} and "{ip}" not in ips and "STARTING" not in proxies
while not running():
    time.sleep(0.5)
print("running")
"""
