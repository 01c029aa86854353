"""Prometheus metrics. Every agent reports on its host, and the leader on the cluster too.

So a scrape of 100 agents makes one overview, and a sum over all of them counts nothing twice.
"""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator

from prometheus_client import PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import Metric

from nodeagent import __version__
from nodeagent.daemon.feature import Gauge
from nodeagent.daemon.services import Services
from nodeagent.daemon.status import Status
from nodeagent.daemon.worker import Worker
from nodeagent.gossip.members import MemberState
from nodeagent.model.reports import GpuUse, Phase
from nodeagent.settings import Settings
from nodeagent.state.views import State

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

HELP = {
    "info": "Always 1; names this node and its release.",
    "label": "Always 1; one for each of this node's labels.",
    "healthy": "Whether /healthz answers 200.",
    "quorum": "Whether this node hears from a leader and, if it leads, can commit.",
    "head": "Whether this node holds the head's lease.",
    "leader": "Whether this node leads the ledger.",
    "voter": "Whether this node is a voter.",
    "head_epoch": "The head's epoch, which rises with each change of head.",
    "tasks": "Tasks on this host, by phase.",
    "docker_up": "Whether Docker answers. Absent where there is none.",
    "state_free_bytes": "Free space in the state folder.",
    "ledger_write_seconds": "How long the last write of the ledger took, or this one has.",
    "ledger_short_of_room": "Whether the ledger's room is kept for ending jobs.",
    "gpu_healthy": "Whether the GPU can take new work.",
    "gpu_job": "Always 1; the job that holds the GPU.",
    "gpu_use_ratio": "The GPU's utilisation, from 0 to 1.",
    "gpu_memory_bytes": "The GPU's memory.",
    "gpu_memory_used_bytes": "The GPU's memory that is in use.",
    "cluster_node_up": "Whether the node answers. Absent once it has left, or its pool stops it.",
    "cluster_bearable_failures": "How many more voters may be lost with quorum kept.",
    "cluster_standbys": "Hosts that could take over as head.",
    "cluster_jobs": "Jobs by state. Finished ones count while the history keeps them.",
    "cluster_problems": "Problems in status, by code.",
    "cluster_warnings": "Warnings in status, by code.",
}


class Scrape:
    def __init__(self) -> None:
        self._gauges: dict[str, Metric] = {}

    def put(self, name: str, value: float | None, /, **labels: str) -> None:
        if value is not None:
            self._add(Gauge(name, HELP[name], value, labels))

    def _add(self, gauge: Gauge) -> None:
        name = f"nodeagent_{gauge.name}"
        if name not in self._gauges:
            self._gauges[name] = Metric(name, gauge.help, "gauge")
        self._gauges[name].add_sample(name, dict(gauge.labels), gauge.value)

    def collect(self) -> Iterator[Metric]:
        yield from self._gauges.values()
        yield from PROCESS_COLLECTOR.collect()

    def render(self, settings: Settings) -> bytes:
        """It may wait on the disk."""
        with contextlib.suppress(OSError):
            disk = os.statvfs(settings.state_dir)
            self.put("state_free_bytes", disk.f_bavail * disk.f_frsize)
        return generate_latest(self)

    def add_host(self, settings: Settings, worker: Worker, healthy: bool) -> None:
        put, resources = self.put, worker.executor.resources
        put("info", 1, node=settings.name, version=__version__)
        put("healthy", healthy)
        for name, value in settings.labels.items():
            put("label", 1, name=name, value=value)
        reports = worker.reconciler.attempts.values()
        live = [report for report in reports if report.phase is not Phase.ENDED]
        for phase in (Phase.STARTING, Phase.RUNNING):
            put("tasks", sum(report.phase is phase for report in live), phase=phase.value)
        if resources.docker_fault is None or resources.docker_fault.code != "no_docker":
            put("docker_up", resources.docker_fault is None)
        uses = {use.uuid: use for use in worker.executor.gpu_use}
        for gpu in resources.gpus:
            use, uuid = uses.get(gpu.uuid, GpuUse("")), gpu.uuid
            put("gpu_healthy", gpu.healthy and not resources.gpu_fault, gpu=uuid, model=gpu.model)
            if use.percent is not None:
                put("gpu_use_ratio", use.percent / 100, gpu=uuid)
            if gpu.memory_mib is not None:
                put("gpu_memory_bytes", gpu.memory_mib << 20, gpu=uuid)
            if use.memory_mib is not None:
                put("gpu_memory_used_bytes", use.memory_mib << 20, gpu=uuid)
        for uuid, job in {uuid: each.key.job for each in live for uuid in each.gpus}.items():
            put("gpu_job", 1, gpu=uuid, job_id=job)

    def add_roles(self, services: Services | None, can_commit: bool) -> None:
        put = self.put
        if services is None:
            for name in ("quorum", "head", "leader", "voter"):
                put(name, False)
            return
        cluster, ledger = services.cluster, services.status.ledger_health()
        put("quorum", cluster.leader is not None and can_commit)
        put("head", cluster.acting_epoch is not None)
        put("leader", ledger.leads)
        put("voter", cluster.node_id in cluster.peers.voters)
        put("ledger_write_seconds", ledger.write_seconds)
        put("ledger_short_of_room", ledger.short_of_room)
        # A restarted agent has 0 until it has heard, which would look like a change of head.
        put("head_epoch", cluster.summary.lease.epoch or None)

    def add_cluster(self, status: Status) -> None:
        put, overview, assessment = self.put, status.overview, status.assessment
        for host in (view.host for view in overview.hosts if not view.host.left):
            up = not host.silent and status.states[host.id] is not MemberState.FAILED
            put("cluster_node_up", None if host.name in status.retiring else up, node=host.name)
        put("cluster_bearable_failures", assessment.bearable_failures)
        put("cluster_standbys", len(assessment.standbys))
        for state in State:
            put("cluster_jobs", overview.jobs.get(state, 0), state=state.value)
        for name, remarks in (("problems", assessment.problems), ("warnings", assessment.warnings)):
            for code, number in Counter(remark.code for remark in remarks).items():
                put(f"cluster_{name}", number, code=code)
        for share in status.features:
            for gauge in share.gauges:
                self._add(gauge)
