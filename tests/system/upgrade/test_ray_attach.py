"""`ray attach` to a worker that the last release started."""

import pytest

from tests import release
from tests.system.conftest import require
from tests.system.ray.rig import Lab
from tests.system.upgrade.rig import MixedCluster

pytestmark = [pytest.mark.timeout(600), pytest.mark.variant]


def test_an_old_agent_and_then_an_old_worker_are_named(network, tmp_path):
    require("sshd", "redis-check-rdb")
    cluster = MixedCluster(tmp_path, release.install(old := tmp_path / "release"))
    lab = Lab(network, cluster, shared=[old])
    server, outsider = lab.add_servers(2)
    try:
        lab.join()
        lab.apply(provider={"type": "local", "head_ip": server.address})
        for upgraded, cause in (
            (outsider, "agent on gpu1 is too old"),
            (server, "older nodeagent"),
        ):
            cluster.upgrade(upgraded.agent)
            lab.await_ready()
            done = outsider.agent.try_ctl("ray", "attach", input="echo ran\n")
            assert (done.returncode, done.stdout) == (125, "") and cause in done.stderr, done
    finally:
        for each in lab.servers:
            each.host.power_cut()
        cluster.close()
