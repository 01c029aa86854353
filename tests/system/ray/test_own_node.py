"""A worker's temp folder and a driver's raylet, on a host that also has the head.

It is an old Ray that gets them wrong by itself, so give RAY_VENV one from 2.53 or before.
"""

import pytest

from tests.system.ray.rig import docker_section

WHERE = """
import ray
ray.init(log_to_driver=False)
here = ray.get_runtime_context().get_node_id()
(node,) = [node for node in ray.nodes() if node["NodeID"] == here]
print("node:__internal_head__" in node["Resources"], node["RayletSocketName"].split("/")[2])
"""


@pytest.mark.variant
def test_a_worker_keeps_to_its_mount_and_drivers_to_that_worker(lab):
    head, other = lab.add_servers(2, docker=True)
    lab.join()
    disk = lab.network.folder / "nvme"
    lab.apply(docker=docker_section(f"-v {disk}/$(hostname):/tmp/ray"))
    lab.await_ready()

    for server in (head, other):
        assert list(disk.glob(f"{server.name}/session_2*/logs/raylet.out"))
    assert [lab.python(head, WHERE) for _ in range(4)] == ["False ray"] * 4
    # This one is out of nodeagent's reach, and must find its way all the same.
    assert lab.python(other, WHERE, options=("-e", "PYTHONPATH=.")) == "False ray"
