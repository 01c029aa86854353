from pathlib import Path

import pytest

from tests.system.conftest import SUITES
from tests.system.packaged.site import Site

# Whichever test comes first waits for the builds.
_TIMEOUT_SECONDS = 1200


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.timeout(_TIMEOUT_SECONDS))
            # One worker runs them all, so that the trees are built once.
            item.add_marker(pytest.mark.xdist_group("packaged"))


@pytest.fixture
def site(release, trees):
    with Site(release, trees) as site:
        yield site


@pytest.fixture(scope="module")
def shared_site(release, trees):
    """For tests that leave its hosts in working order."""
    with Site(release, trees) as site:
        yield site


@pytest.fixture(params=SUITES)
def suite(request):
    return request.param


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    """Shows the hosts' journals with a failure, since their disks are about to go."""
    report = (yield).get_result()
    fixtures = getattr(item, "funcargs", {})
    site = fixtures.get("site") or fixtures.get("shared_site")
    for machine in site.machines if report.failed and site else ():
        journal = machine.journal("--lines=60", "--output=short-precise")
        report.sections.append((f"{machine.name}: journal", journal))
