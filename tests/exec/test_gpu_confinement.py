"""What is planned. tests/system/packaged/test_limits.py has what the kernel then does."""

from dataclasses import replace

from nodeagent.exec.gpu_confinement import plan_confinement
from nodeagent.exec.keeper.records import KeeperPlan
from nodeagent.ray.config import COMMAND, VARIABLE, Part, PartConfig, RayCluster
from nodeagent.ray.host import runnable
from nodeagent.settings import Settings
from tests.exec.rig import ME, job
from tests.exec.test_gpus import probed, smi  # noqa: F401

ALL_GPUS = ((195, 0, 247),)


def denied(assignment, root):
    plan_confinement(plan := KeeperPlan(), assignment, probed(root=root))
    return plan.denied_devices


def test_a_task_whose_gpu_has_no_known_node_is_denied_nothing(smi, tmp_path):  # noqa: F811
    assert denied(job("true"), tmp_path) == ALL_GPUS
    assert denied(job("true", gpus=smi.uuids[:1]), tmp_path) == ()


def test_only_rays_own_services_keep_the_whole_host(smi, tmp_path):  # noqa: F811
    def part(part, admin):
        env = {VARIABLE: PartConfig(part, RayCluster("lab", "one", "", "")).packed()}
        assignment = job((*COMMAND, part), owner=replace(ME, admin=admin), env=env)
        return runnable(assignment, Settings("a", tmp_path, tmp_path / "socket"))

    assert denied(part(Part.STANDBY, admin=True), tmp_path) == ()
    assert denied(part(Part.STANDBY, admin=False), tmp_path) == ALL_GPUS
    assert denied(part(Part.DRIVER, admin=True), tmp_path) == ALL_GPUS
