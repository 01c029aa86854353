"""A Ray cluster on the hosts that `up` launches: each node type has its own workers and limits."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from nodeagent.cloud.records import InstanceShape
from nodeagent.errors import Reason, Refusal
from nodeagent.model.launch import Launch
from nodeagent.model.spec import JobSpec
from nodeagent.pools.cloud_commands import InstanceEnded
from nodeagent.pools.forecast import Forecast
from nodeagent.pools.plan import plan
from nodeagent.pools.plan_input import Bundle, LabelRule, RayWant
from nodeagent.pools.records import Power
from nodeagent.pools.views import remarks_on_ray
from nodeagent.ray.changes import RayChanges
from nodeagent.ray.cloud import CloudLaunch, pack, unpack
from nodeagent.ray.commands import DropRayCluster
from nodeagent.ray.config import Part
from nodeagent.ray.drivers import driver_spec
from nodeagent.ray.edits.queries import PREVIEW, EditPreview
from nodeagent.ray.elastic import with_ray
from nodeagent.ray.file.reader import parse_cluster_file
from nodeagent.ray.idle_plan import IdlePlanner, needed_for_demand, survey
from nodeagent.ray.launched import LAUNCHED
from nodeagent.ray.load import Load, Raylet
from nodeagent.ray.queries import Ray
from nodeagent.ray.reconcile import Reconciliation
from nodeagent.ray.record import Consent, services_by_cluster
from nodeagent.ray.status import problems_of, ray_in_full
from tests.ray.demand import RayClusters
from tests.schedule.harness import GIB, ROOT, user

FILE = """\
cluster_name: lab
provider: {type: aws, region: west}
max_workers: 20
setup_commands: [common]
head_node_type: boss
available_node_types:
  boss: {node_config: {InstanceType: small}, resources: {CPU: 2}}
  cpu: {node_config: {InstanceType: small}, min_workers: 0, max_workers: 9}
  big: {node_config: {InstanceType: big}, max_workers: 4, labels: {disk: ssd}, resources: {db: 1}}
  gpu:
    node_config: {InstanceType: t4}
    max_workers: 4
    idle_timeout_s: 60
    worker_setup_commands: [torch]
"""
TWO_CPU_WORKERS = FILE.replace("min_workers: 0", "min_workers: 2")
SHAPES = {
    "boss": InstanceShape("small", False, 4, 16 * GIB),
    "cpu": InstanceShape("small", True, 4, 16 * GIB),
    "big": InstanceShape("big", False, 8, 256 * GIB),
    "gpu": InstanceShape("t4", False, 4, 16 * GIB, 1, "T4"),
}
LEADING = ["head-1", "head-2", "head-3"]


def wanting(count=1, rules=(), **resources):
    return RayWant((Bundle(resources, rules),), count)


class Launched(RayClusters):
    """Files go through the agent's own RayChanges, to a ledger that commits at once."""

    def __init__(self, text=FILE):
        super().__init__()
        self.planner, self.views, self.has = IdlePlanner(), (), {}
        for name in LEADING:
            self.add_host(name, gpus=0, cpus=4)
        self.head = "head-1"
        self.set_presence("head-1", head_epoch=1)
        if text:
            self.up(text)

    def up(self, text, shapes=SHAPES):
        spec = replace(parse_cluster_file(text).plan.cloud, launch_key="k", launch_secret="s")
        return self.put(text, unpack(pack(CloudLaunch(spec, shapes))))

    def put(self, text, launch=None, by=ROOT):
        async def query_leader(service, query):
            if service is not PREVIEW:
                return [Ray(launched=LAUNCHED.of(self.state))]
            Reconciliation(self.state, query.wanted, ())
            return [EditPreview({})]

        async def overview(with_work):
            hosts = [SimpleNamespace(host=host) for host in self.state.members()]
            return SimpleNamespace(
                hosts=hosts, host=self.state.hosts.get, lease=self.state.lease, level=2
            )

        async def submit(command):
            outcome = self.do(command)
            assert outcome.refusal is None
            return SimpleNamespace(outcome=outcome)

        cluster = SimpleNamespace(query_leader=query_leader, overview=overview, submit=submit)
        changes = RayChanges(SimpleNamespace(cluster=cluster, uploads=None), by)
        applied = asyncio.run(changes.apply(parse_cluster_file(text), None, {}, Consent(), launch))
        self.obey_stops()
        return applied

    def services(self):
        found = services_by_cluster(self.state)["lab"]
        return {each.job.spec.name.removeprefix("lab-"): each for each in found}

    def machine_views(self):
        return [machine for view in self.views for machine in view.machines]

    def think(self):
        self.settle()
        made = plan(with_ray(self.inventory.inputs(self.now), self.state, self.demands(), self.now))
        self.views = Forecast(self.fleet, self.state, made).views
        return made

    def boot(self):
        for name in self.having("starting"):
            shape = self.fleet.pool_of(name).spec.shape
            has = {"gpus": shape.gpus, "cpus": shape.cpus, "memory": shape.memory}
            self.add_host(name, id=f"{name}.{len(self.presence)}", **has)

    def halt(self):
        for name in self.having("stopping"):
            self.vanish(name)

    def vanish(self, name):
        self.silence(self.state.host_named(name).id)
        machine = self.fleet.pool_of(name).machines[name]
        assert self.do(InstanceEnded(name, machine.turn, machine.instance)).refusal is None

    def reports(self, *wants, busy=(), idle_for=0.0):
        def raylet(name):
            host = self.state.host_named(name)
            offer = demand.guess(host, services[name])
            total = offer.resources | self.has.get(name, {})
            free, idle = ({}, None) if name in busy else (total, idle_for)
            return Raylet(name, host.facts.ip, total, free, offer.labels, idle)

        [demand] = self.demands()
        services = {task.pinned: service for service, task in demand.worker_tasks()}
        up = [name for name in self.running() if name not in self.failing]
        self.loads["lab"] = Load(tuple(map(raylet, up)), wants)

    def run(self, *wants, seconds=0, busy=LEADING, **load):
        """The hosts beside the leading ones that are on, once Ray has said this for that long."""
        for step in (0, 0, seconds) if seconds else (0, 0):
            self.now += step
            self.reports(*wants, busy=busy, **load)
            [demand] = self.demands()
            workers = survey(self.scheduler, demand)
            made = self.planner.plan(demand, workers, needed_for_demand(demand, workers), self.now)
            for command in (*made.commands, *(each.suspension() for each in made.releases)):
                self.do(command)
            self.obey_stops()
            self.converge()
        return self.on()

    def on(self):
        on = (each.name for _, each in self.fleet.machines() if each.power is not Power.OFF)
        return [name for name in on if name not in LEADING]

    def shown(self):
        self.think()
        return ray_in_full(self.demands()[0].report, with_output=True)


@pytest.fixture(scope="module")
def unchanged():
    """For tests that commit nothing."""
    return Launched()


def test_each_type_has_a_service_of_its_own_and_the_leading_hosts_stand_by(unchanged):
    services = unchanged.services()
    assert list(services["redis"].job.spec.hosts) == LEADING
    workers = {name: it for name, it in services.items() if it.config.part is Part.WORKER}
    assert {
        name: (it.job.spec.hosts[-1], it.config.node_setup.role.setup[0].text)
        for name, it in workers.items()
    } == {
        "head-worker": ("head-3", "common"),
        "worker-cpu": ("cpu-9", "common"),
        "worker-big": ("big-4", "common"),
        "worker-gpu": ("gpu-4", "torch"),
    }
    assert workers["head-worker"].config.node_setup.role.resources == {"CPU": 2}


@pytest.mark.parametrize(
    ("want", "started"),
    [
        (wanting(3, CPU=4), ["cpu-1", "cpu-2", "cpu-3"]),
        (wanting(3, CPU=8), ["big-1", "big-2", "big-3"]),
        (wanting(3, GPU=1), ["gpu-1", "gpu-2", "gpu-3"]),
        (wanting(memory=100 * GIB), ["big-1"]),
        (wanting(db=1), ["big-1"]),
        (wanting(CPU=8, GPU=1), []),
        (wanting(**{"accelerator_type:T4": 0.001}), ["gpu-1"]),
        (wanting(**{"accelerator_type:A100": 0.001}), []),
        (wanting(rules=(LabelRule("disk", ("ssd",)),), CPU=1), ["big-1"]),
        (wanting(rules=(LabelRule("ray.io/accelerator-type", ("T4",)),), CPU=1), ["gpu-1"]),
        (wanting(rules=(LabelRule("ray.io/node-group", ("big",)),), CPU=1), ["big-1"]),
    ],
)
def test_waiting_work_gets_hosts_of_the_right_type_from_none(unchanged, want, started):
    unchanged.reports(want, busy=LEADING)
    made = unchanged.think()
    assert [switch.host for switch in made.switches] == started
    assert [each.code for each in remarks_on_ray(made)] == ([] if started else ["ray_waits"])


def test_what_one_types_worker_has_is_expected_only_of_that_type_and_that_node_config():
    cluster = Launched()
    cluster.has["big-1"] = {"fpga": 1.0}
    cluster.run(wanting(db=1))
    assert cluster.run(wanting(fpga=1), busy=[*LEADING, "big-1"]) == ["big-1", "big-2"]
    cluster.up(FILE.replace("InstanceType: big", "InstanceType: other"))
    cluster.run(seconds=300, idle_for=300)
    assert cluster.run(wanting(fpga=1)) == []


def test_idle_hosts_go_after_their_types_time_and_min_workers_stay_until_ray_is_down():
    cluster = Launched(TWO_CPU_WORKERS)
    on = cluster.run(wanting(3, CPU=4), wanting(db=1), wanting(GPU=1))
    assert {"big-1", "gpu-1", "cpu-1", "cpu-2"} <= set(on)
    assert set(cluster.running()) == {*LEADING, *on}
    assert cluster.run(seconds=60, idle_for=60) == [name for name in on if name != "gpu-1"]
    assert cluster.run(seconds=300, idle_for=360) == ["cpu-1", "cpu-2"]
    cluster.elect()
    cluster.vanish("cpu-1")
    assert [name[:3] for name in cluster.run(seconds=5000, idle_for=5000)] == ["cpu", "cpu"]
    assert len(cluster.running()) == 5
    cluster.do(DropRayCluster("lab", ROOT))
    assert cluster.step() == {}, "a worker whose host drains would wait for the head that is gone"
    cluster.obey_stops(), cluster.step(), cluster.step(300), cluster.converge(), cluster.halt()
    assert (cluster.on(), cluster.having("on")) == ([], LEADING)


@pytest.mark.parametrize("head_fails", [False, True])
def test_a_host_that_joins_while_ray_has_no_head_waits_for_the_next_one(head_fails):
    cluster = Launched()
    cluster.reports(wanting(db=1), busy=LEADING)
    assert cluster.step() == {"big-1": "starting"}
    cluster.loads["lab"] = Load(unknown="Ray has no head")
    cluster.failing = {*LEADING} if head_fails else set()
    cluster.boot(), cluster.converge()
    assert cluster.step(5000) == ({"big-1": "draining"} if head_fails else {})


def test_a_host_that_was_launched_for_a_job_leaves_it_the_gpu():
    cluster = Launched()
    job = cluster.submit(gpus=1)
    assert cluster.run(seconds=5000) == ["gpu-1"]
    assert [attempt.host for attempt in cluster.attempts(job)] == ["gpu-1"]
    assert cluster.running() == LEADING


def test_workers_whose_setup_fails_keep_their_places_and_no_more_are_launched():
    cluster = Launched(TWO_CPU_WORKERS)
    cluster.failing = {f"{stem}-{n}" for stem in ("cpu", "gpu") for n in range(1, 10)}
    assert cluster.run(wanting(GPU=1), seconds=1000) == ["cpu-1", "cpu-2", "gpu-1"]
    assert sum(to is Power.STARTING for to, _ in cluster.told) == 3
    shown = cluster.shown()
    assert (shown["settled"], shown["ready"], shown["node_types"][1]["failed"]) == (True, False, 2)
    [problem] = problems_of(cluster.demands()[0].report)
    assert "on each of cpu-1, cpu-2 and gpu-1 is not up" in problem.message
    assert cluster.run(seconds=1000) == ["cpu-1", "cpu-2"]


def test_a_failed_workers_instance_is_replaced_at_once_when_the_file_has_another_image():
    text = FILE.replace("min_workers: 0, max_workers: 9", "min_workers: 2, max_workers: 2")
    cluster = Launched(text)
    cluster.failing = {"cpu-1"}
    cluster.run()
    cluster.up(text.replace("small}, min", "small, ImageId: mended}, min"))
    assert not cluster.shown()["settled"]
    cluster.told.clear()
    assert cluster.run() == ["cpu-1", "cpu-2"]
    assert cluster.told == [(to, "cpu-1") for to in ("draining", "stopping", "starting", "on")]


def test_the_cluster_is_not_settled_until_min_workers_are_in_ray():
    cluster = Launched(TWO_CPU_WORKERS)
    cluster.views = Forecast(cluster.fleet, cluster.state, Reason("planning", "")).views
    shown = ray_in_full(cluster.demands()[0].report, with_output=False)
    assert all(host["ready"] for host in shown["hosts"])
    assert not (shown["settled"] or shown["ready"])
    cluster.step()
    shown = cluster.shown()
    assert (shown["settled"], shown["node_types"][1]["starting"]) == (False, 2)
    cluster.boot()
    cluster.run()
    shown = cluster.shown()
    assert (shown["settled"], shown["ready"], shown["off"]) == (True, True, ())
    assert [host["host"] for host in shown["hosts"]] == [*LEADING, "cpu-1", "cpu-2"]
    assert [(it["name"], it["ready"], it["min_workers"]) for it in shown["node_types"]] == [
        *[("boss", 3, 3), ("cpu", 2, 2), ("big", 0, 0), ("gpu", 0, 0)]
    ]


def test_a_driver_keeps_off_spot_hosts():
    cluster = Launched(TWO_CPU_WORKERS)
    cluster.run()
    [demand] = cluster.demands()
    spec, _ = driver_spec(JobSpec(Launch(("true",))), demand.cluster, demand.report)
    assert spec.hosts == ("head-2", "head-3")


def test_a_standby_that_is_replaced_gets_every_part_again():
    cluster = Launched()
    cluster.vanish("head-3")
    assert cluster.step() == {"head-3": "starting"}
    cluster.add_host("head-3", gpus=0, cpus=4, id="another")
    parts = {cluster.state.jobs[key.job].spec.name for key in cluster.state.live_on("another")}
    assert parts == {"lab-forwarder", "lab-redis", "lab-standby", "lab-head-worker"}


def test_more_gpus_than_the_type_has_do_not_keep_it_from_being_launched():
    cluster = Launched(None)
    asking = FILE + "    resources: {GPU: 4}\n    min_workers: 1\n"
    [warning] = cluster.up(asking).warnings
    assert "gives gpu 4 GPUs, which is more than t4 has" in warning
    assert cluster.run(wanting(GPU=4)) == ["gpu-1"]


def test_a_refused_file_gives_the_cluster_no_cloud():
    cluster = Launched(None)
    cluster.submit(name="lab-worker-gpu", owner="root")
    with pytest.raises(Refusal, match="already named lab-worker-gpu"):
        cluster.up(FILE)
    with pytest.raises(Refusal, match="is not of this file"):
        cluster.put(TWO_CPU_WORKERS, CloudLaunch(parse_cluster_file(FILE).plan.cloud, SHAPES))
    assert (cluster.fleet.cloud, cluster.fleet.pools) == (None, {})


def test_apply_keeps_the_types_of_a_launched_cluster_even_after_ray_down():
    cluster = Launched()
    before = cluster.services()
    assert set(cluster.put(FILE).changes.actions.values()) == {"unchanged"}
    actions = cluster.put(FILE.replace("torch", "jax")).changes.actions
    assert [name for name, action in actions.items() if action != "unchanged"] == ["lab-worker-gpu"]
    cluster.do(DropRayCluster("lab", ROOT))
    cluster.obey_stops()
    assert cluster.put(FILE).by_type and cluster.services().keys() == before.keys()


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("west", "east", "provider"),
        ("type: aws", "type: gcp", "provider"),
        ("t4", "a10", "the node_config of gpu"),
        ("  big:", "  large:", "the node types"),
        ("min_workers: 0", "min_workers: 1", "the min_workers of cpu"),
        ("max_workers: 20", "max_workers: 10", "max_workers"),
    ],
)
def test_apply_leaves_to_up_what_needs_the_cloud(unchanged, old, new, said):
    with pytest.raises(Refusal, match=f"changes {said}, .* run `nodeagentctl up`"):
        unchanged.put(FILE.replace(old, new))


def test_a_user_who_applies_the_launched_clusters_file_is_sent_to_up(unchanged):
    with pytest.raises(Refusal, match="only an admin may change it; run `nodeagentctl up`"):
        unchanged.put(FILE, by=user("ubuntu"))


def test_apply_on_hosts_that_up_did_not_launch_sets_them_all_up_as_one_type():
    cluster = Launched(None)
    assert not cluster.put(FILE).by_type
    assert cluster.fleet.cloud is None
    assert set(cluster.services()["worker"].job.spec.hosts) == {"base", "head-2", "head-3"}
