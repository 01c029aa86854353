"""A host starts the count afresh for a task that its own trouble may keep from working."""

from types import SimpleNamespace

import pytest

from nodeagent import clock
from nodeagent.daemon.idle_gpus import GpuReader
from nodeagent.errors import Reason
from nodeagent.model.launch import Assignment, AttemptKey, Launch
from nodeagent.model.quiet import Quiet, QuietProcess
from nodeagent.model.reports import AttemptReport, Gpu, GpuUse, Phase, Resources
from tests.schedule.harness import ROOT

KEY, FAULT = AttemptKey("job", 0, 1), Reason("fault", "it is broken")


def counts(image=None, paused=False, disk_fault=None, blocked_in="", **resources):
    attempt = SimpleNamespace(
        report=AttemptReport(KEY, Phase.RUNNING, ("own",)),
        assignment=Assignment(KEY, ROOT, Launch(image=image), ("own",)),
    )
    executor = SimpleNamespace(
        running_attempts=lambda: [attempt],
        resources=Resources(**resources),
        disk_fault=disk_fault,
        gpu_use=(GpuUse("own", 0),),
        probe_gpus_soon=lambda: None,
    )
    quiet = Quiet(KEY, processes=(QuietProcess(7, "python", blocked_in=blocked_in),))
    reader = GpuReader(executor, SimpleNamespace(quiet=(quiet,)), lambda assignment: paused)
    for ahead in (100, 110):
        executor.gpu_use_at = clock.now() + ahead
        (reading,) = reader.read(closely=False)
    assert reading.idle == reading.read == len(reading.idle_for) == len(reading.unused_for)
    return bool(reading.unused_for)


@pytest.mark.parametrize(
    "trouble",
    [
        {"paused": True},
        {"disk_fault": FAULT},
        {"blocked_in": "nfs_wait"},
        {"gpu_fault": FAULT},
        {"network_fault": FAULT},
        {"gpus": (Gpu("own", "H100", fault=FAULT),)},
        {"docker_fault": FAULT, "image": "pytorch"},
    ],
    ids=lambda trouble: next(iter(trouble)),
)
def test_its_hosts_trouble_excuses_a_task(trouble):
    assert not counts(**trouble)


def test_trouble_with_what_it_does_not_use_is_no_excuse():
    assert counts(docker_fault=FAULT, gpus=(Gpu("other", "H100", fault=FAULT),))
