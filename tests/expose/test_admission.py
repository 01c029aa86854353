"""Which ports a service may expose."""

import pytest

from nodeagent.jobfile.keys import submitted_spec
from nodeagent.jobfile.privilege import admin_only
from nodeagent.jobfile.problems import InvalidJob
from nodeagent.model.launch import ExposedPort
from nodeagent.ray.config import SLOTS, RayCluster
from nodeagent.ray.plan import Ports
from nodeagent.ray.ports import AskedPorts
from nodeagent.ray.record import RayRecord, put_record
from nodeagent.state.cluster_commands import RaiseLevel
from nodeagent.state.exposed_ports import RAY_PORTS
from nodeagent.state.job_commands import Cancel, Submit
from tests.schedule.harness import Cluster, user
from tests.state.test_dependencies import restored


def service(expose, **keys):
    return submitted_spec({"command": "serve", "service": True, "expose": expose} | keys)


@pytest.fixture
def cluster():
    cluster = Cluster(1)
    cluster.do(RaiseLevel(2))
    return cluster


def apply(cluster, owner, expose, **keys):
    job = f"job{cluster.state.submissions}"
    return cluster.do(Submit(job, user(owner), service(expose, name="web", **keys), by_name=True))


@pytest.mark.parametrize(
    ("expose", "keys", "complaint"),
    [
        ("8080:8000", {"service": False}, "is for a service"),
        ("8080", {}, "must be PORT:TASK_PORT"),
        ("8080:8000/udp", {}, "must be PORT:TASK_PORT"),
        ("0:8000", {}, "65535"),
        ("8080:65536", {}, "65535"),
        (["8080:1", "8080:2"], {}, "port 8080 is given twice"),
        ([f"{9000 + n}:80" for n in range(17)], {}, "more than 16"),
        ("8000:8000", {}, "different numbers, such as 8001:8000"),
        (["8080:8000", "8000:9000"], {}, "port 8000 is taken on every host"),
        ("8080:8000", {"health_port": 8080}, "health_port needs another"),
        ("8080:8000", {"image": "a", "network": "none"}, "cannot reach a task"),
        ("8080:8000", {"image": "a", "ports": "8080:80"}, "also in ports"),
    ],
)
def test_what_could_not_work_is_refused_with_its_cause(expose, keys, complaint):
    with pytest.raises(InvalidJob, match=complaint):
        service(expose, **keys)


def test_a_container_with_a_network_of_its_own_may_listen_on_the_exposed_number():
    spec = service("8000:8000", image="a", network="bridge")
    assert spec.launch.expose == (ExposedPort(8000, 8000),)


def test_ports_below_1024_are_for_admins():
    assert admin_only(service(["1023:8000", "1024:80"])) == ["expose 1023:8000"]


def test_a_port_has_one_holder_until_that_is_cancelled(cluster):
    first = apply(cluster, "ann", "8080:8000").job
    assert apply(cluster, "ann", "8080:8000", replicas=2).action == "updated"
    assert list(restored(cluster.state).exposing) == [first]
    refusal = apply(cluster, "bob", "8080:9000").refusal
    assert refusal.code == "port_in_use"
    assert f"ann's service web ({first}) exposes it" in refusal.message
    apply(cluster, "bob", "8081:9000")
    assert apply(cluster, "bob", "8080:9000").refusal.code == "port_in_use"
    cluster.do(Cancel(first, user("ann")))
    assert apply(cluster, "bob", "8080:9000").action == "updated"


def test_no_service_exposes_the_port_that_another_listens_on(cluster):
    apply(cluster, "ann", "8080:8000")
    assert "listens on it" in apply(cluster, "bob", "8000:9000").refusal.message
    assert "could not listen on port 8080" in apply(cluster, "bob", "9000:8080").refusal.message
    assert apply(cluster, "bob", "9000:8000").action == "created"


def test_the_ports_of_the_cluster_and_of_ray_are_refused(cluster):
    (host,) = cluster.state.members()
    for port in (host.facts.port, host.facts.proxy_port):
        assert "nodeagent itself uses it" in apply(cluster, "ann", f"{port}:80").refusal.message
    assert "kept for Ray" in apply(cluster, "ann", "8265:80").refusal.message
    put_record(cluster.state, "lab", RayRecord(RayCluster("lab", "a", "", "", Ports(7000)), {}))
    assert "the Ray cluster lab uses it" in apply(cluster, "ann", "7000:80").refusal.message


def test_the_ports_kept_for_ray_are_those_that_it_would_take():
    usual = RayCluster("lab", "a", "", "")
    taken = {port for span in AskedPorts.of(usual).spans for port in span}
    taken |= {*range(usual.slot_port(0), RayCluster("lab", "a", "", "", slot=SLOTS).slot_port(0))}
    assert {port for span in RAY_PORTS for port in span} == taken
