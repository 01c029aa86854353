"""From a cluster.yaml to the command that sets the cluster, with the services that make it up.

docs/ray.md says what each of them does, and where.
"""

import secrets
from dataclasses import replace

from nodeagent.cloud.records import CloudNodeType
from nodeagent.errors import Refusal
from nodeagent.model.launch import Launch, Owner
from nodeagent.model.spec import JobSpec, Placement
from nodeagent.pools.records import RayTerms
from nodeagent.ray.commands import SetRayCluster
from nodeagent.ray.config import COMMAND, NodeSetup, Part, RayCluster
from nodeagent.ray.layout import RayLayout
from nodeagent.ray.plan import NodeRole, RayPlan, TypeTerms, WorkerType
from nodeagent.ray.record import ServiceRole, WantedService

# Linux takes no longer variable than 128 KiB.
MAX_CONFIG_BYTES = 100_000
STOP_GRACE = 20.0
_DRAINED = (Part.WORKER, Part.FORWARDER)


def command_for(plan: RayPlan, layout: RayLayout, upload: str | None, by: Owner) -> SetRayCluster:
    secret, private = secrets.token_hex, plan.ports.dashboard_host != "0.0.0.0"
    cluster = RayCluster(
        plan.name, secret(8), secret(32), secret(32), plan.ports, plan.own_ports_from, private
    )
    if not by.admin:
        cluster, plan = replace(cluster, owner=by), replace(plan, user=by.name)
    services = _services(plan, layout, upload)
    for role in (service.role for service in services):
        if len(role.config(cluster).packed()) > MAX_CONFIG_BYTES:
            raise Refusal(
                "invalid_file",
                f"The {role.part}'s commands are longer than {MAX_CONFIG_BYTES * 3 // 4000} kB; "
                "move some into a script under file_mounts.",
            )
    least, idle = plan.min_workers, plan.idle_timeout
    terms = RayTerms(
        cluster.instance, layout.workers, least, idle, plan.worker_cpus, plan.gives_back
    )
    follows, replaces = layout.follows_head, plan.takeover and plan.standbys is None
    return SetRayCluster(by, cluster, tuple(services), terms, plan.users, follows, replaces)


def _services(plan: RayPlan, layout: RayLayout, upload: str | None) -> list[WantedService]:
    def service(
        part: Part, hosts: tuple[str, ...], setup: NodeSetup | None = None
    ) -> WantedService:
        launch = Launch(
            command=(*COMMAND, part.value),
            # The standby has put the files in place, and a takeover must not wait for them.
            upload=upload if part in (Part.STANDBY, Part.WORKER) else None,
            stop_grace=STOP_GRACE + (plan.drain_timeout if part in _DRAINED else 0),
            stop_gently=True,
        )
        spec = JobSpec(
            launch,
            name=f"{plan.name}-{part}",
            hosts=hosts,
            service=True,
            placement=Placement.HEAD if part is Part.HEAD else Placement.EVERY_NODE,
            update_at_once=True,
        )
        return WantedService(secrets.token_hex(6), spec, ServiceRole(part, setup))

    def worker(
        name: str, hosts: tuple[str, ...], gpus: int | None, **given: int | None
    ) -> WantedService:
        role = plan.worker
        if not layout.workers:
            # Ray's launcher would run every task of such a file in what the head has set up.
            role = replace(plan.head, start=plan.worker.start)
        setup = replace(head, role=_sized(role, **given), drain_timeout=plan.drain_timeout)
        made = service(Part.WORKER, hosts, setup)
        return _as_worker(made, f"{plan.name}-{name}", gpus)

    def typed_worker(each: WorkerType) -> WantedService:
        kind = each.node_type
        role = _sized(each.role, CPU=each.cpus, GPU=each.gpus) if kind.leads else each.role
        setup = replace(
            head, role=role, initialization=each.initialization, drain_timeout=plan.drain_timeout
        )
        made = service(Part.WORKER, kind.hosts, setup)
        terms = TypeTerms(
            kind.name,
            kind.leads,
            kind.least,
            len(kind.hosts),
            each.idle_timeout,
            each.cpus,
            each.spot,
            each.accelerator,
        )
        return _as_worker(
            replace(made, role=replace(made.role, node_type=terms)),
            f"{plan.name}-{_service_name(kind)}",
            each.gpus,
        )

    head = NodeSetup(plan.head, plan.user, plan.initialization, plan.mounts, upload)
    guests = layout.standbys if layout.follows_head else ()
    first = layout.standbys if plan.worker_types else (layout.head,)
    services = [
        service(Part.FORWARDER, tuple(dict.fromkeys((*first, *layout.workers, *guests)))),
        service(Part.REDIS, layout.standbys),
        service(Part.STANDBY, layout.standbys, head),
        service(Part.HEAD, layout.standbys, head),
    ]
    if plan.worker_types:
        types = (it for it in plan.worker_types if not (it.node_type.leads and it.cpus == 0))
        return services + [typed_worker(each) for each in types]
    workers = layout.workers
    if plan.head_cpus is None and plan.head_gpus is None and plan.worker_gpus is None:
        workers = (layout.head, *workers)
    elif plan.head_cpus != 0:
        cpus, gpus = plan.head_cpus, plan.head_gpus
        services.append(worker("head-worker", (layout.head,), gpus, CPU=cpus, GPU=gpus))
    if workers:
        services.append(worker("worker", workers, plan.worker_gpus))
    return services


def _sized(role: NodeRole, **given: int | None) -> NodeRole:
    amounts = {resource: float(n) for resource, n in given.items() if n is not None}
    return replace(role, resources=role.resources | amounts)


def _as_worker(service: WantedService, name: str, gpus: int | None) -> WantedService:
    spec = replace(service.spec, name=name, gpus=gpus or 0, all_gpus=gpus is None)
    return replace(service, spec=spec)


def _service_name(node_type: CloudNodeType) -> str:
    """After its hosts, but so that no type's is that of another part."""
    if node_type.leads:
        return "head-worker"
    stem = node_type.hosts[0].rpartition("-")[0]
    return stem if stem in ("worker", "workers") else f"worker-{stem}"
