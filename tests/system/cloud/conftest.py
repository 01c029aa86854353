"""`aws` is a CloudLab on moto."""

from pathlib import Path

import pytest

from tests.system.cloud.hypervisor import Hypervisor, image_with
from tests.system.cloud.moto_cloud import BARE_IMAGE, IMAGE, MotoCloud
from tests.system.cloud.rig import CloudLab
from tests.system.ray.rig import VENV

_TIMEOUT_SECONDS = 1800


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "release" in item.fixturenames and item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.timeout(_TIMEOUT_SECONDS))
            item.add_marker(pytest.mark.xdist_group("packaged"))


@pytest.fixture(scope="package")
def images(scratch, release, trees):
    tree = trees["bookworm"].result()
    return {BARE_IMAGE: tree, IMAGE: image_with(release.deb, tree, scratch / "image")}


@pytest.fixture
def aws(network, images, release):
    cloud = MotoCloud(network)
    with Hypervisor(network, cloud, images) as hypervisor:
        yield CloudLab(network, cloud, hypervisor, release.deb, {"aws": VENV})


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    """Shows the hosts' journals with a failure, since their disks are about to go."""
    report = (yield).get_result()
    for lab in getattr(item, "funcargs", {}).values() if report.failed else ():
        if isinstance(lab, CloudLab):
            report.sections += lab.report()
