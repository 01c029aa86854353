"""A laptop with no agent, and a stand-in cloud whose instances boot."""

import json
import time
from collections import Counter

import yaml

from nodeagent.cloud.libraries import HOST_FOLDER
from nodeagent.errors import Refusal
from tests.system.cloud.moto_cloud import LAPTOP
from tests.system.testbed.sshd import Laptop
from tests.waiting import wait_for

FILE = "cluster.yaml"
PROJECT = "/root/project"
PATIENCE = 180
_LAPTOPS_FOLDER = "/root/.cache/nodeagent/cloud-libraries"
_ANSWER = "def answer(it): print('<answer>' + __import__('json').dumps(it) + '</answer>')\n"


def answer_in(output):
    return json.loads(output.partition("<answer>")[2].partition("</answer>")[0])


def name_of(listed):
    return listed.tags.get("nodeagent-host")


class CloudLab:
    def __init__(self, network, cloud, hypervisor, deb, libraries):
        """`libraries` has a ready-made venv for a kind of cloud. The rest is left to pip."""
        self.cloud, self.hypervisor, self._deb = cloud, hypervisor, deb
        self.strangers = []
        self._began = time.monotonic()
        hypervisor.shared += libraries.values()
        self.laptop = Laptop(network.add_host("laptop"), [*hypervisor.shared, deb.parent])
        self.laptop.environment |= cloud.environment(LAPTOP)
        hypervisor.keep_out(self.laptop.host)

        def link_libraries(folder):
            folder.mkdir(parents=True)
            for kind, venv in libraries.items():
                (folder / kind).symlink_to(venv)

        link_libraries(self.laptop.host.path(_LAPTOPS_FOLDER))
        hypervisor.before_first_boot.append(
            lambda machine: link_libraries(machine.root / HOST_FOLDER.relative_to("/"))
        )

    def note(self, text):
        """For `pytest -s`, and beside a failure."""
        print(f"[{time.monotonic() - self._began:6.1f} s] {text}")

    # On the laptop

    def write(self, document):
        self.laptop.host.write(f"{PROJECT}/{FILE}", yaml.safe_dump(document, sort_keys=False))

    def ctl(self, *words, code=0):
        """Gives all that it printed."""
        self.note(f"nodeagentctl {' '.join(map(str, words))}")
        words = ("timeout", 3 * PATIENCE, "env", f"--chdir={PROJECT}", "nodeagentctl", *words)
        done = self.laptop.host.run(*self.laptop.command(*words), check=False, timeout=None)
        said = done.stderr + done.stdout
        self.note(f"exited with {done.returncode}:\n{said}")
        assert code in (None, done.returncode) and "Traceback" not in said
        return said

    def up(self, code=0):
        return self.ctl("up", FILE, "--yes", "--deb", self._deb, code=code)

    def python(self, code):
        """Runs a driver, and gives what it has passed to `answer`."""
        return answer_in(self._submit(code))

    def start_driver(self, code, *options):
        """Gives its job's id."""
        return self._submit(code, "--detach", *options).split()[-1]

    def _submit(self, code, *options):
        self.laptop.host.write(f"{PROJECT}/driver.py", _ANSWER + code)
        return self.ctl("ray", "submit", *options, FILE, "driver.py")

    # Looking from outside

    def ours(self, state=None):
        return [each for each in self.cloud.instances(state) if each.id not in self.strangers]

    def running(self):
        """How many instances run under each name."""
        return Counter(map(name_of, self.ours("running")))

    def instance(self, name):
        [listed] = [each for each in self.ours("running") if name_of(each) == name]
        return listed

    def machine(self, name):
        return self.hypervisor.machines[self.instance(name).id]

    def ask(self, route):
        """Some leading host's answer, or None."""
        for listed in self.ours("running"):
            if listed.has_role and self.hypervisor.is_on(listed.id):
                try:
                    return self.hypervisor.machines[listed.id].get(route)
                except Refusal:
                    continue
        return None

    def has_ended(self, job):
        shown = self.ask(f"/v1/jobs/{job}")
        return shown is not None and shown["state"] not in ("pending", "running")

    def until(self, condition, what):
        found = wait_for(lambda: self.hypervisor.check() or condition(), what, PATIENCE, 0.1)
        self.note(what)
        return found

    def await_workers(self, number):
        """Until Ray has exactly that many, and each part is ready, with two standbys."""

        def is_whole():
            ray = self.ask("/v1/ray")
            if ray is None or not ray["ready"] or len(ray["standbys"]) != 2:
                return None
            return ray["workers"]["ready"] == ray["workers"]["wanted"] == number and ray

        return self.until(is_whole, f"{number} workers in Ray")

    def lose(self, *names):
        """With no warning."""
        lost = [self.instance(name) for name in names]
        for listed in lost:
            self.hypervisor.machines[listed.id].host.cut()
        for listed in lost:
            self.cloud.terminate(listed.id)
        self.until(
            lambda: not any(self.hypervisor.is_on(it.id) for it in lost), f"{names} are lost"
        )
        return lost

    def report(self):
        """Sections to show with a failure."""
        listed = self.cloud.instances()
        yield (
            "instances",
            "\n".join(f"{it.id} {name_of(it)} {it.state} {it.private_ip}" for it in listed),
        )
        for each in listed:
            if machine := self.hypervisor.machines.get(each.id):
                journal = machine.journal("--unit=nodeagent", "--lines=60", "--output=short")
                yield f"{name_of(each)} {each.id}: journal", journal
        if leader := next(
            (it for it in listed if it.has_role and self.hypervisor.is_on(it.id)), None
        ):
            for words in (("status",), ("ray", "status")):
                done = self.hypervisor.machines[leader.id].ctl(*words, check=False)
                yield " ".join(words), done.stdout + done.stderr
