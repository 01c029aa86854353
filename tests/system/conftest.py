"""Fixtures for tests that need root: hosts in network namespaces, and Docker engines on them."""

import os
import shutil
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.system.packaged.release import Release
from tests.system.testbed import Network, kernel, start_engines
from tests.system.testbed.trees import OLD_SUITES, build_tree

SUITES = os.environ.get("SUITES", "bookworm trixie").split()
OLD_SUITE = next((suite for suite in SUITES if suite in OLD_SUITES), "bullseye")
_LOG_TAIL_CHARACTERS = 4000


def require(*programs):
    """Fails instead of skipping, so that a run that tested nothing cannot pass for a good one."""
    if os.geteuid() != 0:
        pytest.fail("the tests in tests/system need root", pytrace=False)
    if missing := [program for program in programs if shutil.which(program) is None]:
        pytest.fail(
            f"{', '.join(missing)} not found; "
            "install iproute2, nftables, util-linux, docker.io and busybox-static",
            pytrace=False,
        )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker runs the tests that share a module's fixture, or each would build its own."""
    for item in (it for it in items if it.path.is_relative_to(Path(__file__).parent)):
        scopes = {fixtures[-1].scope for fixtures in item._fixtureinfo.name2fixturedefs.values()}
        if "module" in scopes and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.module.__name__))
    # The long ones are in folders. They go first, so that no worker is left alone with one.
    items.sort(key=lambda item: item.path.parent == Path(__file__).parent)


@pytest.fixture(scope="session", autouse=True)
def clean_up_on_sigterm():
    """pytest tears fixtures down after Ctrl-C, but not after `timeout` or a cancelled CI run."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    yield
    signal.signal(signal.SIGTERM, before)


@pytest.fixture(scope="session")
def forked():
    """These tests' agents inherit mounts and limits from them, and start as a user's do."""
    return False


@pytest.fixture(scope="session")
def scratch():
    require("ip", "nsenter")
    # Not pytest's tmp_path, which apt's own user cannot enter and which is kept after the run.
    folder = Path(tempfile.mkdtemp(prefix="na-packaged-"))
    folder.chmod(0o755)
    yield folder
    kernel.unmount_under(folder)
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def release(scratch):
    """Each worker would build its own, so tests that use it share `xdist_group("packaged")`."""
    release = Release(scratch)
    release.build()
    return release


@pytest.fixture(scope="session")
def trees(request, scratch, release):
    """A future for each suite, so that tests on the first need not wait for the others."""
    wanted = {name for item in request.session.items for name in item.fixturenames}
    suites = {"bookworm", *(SUITES if "suite" in wanted else ())}
    suites |= {OLD_SUITE} if "old_suite" in wanted else set()

    def build(suite):
        needs = ["ca-certificates", "python3"] if suite in OLD_SUITES else release.dependencies()
        needs += ["needrestart"] if suite in SUITES else []
        return build_tree(scratch / suite, suite, [*needs, "redis-tools"])

    with ThreadPoolExecutor() as threads:
        yield {suite: threads.submit(build, suite) for suite in suites}


@pytest.fixture(scope="session")
def old_suite(trees):
    """One that needs the self-contained package, and has Redis 6.0. It is among the `trees`."""
    return OLD_SUITE


@pytest.fixture
def network():
    require("ip", "nft", "nsenter")
    with Network() as network:
        yield network


@pytest.fixture
def host(network):
    return network.add_host(gpus=2)


@pytest.fixture
def hosts(network):
    return network.add_hosts(3, gpus=2)


@pytest.fixture
def docker():
    """`start_engines`, once the programs that it needs are known to be there."""
    require("dockerd", "containerd", "busybox")
    return start_engines


@pytest.fixture
def engine(docker, host):
    """A running engine on `host`, with the BUSYBOX image and without live-restore."""
    return docker([host])[0]


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    """Shows the hosts' logs with a failure, since their folders are about to go."""
    report = (yield).get_result()
    network = getattr(item, "funcargs", {}).get("network")
    if report.failed and network is not None:
        for host in network.hosts:
            for log in sorted(host.folder.glob("*.log")):
                if log.name != "containerd.log":
                    tail = log.read_text(errors="replace")[-_LOG_TAIL_CHARACTERS:]
                    report.sections.append((f"{host.name}: {log.name}", tail))
