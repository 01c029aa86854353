"""An engine with `userns-remap`, which refuses the host's network to a container that it remaps."""

import os

import pytest

from nodeagent.model.launch import Mount
from tests.exec.rig import retry_of
from tests.system import test_container_rights
from tests.system.sick_mounts import mounted, private_mounts
from tests.system.test_container_layouts import PATH, folder, program, said
from tests.system.test_container_rights import ANN, import_image, results_of
from tests.system.test_containers import container, rig_on
from tests.system.testbed import DockerEngine, Network
from tests.system.testbed.engine import CONTAINERD_STORE

homes = test_container_rights.homes
pytestmark = pytest.mark.skipif(CONTAINERD_STORE, reason="Docker 28 has no userns-remap with it")


@pytest.fixture
def rig(docker, monkeypatch, tmp_path):
    settings, run = DockerEngine._settings, DockerEngine.run
    remap = {"userns-remap": "daemon"}
    monkeypatch.setattr(DockerEngine, "_settings", lambda self: settings(self) | remap)
    monkeypatch.setattr(DockerEngine, "run", lambda self, *it: run(self, *it, UsernsMode="host"))
    (ids := tmp_path / "ids").write_text("daemon:200000:65536\n")
    with (
        private_mounts(),
        mounted("/etc/subuid", "--bind", ids),
        mounted("/etc/subgid", "--bind", ids),
        Network() as network,
        rig_on(docker([network.add_host()])[0], monkeypatch) as rig,
    ):
        yield rig


def test_a_job_has_the_hosts_network_a_home_and_its_owners_files(rig, homes):
    assert "name=userns" in rig.engine.request("GET", "/info")["SecurityOptions"]
    files = {"home/ray": folder(0o750, 1000), "home/ray/bin/ray": program("ray", uid=1000)}
    changes = f"USER 1000\nENV HOME=/home/ray PATH=/home/ray/bin:{PATH}\nWORKDIR /home/ray"
    image, out = import_image(rig.engine, "ray", files, changes), rig.folder / "ann/out"
    script = "ray; whoami; readlink /proc/self/ns/net; touch /out/model; echo 1 > ckpt"
    first = container(script, image, owner=ANN, mounts=(Mount(str(out), "/out"),))
    network = f"net:[{rig.engine.host.namespace_path.stat().st_ino}]"
    assert said(rig.run(first)) == ["ray", "ann", network]
    assert os.stat(out / "model").st_uid == ANN.uid

    second = rig.run(retry_of(first, "echo 2 >> ckpt"))
    assert said(second) == [] and results_of(rig, second.key) == {"ckpt": "1\n2\n"}
