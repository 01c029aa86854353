"""Ray's own commands, in a shell that has only what `ray env` prints."""

import json
import re
import shutil
import signal
import urllib.request

from nodeagent.client.connection import route
from nodeagent.exec.keeper import processes
from tests.system.ray.rig import PATIENCE, PROGRAMS, VENV
from tests.waiting import wait_for

_SIGNAL_FOR = {0: signal.SIGUSR1, 3: signal.SIGUSR2}


def _script(command):
    return f'eval "$(nodeagentctl ray env)"; PATH={VENV}/bin:$PATH; PYTHONUNBUFFERED=1 {command}'


def as_user(server, command):
    return server.shell(_script(command), user="root", timeout=PATIENCE).stdout


class Attached:
    """A command that goes on while the test does."""

    def __init__(self, server, name, command):
        self.server, self.name = server, name
        words = ("runuser", "--login", "root", "--command", _script(command))
        self._process = server.host.spawn(*words, log=name)

    def output(self):
        return (self.server.host.folder / f"{self.name}.log").read_text(errors="replace")

    def await_output(self, text):
        def printed():
            running = self._process.poll() is None
            assert running or text in self.output(), self.output()
            return text in self.output()

        try:
            wait_for(printed, f"{self.name} to print {text!r}", PATIENCE, interval=0.2)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.output()[-3000:]}") from None

    def exit_code(self):
        return self._process.wait(PATIENCE)


class Talker(Attached):
    """`programs/talker.py`, whose driver is on one of `hosts`."""

    def __init__(self, server, name, launcher, hosts):
        server.host.path("/tmp/code").mkdir(exist_ok=True)
        shutil.copy(PROGRAMS / "talker.py", server.host.path("/tmp/code"))
        super().__init__(server, name, f"{launcher}talker.py {name}")
        self._hosts = hosts

    @classmethod
    def by_hand(cls, server, variables=""):
        talker = cls(server, "by-hand", f"{variables} python /tmp/code/", [server.host])
        talker.await_output("actor says")
        return talker

    def counted(self):
        # A failed job's status repeats its last lines.
        log = self.output().partition("Status message:")[0]
        return [int(number) for number in re.findall(r"driver says (\d+)\. é\n", log)]

    def assert_goes_on(self):
        before = self.counted()[-1]
        self.await_output(f"driver says {before + 2}.")
        self.await_output(f"actor says {self.counted()[-1] + 8}.")

    def end(self, code):
        ending = f"talker.py\0{self.name}\0".encode()
        for pid in (pid for host in self._hosts for pid in host.pids()):
            command = processes.read_proc(pid, "cmdline")
            if command.endswith(ending) and command.count(b"\0") == 3:
                processes.signal_each([processes.find(pid)], _SIGNAL_FOR[code])
        self.await_output("driver ends at")
        last = int(re.search(r"driver ends at (\d+)", self.output())[1])
        assert self.counted() == list(range(1, last + 1))
        return self.exit_code()


class JobsApi:
    """Without Ray's CLI, which takes a second to start."""

    def __init__(self, client):
        self._client = client
        self._token = client.agent.client.get(route("ray", "token"))["token"]

    def ask(self, path, body=None):
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(f"http://127.0.0.1:8265/api/jobs/{path}", data, headers)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return self._client.host.call(lambda: json.load(opener.open(request, timeout=PATIENCE)))

    def submit(self, name, entrypoint, **more):
        self.ask("", {"submission_id": name, "entrypoint": entrypoint, **more})

    def host_of(self, name):
        return self.ask(name)["driver_agent_http_address"].split("/")[-1].partition(":")[0]

    def await_status(self, name, status):
        def reached():
            job = self.ask(name)
            assert job["status"] in (status, "PENDING", "RUNNING"), job
            return job["status"] == status

        wait_for(reached, f"{name} to be {status}", PATIENCE, interval=0.5)


class PlainJobs(JobsApi):
    """Two with no wish for a host, and two that only the head's host can run."""

    def __init__(self, lab, head, client):
        super().__init__(client)
        self._head = head
        submit = "ray job submit --submission-id talker --working-dir /tmp/code -- python "
        others = [server.host for server in lab.servers if server is not head]
        self.talker = Talker(client, "talker", submit, others)
        on_head = {"entrypoint_resources": {head.name: 1}}
        self.submit("finished", "echo it has $((1 + 1)) words", **on_head)
        self.submit("doomed", "echo it got to step $((6 + 1)); sleep 1d", **on_head)
        self.submit("sleeper", "sleep 1d", entrypoint_num_cpus=1)
        self.await_status("finished", "SUCCEEDED")
        self.await_status("sleeper", "RUNNING")
        wait_for(lambda: "step 7" in self.ask("doomed/logs")["logs"], "a first line", PATIENCE)
        self.talker.await_output("actor says 20.")
        assert self.host_of("doomed") == head.address
        assert head.address not in (self.host_of("talker"), self.host_of("sleeper"))

    def assert_they_outlived_the_head(self):
        # Nothing has asked the new head to start or stop a job.
        self.await_status("doomed", "FAILED")
        logs = self.ask("doomed/logs")["logs"]
        assert "step 7\n" in logs, logs
        assert f"[nodeagent: any later output is only on {self._head.address}" in logs, logs
        logs = as_user(self._client, "ray job logs finished")
        assert "it has 2 words\n" in logs and "[nodeagent:" not in logs, logs
        assert self.ask("finished")["status"] == "SUCCEEDED"
        self.talker.assert_goes_on()
        assert self.ask("sleeper")["status"] == "RUNNING"
        assert "was stopped" in as_user(self._client, "ray job stop sleeper")

    def assert_the_attached_one_ends(self, with_code):
        self.talker.assert_goes_on()
        assert self.talker.end(with_code) == (1 if with_code else 0)
        output = self.talker.output()
        assert self.ask("talker/logs")["logs"] in output
        assert (f"exit code {with_code}" if with_code else "Job 'talker' succeeded") in output
