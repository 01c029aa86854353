"""A Ray cluster in the ledger: set in one step, taken down in one, and carried over."""

from dataclasses import replace

import pytest

from nodeagent.cluster.assignments import assignment
from nodeagent.ledger.records import Snapshot
from nodeagent.model.launch import Stamp
from nodeagent.pools.commands import FLEET
from nodeagent.ray.commands import DropRayCluster
from nodeagent.ray.config import VARIABLE, config_of
from nodeagent.ray.layout import RayLayout
from nodeagent.ray.legacy import CarryOverRay, records_from_services
from nodeagent.ray.plan import NodeRole, Ports, RayPlan, ShellCommand
from nodeagent.ray.record import RECORDS, running_services
from nodeagent.ray.services import command_for
from nodeagent.state import job_commands
from nodeagent.state.job_commands import Cancel, Submit
from nodeagent.state.replica import SNAPSHOT, Replica
from tests.schedule.harness import ROOT, Cluster, spec, user

ROLE = NodeRole((ShellCommand("start", "ray start"),))
OTHER_ROLE = replace(ROLE, setup=(ShellCommand("setup", "pip install torch"),))
PLAN = RayPlan("lab", ROLE, ROLE)
LAYOUT = RayLayout("gpu-01", ("gpu-02", "gpu-03"), ("gpu-01", "gpu-02"))


class Ledger(Cluster):
    def __init__(self):
        super().__init__(3)
        self.state.level = 2

    def apply(self, layout=LAYOUT, **changes):
        return self.do(command_for(replace(PLAN, **changes), layout, None, ROOT))

    def submit_as_the_last_release(self, plan, owner=ROOT, cluster=None):
        command = command_for(plan, LAYOUT, None, owner)
        for wanted in command.services:
            env = {VARIABLE: wanted.role.config(cluster or command.cluster).packed()}
            launch = replace(wanted.spec.launch, env=env)
            self.do(Submit(wanted.job, owner, replace(wanted.spec, launch=launch), by_name=True))
        return command.cluster

    def stopping(self):
        return {self.state.jobs[each.key.job].spec.name for each in self.live() if each.stop}

    def told(self):
        """The config that each task that is wanted gets on its host."""
        wanted = (each for each in self.live() if each.stop is None)
        return [config_of(assignment(self.state, each, Stamp()).launch) for each in wanted]

    def everything(self):
        return self.state.freeze(), dict(self.state.extensions)


@pytest.fixture
def ledger():
    ledger = Ledger()
    assert ledger.apply().action == " ".join(["created"] * 5)
    return ledger


def test_tasks_get_their_config_from_the_record_and_no_spec_has_a_secret(ledger):
    cluster = RECORDS.of(ledger.state).by_name["lab"].cluster
    assert {config.cluster for config in ledger.told()} == {cluster}
    assert FLEET.of(ledger.state).ray.instance == cluster.instance
    assert not any(config_of(job.spec.launch) for job in ledger.state.jobs.values())


def test_the_record_is_in_a_snapshot(ledger):
    replica = Replica(Snapshot())
    replica.state = ledger.state
    restored = Replica(Snapshot(state=SNAPSHOT.encode(replica.freeze())))
    assert running_services(restored.state) == running_services(ledger.state)


def test_of_two_first_applies_at_once_the_later_takes_the_secrets_of_the_earlier():
    ledger, edited = Ledger(), replace(PLAN, worker=OTHER_ROLE)
    first, second = (command_for(plan, LAYOUT, None, ROOT) for plan in (PLAN, edited))
    for command in (first, second):
        ledger.do(command)
    ledger.obey_stops()
    assert {config.cluster for config in ledger.told()} == {first.cluster}
    assert FLEET.of(ledger.state).ray.instance == first.cluster.instance


def test_an_unchanged_file_changes_nothing(ledger):
    before = ledger.everything()
    assert set(ledger.apply().action.split()) == {"unchanged"}
    assert ledger.everything() == before


@pytest.mark.parametrize(
    ("edit", "restarted"),
    [
        ({"users": ("ann",)}, ""),
        ({"min_workers": 1}, ""),
        ({"layout": replace(LAYOUT, standbys=("gpu-01", "gpu-02", "gpu-03"))}, ""),
        ({"worker": OTHER_ROLE}, "worker"),
        ({"head": OTHER_ROLE}, "standby"),
        ({"ports": Ports(gcs=7000)}, "forwarder redis standby worker"),
    ],
)
def test_an_edit_restarts_only_the_parts_that_it_touches(ledger, edit, restarted):
    """No host here holds the lease, so the head has no task."""
    ledger.apply(**edit)
    assert ledger.stopping() == {f"lab-{part}" for part in restarted.split()}


def test_a_service_that_the_file_no_longer_has_is_cancelled(ledger):
    ledger.apply(head_cpus=4)
    ledger.obey_stops()
    ledger.apply()
    assert "lab-head-worker" in ledger.stopping()
    assert len(RECORDS.of(ledger.state).by_name["lab"].services) == 5


@pytest.mark.parametrize(
    ("edit", "code"),
    [
        ({"worker_gpus": 99}, "cannot_update"),
        ({"head_cpus": 4}, "queue_full"),
    ],
)
def test_a_refused_edit_changes_nothing_at_all(ledger, monkeypatch, edit, code):
    if code == "queue_full":
        monkeypatch.setitem(job_commands.MAX_UNFINISHED_JOBS, 2, 5)
    before = ledger.everything()
    assert ledger.apply(head=OTHER_ROLE, **edit).refusal.code == code
    assert ledger.everything() == before


def test_a_job_in_the_way_of_one_service_keeps_the_others_from_being_made():
    ledger = Ledger()
    ledger.do(Submit("plain", ROOT, spec(name="lab-worker")))
    assert ledger.apply().refusal.code == "name_in_use"
    assert list(ledger.state.jobs) == ["plain"]


def test_a_take_down_forgets_the_secrets_and_the_next_cluster_has_its_own(ledger):
    old, everything = ledger.told()[0].cluster, len(ledger.live())
    ledger.do(DropRayCluster("other", ROOT))
    assert not ledger.stopping()
    ledger.do(DropRayCluster("lab", ROOT))
    assert sum(each.stop is not None for each in ledger.live()) == everything
    assert not RECORDS.of(ledger.state).by_name
    assert set(ledger.apply().action.split()) == {"created"}
    assert ledger.told()[0].cluster.token != old.token


def test_a_service_that_was_cancelled_by_hand_is_made_again(ledger):
    worker = running_services(ledger.state)[-1]
    ledger.do(Cancel(worker.job.id, ROOT))
    assert ledger.apply().action.split() == ["unchanged"] * 4 + ["created"]
    assert running_services(ledger.state)[-1].config == worker.config


@pytest.mark.parametrize("carried_first", [True, False])
def test_a_cluster_of_the_last_release_is_carried_over_with_no_restart(carried_first):
    ledger = Ledger()
    cluster = ledger.submit_as_the_last_release(PLAN)
    jobs = dict(ledger.state.jobs)
    ledger.do(CarryOverRay()) if carried_first else ledger.apply()
    record = RECORDS.of(ledger.state).by_name["lab"]
    assert (record.cluster, record.services.keys()) == (cluster, jobs.keys())
    assert set(ledger.apply().action.split()) == {"unchanged"}
    assert ledger.state.jobs == jobs
    assert records_from_services(ledger.state) == RECORDS.of(ledger.state)
    ledger.apply(worker=OTHER_ROLE)
    assert ledger.stopping() == {"lab-worker"}


def test_the_record_follows_an_edit_from_a_host_with_the_last_release():
    ledger = Ledger()
    cluster = ledger.submit_as_the_last_release(PLAN)
    ledger.apply(users=("ann",))
    ledger.submit_as_the_last_release(replace(PLAN, worker=OTHER_ROLE), cluster=cluster)
    ledger.obey_stops()
    assert OTHER_ROLE in [config.node_setup.role for config in ledger.told() if config.node_setup]
    ledger.do(CarryOverRay())
    record = RECORDS.of(ledger.state).by_name["lab"]
    assert record.users == ("ann",)
    assert list(record.services.values())[-1].node_setup.role == OTHER_ROLE


def test_an_older_hosts_change_of_ports_that_was_cut_short_is_finished_by_the_next_apply():
    ledger, ports = Ledger(), Ports(gcs=7000)
    ledger.apply()
    cluster = RECORDS.of(ledger.state).by_name["lab"].cluster
    first = command_for(replace(PLAN, ports=ports), LAYOUT, None, ROOT).services[0]
    env = {VARIABLE: first.role.config(replace(cluster, ports=ports)).packed()}
    changed = replace(first.spec, launch=replace(first.spec.launch, env=env))
    ledger.do(Submit(first.job, ROOT, changed, by_name=True))
    ledger.do(CarryOverRay())
    assert ledger.apply(ports=ports).action.split()[1:] == ["updated"] * 4


def test_a_service_that_a_job_file_has_replaced_gets_no_secret(ledger):
    job = next(job for job in ledger.state.services.values() if job.spec.name == "lab-forwarder")
    other = replace(job.spec, launch=replace(job.spec.launch, command=("env",), user="bob"))
    ledger.do(Submit("other", ROOT, other, by_name=True))
    ledger.obey_stops()
    tasks = [each for each in ledger.live() if each.key.job == job.id]
    assert tasks and job.id not in {each.job.id for each in running_services(ledger.state)}
    assert all(VARIABLE not in assignment(ledger.state, it, Stamp()).launch.env for it in tasks)


def test_a_users_imitation_is_no_cluster():
    ledger = Ledger()
    ledger.submit_as_the_last_release(PLAN, owner=user("mallory"))
    ledger.do(CarryOverRay())
    assert not RECORDS.of(ledger.state).by_name
