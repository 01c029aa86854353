"""A plan for people and scripts to read: what would run where, step by step."""

import json
from collections.abc import Iterator

from nodeagent.cloud.records import CloudNodeType
from nodeagent.ray.file.cloud_config import machine_of
from nodeagent.ray.file.options import kept_options
from nodeagent.ray.holding import DEFAULT_IDLE_TIMEOUT
from nodeagent.ray.plan import NodeRole, RayPlan, ShellCommand
from nodeagent.values import format_duration
from nodeagent.wording import count, listed

_MOST_NAMED = 20


def summary(plan: RayPlan) -> dict[str, object]:
    head, worker = plan.head.container, plan.worker.container
    return {
        "name": plan.name,
        "head": plan.head_host,
        "workers": list(plan.worker_hosts),
        "min_workers": plan.min_workers,
        "max_workers": plan.max_workers,
        "users": list(plan.users),
        "image": head.image if head else None,
        "worker_image": worker.image if worker else None,
    }


def describe(plan: RayPlan) -> list[str]:
    hosts = _instances(plan) if plan.worker_types else _hosts(plan)
    lines = [f"Ray cluster: {plan.name}", *hosts, f"Takeover: {_takeover(plan)}"]
    ports, first = plan.ports, plan.own_ports_from
    users = ["admins", plan.user, *plan.users]
    lines += [
        f"Ports on every host: Ray {ports.gcs}, dashboard {ports.dashboard} (on"
        f" {ports.dashboard_host}) and client {ports.client}, which all lead to the current head",
        f"Ports for the head itself and Redis: {first} to {first + 3}",
        f"The token is for: {listed(list(dict.fromkeys(filter(None, users))), _MOST_NAMED)}",
        f"A draining worker gets: {format_duration(plan.drain_timeout)}",
    ]
    user = plan.user or "the agent's user"
    for title, steps in _roles(plan):
        lines += ["", f"{title}, as {user}:"]
        for number, step in enumerate(steps, 1):
            lines += [f"  {number}. {step[0]}", *(f"       {line}" for line in step[1:])]
    return [
        *lines,
        "",
        "Each command gets a fresh login shell. Setup runs again when the file or a mount changes.",
        "A setup command that starts Ray counts as the start command, and a standby stops there.",
        "`apply` launches nothing: it runs the file on hosts that have joined, all as one type."
        if plan.worker_types
        else "If a user who is no admin applies it, all of it runs as that user.",
    ]


def launch_summary(plan: RayPlan) -> list[dict[str, object]]:
    return [
        {
            "name": each.name,
            "machine": _machine(each),
            "hosts": _span(each.hosts),
            "min": each.least,
            "max": len(each.hosts),
            "leads": each.leads,
        }
        for each in (worker.node_type for worker in plan.worker_types)
    ]


def _roles(plan: RayPlan) -> Iterator[tuple[str, Iterator[list[str]]]]:
    yield "Head", _steps(plan, plan.head, plan.initialization)
    for each in plan.worker_types:
        if not (each.node_type.leads and plan.head_cpus == 0):
            title = f"The worker on {_span(each.node_type.hosts)}"
            yield title, _steps(plan, each.role, each.initialization)
    if not plan.worker_types and (plan.max_workers or plan.head_cpus != 0):
        yield "Each worker", _steps(plan, plan.worker, plan.initialization)


def _instances(plan: RayPlan) -> Iterator[str]:
    assert plan.cloud is not None
    provider, (leading, *workers) = json.loads(plan.cloud.provider), plan.worker_types
    at_once = count(leading.node_type.least + plan.min_workers, "instance")
    place = provider["region" if plan.cloud.kind == "aws" else "location"]
    yield f"`up` launches {at_once} on {plan.cloud.kind}, in {place}:"
    who = "the head and its standbys" if plan.takeover else "the head"
    runs = "with no worker" if plan.head_cpus == 0 else "with a worker on each host"
    yield f"  {_span(leading.node_type.hosts)} ({_machine(leading.node_type)}): {who}, {runs}"
    for worker in workers:
        each = worker.node_type
        line = f"  {_span(each.hosts)} ({_machine(each)}): {each.least} of type {each.name}"
        if more := len(each.hosts) - each.least:
            idle = format_duration(worker.idle_timeout)
            line += f", and up to {more} more for waiting work, until idle for {idle}"
        yield line
    if plan.max_workers < sum(len(each.node_type.hosts) for each in workers):
        yield f"  At most {count(plan.max_workers, 'worker')} of all types together"


def _machine(node_type: CloudNodeType) -> str:
    return machine_of(json.loads(node_type.node_config))


def _span(hosts: tuple[str, ...]) -> str:
    return hosts[0] if len(hosts) == 1 else f"{hosts[0]} to {hosts[-1]}"


def _hosts(plan: RayPlan) -> Iterator[str]:
    if plan.head_host is None:
        yield "Head: one of the hosts that have joined, with no CPUs or GPUs of its own"
        workers = f"the other hosts that have joined, up to {plan.max_workers}"
    else:
        yield f"Head: {plan.head_host}, with no CPUs or GPUs of its own"
        workers = listed(plan.worker_hosts, _MOST_NAMED)
    if plan.max_workers:
        yield f"Workers: {workers}, each with {_gpus(plan.worker_gpus)}"
    if plan.min_workers < plan.max_workers:
        idle = plan.idle_timeout
        after = "the pool's idle_timeout" if idle is None else format_duration(idle)
        least = count(plan.min_workers, "worker")
        if plan.gives_back:
            wait = format_duration(DEFAULT_IDLE_TIMEOUT if idle is None else idle)
            yield f"Idle workers: give their GPUs back after {wait}, down to {least}"
        yield f"Hosts in a pool: started for Ray's work, and stopped after {after}, down to {least}"
    if plan.head_cpus == 0:
        yield "Worker on the head's host: none, since the file gives the head no CPUs"
    else:
        cpus = "" if plan.head_cpus is None else f"{count(plan.head_cpus, 'CPU')} and "
        yield f"Worker on the head's host: one, with {cpus}{_gpus(plan.head_gpus)}"


def _gpus(number: int | None) -> str:
    return "all of its host's GPUs" if number is None else count(number, "GPU")


def _takeover(plan: RayPlan) -> str:
    if not plan.takeover:
        return "off"
    if plan.worker_types:
        standbys = plan.worker_types[0].node_type.hosts[1:]
        return f"by {listed(standbys)}, where the head's setup is done beforehand"
    if plan.head_host and plan.max_workers < 2:
        return "none, with fewer than three hosts"
    standbys = plan.worker_hosts[:2] if plan.standbys is None else plan.standbys
    if standbys:
        return f"by {listed(standbys, _MOST_NAMED)}, where the head's setup is done beforehand"
    if plan.standbys is None and plan.max_workers:
        return f"by {count(min(plan.max_workers, 2), 'other host')}, once three have joined"
    return "none, with no standby"


def _steps(
    plan: RayPlan, role: NodeRole, initialization: tuple[ShellCommand, ...]
) -> Iterator[list[str]]:
    if plan.mounts:
        yield ["Copy files", *(f"{mount.source} -> {mount.target}" for mount in plan.mounts)]
    if initialization:
        yield ["Initialize, on the host", *_commands(initialization)]
    where = "in the container" if role.container else "on the host"
    if container := role.container:
        name = f"{container.name}-head" if role is plan.head else container.name
        pull = "pulled first" if container.pull else "pulled only if the host lacks it"
        title = f"Start the container {name} from {container.image}, {pull}"
        yield [title, *kept_options(container.options)]
    if role.setup:
        yield [f"Set up, {where}", *_commands(role.setup)]
    if role.start:
        yield [f"Start Ray, {where}", *_commands(role.start)]
    if role is not plan.head:
        given = [f"resource {name}: {number:g}" for name, number in role.resources.items()]
        given += [f"label {name}: {value}" for name, value in role.labels.items()]
        yield ["Join the head through this host's forwarder, whatever --address says", *given]


def _commands(commands: tuple[ShellCommand, ...]) -> Iterator[str]:
    for command in commands:
        first, *rest = command.text.expandtabs().split("\n")
        yield from (f"$ {first}", *(f"  {line}" for line in rest))
