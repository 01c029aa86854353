"""Several Ray clusters in one ledger, each with its own owner and ports."""

from dataclasses import replace

import pytest

from nodeagent.cluster.assignments import assignment
from nodeagent.errors import Refusal
from nodeagent.model.launch import Stamp
from nodeagent.ray.choice import chosen
from nodeagent.ray.commands import AddRayStandby, DropRayCluster
from nodeagent.ray.config import SLOTS, Part, RayCluster, config_of
from nodeagent.ray.host import runnable
from nodeagent.ray.legacy import CarryOverRay
from nodeagent.ray.parts.libraries import library_defaults
from nodeagent.ray.plan import ContainerPlan, FileMount, Ports
from nodeagent.ray.ports import AskedPorts, agent_ports, raylet_flags
from nodeagent.ray.queries import Ray, RayService
from nodeagent.ray.reconcile import MOST_CLUSTERS_OF_A_USER, updated_cluster
from nodeagent.ray.record import RECORDS, services_by_cluster
from nodeagent.ray.services import command_for
from nodeagent.settings import Settings
from nodeagent.state.cluster_commands import SetGpuCap
from nodeagent.state.job_commands import Submit
from tests.ray.test_record import LAYOUT, PLAN, Ledger
from tests.schedule.harness import ROOT, user

ANN, BOB = user("ann"), user("bob")


class Teams(Ledger):
    def set(self, name, by, **changes):
        return self.do(command_for(replace(PLAN, name=name, **changes), LAYOUT, None, by))

    def cluster(self, name):
        return RECORDS.of(self.state).by_name[name].cluster

    def job(self, name):
        return next(job for job in self.state.services.values() if job.spec.name == name)


def ports_of(cluster):
    fixed = (raylet_flags(cluster, head).get("dashboard_agent_listen_port") for head in (1, 0))
    fixed = [*fixed, *(port for head in (1, 0) for port in agent_ports(cluster, head).values())]
    return [*(port for span in AskedPorts.of(cluster).spans for port in span), *filter(None, fixed)]


def test_files_that_ask_for_the_same_ports_get_their_own_until_no_slot_is_left():
    wanted, clusters = RayCluster("lab", "", "", ""), []
    for _ in range(SLOTS):
        clusters.append(updated_cluster(wanted, None, clusters))
    ports = [port for cluster in clusters for port in ports_of(cluster)]
    assert len(set(ports)) == len(ports) and max(ports) < 32768
    assert len({cluster.suffix for cluster in clusters}) == SLOTS
    assert clusters[0].ports == Ports()
    with pytest.raises(Refusal, match="none is left"):
        updated_cluster(wanted, None, clusters)


def test_a_cluster_has_the_free_ports_that_it_asks_for_and_keeps_the_others_that_it_got():
    teams, ports = Teams(), Ports(dashboard=9000)
    teams.set("first", ROOT)
    teams.set("second", ANN, ports=ports)
    got = teams.cluster("second")
    assert got.ports.dashboard == 9000 and got.ports.gcs != 6379
    assert got.token != teams.cluster("first").token

    teams.do(DropRayCluster("first", ROOT))
    assert set(teams.set("second", ANN, ports=ports).action.split()) == {"unchanged"}
    teams.set("second", ANN, ports=replace(ports, dashboard=9001))
    assert teams.cluster("second").ports == replace(got.ports, dashboard=9001)


def test_a_users_cluster_runs_as_that_user_and_waits_for_their_cap():
    teams = Teams()
    teams.do(SetGpuCap("ann", len(next(teams.state.members()).facts.resources.gpus)))
    teams.set("vision", ANN, user="root")
    setups = [config.node_setup for config in teams.told() if config.node_setup]
    assert {setup.user for setup in setups} == {"ann"}
    assert {config.cluster.owner for config in teams.told()} == {ANN}
    assert len(list(teams.job("vision-worker").live_attempts())) == 1
    teams.do(CarryOverRay())
    assert teams.cluster("vision").owner == ANN


@pytest.mark.parametrize(("owner", "other"), [(ANN, BOB), (ANN, ROOT), (ROOT, ANN)])
def test_no_one_changes_anothers_cluster_and_only_an_admin_takes_it_down(owner, other):
    teams = Teams()
    teams.set("lab", owner)
    before = teams.everything()
    assert "choose another cluster_name" in teams.set("lab", other).refusal.message
    assert teams.everything() == before
    refusal = teams.do(DropRayCluster("lab", other)).refusal
    assert (refusal is None) == other.admin == (not services_by_cluster(teams.state))


def test_a_users_own_jobs_never_get_the_rights_of_their_clusters_parts(tmp_path):
    teams = Teams()
    teams.set("vision", ANN)
    part = teams.job("vision-forwarder")
    env = assignment(teams.state, part.tasks[0].current, Stamp()).launch.env | {"LD_PRELOAD": "x"}
    own = replace(part.spec, launch=replace(part.spec.launch, env=env))
    assert teams.do(Submit("own", ANN, own, by_name=True)).refusal.code == "name_in_use"
    teams.do(Submit("own", ANN, replace(own, name="other-forwarder")))

    def as_root(job):
        task = assignment(teams.state, teams.state.jobs[job].tasks[0].current, Stamp())
        return runnable(task, Settings("gpu-01", state_dir=tmp_path, socket=tmp_path)).serves_host

    assert as_root(part.id) and not as_root("own")
    assert teams.set("other", ANN).refusal.code == "name_in_use"
    assert not as_root("own")


def test_a_user_has_a_bounded_number_of_clusters_and_no_privileged_port():
    teams = Teams()
    assert teams.set("web", ANN, ports=Ports(dashboard=80)).refusal.code == "port_not_allowed"
    for number in range(MOST_CLUSTERS_OF_A_USER):
        assert teams.set(f"lab{number}", ANN).refusal is None
    assert teams.set("more", ANN).refusal.code == "too_many_ray_clusters"
    assert teams.set("more", BOB).refusal is None


def mounting(target, source):
    return {"mounts": (FileMount(target, source),)}


@pytest.mark.parametrize("target", ["~/code", "code/", "~/./code"])
def test_file_mounts_may_not_overwrite_those_of_another_cluster_of_that_user(target):
    teams = Teams()
    teams.set("vision", ANN, **mounting("~/code", "~/vision"))
    before = teams.everything()
    refusal = teams.set("speech", ANN, **mounting(target, "~/speech")).refusal
    assert "vision has other files at ~/code" in refusal.message
    assert teams.everything() == before

    boxed = replace(PLAN.head, container=ContainerPlan("image", "ray"))
    for name, by, changes in (
        ("bobs", BOB, mounting(target, "~/speech")),
        ("same", ANN, mounting(target, "~/vision/")),
        ("boxed", ANN, mounting(target, "~/speech") | {"head": boxed, "worker": boxed}),
    ):
        assert teams.set(name, by, **changes).refusal is None


def test_a_relative_source_is_the_same_by_its_content_and_may_then_change():
    teams = Teams()

    def apply(name, upload):
        plan = replace(PLAN, name=name, **mounting("~/code", "./code"))
        return teams.do(command_for(plan, LAYOUT, upload * 64, ANN)).refusal

    assert apply("vision", "a") is None
    assert apply("speech", "b").code == "mount_in_use"
    assert [apply("speech", "a"), apply("speech", "c"), apply("vision", "c")] == [None] * 3


def test_standbys_are_replaced_only_where_the_file_leaves_them_to_nodeagent():
    teams = Teams()
    for name, keys in {"plain": {}, "off": {"takeover": False}, "own": {"standbys": ()}}.items():
        teams.set(name, ANN, **keys)
    records = RECORDS.of(teams.state).by_name
    assert [name for name, record in records.items() if record.replaces_standbys] == ["plain"]


def test_only_the_first_cluster_has_the_metrics_ports_that_ray_would_choose():
    teams = Teams()
    for name in "abc":
        teams.set(name, ANN)
    first, *others = (library_defaults(teams.cluster(name)) for name in "abc")
    names = ("AUTOSCALER_METRIC_PORT", "DASHBOARD_METRIC_PORT", "RAY_SERVE_DEFAULT_HTTP_PORT")
    assert first == {"RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "600"}
    assert len({each[name] for each in others for name in names}) == 6


def test_a_new_head_is_added_to_the_standbys_and_nothing_stops():
    teams = Teams()
    teams.set("vision", ANN)
    teams.do(AddRayStandby("vision", "gpu-03"))
    there = teams.state.live_on(teams.state.host_named("gpu-03").id).values()
    parts = {config_of(assignment(teams.state, each, Stamp()).launch).part for each in there}
    assert parts == {Part.FORWARDER, Part.REDIS, Part.STANDBY, Part.WORKER}
    assert "gpu-03" in teams.job("vision-head").spec.hosts and not teams.stopping()


def test_only_the_first_admins_cluster_chooses_the_head_even_if_a_user_came_before():
    teams = Teams()
    teams.do(command_for(replace(PLAN, name="ann"), replace(LAYOUT, follows_head=True), None, ANN))
    for name in ("first", "second"):
        teams.set(name, ROOT)
    records = RECORDS.of(teams.state).by_name
    assert [name for name, record in records.items() if not record.follows_head] == ["first"]


def ray(name, owner, *users):
    service = RayService("", "", owner, Part.HEAD, ())
    return Ray(RayCluster(name, "", "", ""), (service,), users=users)


@pytest.mark.parametrize(
    ("rays", "name", "caller", "answer"),
    [
        ([ray("a", ANN)], None, BOB, "a"),
        ([ray("a", ANN, "bob"), ray("b", BOB)], None, BOB, "b"),
        ([ray("a", ANN), ray("r", ROOT, "bob")], None, BOB, "r"),
        ([ray("a", ANN), ray("r", ROOT)], None, ROOT, "r"),
        ([ray("a", ANN), ray("b", BOB)], "a", BOB, "a"),
        ([ray("a", ANN), ray("b", ANN)], None, ANN, "ambiguous_ray_cluster"),
        ([ray("a", ANN), ray("b", BOB)], None, ROOT, "ambiguous_ray_cluster"),
        ([ray("a", ANN)], "typo", ANN, "no_ray_cluster"),
        ([Ray()], None, ANN, "no_ray_cluster"),
    ],
)
def test_which_cluster_a_command_means(rays, name, caller, answer):
    try:
        assert chosen(rays, name, caller).name == answer
    except Refusal as refusal:
        assert refusal.code == answer
