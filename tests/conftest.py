import gc
import signal

import pytest

from tests.agents.rig import Cluster

_LOG_TAIL_CHARACTERS = 3000

# A shell's background job ignores SIGINT, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# So with SIGHUP under `nohup`. A handler, unlike ignoring, is not inherited.
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)
# By default, collecting takes a third of the time of the tests that build large clusters.
gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def forked():
    return True


@pytest.fixture
def cluster(request, tmp_path, forked):
    """No agents yet: add some, or call `form`. An agent that logs a traceback fails the test."""
    if "network" in request.fixturenames:
        request.getfixturevalue("network")  # So that the hosts outlive their agents.
    cluster = Cluster(tmp_path, forked)
    yield cluster
    cluster.close()


@pytest.fixture(scope="module")
def pair(tmp_path_factory, forked):
    """Two agents with no GPU, shared by a module's tests."""
    cluster = Cluster(tmp_path_factory.mktemp("pair"), forked)
    try:
        yield cluster.form(2)
    finally:
        cluster.close()


@pytest.fixture(scope="module")
def trio(tmp_path_factory, forked):
    """Three agents with two GPUs each, shared by tests that leave them as they found them."""
    cluster = Cluster(tmp_path_factory.mktemp("trio"), forked)
    try:
        yield cluster.form(3, gpus=2)
    finally:
        cluster.close()


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    report = (yield).get_result()
    fixtures = getattr(item, "funcargs", {})
    if report.failed and "network" not in fixtures:
        for cluster in Cluster.unclosed:
            for name, text in cluster.logs().items():
                report.sections.append((f"agent {name}", text[-_LOG_TAIL_CHARACTERS:]))
