import pytest

from tests.agents.rig import Cluster
from tests.browser.lab import Lab
from tests.system.conftest import clean_up_on_sigterm, require  # noqa: F401
from tests.system.testbed import Network


@pytest.fixture(scope="session")
def shared_lab(tmp_path_factory):
    require("ip", "nft", "nsenter")
    cluster = Cluster(tmp_path_factory.mktemp("lab"))
    with Network() as network:
        try:
            yield Lab(network, cluster)
        finally:
            cluster.close()


@pytest.fixture
def lab(shared_lab):
    """A page that throws, breaks its policy or asks another server fails the test."""
    yield shared_lab
    tabs, shared_lab.tabs = shared_lab.tabs, []
    complaints = [each for tab in tabs for each in tab.complaints()]
    urls = [url for tab in tabs for url in tab.requests()]
    for tab in tabs:
        tab.close()
    shared_lab.restore()
    assert complaints == []
    assert [url for url in urls if not url.startswith(("http://127.0.0.1:", "data:"))] == []
