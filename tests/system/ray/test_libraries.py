"""Serve, Train and Tune. `make test-ray-libraries` runs these, with a Ray that has them."""

import re

import pytest

from tests.system.ray.libraries import (
    SERVE_PORT,
    Callers,
    Training,
    await_replicas,
    get,
    has_libraries,
    start_serve,
)
from tests.system.ray.rig import PATIENCE
from tests.system.testbed.interior import ROOT
from tests.waiting import wait_for

__test__ = has_libraries()
pytestmark = pytest.mark.variant
GUIDE = ROOT / "docs/ray-libraries.md"
SECOND_SERVE_PORT = SERVE_PORT + 20
SHUT_DOWN = "import ray.serve; ray.serve.shutdown()"


def three_hosts(lab):
    lab.add_servers(2)
    lab.add_servers(1, head_priority=0)
    lab.join()
    lab.apply()
    assert lab.await_ready()["head"] == lab.servers[0].name
    return lab.servers


@pytest.mark.parametrize("program", ["train.py", "tune.py"])
def test_training_goes_on_from_its_checkpoint_when_the_heads_host_is_lost(lab, program):
    head, standby, last = three_hosts(lab)
    training = Training(lab, program, last, [head, standby])
    training.await_checkpoints()
    head.host.power_cut()
    assert training.await_new_process(training.steps()[-1]["at"])["epoch"] > 0


def test_serves_address_answers_on_every_host_throughout_a_takeover(lab):
    head, standby, last = three_hosts(lab)
    start_serve(lab, last, [head, standby])
    for server in lab.servers:
        assert get(server.host, "127.0.0.1", SERVE_PORT) in ("hello gpu1", "hello gpu2")
        outside = get(lab.room.laptop.host, server.address, SERVE_PORT)
        assert isinstance(outside, ConnectionRefusedError)
    assert isinstance(get(last.host, "127.0.0.1", 8000), ConnectionRefusedError)

    with Callers([standby, last], SERVE_PORT) as callers:
        head.host.power_cut()
        await_replicas(lab, last, 2, without=head)
    assert {each.host for each in callers.requests} == {standby.name, last.name}
    assert not callers.failed


def test_each_clusters_address_is_as_open_as_its_own_serve_and_leads_to_no_other(lab):
    head, other = lab.add_servers(2, docker=True)
    laptop = lab.room.laptop.host
    lab.join()
    lab.apply()
    lab.apply(cluster_name="second")
    public = ("--env", "SERVE_HOST=0.0.0.0")
    start_serve(lab, other, [head], "first", ("--cluster", "lab", *public))
    start_serve(lab, other, [head], "second", ("--cluster", "second"))
    for server in [head, other] * 10:
        assert get(laptop, server.address, SERVE_PORT) == "first gpu1"
        assert get(server.host, "127.0.0.1", SECOND_SERVE_PORT) == "second gpu1"
        assert isinstance(get(laptop, server.address, SECOND_SERVE_PORT), ConnectionRefusedError)

    def shut_down(name):
        other.agent.ctl("ray", "submit", "--cluster", name, "--", "python", "-c", SHUT_DOWN)

    def notes():
        return other.agent.try_ctl("status").stdout

    shut_down("second")
    start_serve(lab, other, [head], "second", ("--cluster", "second", *public))
    wait_for(lambda: "Serve shares port 8000" in notes(), "the clash to be named", PATIENCE)
    assert get(other.host, "127.0.0.1", SECOND_SERVE_PORT).args[0] == 503

    shut_down("lab")
    wait_for(
        lambda: get(laptop, other.address, SECOND_SERVE_PORT) == "second gpu1",
        "the second cluster's address to open",
        PATIENCE,
    )
    wait_for(
        lambda: isinstance(get(laptop, other.address, SERVE_PORT), ConnectionRefusedError),
        "the first cluster's address to close",
        PATIENCE,
    )


def test_the_guides_examples_run_as_they_are_written(lab):
    _, other = lab.add_servers(2)
    lab.join()
    lab.apply()
    project, shared = lab.network.folder / "project", lab.network.folder / "shared"
    project.mkdir()
    shared.mkdir()
    shared.chmod(0o777)
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", GUIDE.read_text(), re.S):
        (project / name).write_text(code.replace("/mnt/shared", str(shared)))

    def submit(name):
        words = ("ray", "submit", "--upload", project, "--", "python", name)
        return other.agent.ctl(*words, timeout=PATIENCE)

    assert "last epoch: 2" in submit("train.py")
    assert "best: {'rate': 0.1}" in submit("tune.py")
    submit("app.py")
    assert get(other.host, "127.0.0.1", SERVE_PORT, "/?name=Ada") == "Hello, Ada"
