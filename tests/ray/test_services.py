"""From a plan and the hosts to services, and from their reports to a move of the head."""

from dataclasses import replace

import pytest

from nodeagent.errors import Reason, Refusal
from nodeagent.model.hosts import Facts, Host
from nodeagent.ray.config import Part, config_of
from nodeagent.ray.drivers import driver_spec
from nodeagent.ray.failover import FAILING_FOR, HeadFailover
from nodeagent.ray.layout import lay_out
from nodeagent.ray.plan import NodeRole, Ports, RayPlan, ShellCommand
from nodeagent.ray.reconcile import updated_cluster
from nodeagent.ray.record import RayRecord
from nodeagent.ray.report import PartStatus, RayReport
from nodeagent.ray.services import command_for
from tests.schedule.harness import ROOT, spec

ROLE = NodeRole((ShellCommand("start", "ray start"),))
PLAN = RayPlan("lab", ROLE, ROLE, "192.0.2.1", ("192.0.2.2", "192.0.2.3", "d", "192.0.2.9"))


def hosts(**priorities):
    return [
        Host(Facts(name, name, f"192.0.2.{n}", 1, head_priority=priorities.get(name, 1)), 0.0)
        for n, name in enumerate("abcd", start=1)
    ]


def command(plan):
    return command_for(plan, lay_out(plan, hosts(), {}, None, None), None, ROOT)


def services(plan):
    return {each.spec.name: each.spec for each in command(plan).services}


def cluster_for(plan, running):
    return updated_cluster(command(plan).cluster, running and RayRecord(running, {}))


def report(head, failing=False, standbys="abc"):
    def status(part, host, ready=True):
        return PartStatus(part, host, Reason("ready", ""), 0.0, ready=ready, failed=not ready)

    parts = [status(part, host) for part in (Part.REDIS, Part.STANDBY) for host in standbys]
    workers = [status(Part.WORKER, host) for host in "abcd"]
    return RayReport("lab", "", "", (status(Part.HEAD, head, not failing), *parts, *workers))


def test_standbys_are_hosts_that_may_be_head_and_stay_when_others_turn_up():
    first = lay_out(PLAN, hosts(b=0), {}, None, None)
    assert (first.workers, first.standbys) == (("b", "c", "d", "192.0.2.9"), ("a", "c", "d"))
    assert lay_out(PLAN, hosts(), {}, None, first).standbys == first.standbys


def test_a_file_whose_only_head_is_barred_is_refused():
    with pytest.raises(Refusal, match="head_priority is 0 on a"):
        lay_out(replace(PLAN, takeover=False), hosts(a=0), {}, None, None)


def test_only_workers_hold_gpus_and_the_heads_host_has_one():
    made = services(PLAN)
    assert [name for name, each in made.items() if each.all_gpus or each.gpus] == ["lab-worker"]
    assert "a" in made["lab-worker"].hosts


def test_the_heads_share_goes_to_a_worker_of_its_own_unless_it_has_no_cpus():
    made = services(replace(PLAN, head_cpus=4, head_gpus=2))
    own = made["lab-head-worker"]
    assert (own.hosts, own.gpus) == (("a",), 2)
    wanted = command(replace(PLAN, head_cpus=4, head_gpus=2)).services
    (role,) = (each.role for each in wanted if each.spec == own)
    assert role.node_setup.role.resources == {"CPU": 4, "GPU": 2}
    made = services(replace(PLAN, head_cpus=0))
    assert "lab-head-worker" not in made
    assert "a" not in made["lab-worker"].hosts


def test_a_running_cluster_keeps_its_secrets():
    running = cluster_for(PLAN, None)
    assert cluster_for(PLAN, running) == running != cluster_for(PLAN, None)


def test_the_dashboard_is_private_unless_the_file_opens_it_and_changes_only_with_the_ports():
    opened = replace(PLAN, ports=Ports(dashboard_host="0.0.0.0"))
    assert cluster_for(PLAN, None).private_dashboard
    assert not cluster_for(opened, None).private_dashboard
    assert cluster_for(PLAN, cluster_for(opened, None)).private_dashboard
    earlier = replace(cluster_for(PLAN, None), private_dashboard=False)
    assert cluster_for(PLAN, earlier) == earlier


def test_a_driver_avoids_the_head_and_the_standbys_and_learns_nothing_of_redis():
    cluster = cluster_for(PLAN, None)
    driver, warnings = driver_spec(spec(), cluster, report("a"))
    assert (driver.hosts, warnings) == (("d",), [])
    assert config_of(driver.launch).cluster.redis_password == ""
    assert "is lost with it" in driver_spec(spec(node="a"), cluster, report("a"))[1][0]


def test_a_head_that_keeps_failing_tries_each_standby_once():
    failover, head, tried, now = HeadFailover(), "a", [], 0.0
    while head:
        tried.append(head)
        assert failover.successor(report(head, failing=True), head, set("abcd"), now) is None
        now += FAILING_FOR
        head = failover.successor(report(head, failing=True), head, set("abcd"), now)
    assert tried == ["a", "b", "c"]


def test_a_head_that_is_no_standby_makes_way_at_once():
    assert HeadFailover().successor(report("d", failing=True), "d", set("bcd"), 0.0) == "b"
