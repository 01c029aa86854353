"""What the cloud says of each node type, put together with what the file says of it."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING

from nodeagent.cloud.records import CloudSpec, InstanceShape
from nodeagent.errors import Refusal
from nodeagent.pools.cloud_commands import SetCloud
from nodeagent.ray.cloud import CloudLaunch
from nodeagent.ray.commands import SetRayCloud
from nodeagent.ray.holding import DEFAULT_IDLE_TIMEOUT
from nodeagent.ray.launched import LaunchedFile, digests_of
from nodeagent.ray.plan import RayPlan, WorkerType
from nodeagent.wording import count

if TYPE_CHECKING:
    from nodeagent.ray.file.reader import ClusterFile

_LABEL_VALUE = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?")


def plan_on(
    file: "ClusterFile", launched: LaunchedFile | None, launch: CloudLaunch | None
) -> tuple[RayPlan, SetRayCloud | None, tuple[str, ...]]:
    """What the file means on these hosts, the command for their cloud if any, and warnings.

    `launched` is what they were launched from, and `launch` what `up` has sent with the file.
    """
    if launch is not None:
        plan = file.for_launch().plan
        command = _cloud_command(plan, launch)
        shapes = command.file.shapes
    elif launched is not None and launched.name == file.plan.name:
        plan, command, shapes = file.for_launch().plan, None, launched.shapes
        launched.require_same(plan.cloud)
    else:
        return file.plan, None, ()
    types = tuple(_shaped(each, shapes[each.node_type.name]) for each in plan.worker_types)
    warnings = tuple(
        f"The file gives {asked.node_type.name} {count(asked.gpus or 0, 'GPU')}, which is more "
        f"than {shapes[asked.node_type.name].instance_type} has; its workers get what it has."
        for asked, given in zip(plan.worker_types, types, strict=True)
        if asked.gpus != given.gpus
    )
    return replace(plan, worker_types=types), command, warnings


def _cloud_command(plan: RayPlan, launch: CloudLaunch) -> SetRayCloud:
    if plan.cloud is None or _outline(plan.cloud) != _outline(launch.spec):
        message = "cloud: is not of this file; run `up` with the release that the hosts have."
        raise Refusal("bad_request", message)
    shapes = {}
    for each in plan.worker_types:
        shape = launch.shapes.get(each.node_type.name, InstanceShape(""))
        if shape.cpus is None:
            # The cloud has not said, so the file is believed.
            shape = replace(shape, gpus=max(shape.gpus, each.gpus or 0))
        shapes[each.node_type.name] = shape
    idle = DEFAULT_IDLE_TIMEOUT if plan.idle_timeout is None else plan.idle_timeout
    file = LaunchedFile(plan.name, digests_of(plan.cloud), shapes)
    return SetRayCloud(SetCloud(launch.spec.for_hosts(), shapes, idle), file)


def _outline(spec: CloudSpec) -> object:
    types = [(each.name, each.hosts, each.least, each.leads) for each in spec.node_types]
    return spec.cluster, spec.kind, spec.max_workers, types


def _shaped(worker: WorkerType, shape: InstanceShape) -> WorkerType:
    name, role = worker.node_type.name, worker.role
    if _LABEL_VALUE.fullmatch(name):
        # As Ray's own launcher does.
        role = replace(role, labels={"ray.io/node-group": name} | role.labels)
    gpus = None if (worker.gpus or 0) > shape.gpus else worker.gpus
    return replace(worker, role=role, gpus=gpus, spot=shape.spot, accelerator=shape.gpu_model)
