"""A laptop and a head that have none of the cloud's libraries, and get them with pip."""

import sys

import pytest

from nodeagent.cloud.libraries import REQUIREMENTS
from tests.system.cloud.hypervisor import Hypervisor
from tests.system.cloud.moto_cloud import IMAGE, MotoCloud
from tests.system.cloud.rig import FILE, CloudLab
from tests.system.cloud.test_aws import CPUS_BY_HOST, file_with, node_type
from tests.system.testbed import kernel
from tests.system.testbed.trees import build_tree

pytestmark = pytest.mark.variant


@pytest.fixture
def fresh(network, release, scratch):
    """No host has a route out, so a folder of wheels stands in for PyPI."""
    wheels = scratch / "wheels"
    pip = (sys.executable, "-m", "pip", "download", "--only-binary=:all:", f"--dest={wheels}")
    for version in {"3.11", f"3.{sys.version_info.minor}"}:
        kernel.run(*pip, f"--python-version={version}", *REQUIREMENTS["aws"], timeout=600)
    needs = [*release.dependencies(), "python3-venv", "redis-tools"]
    tree = build_tree(scratch / "with-venv", "bookworm", needs)
    settings = f"[global]\nno-index = true\nfind-links = {wheels}\n"
    cloud = MotoCloud(network)
    with Hypervisor(network, cloud, {IMAGE: tree}) as hypervisor:
        hypervisor.shared.append(wheels)
        hypervisor.before_first_boot.append(lambda it: it.write("/etc/pip.conf", settings))
        lab = CloudLab(network, cloud, hypervisor, release.deb, {})
        lab.laptop.host.write("/etc/pip.conf", settings)
        yield lab


def test_a_lone_head_installs_the_libraries_and_launches_a_worker(fresh):
    fresh.cloud.make_rays_role()
    document = file_with(plain=node_type("plain", "m5.large", 1, least=1, most=1))
    fresh.write(document | {"nodeagent": {"takeover": False}})
    assert "installing Ray and the aws libraries" in fresh.up()
    assert fresh.running() == {"head-1": 1, "plain-1": 1}
    assert fresh.python(CPUS_BY_HOST) == {fresh.instance("plain-1").private_ip: 1}
    fresh.ctl("down", FILE, "--yes")
    assert fresh.ours("running") == []
