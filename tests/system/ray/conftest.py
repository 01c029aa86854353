import os

import pytest

from tests.system.conftest import require
from tests.system.ray.rig import Lab


@pytest.fixture
def lab(network, cluster):
    require("sshd", "redis-check-rdb", "docker", "dockerd")
    lab = Lab(network, cluster)
    yield lab
    # Quicker than letting each part stop in good order.
    for server in lab.servers:
        server.host.power_cut()


def pytest_collection_modifyitems(items):
    for item in items:
        if "lab" in item.fixturenames:
            item.add_marker(pytest.mark.timeout(0 if "SOAK_ROUNDS" in os.environ else 600))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    """Shows what Ray's parts printed with a failure, since their folders are about to go."""
    report = (yield).get_result()
    if report.failed and (lab := getattr(item, "funcargs", {}).get("lab")):
        report.sections.append(("Ray's parts", lab.logs()))
