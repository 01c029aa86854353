"""`up` on hosts that lack the package, from a laptop that has it."""

import json

import pytest

from tests.system.packaged.release import LATER_VERSION
from tests.system.packaged.site import AGENT, SOURCES, on_each

# There is no Ray on these hosts, so the file stops at its first command.
REACHED = "the file has arrived"
FILE = """cluster_name: lab
provider: {{type: local, head_ip: {}, worker_ips: [{}]}}
auth: {{ssh_user: trainer}}
file_mounts: {{~/note: /root/note}}
initialization_commands: [cat ~/note; false]
"""


def let_in(machine, public_key):
    machine.add_user("trainer")
    machine.write("/home/trainer/.ssh/authorized_keys", public_key)
    machine.write("/etc/sudoers.d/trainer", "trainer ALL=(ALL) NOPASSWD: ALL\n", 0o440)
    machine.run("systemctl", "start", "ssh")


@pytest.mark.variant
def test_up_installs_from_apt_or_from_a_file_and_then_only_repairs(site, release):
    laptop, with_repository, without = site.boot(3)
    hosts = with_repository, without
    laptop.apt("install", "nodeagent")
    laptop.run("systemctl", "stop", AGENT)
    laptop.run("ssh-keygen", "-t", "ed25519", "-N", "", "-f", "/root/.ssh/id_ed25519")
    laptop.write("/root/note", f"{REACHED}\n")
    laptop.write("/root/cluster.yaml", FILE.format(*(each.host.address for each in hosts)))
    public_key = laptop.output("cat", "/root/.ssh/id_ed25519.pub")

    def up(*options):
        """What each host failed with, and all that was said."""
        words = ("up", "/root/cluster.yaml", "--accept-new-host-keys", "--json", *options)
        done = laptop.ctl(*words, check=False, timeout=300)
        print(done.stderr)
        failures = json.loads(done.stdout)["failures"]
        return [
            {line for f in failures if f["host"] == each.host.address for line in f["output"]}
            for each in hosts
        ], done.stderr

    on_each(hosts, lambda machine: let_in(machine, public_key))
    without.run("rm", SOURCES)
    outputs, said = up()
    assert REACHED in outputs[0] and "E: Unable to locate package nodeagent" in outputs[1]
    assert f"{without.host.address}: installing nodeagent: apt does not know nodeagent" in said
    assert [node["version"] for node in with_repository.status()["nodes"]] == [
        release.field("Version")
    ]

    [deb] = release.later.glob("nodeagent_*_all.deb")
    outputs, _ = up("--deb", deb)
    assert all(REACHED in output for output in outputs)
    assert [node["version"] for node in without.status()["nodes"]] == [LATER_VERSION] * 2

    without.run("systemctl", "stop", AGENT)
    pid, installs = with_repository.agent_pid, without.output("cat", "/var/log/dpkg.log")
    outputs, said = up("--deb", deb)
    assert all(REACHED in output for output in outputs)
    assert f"{without.host.address}: starting the agent" in said
    assert (with_repository.agent_pid, without.output("cat", "/var/log/dpkg.log")) == (
        pid,
        installs,
    )
