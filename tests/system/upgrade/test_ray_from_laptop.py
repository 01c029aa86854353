"""A laptop's `ray` commands on hosts that have the last release."""

import pytest

from tests import release
from tests.system.conftest import require
from tests.system.ray.from_laptop import FromLaptop
from tests.system.ray.rig import Lab, start_commands
from tests.system.testbed.sshd import USER
from tests.system.upgrade.rig import MixedCluster

pytestmark = [pytest.mark.timeout(600), pytest.mark.variant]


def test_a_script_runs_on_old_agents_and_rays_ports_open_once_they_are_upgraded(network, tmp_path):
    require("sshd", "redis-check-rdb")
    cluster = MixedCluster(tmp_path, release.install(old := tmp_path / "release"))
    lab = Lab(network, cluster, shared=[old])
    (server,) = lab.add_servers(1)
    try:
        laptop = FromLaptop(lab)
        laptop.up(**start_commands(head=""))
        laptop.assert_a_script_runs_as_with_ray(f"/home/{USER}")
        for command in ("env", "dashboard"):
            done = laptop.ctl("ray", command, "cluster.yaml")
            assert (done.returncode, done.stdout) == (1, "") and "too old" in done.stderr

        cluster.upgrade(server.agent)
        lab.await_ready()
        laptop.assert_a_script_runs_as_with_ray(f"/home/{USER}")
        laptop.serve_dashboard()
    finally:
        server.host.power_cut()
        cluster.close()
