"""Each row's name, the function that measures it, and its usual number of rounds."""

import functools
from collections.abc import Callable

from bench.figures import Figure
from bench.rows import (
    backlog,
    bursts,
    failover,
    footprint,
    goodput,
    history,
    hundred,
    jobs,
    laptop,
    membership,
    queries,
    ray,
    ray_libraries,
    service,
    sharing,
    simulated,
    sweep,
)

ROWS: dict[str, tuple[Callable[[int], list[Figure]], int]] = {
    "leader": (failover.leader, 5),
    "head": (failover.head, 5),
    "ray": (ray.takeover, 3),
    "ray-docker": (functools.partial(ray.takeover, docker=True), 3),
    "ray-train": (ray_libraries.train, 3),
    "ray-tune": (ray_libraries.tune, 3),
    "ray-serve": (ray_libraries.serve, 3),
    "goodput": (goodput.goodput, 1),
    "sharing": (sharing.sharing, 1),
    "dead": (membership.dead, 5),
    "join": (membership.join, 3),
    "service": (service.service, 3),
    "submit": (jobs.submit, 21),
    "packaged": (jobs.packaged, 41),
    "container": (jobs.container, 11),
    "throughput": (jobs.throughput, 3),
    "sweep": (jobs.sweep, 3),
    "batch": (jobs.batch, 3),
    "laptop": (laptop.laptop, 21),
    "idle": (footprint.idle, 3),
    "task-memory": (footprint.task_memory, 3),
    "hundred": (hundred.hundred, 3),
    "starved": (membership.starved, 10),
    "queue": (backlog.queue, 3),
    "scheduler": (simulated.scheduler, 11),
    "simulated": (simulated.simulated, 3),
    "large-sweep": (sweep.large_sweep, 1),
    "history": (history.history, 11),
    "queries": (queries.queries, 11),
    "bursts": (bursts.bursts, 1),
}
