"""The services that make up a Ray cluster. They are its only record.

| Service | Runs on | Does |
|---|---|---|
| forwarder | every host | Carries Ray's ports to whichever host is head |
| redis | the standbys | Keeps Ray's state: the primary on the head, replicas elsewhere |
| standby | the standbys | Pulls and sets up the head beforehand |
| head | the head | Starts Ray's head, and again when a process of it dies |
| worker | the workers | Holds the GPUs, and does the same for Ray's worker |

"Standbys" here includes the head's own host.
"""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, replace

from nodeagent.errors import Refusal
from nodeagent.model.jobs import Job
from nodeagent.model.launch import Launch
from nodeagent.model.spec import JobSpec, Placement
from nodeagent.ray.layout import RayLayout
from nodeagent.ray.orders import COMMAND, VARIABLE, Part, PartConfig, RayCluster, Recipe, orders_of
from nodeagent.ray.plan import RayPlan

# Linux takes no longer variable than 128 KiB.
MAX_ORDERS_BYTES = 100_000
STOP_GRACE = 20.0
_DRAINED = (Part.WORKER, Part.FORWARDER)


@dataclass(frozen=True, slots=True)
class PartService:
    job: Job
    orders: PartConfig


def services_among(jobs: Iterable[Job]) -> list[PartService]:
    """Anyone can name a job like these, so only an admin's count."""
    found = ((job, orders_of(job.spec.launch)) for job in jobs if job.owner.admin)
    return [PartService(job, orders) for job, orders in found if orders and job.spec.service]


def users_of(services: Iterable[PartService]) -> tuple[str, ...]:
    """Who may have the token, beside admins. With it they can run anything as `ssh_user`."""
    for orders in (service.orders for service in services):
        if orders.part is Part.STANDBY and orders.recipe is not None:
            return tuple(filter(None, (orders.recipe.user, *orders.users)))
    return ()


def cluster_for(plan: RayPlan, running: RayCluster | None) -> RayCluster:
    private = plan.ports.dashboard_host != "0.0.0.0"
    if running is None:
        secret = secrets.token_hex
        running = RayCluster(
            plan.name, secret(8), secret(32), secret(32), private_dashboard=private
        )
    elif running.name != plan.name:
        raise Refusal(
            "ray_cluster_exists",
            f"The Ray cluster {running.name} runs here, and this file is for {plan.name}; there "
            "can be only one, so take that down first with `nodeagentctl ray down`.",
        )
    changed = replace(running, ports=plan.ports, own_ports_from=plan.own_ports_from)
    # Any difference restarts every part, which a file that has not changed must not do.
    return running if changed == running else replace(changed, private_dashboard=private)


def specs_for(
    plan: RayPlan, cluster: RayCluster, layout: RayLayout, upload: str | None
) -> list[JobSpec]:
    def spec(part: Part, hosts: tuple[str, ...], recipe: Recipe | None = None) -> JobSpec:
        users = plan.users if part is Part.STANDBY else ()
        packed = PartConfig(part, cluster, recipe, users).packed()
        if len(packed) > MAX_ORDERS_BYTES:
            raise Refusal(
                "invalid_file",
                f"The {part}'s commands are longer than {MAX_ORDERS_BYTES * 3 // 4000} kB; "
                "move some into a script under file_mounts.",
            )
        launch = Launch(
            command=(*COMMAND, part),
            env={VARIABLE: packed},
            # The standby has put the files in place, and a takeover must not wait for them.
            upload=upload if part in (Part.STANDBY, Part.WORKER) else None,
            stop_grace=STOP_GRACE + (plan.drain_timeout if part in _DRAINED else 0),
            stop_gently=True,
        )
        return JobSpec(
            launch,
            name=f"{plan.name}-{part}",
            hosts=hosts,
            service=True,
            placement=Placement.HEAD if part is Part.HEAD else Placement.EVERY_NODE,
            update_at_once=True,
        )

    def worker(hosts: tuple[str, ...], gpus: int | None, **given: int | None) -> JobSpec:
        role = plan.worker
        if not layout.workers:
            # Ray's launcher would run every task of such a file in what the head has set up.
            role = replace(plan.head, start=plan.worker.start)
        amounts = {name: float(n) for name, n in given.items() if n is not None}
        role = replace(role, resources=role.resources | amounts)
        plain = spec(Part.WORKER, hosts, replace(head, role=role, drain_timeout=plan.drain_timeout))
        return replace(plain, gpus=gpus or 0, all_gpus=gpus is None)

    head = Recipe(plan.head, plan.user, plan.initialization, plan.mounts, upload)
    specs = [
        spec(Part.FORWARDER, (layout.head, *layout.workers)),
        spec(Part.REDIS, layout.standbys),
        spec(Part.STANDBY, layout.standbys, head),
        spec(Part.HEAD, layout.standbys, head),
    ]
    workers = layout.workers
    if plan.head_cpus is None and plan.head_gpus is None and plan.worker_gpus is None:
        workers = (layout.head, *workers)
    elif plan.head_cpus != 0:
        own = worker((layout.head,), plan.head_gpus, CPU=plan.head_cpus, GPU=plan.head_gpus)
        specs.append(replace(own, name=f"{plan.name}-head-worker"))
    if workers:
        specs.append(worker(workers, plan.worker_gpus))
    return specs
