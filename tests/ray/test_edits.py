"""Edits of a running Ray cluster in the ledger: what restarts, and what a failed trial leaves."""

import asyncio
from dataclasses import replace

import pytest

from nodeagent.errors import Reason, Refusal
from nodeagent.ray.commands import (
    AddRayStandby,
    BeginRayEdit,
    DropRayCluster,
    EndRayEdit,
    SetScriptPorts,
)
from nodeagent.ray.config import Part
from nodeagent.ray.edits.queries import RayWork
from nodeagent.ray.edits.work import ended, require_consent
from nodeagent.ray.plan import ContainerPlan, FileMount, Ports, ShellCommand
from nodeagent.ray.ports import differ
from nodeagent.ray.reconcile import Reconciliation
from nodeagent.ray.record import RECORDS, Consent, EditFailure, RayEdit
from nodeagent.ray.report import PartStatus, RayReport
from nodeagent.ray.services import command_for
from tests.ray.test_record import LAYOUT, OTHER_ROLE, PLAN, ROLE, Ledger, ledger  # noqa: F401
from tests.schedule.harness import ROOT

# ruff: noqa: F811 - a fixture is passed by its name
MOUNTS = (FileMount("~/code", "code"),)
BOXED = replace(ROLE, container=ContainerPlan("image", "ray"))


def setup(*texts):
    return replace(ROLE, setup=tuple(ShellCommand("setup", text) for text in texts))


def wanted(layout=LAYOUT, upload=None, **changes):
    return command_for(replace(PLAN, **changes), layout, upload, ROOT)


def begin(ledger, name="edit", **changes):
    assert ledger.do(BeginRayEdit(RayEdit(name, wanted(**changes)))).refusal is None


def record(ledger):
    return RECORDS.of(ledger.state).by_name["lab"]


@pytest.mark.parametrize(
    ("before", "after", "restarted"),
    [
        ({}, {"worker": OTHER_ROLE}, ""),
        ({}, {"head": OTHER_ROLE}, "standby"),
        ({}, {"initialization": OTHER_ROLE.setup}, "standby"),
        ({}, {"mounts": MOUNTS, "upload": "a" * 64}, "standby"),
        ({}, {"drain_timeout": 5.0}, ""),
        ({}, {"ports": Ports(dashboard=9000, client=9001)}, ""),
        ({}, {"ports": Ports(dashboard_host="0.0.0.0")}, "head"),
        ({}, {"ports": Ports(gcs=7000)}, "worker"),
        ({}, {"own_ports_from": 7000}, "redis head worker"),
        ({}, {"user": "ubuntu"}, "standby head worker"),
        ({}, {"worker": BOXED}, "worker"),
        ({}, {"worker": replace(ROLE, resources={"disk": 1})}, "worker"),
        ({}, {"worker": replace(ROLE, start=OTHER_ROLE.setup)}, "worker"),
        ({"worker": BOXED}, {"worker": BOXED, "mounts": MOUNTS}, "standby worker"),
        (
            {"worker": BOXED, "mounts": MOUNTS, "upload": "a" * 64},
            {"worker": BOXED, "mounts": MOUNTS, "upload": "b" * 64},
            "standby",
        ),
        (
            {"worker": setup("pip install 'ray[default]==2.60.0'")},
            {"worker": setup("pip install 'ray[default]==2.60.0' xray==1 ~/ray/tools")},
            "",
        ),
        (
            {"worker": setup("pip install 'ray[default]==2.60.0'")},
            {"worker": setup("pip install 'ray[default]==2.61.0'")},
            "worker",
        ),
        (
            {"worker": setup("pip install ray-2.60.0-cp311-none-any.whl")},
            {"worker": setup("pip install ray-2.61.0-cp311-none-any.whl")},
            "worker",
        ),
    ],
)
def test_only_what_a_running_part_cannot_take_restarts_it(before, after, restarted):
    ledger = Ledger()
    ledger.do(wanted(**before))
    changes = Reconciliation(ledger.state, wanted(**after), ()).changes
    names = {f"lab-{part}" for part in restarted.split()}
    assert {change.name for change in changes if change.restarts} == names

    begin(ledger, **after)
    assert not ledger.stopping()
    ledger.do(EndRayEdit("lab", "edit"))
    # No host here holds the lease, so the head has no task.
    assert ledger.stopping() == names - {"lab-head"}
    assert set(ledger.do(wanted(**after)).action.split()) == {"unchanged"}


def test_a_later_task_starts_with_the_config_and_files_of_the_edit(ledger):
    begin(ledger, worker=OTHER_ROLE, mounts=MOUNTS, upload="a" * 64)
    ledger.do(EndRayEdit("lab", "edit"))
    (worker,) = (job for job in ledger.state.services.values() if job.spec.name == "lab-worker")
    assert worker.spec_of(worker.tasks[0].version).launch.upload == "a" * 64
    assert OTHER_ROLE in [config.node_setup.role for config in ledger.told() if config.node_setup]


def test_a_trial_may_find_that_a_service_must_restart(ledger):
    begin(ledger, worker=OTHER_ROLE)
    ledger.do(EndRayEdit("lab", "edit", restarted=("lab-worker",)))
    assert ledger.stopping() == {"lab-worker"}


def test_a_failed_trial_changes_nothing_and_its_cause_is_kept(ledger):
    jobs, before = dict(ledger.state.jobs), record(ledger)
    failures = (EditFailure(Reason("command_failed", "no such package"), "gpu-02"),)
    begin(ledger, worker=BOXED, users=("ann",))
    ledger.do(EndRayEdit("lab", "edit", failures))
    ledger.do(EndRayEdit("lab", "edit"))
    assert ledger.state.jobs == jobs
    assert record(ledger) == replace(before, edit=RayEdit("edit", failures=failures))


@pytest.mark.parametrize("instead", ["another edit", "the old file", "a take-down"])
def test_the_verdict_on_an_edit_that_was_replaced_is_ignored(ledger, instead):
    begin(ledger, worker=BOXED)
    if instead == "another edit":
        begin(ledger, "later", worker=OTHER_ROLE)
    else:
        ledger.do(wanted() if instead == "the old file" else DropRayCluster("lab", ROOT))
    before = ledger.everything()
    ledger.do(EndRayEdit("lab", "edit"))
    assert ledger.everything() == before


def test_an_edit_that_cannot_be_applied_is_refused_before_its_trial(ledger):
    edit = RayEdit("edit", wanted(worker_gpus=99))
    assert ledger.do(BeginRayEdit(edit)).refusal.code == "cannot_update"


def test_a_worker_stops_where_it_restarts_or_its_host_is_taken_out(ledger):
    def stopped(**changes):
        nodes = Reconciliation(ledger.state, wanted(**changes), ()).stopped_workers()
        return sorted(ledger.state.hosts[node].name for node in nodes)

    assert stopped(worker=OTHER_ROLE) == []
    assert stopped(layout=replace(LAYOUT, workers=("gpu-02",))) == ["gpu-03"]
    assert stopped(head_cpus=4) == ["gpu-01"]
    assert stopped(worker=BOXED) == ["gpu-01", "gpu-02", "gpu-03"]
    assert stopped(layout=replace(LAYOUT, standbys=("gpu-02", "gpu-03"))) == []
    # No copy of Ray's state would be left.
    assert len(stopped(layout=replace(LAYOUT, standbys=("gpu-03",)))) == 3


def test_a_worker_ends_its_own_actors_and_any_jobs_tasks_and_the_head_only_what_is_in_it():
    work = [
        RayWork("actor on a", "a"),
        RayWork("actor on b", "b"),
        RayWork("driver on b", "b", has_tasks=True),
        RayWork("session", "a", on_head=True, has_tasks=True),
    ]
    assert ended(work, {"a"}, head=False) == ["actor on a", "driver on b", "session"]
    assert ended(work, set(), head=True) == ["session"]


def test_a_scripts_ports_fill_in_the_files_and_outlast_its_next_apply():
    ledger, script = Ledger(), Ports(7000, 9000, "0.0.0.0", 9001)
    ledger.apply(ports=Ports(client=8000))
    ledger.do(SetScriptPorts("lab", script))
    assert set(ledger.apply(ports=Ports(client=8000)).action.split()) == {"unchanged"}
    assert record(ledger).cluster.ports == Ports(6379, 9000, "0.0.0.0", 8000)
    ledger.do(SetScriptPorts("lab", Ports()))
    assert record(ledger).cluster.ports == Ports(client=8000)
    assert not ledger.stopping()


def test_each_heads_own_address_for_the_dashboard_is_no_change():
    one, other = (Ports(dashboard_host=f"192.0.2.{n}") for n in (1, 2))
    assert not differ(one, other)
    assert differ(one, Ports()) and differ(one, Ports(dashboard_host="0.0.0.0"))


def test_an_edit_keeps_the_host_that_has_become_a_followers_head_meanwhile():
    ledger, layout = Ledger(), replace(LAYOUT, follows_head=True)
    ledger.do(wanted(layout))
    begin(ledger, layout=layout, worker=OTHER_ROLE)
    ledger.state.lease = replace(ledger.state.lease, node=ledger.state.host_named("gpu-03").id)
    ledger.do(AddRayStandby("lab", "gpu-03"))
    ledger.do(EndRayEdit("lab", "edit"))
    assert not ledger.stopping()


def test_a_yes_holds_for_what_was_asked_and_for_no_more(ledger):
    class NoRay:
        async def gather(self, *_):
            raise Refusal("ray_silent", "")

    parts = (PartStatus(part, "gpu-01", Reason("", ""), 0.0, ready=True) for part in Part)
    report = RayReport("lab", "", "", tuple(parts))

    def question(consent, **changes):
        change = Reconciliation(ledger.state, wanted(**changes), ())
        try:
            return asyncio.run(require_consent(ledger.state, NoRay(), change, report, consent))
        except Refusal as refusal:
            return refusal.message.partition("\n")[0]

    fewer = {"layout": replace(LAYOUT, workers=("gpu-02",))}
    assert question(Consent(), worker=OTHER_ROLE) is None
    assert "worker on gpu-03." in (asked := question(Consent(), **fewer))
    assert question(Consent(stops=(asked,)), **fewer) is None
    assert "gpu-01, gpu-02 and gpu-03" in question(Consent(stops=(asked,)), worker=BOXED, **fewer)
    assert question(Consent(to_all=True), worker=BOXED, **fewer) is None
