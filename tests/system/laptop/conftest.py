"""One laptop and one cluster for all the tests here. See rig.py."""

import compileall
from pathlib import Path

import pytest

from tests.agents.rig import Cluster
from tests.system.conftest import require
from tests.system.laptop.rig import Lab
from tests.system.testbed import Network
from tests.system.testbed.interior import ROOT


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            # One worker runs them all, so that the cluster is built once.
            item.add_marker(pytest.mark.xdist_group("laptop"))


@pytest.fixture(scope="package")
def shared_lab():
    require("ip", "nft", "nsenter", "ssh")
    # The laptop's users may not write here, so each command would compile all that it imports.
    compileall.compile_dir(ROOT / "nodeagent", quiet=1)
    with Network() as network:
        cluster = Cluster(network.folder)
        try:
            lab = Lab(network, cluster, [path for path in ROOT.glob(".venv-*") if path.is_dir()])
            lab.connect(lab.alice, lab.bob)
            yield lab
        finally:
            cluster.close()


@pytest.fixture
def lab(shared_lab):
    """A test may break hosts and links. It should end its jobs, and undo what else it changes."""
    yield shared_lab
    shared_lab.restore()
